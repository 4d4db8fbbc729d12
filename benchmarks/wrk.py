"""A closed-loop load from wrk, which can send thousands of images per second."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import Endpoint

_MAX_THREADS = 4
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class WrkResult:
    valid_count: int  # responses with status 200 and a list of detections
    error_count: int  # other responses, socket errors and timeouts
    seconds: float
    p50_ms: float
    p99_ms: float

    @property
    def throughput(self) -> float:
        return self.valid_count / self.seconds


def run_wrk(
    endpoint: Endpoint, image_paths: Sequence[Path], connection_count: int, seconds: int
) -> WrkResult:
    # wrk rounds the connections down to a multiple of its threads.
    thread_count = max(n for n in range(1, _MAX_THREADS + 1) if connection_count % n == 0)
    command = [
        *("wrk", f"-t{thread_count}", f"-c{connection_count}", f"-d{seconds}s"),
        *("--timeout", f"{_TIMEOUT_SECONDS}s", "-s", str(Path(__file__).with_suffix(".lua"))),
        f"http://127.0.0.1:{endpoint.port}{endpoint.path}",
    ]
    completed = subprocess.run(
        command,
        env=os.environ | {"IMAGE_PATHS": "\n".join(map(str, image_paths))},
        capture_output=True,
        text=True,
        timeout=seconds + _TIMEOUT_SECONDS,
        check=False,
    )
    if completed.returncode:
        output = completed.stdout + completed.stderr
        raise RuntimeError(f"wrk exited with status {completed.returncode}: {output}")
    return WrkResult(**json.loads(completed.stdout.splitlines()[-1]))
