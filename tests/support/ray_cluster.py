"""Runs a job on two Ray nodes, killing a worker and then the driver. Needs a network namespace.

Usage: python -m tests.support.ray_cluster BLOCKED_IMAGE DETECT_ARGUMENT...
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.ray_cluster import run_ray_cluster
from tests.support.server import PEAKBOX, wait_until


def find_readers(fifo):
    """Return the descendants of this process that have `fifo` open."""
    time.sleep(0.5)  # the scan is costly, and its callers poll
    readers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            if fifo in [link.readlink() for link in Path(f"/proc/{process.pid}/fd").iterdir()]:
                readers.append(process)
    return readers


def main(image_name, *arguments):
    fifo = Path(image_name).resolve()
    data = fifo.read_bytes()
    fifo.unlink()
    os.mkfifo(fifo)
    descriptor = os.open(fifo, os.O_RDWR)  # a reader's open succeeds, and its read blocks
    with run_ray_cluster(node_count=2, cpus_per_node=1) as address:
        command = [*PEAKBOX, "detect", image_name, *arguments, "--ray", address]
        with subprocess.Popen(command) as driver:
            try:
                wait_until(lambda: driver.poll() is not None or find_readers(fifo), 900)
                (worker,) = find_readers(fifo)
                worker.kill()
                wait_until(lambda: set(find_readers(fifo)) - {worker}, 900)  # Ray's retry
                wait_until(lambda: list(Path("results").glob("part-*")), 900)
                subprocess.run(command)  # is rejected
            finally:
                driver.kill()
        wait_until(lambda: not find_readers(fifo), 900)
        os.close(descriptor)
        fifo.unlink()
        fifo.write_bytes(data)
        for _ in range(2):
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
