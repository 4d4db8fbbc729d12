"""How close autotuning beside a busy process comes to the best configuration on an idle CPU."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.report import format_table
from peakbox.engine.autotune.search import measure_speedup
from peakbox.engine.cpu.autotune import CpuSearch, run_autotuning
from peakbox.engine.cpu.backends import get_backend_versions
from peakbox.engine.cpu.config import BASELINE, AutotuneTask, ExecutionConfig
from peakbox.store.locate import resolve_model_path
from peakbox.store.model_file import read_model_file

# It competes for the shared cache and the memory bandwidth, and ends with its parent's pipe.
_BUSY_SCRIPT = """
import select, sys, numpy
values = numpy.ones(50_000_000, "float32")
while not select.select([sys.stdin], [], [], 0)[0]:
    values += 1
"""


@contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _BUSY_SCRIPT], stdin=subprocess.PIPE):
        yield


def measure_idle_speedups(model: Path, task: AutotuneTask) -> dict[ExecutionConfig, float]:
    speedups = {BASELINE: 1.0}
    with tempfile.TemporaryDirectory() as directory:
        search = CpuSearch(model, task, Path(directory))
        for config in search.list_configs():
            if (candidate := search.open_candidate(config)) and search.matches_baseline(candidate):
                speedups[config] = measure_speedup(
                    search.best.run, candidate.run, time.process_time
                )
    return speedups


def select_config(model: Path, task: AutotuneTask) -> ExecutionConfig:
    with tempfile.TemporaryDirectory() as directory:
        return run_autotuning(model, Path(directory), task).config


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file, or the name of a pulled or shipped model")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--no-bf16", dest="bf16", action="store_false")
    options = parser.parse_args(arguments)

    file = read_model_file(resolve_model_path(options.model)).list_variants()[0]
    task = AutotuneTask(
        revision=file.revision,
        spec=file.card.input,
        name="graph",
        backends=tuple(get_backend_versions()),
        bf16=options.bf16 and file.card.allows_bf16,
    )
    speedups = measure_idle_speedups(file.path, task)
    with run_busy_process():
        counts = Counter(select_config(file.path, task) for _ in range(options.repeats))
    best = max(speedups.values())
    rows = [
        [str(config), f"{speedup:.2f}", f"{1 - speedup / best:.1%}", str(counts[config])]
        for config, speedup in speedups.items()
    ]
    print(format_table(["Configuration", "Idle speedup", "Below the best", "Selected"], rows))


if __name__ == "__main__":
    main()
