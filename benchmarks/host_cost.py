"""The host's CPU time for each image on the CUDA path, through `peakbox serve --workers`.

It needs no GPU: the CUDA provider runs over the tests' mock of NVIDIA's libraries, with a sleep in
place of each graph replay so that batches fill. No kernel runs, so every response has no boxes.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import servers
from benchmarks.gpu_check.setup import Setup, decode_and_preprocess
from benchmarks.gpu_check.workload import list_image_paths
from benchmarks.load import RequestImage, run_load
from benchmarks.report import format_number, format_table
from benchmarks.usage import UsageMeter
from peakbox.card import DEFAULT_MIN_SCORE
from peakbox.store.model_file import read_model_file
from peakbox.system.tuning import tune_process

_REPOSITORY = Path(__file__).resolve().parents[1]
_MODEL = "centernet_res_18"
_MAX_BATCH = 16


@dataclass(frozen=True)
class HostCost:
    engine_ms: float
    worker_ms: float
    mean_batch_size: float


def get_model_path(model_directory: Path) -> Path:
    """Return the path of the GPU check's export, creating it if it is missing."""
    setup = Setup(model_directory.resolve(), "cpu", _MAX_BATCH)
    try:
        return setup.get_model_path(_MODEL, "fp32")
    except FileNotFoundError:
        from benchmarks.gpu_check.prepare import prepare_model  # this imports torch

        model_directory.mkdir(parents=True, exist_ok=True)
        prepare_model(_MODEL, setup)
        return setup.get_model_path(_MODEL, "fp32")


def create_launch(
    checkout: Path, model_path: Path, mock: Any, options: argparse.Namespace
) -> servers.LaunchConfig:
    flags = ["--device", "cuda", "--workers", str(options.workers), "--no-rewrite"]
    launch = servers.create_peakbox_launch(model_path, DEFAULT_MIN_SCORE, flags)
    env = mock.build_env(os.devnull)
    env["PYTHONPATH"] = f"{checkout.resolve() / 'service'}:{env['PYTHONPATH']}"
    env |= {"CUDA_VISIBLE_DEVICES": "0", "MOCK_CUDA_REPLAY_MS": str(options.replay_ms)}
    return replace(launch, command=[*mock.python, *launch.command[1:]], env=env)


def measure_server(
    server: servers.RunningServer,
    images: Sequence[RequestImage],
    client_count: int,
    request_count: int,
) -> HostCost:
    meter = UsageMeter(server)
    run_load(server.endpoint, images, client_count, request_count)
    seconds = meter.get_cpu_seconds_by_role()
    engine_ms, worker_ms = (
        sum(seconds[role]) * 1000 / request_count for role in ("engine", "worker")
    )
    return HostCost(engine_ms, worker_ms, meter.fetch_mean_batch_size() or 0)


def measure_decoding_ms(
    model_path: Path, images: Sequence[RequestImage], image_count: int
) -> float:
    card = read_model_file(model_path).card
    start = time.process_time()
    for index in range(image_count):
        decode_and_preprocess(images[index % len(images)].data, card)
    return (time.process_time() - start) * 1000 / image_count


def format_costs(costs: dict[Path, list[HostCost]], decoding_ms: float) -> str:
    rows = []
    for checkout, rounds in costs.items():
        worker_ms = median(cost.worker_ms for cost in rounds)
        values = [
            median(cost.engine_ms for cost in rounds),
            worker_ms,
            decoding_ms,
            worker_ms / decoding_ms,
            median(cost.mean_batch_size for cost in rounds),
        ]
        rows.append([str(checkout), *map(format_number, values)])
    header = ["Checkout", "Engine, ms", "Workers, ms", "Decoding and resizing, ms"]
    return format_table([*header, "Workers / decoding", "Mean batch size"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkout", nargs="?", type=Path, help="another checkout, to measure beside this one")
    add("--model", type=Path, help=f"a model file; default: {_MODEL}, with random weights")
    add("--model-directory", type=Path, default=Path("build/gpu-check"))
    add("--workers", type=int, default=2, help="at least 2, so that the engine is a process")
    add("--clients", type=int, default=192)
    add("--requests", type=int, default=1500, help="in each round")
    add("--rounds", type=int, default=3)
    add("--replay-ms", type=int, default=100, help="raise it if the mean batch size is low")
    options = parser.parse_args(arguments)
    if options.workers < 2 or options.replay_ms < 1:
        parser.error("--workers must be at least 2, and --replay-ms at least 1")
    if options.checkout and not (options.checkout / "service/peakbox").is_dir():
        parser.error(f"{options.checkout} has no service/peakbox directory")

    model_path = options.model or get_model_path(options.model_directory)
    images = list(map(RequestImage.read, list_image_paths()))
    checkouts = [_REPOSITORY, *filter(None, [options.checkout])]
    costs: dict[Path, list[HostCost]] = {checkout: [] for checkout in checkouts}
    decoding_ms = []
    tune_process()  # as a worker does
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:
        # Not a static import, since tests are untyped.
        mock = import_module("tests.support.mock_cuda").build_mock_cuda(Path(directory))
        started = {}
        for checkout in checkouts:
            launch = create_launch(checkout, model_path, mock, options)
            started[checkout] = cleanup.enter_context(servers.run_server(launch, images[0]))
            run_load(launch.endpoint, images, options.clients, 2 * options.clients)  # warm-up
        for _ in range(options.rounds):  # alternating, so that drift affects both checkouts
            for checkout, server in started.items():
                cost = measure_server(server, images, options.clients, options.requests)
                costs[checkout].append(cost)
            decoding_ms.append(measure_decoding_ms(model_path, images, options.requests))
    print(f"CPU time for each image, as the median of {options.rounds} rounds:\n")
    print(format_costs(costs, median(decoding_ms)))


if __name__ == "__main__":
    main()
