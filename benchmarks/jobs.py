"""Throughput of `peakbox detect` against wrk, and the cost of resuming a very large job."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks import servers
from benchmarks.load import RequestImage
from peakbox.files import find_images

# The smallest available model, so that client overhead dominates.
MODEL = Path(__file__).parents[1] / "tests/stored/format-1.onnx"
MIN_SCORE = 0.3

# Cycles through prebuilt requests.
WRK_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for path in io.lines(arguments[1]) do
    local file = assert(io.open(path, "rb"))
    requests[#requests + 1] = wrk.format("POST", nil, nil, file:read("*a"))
    file:close()
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
"""


def measure_wrk_throughput(
    url: str, image_paths: Sequence[Path], seconds: int, directory: Path
) -> float:
    (directory / "post.lua").write_text(WRK_SCRIPT)
    (directory / "images.txt").write_text("".join(f"{image_path}\n" for image_path in image_paths))
    options = ["-t1", "-c16", f"-d{seconds}s", "--timeout=60s", "-s", "post.lua"]
    target = f"{url}/v1/detect?min_score={MIN_SCORE}"
    report = subprocess.check_output(
        ["wrk", *options, target, "--", "images.txt"], cwd=directory, text=True
    )
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(report)
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def run_detect(url: str, output: Path, list_path: Path) -> tuple[float, float]:
    """Return the command's seconds and peak memory in MB. Raise if any image fails."""
    command = [sys.executable, "-m", "peakbox", "detect", "-", "--url", url, "-o", str(output)]
    start = time.perf_counter()
    with list_path.open() as names, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, f"--min-score={MIN_SCORE}"], stdin=names, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def create_symlink_list(image_paths: Sequence[Path], count: int, directory: Path) -> Path:
    """Write a list of `count` distinct symlinks, since a job processes each path only once."""
    directory.mkdir()
    links = [
        directory / f"{n:07d}{image_path.suffix}"
        for n, image_path in enumerate(islice(cycle(image_paths), count))
    ]
    for link, image_path in zip(links, cycle(image_paths)):
        link.symlink_to(image_path)
    list_path = directory.with_suffix(".txt")
    list_path.write_text("".join(f"{link}\n" for link in links))
    return list_path


def compare_throughput(
    url: str, image_paths: Sequence[Path], seconds: int, rounds: int, directory: Path
) -> None:
    count = round(
        measure_wrk_throughput(url, image_paths, 1, directory) * seconds
    )  # which also warms the server
    list_path = create_symlink_list(image_paths, count, directory / "links")
    ratios = []
    for round_index in range(rounds):
        wrk_throughput = measure_wrk_throughput(url, image_paths, seconds, directory)
        detect_throughput = (
            count / run_detect(url, directory / f"round-{round_index}.jsonl", list_path)[0]
        )
        ratios.append(detect_throughput / wrk_throughput)
        print(f"wrk {wrk_throughput:.0f} and detect {detect_throughput:.0f} images/s, with startup")
    spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
    print(f"detect reaches {median(ratios):.0%} of wrk's throughput ({spread}) on {count:,} images")


def measure_resume(url: str, image_paths: Sequence[Path], entries: int, directory: Path) -> None:
    """Resume a job padded with synthetic records of seven boxes each, the COCO average.

    Their images need not exist: a job keeps the record of a missing file.
    """
    list_path = create_symlink_list(image_paths, 1, directory / "first")
    output = directory / "long.jsonl"
    run_detect(url, output, list_path)
    box = {"label": "person", "class_id": 0, "score": 0.912345, "box": [12.5, 34.25, 456.75, 378.5]}
    record = json.loads(output.read_text()) | {"detections": [box] * 7}
    signatures_path = Path(f"{output}.peakbox/stamps.jsonl")
    with (
        list_path.open("a") as names,
        output.open("a") as lines,
        signatures_path.open("a") as signatures,
    ):
        for index in range(entries - 1):
            name = f"{directory}/camera-{index // 5000:04d}/IMG_{index:08d}.jpg"
            names.write(name + "\n")
            lines.write(json.dumps(record | {"file": name}) + "\n")
            signatures.write("\n" + json.dumps([name, 150_000, time.time_ns()]))
        names.write(f"{image_paths[0]}\n")  # the only unprocessed input
    seconds, megabytes = run_detect(url, output, list_path)
    with output.open("rb") as written:
        if sum(1 for _ in written) != entries + 1:
            raise RuntimeError("The job did not add exactly one line.")
    size = output.stat().st_size / 1e6
    print(f"Resuming {entries:,} entries ({size:,.0f} MB): {seconds:.1f} s, {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="an image directory")
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--seconds", type=int, default=30, help="duration of each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the throughput comparison")
    parser.add_argument("--entries", type=int, default=2_000_000, help="0 skips the resume test")
    options = parser.parse_args()
    image_paths = find_images([options.images.resolve()])
    with (
        servers.run_server(
            servers.create_peakbox_launch(options.model, MIN_SCORE),
            RequestImage.read(image_paths[0]),
        ) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        url = f"http://127.0.0.1:{server.endpoint.port}"
        if options.rounds:
            compare_throughput(url, image_paths, options.seconds, options.rounds, Path(directory))
        if options.entries:
            measure_resume(url, image_paths, options.entries, Path(directory))


if __name__ == "__main__":
    main()
