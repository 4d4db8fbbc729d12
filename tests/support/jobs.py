"""Test images with known boxes, and helpers that run, pause and inspect jobs."""

import csv
import io
import json
import os
import subprocess
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

import numpy as np

from peakbox.cli import main
from tests.support.blobs import build_indexed_scene
from tests.support.server import PEAKBOX, wait_until


def save_images(directory, names):
    """Save a distinct synthetic image under each name, and return its red box by name."""
    boxes = {}
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        data, boxes[name] = build_indexed_scene(index)
        (directory / name).write_bytes(data)
    return boxes


def make_image_names(count):
    return [f"photos/{index:03}.png" for index in range(count)]


def run_cli_in_process(directory, *arguments):
    """Run the CLI in this process, which avoids the import time of a subprocess."""
    out, err, status = io.StringIO(), io.StringIO(), None
    with (
        chdir(directory),
        redirect_stdout(out),
        redirect_stderr(err),
        patch("sys.argv", ["peakbox", *map(str, arguments)]),
        patch("signal.signal"),
        patch.dict(os.environ),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def run_detect(server, directory, *arguments):
    return run_cli_in_process(directory, "detect", *arguments, "--url", server.url)


def read_records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def parse_stdout_records(completed):
    return [json.loads(line) for line in completed.stdout.splitlines()]


def read_csv_rows(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def read_complete_records(file):
    """Return the complete records in the journal of a running job."""
    try:
        lines = file.read_text().split("\n")[:-1]
    except FileNotFoundError:  # a restarting job deletes its empty journal
        return []
    return [json.loads(line) for line in lines]


def assert_one_record_per_image(records, boxes):
    assert sorted(record["file"] for record in records) == sorted(boxes)
    actual = {record["file"]: record["detections"][0]["box"] for record in records}
    np.testing.assert_array_equal([actual[name] for name in boxes], list(boxes.values()))


@contextmanager
def start_job(directory, *arguments):
    command = [*PEAKBOX, "detect", *map(str, arguments)]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()


def stop_job(job, expected_status=0):
    job.terminate()
    stderr = job.communicate(timeout=120)[1]
    assert job.returncode == expected_status, stderr
    return stderr


@contextmanager
def start_blocked_job(directory, name, journal, *arguments):
    """Start a job that writes some results, then blocks on the image `name` until unblocked.

    The image is replaced by a FIFO, and must be an explicit argument: directory scans skip FIFOs.
    """
    image_path = directory / name
    data = image_path.read_bytes()
    image_path.unlink()
    os.mkfifo(image_path)
    pipes = []

    def is_being_read():
        with suppress(OSError):  # ENXIO while the FIFO has no reader
            pipes.append(os.open(image_path, os.O_WRONLY | os.O_NONBLOCK))
        return pipes

    def unblock():
        pipe.write(data)
        pipe.close()

    with start_job(directory, *arguments, "--concurrency", 16) as job:  # prefetches 32 images
        wait_until(is_being_read, 120)
        with os.fdopen(pipes[0], "wb") as pipe:
            image_path.unlink()
            image_path.write_bytes(data)
            wait_until(lambda: (directory / journal).stat().st_size, 120)
            yield job, unblock
            job.kill()  # before the FIFO closes, which would read as an empty image
            job.wait()
