"""Throughput of jobs on tar shards, a bucket and Ray against local files, and their peak memory.

A throughput excludes startup: it spans the results after the first tenth, as they are written.
"""

import argparse
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from PIL import Image

from benchmarks import object_store
from benchmarks.bucket_servers import CachingProxy, SyntheticBucket, run_slow_server
from benchmarks.jobs import MIN_SCORE, MODEL
from benchmarks.ray_cluster import run_ray_cluster
from peakbox.files import find_images
from peakbox.system.cores import count_usable_cores

SHARD_COUNT = 4
BUCKET_URL = f"s3://{object_store.BUCKET}"
BASELINE_SCRIPT = Path(__file__).parent / "peers/boto3_job.py"


def create_inputs(image_paths: Sequence[Path], count: int, directory: Path) -> list[Path]:
    """Write `count` symlinks under photos/, and the same images as shards."""
    files = []
    for index, path in enumerate(islice(cycle(image_paths), count)):
        files.append(directory / f"photos/{index:07}{path.suffix}")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        files[-1].symlink_to(path.resolve())
    for shard in range(SHARD_COUNT):
        with tarfile.open(directory / f"{shard}.tar", "w", dereference=True) as archive:
            for file in files[shard::SHARD_COUNT]:
                archive.add(file, file.name)
    return files


def upload_files(endpoint: str, files: Sequence[Path], directory: Path) -> None:
    client = object_store.create_client(endpoint)

    def upload_file(file: Path) -> None:
        key = file.relative_to(directory).as_posix()
        client.put_object(Bucket=object_store.BUCKET, Key=key, Body=file.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload_file, files))


def build_command(model: Path, source: str) -> list[str]:
    options = [f"--min-score={MIN_SCORE}", f"--model={model}"]
    return [sys.executable, "-m", "peakbox", "detect", source, *options]


def measure_job(command: Sequence[str], directory: Path, count: int) -> float:
    """Return the images per second of a command that prints a line per image."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=log)
        assert process.stdout is not None
        times = [time.perf_counter() for line in process.stdout if b'"error"' not in line]
        if process.wait() or len(times) != count:
            log.seek(0)
            raise RuntimeError(f"{len(times)} of {count} results. {log.read()}")
    return (count - 1 - count // 10) / (times[-1] - times[count // 10])


def measure_ray_job(command: Sequence[str], directory: Path) -> float:
    """Return the images per second after each actor's first part, from the parts' mtimes."""
    import pyarrow.parquet

    core_count = count_usable_cores()
    with tempfile.TemporaryDirectory() as output:
        with run_ray_cluster(node_count=1, cpus_per_node=core_count) as address:
            subprocess.run([*command, "--ray", address, "-o", output], cwd=directory, check=True)
        parts = sorted((path.stat().st_mtime, path) for path in Path(output).iterdir())
        footers = (pyarrow.parquet.read_schema(path).metadata[b"peakbox"] for _, path in parts)
        counts = [len(json.loads(footer)["sources"]) for footer in footers]
    start_time = statistics.mean(mtime for mtime, _ in parts[:core_count])
    end_time = statistics.mean(mtime for mtime, _ in parts[-core_count:])
    return sum(counts[core_count:]) / (end_time - start_time)


def measure_peak_megabytes(command: Sequence[str], directory: Path) -> float:
    """Poll VmHWM, since a child inherits ru_maxrss from this process."""
    process, kilobytes = subprocess.Popen(command, cwd=directory), 0
    while process.poll() is None:
        if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            kilobytes = int(match[1])
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return kilobytes / 1000


def print_throughputs(jobs: Mapping[str, Callable[[], float]], round_count: int) -> None:
    """Run the jobs in turn, and compare each with the first one in the same round."""
    rounds = [[measure() for measure in jobs.values()] for _ in range(round_count)]
    print("| Input | Images per second | Of local files | Range |\n" + "| --- " * 4 + "|")
    for index, name in enumerate(jobs):
        rate = statistics.median(rates[index] for rates in rounds)
        ratios = [rates[index] / rates[0] for rates in rounds]
        ratio_range = f"{min(ratios):.0%} to {max(ratios):.0%}"
        print(f"| {name} | {rate:.0f} | {statistics.median(ratios):.0%} | {ratio_range} |")


def build_bucket_commands(model: Path) -> dict[str, list[str]]:
    script = [sys.executable, str(BASELINE_SCRIPT), str(model), object_store.BUCKET, "photos/"]
    return {
        "Local files": build_command(model, "photos"),
        "Local tar shards": build_command(model, "*.tar"),
        "Tar shards in the bucket": build_command(model, f"{BUCKET_URL}/*.tar"),
        "Objects": build_command(model, f"{BUCKET_URL}/photos"),
        "Objects, boto3 script": script,
    }


def benchmark_bucket(model: Path, files: Sequence[Path], directory: Path, round_count: int) -> None:
    jobs = {
        name: partial(measure_job, command, directory, len(files))
        for name, command in build_bucket_commands(model).items()
    }
    (directory / "store").mkdir()
    with (
        object_store.run_object_store(directory / "store") as endpoint,
        run_slow_server(CachingProxy(endpoint)) as proxy_endpoint,
    ):
        upload_files(endpoint, [*files, *directory.glob("*.tar")], directory)
        os.environ.update(object_store.build_environment(proxy_endpoint))
        for measure in jobs.values():  # fill the proxy's cache, and autotune the model
            measure()
        print_throughputs(jobs, round_count)


def benchmark_ray(model: Path, count: int, directory: Path, round_count: int) -> None:
    command = build_command(model, "photos")
    jobs = {
        "Local files": partial(measure_job, command, directory, count),
        "Local files, on Ray": partial(measure_ray_job, command, directory),
    }
    print_throughputs(jobs, round_count)


def benchmark_scaling(model: Path, image_path: Path, count: int, directory: Path) -> None:
    """Print the time to the first of a million results, and the memory at two sizes of a job."""
    with Image.open(image_path) as image:
        image.resize((64, 48)).convert("RGB").save(thumbnail := io.BytesIO(), "JPEG")
    with run_slow_server(SyntheticBucket(thumbnail.getvalue())) as endpoint:
        os.environ.update(object_store.build_environment(endpoint))
        start_time, command = time.perf_counter(), build_command(model, f"{BUCKET_URL}/1000000")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            assert b'"detections"' in process.stdout.readline()
            print(f"First of a million results: {time.perf_counter() - start_time:.1f} s")
            process.kill()
        for size in (count, 10 * count):
            command = [*build_command(model, f"{BUCKET_URL}/{size}"), "-o", f"{size}.parquet"]
            print(f"{size:,} objects: {measure_peak_megabytes(command, directory):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--count", type=int, default=2000, help="number of images")
    parser.add_argument("--rounds", type=int, default=3)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--ray", action="store_true", help="measure Ray; needs `unshare --net`")
    modes.add_argument("--scaling", action="store_true", help="measure memory and the first result")
    arguments = parser.parse_args()
    model, image_paths = arguments.model.resolve(), find_images([arguments.images])

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.scaling:
            benchmark_scaling(model, image_paths[0], arguments.count, directory)
            return
        files = create_inputs(image_paths, arguments.count, directory)
        if arguments.ray:
            benchmark_ray(model, len(files), directory, arguments.rounds)
        else:
            benchmark_bucket(model, files, directory, arguments.rounds)


if __name__ == "__main__":
    main()
