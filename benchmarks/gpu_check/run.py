"""The stage runner. Each job has its own process, which isolates crashes and hangs."""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import psutil

from benchmarks import gpu_check
from benchmarks.gpu_check.options import Job, create_setup, parse_options, select_jobs
from benchmarks.gpu_check.results import RESULTS_NAME, Row, append_row, format_summary, read_rows
from benchmarks.gpu_check.setup import Setup, SkipCheckError
from peakbox.engine.devices import select_device
from peakbox.errors import PeakboxError

_COUNTED_STAGES = ("prepare", "engine", "http")


def run_checks(stage: str, model: str, setup: Setup) -> None:
    with setup.get_log_path(stage, model).open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    for name, check in import_module(f"{gpu_check.__name__}.{stage}").list_checks(model, setup):
        start = time.monotonic()
        try:
            verdict, detail = "passed", check()
        except SkipCheckError as reason:
            verdict, detail = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            verdict, detail = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())
        row = Row(stage, model, name, verdict, detail, round(time.monotonic() - start, 1))
        append_row(setup.get_output_path(RESULTS_NAME), row)


def run_job(job: Job, setup: Setup, timeout: float) -> None:
    start = time.monotonic()
    failure = _run_in_process(job, setup, timeout) if timeout > 0 else "not started by --timeout"
    if failure:
        row = Row(*job, "", "FAILED", failure, round(time.monotonic() - start, 1))
        append_row(setup.get_output_path(RESULTS_NAME), row)


def _run_in_process(job: Job, setup: Setup, timeout: float) -> str | None:
    """Run `job`, and return the cause if its process crashes or times out."""
    process = multiprocessing.get_context("spawn").Process(target=run_checks, args=(*job, setup))
    process.start()
    process.join(timeout)
    if process.is_alive():
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.kill()
        process.join()
        return f"not finished in {timeout:.0f} s"
    return f"its process ended with {process.exitcode}" if process.exitcode else None


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + options.timeout
    preparing, checking, timed = select_jobs(options)
    if checking or timed:
        try:
            select_device(options.device)
        except PeakboxError as error:
            sys.exit(str(error))

    setup = create_setup(options)
    for directory in (setup.model_directory, setup.get_output_path("logs")):
        directory.mkdir(parents=True, exist_ok=True)
    results_path = setup.get_output_path(RESULTS_NAME)
    results_path.touch()
    earlier_row_count = len(results_path.read_text().splitlines())

    def run_before_deadline(job: Job) -> None:
        timeout = deadline - time.monotonic()
        # The throughput stage has a timeout for each of its servers instead.
        run_job(
            job, setup, timeout if job[0] == "throughput" else min(timeout, options.job_timeout)
        )

    # Exports need no GPU memory, so more of them can run concurrently.
    export_concurrency = options.jobs * 2 if options.jobs > 1 else 1
    for jobs, concurrency in (
        (preparing, export_concurrency),
        (checking, options.jobs),
        (timed, 1),
    ):
        with ThreadPoolExecutor(concurrency) as executor:
            list(executor.map(run_before_deadline, jobs))

    rows = read_rows(results_path, earlier_row_count)
    print(f"\n{format_summary(rows, _COUNTED_STAGES)}", flush=True)
    verdicts = {row.verdict for row in rows}
    if "FAILED" in verdicts or "passed" not in verdicts:
        logs = setup.get_output_path("logs")
        sys.exit(
            f"The check has failed. See {logs}." if "FAILED" in verdicts else "Nothing was checked."
        )
