"""Throughput of one model through each interface, on images that were not used for tuning."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import httpx

from benchmarks import servers
from benchmarks.cases import CASES, export_model_files
from benchmarks.data import DATA_DIRECTORY
from benchmarks.load import RequestImage
from benchmarks.report import format_number, format_table
from peakbox import Client, Detector
from peakbox.files import find_images

IMAGES_PER_REQUEST = 50


def create_interfaces(
    model: Path, detector: Detector, url: str
) -> dict[str, Callable[[list[Path]], object]]:
    def post_batches(files: list[Path]) -> None:
        for start in range(0, len(files), IMAGES_PER_REQUEST):
            form = [
                ("images", file.read_bytes()) for file in files[start : start + IMAGES_PER_REQUEST]
            ]
            httpx.post(f"{url}/v1/detect/batch", files=form, timeout=600).raise_for_status()

    def run_detect_command(files: list[Path], *target: str | Path) -> None:
        arguments = [sys.executable, "-m", "peakbox", "detect", *target, *files]
        subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)

    return {
        "`Detector.detect`, one at a time": lambda files: list(map(detector.detect, files)),
        "`Detector.detect_many`": lambda files: list(detector.detect_many(files)),
        "`Client.detect_many`": lambda files: list(Client(url).detect_many(files)),
        f"`/v1/detect/batch`, {IMAGES_PER_REQUEST} a request": post_batches,
        "`peakbox detect --url`, with its start": lambda files: run_detect_command(
            files, "--url", url
        ),
        "`peakbox detect --model`, with its start": lambda files: run_detect_command(
            files, "--model", model
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="yolo-fastest", choices=CASES)
    parser.add_argument("--output-directory", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    model, _ = export_model_files(CASES[options.case], options.output_directory)
    small = find_images([DATA_DIRECTORY / "bccd"])
    large = [
        DATA_DIRECTORY / f"images/formats/reference/{name}.jpg"
        for name in ("african_elephants", "domestic_dog")
    ]
    sets = {
        f"{count} {label}": list(islice(cycle(files), count))
        for label, files, count in (
            ("small", small, 50),
            ("small", small, 500),
            ("large", large, 100),
        )
    }

    rows = []
    with (
        Detector(model) as detector,
        servers.run_server(
            servers.create_peakbox_launch(model, 0.3), RequestImage.read(small[0])
        ) as server,
    ):
        url = f"http://127.0.0.1:{server.endpoint.port}"
        for name, run in create_interfaces(model, detector, url).items():
            rows.append([name])
            for files in sets.values():
                start = time.perf_counter()
                run(files)
                rows[-1].append(format_number(len(files) / (time.perf_counter() - start)))
    print(format_table(["Images/s", *sets], rows))


if __name__ == "__main__":
    main()
