"""The servers that the throughput stage compares, and how each is started."""

import re
import shlex
from importlib.util import find_spec

from benchmarks import servers
from benchmarks.gpu_check.setup import LoadSettings, Setup, SkipCheckError
from peakbox.engine.buffered import list_batch_sizes
from peakbox.system.cores import count_usable_cores

# NAME:PROCESSES:WORKERS:LAYOUT. Each of the processes has its own sessions. The workers are each
# FastAPI process's threads, or mosec's decoding processes.
PEER_PATTERN = re.compile(r"(fastapi|mosec):([1-9]\d*):([1-9]\d*):(nhwc|nchw)")


def list_servers(load: LoadSettings) -> list[str]:
    """List server names, Peakbox's first. A bare peer name expands to a parameter sweep."""
    half, quarter = (max(1, count_usable_cores() // divisor) for divisor in (2, 4))
    sweeps = {
        "fastapi": [f"{half}:2:nhwc", f"{quarter}:4:nhwc", f"{half}:2:nchw"],
        "mosec": [f"{quarter}:{half}:nhwc", f"2:{half}:nhwc", f"{quarter}:{half}:nchw"],
    }
    names = [name for name in load.servers if name == "peakbox"]
    names += [f"peakbox {flags}" for flags in load.serve_flags]
    for name in load.servers:
        names += [f"{name}:{settings}" for settings in sweeps[name]] if name in sweeps else [name]
    return list(dict.fromkeys(names))


def create_launch(name: str, model: str, min_score: float, setup: Setup) -> servers.LaunchConfig:
    if name.startswith("peakbox"):
        # On a GPU every setting is the default. `--device cuda` only forbids running on the CPU.
        options = setup.get_server_options() if setup.device == "cpu" else ["--device", "cuda"]
        flags = shlex.split(name)[1:]
        return servers.create_peakbox_launch(
            setup.get_model_path(model, "default"), min_score, [*options, *flags]
        )

    server, process_count, worker_count, layout = name.split(":")
    if find_spec(server) is None:
        raise SkipCheckError(f"the {server} package is not installed")
    settings = {
        # Peakbox's graph, with uint8 input and sparse heads, is faster than a baseline export.
        "model": str(setup.get_model_path(model, "fp16")),
        "uint8_input": True,
        "card": setup.read_card(model).model_dump(),
        "min_score": min_score,
        "reduction": 1,
        "process_count": int(process_count),
        "workers": int(worker_count),
        "threads": 1,
        "batch_sizes": list_batch_sizes(setup.max_batch),
        "provider": f"{setup.device.upper()}ExecutionProvider",
    }
    if setup.device == "cuda":
        settings["provider_options"] = {"prefer_nhwc": int(layout == "nhwc")}
    return servers.create_peer_launch(server, settings, None)
