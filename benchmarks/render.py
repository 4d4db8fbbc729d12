"""`/v1/render` beside FastAPI with ONNX Runtime and supervision's annotators.

Both run the same model file, and return a full-size JPEG of quality 90.
"""

import argparse
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.data import DATA_DIRECTORY
from benchmarks.load import Endpoint, RequestImage
from benchmarks.report import format_number, format_table
from peakbox import Detector
from peakbox.files import find_images
from peakbox.store.locate import resolve_model_path
from peakbox.system.cores import count_usable_cores

_STAGES = ("decode", "infer", "nms", "render")


def render_images(endpoint: Endpoint, images: list[RequestImage], clients: int) -> Counter[str]:
    """Send each image once. Return the totals of `boxes`, and of each stage's milliseconds."""

    def run_client(index: int) -> Counter[str]:
        totals = Counter[str]()
        with closing(endpoint.connect()) as connection:
            for image in images[index::clients]:
                connection.request("POST", endpoint.path, image.data)
                response = connection.getresponse()
                if not response.read().startswith(b"\xff\xd8"):
                    raise ConnectionError(f"{endpoint.path} returned {response.status}, no JPEG.")
                timings = re.findall(r"(\w+);dur=([\d.]+)", response.getheader("Server-Timing", ""))
                totals.update({stage: float(ms) for stage, ms in timings})
                totals["boxes"] += int(response.headers["X-Detection-Count"])
        return totals

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(run_client, range(clients)), Counter())


def measure_style(
    server: servers.RunningServer, style: str, images: list[RequestImage], clients: int
) -> list[float]:
    endpoint = replace(server.endpoint, path=f"/v1/render?style={style}")
    start_time, initial_cpu_seconds = time.perf_counter(), server.get_cpu_seconds()
    totals = render_images(endpoint, images, clients)
    throughput = len(images) / (time.perf_counter() - start_time)
    cpu_ms = (server.get_cpu_seconds() - initial_cpu_seconds) / len(images) * 1000
    return [throughput, cpu_ms, *(totals[name] / len(images) for name in ("boxes", *_STAGES))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cells-centernet")
    parser.add_argument("--images", type=Path, default=DATA_DIRECTORY / "bccd/JPEGImages")
    parser.add_argument("--requests", type=int, default=100, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    files = [RequestImage.read(path) for path in find_images([options.images])[:50]]
    images = [files[index % len(files)] for index in range(options.requests)]
    model = resolve_model_path(options.model)
    with Detector(model, device="cpu") as detector:  # autotunes, so that the server need not
        card = detector.card
    peer_settings = {
        "model": str(model),
        "card": card.model_dump(),
        "min_score": card.min_score,
        "uint8_input": True,
        "provider": "CPUExecutionProvider",
        "workers": count_usable_cores(),
        "threads": 1,
    }
    launches = {
        "Peakbox": servers.create_peakbox_launch(model, card.min_score, ["--device", "cpu"]),
        "FastAPI and supervision": servers.create_supervision_launch(peer_settings),
    }
    with ExitStack() as cleanup:
        measurements = {}
        for name, launch in launches.items():
            server = cleanup.enter_context(servers.run_server(launch, images[0]))
            for style in ("boxes", "blur"):
                measurements[name, style] = partial(measure_style, server, style)
                measure_style(server, style, images[:20], options.clients)  # warm-up
        # Alternating, so that the CPU's drift affects every row.
        rounds = [
            [measure(images, options.clients) for measure in measurements.values()]
            for _ in range(options.rounds)
        ]
    rows = [
        [*key, *(format_number(value) if value else "" for value in values)]
        for key, values in zip(measurements, np.median(rounds, axis=0), strict=True)
    ]
    headers = ["Server", "Style", "Images/s", "CPU ms per image", "Boxes per image"]
    print(format_table([*headers, *(f"{stage}, ms" for stage in _STAGES)], rows))


if __name__ == "__main__":
    main()
