"""CPU time per request or stream frame on the event loop, which limits a process's throughput."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from websockets.sync.client import connect

from benchmarks import servers
from benchmarks.data import COCO_IMAGE_DIRECTORY
from benchmarks.load import Endpoint, RequestImage, run_load
from benchmarks.report import format_number, format_table
from peakbox.files import find_images
from peakbox.results import Result
from peakbox.store.locate import resolve_model_path


def read_event_loop_seconds(server: servers.RunningServer) -> float:
    """Return the CPU time of the main thread, which runs the event loop."""
    pid = server.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def run_streams(endpoint: Endpoint, images: list[RequestImage], clients: int, frames: int) -> None:
    """Like `run_load`, with a WebSocket for each client."""
    url = f"ws://127.0.0.1:{endpoint.port}{endpoint.path.replace('/detect', '/stream')}"

    def run_client(client_index: int) -> None:
        with connect(url, proxy=None) as stream:
            for index in range(client_index, frames, clients):
                stream.send(images[index % len(images)].data)
                Result.model_validate_json(stream.recv())

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(run_client, range(clients)))


def measure_request_cost(
    server: servers.RunningServer, send_requests: Callable[[int], object], requests: int
) -> list[float]:
    initial_loop_seconds = read_event_loop_seconds(server)
    initial_total_seconds = server.get_cpu_seconds()
    send_requests(requests)
    elapsed = [
        read_event_loop_seconds(server) - initial_loop_seconds,
        server.get_cpu_seconds() - initial_total_seconds,
    ]
    return [seconds / requests * 1000 for seconds in elapsed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cells-centernet")
    parser.add_argument("--images", type=Path, default=COCO_IMAGE_DIRECTORY)
    parser.add_argument("--requests", type=int, default=96, help="in each round")
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--against", type=Path, help="A checkout of another version to run too.")
    options = parser.parse_args()
    images = [RequestImage.read(path) for path in find_images([options.images])[:50]]

    def create_launch() -> servers.LaunchConfig:
        return servers.create_peakbox_launch(
            resolve_model_path(options.model), 0.3, ["--workers", "1", "--no-rewrite"]
        )

    launches = {"This checkout": create_launch()}
    if options.against:
        directories = [str(options.against / name) for name in ("service", "models", "export")]
        env = {"PYTHONPATH": os.pathsep.join(directories)}
        launches[str(options.against)] = replace(create_launch(), env=env)
    with ExitStack() as cleanup:
        measurements = {}
        for name, launch in launches.items():
            senders: dict[str, Callable[..., object]] = {"/v1/detect": run_load}
            if name == "This checkout":
                senders["/v1/stream"] = run_streams
            server = cleanup.enter_context(servers.run_server(launch, images[0]))
            for route, send in senders.items():
                send_requests = partial(send, server.endpoint, images, options.clients)
                send_requests(min(50, options.requests))  # warm-up
                measurements[name, route] = partial(measure_request_cost, server, send_requests)
        # Short alternating rounds, so that the CPU's drift affects every row's mean alike.
        rounds = [
            [measure(options.requests) for measure in measurements.values()]
            for _ in range(options.rounds)
        ]
    rows = [
        [*key, *map(format_number, costs)]
        for key, costs in zip(measurements, np.mean(rounds, axis=0), strict=True)
    ]
    headers = ["Server", "Route", "Event loop CPU ms per image", "Total CPU ms per image"]
    print(format_table(headers, rows))


if __name__ == "__main__":
    main()
