"""The command line, and the jobs that it selects."""

import argparse
from dataclasses import fields
from pathlib import Path

from benchmarks import gpu_check
from benchmarks.gpu_check.launches import PEER_PATTERN
from benchmarks.gpu_check.setup import (
    MODELS,
    RELOAD_MODELS,
    TIMED_MODELS,
    TRAINED_MODEL,
    LoadSettings,
    Setup,
)
from peakbox.system.cores import count_usable_cores

# Each stage is a module here, whose `list_checks(model, setup)` yields names and functions.
CORRECTNESS_STAGES = {
    "engine": MODELS,
    "http": MODELS,
    "reload": [RELOAD_MODELS[0]],
    "accuracy": [TRAINED_MODEL],
}
TIMED_STAGES = ["graph", "throughput"]
DEFAULT_STAGES = ["prepare", *CORRECTNESS_STAGES, *TIMED_STAGES]

Job = tuple[str, str]  # a stage and a model


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=gpu_check.__doc__)
    add, load = parser.add_argument, LoadSettings()
    add("models", nargs="*", help=f"to check for correctness; default: {' '.join(MODELS)}")
    add("--stage", action="append", choices=[*DEFAULT_STAGES, "train"], help="default: not train")
    add("--timed-model", action="append", choices=TIMED_MODELS, help=f"default: {TIMED_MODELS[0]}")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--max-batch", type=int, default=16)
    add("--photos", type=int, help="for AP and the load; default: all, and 30 for the load")
    add("--model-directory", type=Path, default=Path("build/gpu-check"))
    add("--output-directory", type=Path, help="for results and logs; default: the model directory")
    add(
        "--jobs",
        type=int,
        default=max(1, count_usable_cores() // 2),
        help="concurrent untimed jobs",
    )
    add("--timeout", type=float, default=540, help="seconds for the whole run")
    add("--job-timeout", type=float, default=180, help="seconds for each job except throughput")
    add("--startup-timeout", type=float, default=load.startup_timeout, help="for a timed server")
    add(
        "--server",
        action="append",
        dest="servers",
        help="peakbox, fastapi, mosec, or PEER:PROCESSES:WORKERS:nhwc|nchw; default: all three",
    )
    add(
        "--serve-flags",
        action="append",
        default=[],
        help="time one more Peakbox server, as in --serve-flags='--workers 12'",
    )
    add("--connections", type=int, default=load.connection_count, dest="connection_count")
    add("--warmup-seconds", type=int, default=load.warmup_seconds)
    add("--load-seconds", type=int, default=load.load_seconds)
    add("--latency-seconds", type=int, default=load.latency_seconds)
    add("--graph-seconds", type=float, default=load.graph_seconds)

    options = parser.parse_args()
    options.stage = options.stage or DEFAULT_STAGES
    options.servers = tuple(options.servers or load.servers)
    options.serve_flags = tuple(options.serve_flags)
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    for name in options.servers:
        if name not in load.servers and not PEER_PATTERN.fullmatch(name):
            parser.error(f"--server {name} is not a name or PEER:PROCESSES:WORKERS:nhwc|nchw")
    if options.max_batch < 3:
        parser.error("--max-batch must be at least 3")
    return options


def create_setup(options: argparse.Namespace) -> Setup:
    return Setup(
        options.model_directory.resolve(),
        options.device,
        options.max_batch,
        options.photos,
        options.output_directory and options.output_directory.resolve(),
        LoadSettings(
            **{field.name: getattr(options, field.name) for field in fields(LoadSettings)}
        ),
    )


def select_jobs(options: argparse.Namespace) -> tuple[list[Job], list[Job], list[Job]]:
    """Return the preparation jobs, the correctness jobs and the timed jobs."""
    stages, models = options.stage, options.models or MODELS
    checking = [("train", "centernet_small")] if "train" in stages else []
    checking += [
        (stage, model)
        for stage, stage_models in CORRECTNESS_STAGES.items()
        for model in stage_models
        if stage in stages and model in models
    ]
    timed = [
        (stage, model)
        for stage in TIMED_STAGES
        for model in options.timed_model or TIMED_MODELS[:1]
        if stage in stages
    ]
    required = {model for _, model in checking + timed} or set(models)
    if any(stage == "reload" for stage, _ in checking):
        required.update(RELOAD_MODELS)
    preparing = [("prepare", model) for model in MODELS if model in required]
    return preparing if "prepare" in stages else [], checking, timed
