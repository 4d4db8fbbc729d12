"""Throughput and single-client latency under wrk, for Peakbox and its peers, one at a time."""

import json
import re
import shutil
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import mean

from benchmarks import servers
from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.launches import create_launch, list_servers
from benchmarks.gpu_check.setup import Checks, Setup, SkipCheckError
from benchmarks.gpu_check.workload import MIN_AGREEMENT, Workload, create_workload
from benchmarks.load import Endpoint, RequestImage, run_load
from benchmarks.report import format_number
from benchmarks.usage import UsageMeter
from benchmarks.wrk import WrkResult, run_wrk

_MAX_ERROR_FRACTION = 0.01
_VERIFYING_CLIENT_COUNT = 10
_REQUEST_TIMEOUT_SECONDS = 20
_SAMPLING_INTERVAL_SECONDS = 0.5
_GPU_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader"]


@dataclass(frozen=True)
class Measurement:
    loaded: WrkResult
    single_client: WrkResult
    agreement: float
    usage: str

    def __str__(self) -> str:
        loaded, single = self.loaded, self.single_client
        return (
            f"{format_number(loaded.throughput)}/s, p99 {format_number(loaded.p99_ms)} ms; "
            f"1 client p50 {format_number(single.p50_ms)}, p99 {format_number(single.p99_ms)} ms; "
            f"{loaded.error_count + single.error_count} errors, agreement {self.agreement:.0%}; "
            f"{self.usage}"
        )

    def validate(self) -> None:
        if self.agreement < MIN_AGREEMENT:
            raise MismatchError(f"agreement is below {MIN_AGREEMENT:.0%}: {self}")
        for result in (self.loaded, self.single_client):
            if result.error_count >= _MAX_ERROR_FRACTION * result.valid_count:
                raise MismatchError(f"only {result.valid_count} responses are valid: {self}")


def list_checks(model: str, setup: Setup) -> Checks:
    get_workload = cache(partial(create_workload, model, setup))
    measurements: dict[str, Measurement] = {}

    def check_server(name: str) -> str:
        if not shutil.which("wrk"):
            raise SkipCheckError("wrk is not on the PATH")
        measurements[name] = measure_server(name, model, get_workload(), setup)
        return str(measurements[name])

    for name in list_servers(setup.load):
        yield name, partial(check_server, name)
    yield "comparison", partial(compare_servers, measurements)


def measure_server(name: str, model: str, workload: Workload, setup: Setup) -> Measurement:
    load, images = setup.load, list(map(RequestImage.read, workload.image_paths))
    launch = create_launch(name, model, workload.min_score, setup)
    launch = replace(
        launch, endpoint=replace(launch.endpoint, timeout_seconds=_REQUEST_TIMEOUT_SECONDS)
    )
    send_load = partial(run_wrk, launch.endpoint, workload.image_paths)
    log_path = setup.get_log_path("server", model, name)
    with (
        servers.run_server(launch, images[0], load.startup_timeout, log_path) as server,
        ThreadPoolExecutor(1) as executor,
    ):
        # wrk cannot pair responses with requests, so boxes are verified during its warm-up.
        warmup = executor.submit(send_load, load.connection_count, load.warmup_seconds)
        run = run_load(server.endpoint, images, _VERIFYING_CLIENT_COUNT, len(images))
        warmup.result()
        _wait_until_idle(server.endpoint, images[0])

        meter = UsageMeter(server)
        pending = executor.submit(send_load, load.connection_count, load.load_seconds)
        usage = [_sample_gpu_until_done(pending)] if setup.device == "cuda" else []
        loaded = pending.result()
        usage.append(_format_cores(meter.get_cpu_seconds_by_role(), loaded.seconds))
        if batch_size := meter.fetch_mean_batch_size():
            usage.append(f"batch {batch_size:.1f}")
        usage.append(f"{mean(map(len, run.detections)):.0f} boxes")
        usage.append(f"startup {server.startup_seconds:.0f} s")
        if name.startswith("peakbox"):
            usage.append(_fetch_graph_note(server.endpoint, "default"))
        _wait_until_idle(server.endpoint, images[0])

        single_client = send_load(1, load.latency_seconds)
        agreement = workload.compute_agreement(run.detections)
        measurement = Measurement(loaded, single_client, agreement, "; ".join(usage))
        measurement.validate()
    return measurement


def compare_servers(measurements: dict[str, Measurement]) -> str:
    """Compare default Peakbox with the best peer for each metric."""
    peers = {
        name: measurement
        for name, measurement in measurements.items()
        if not name.startswith("peakbox")
    }
    if not (peers and (default := measurements.get("peakbox"))):
        raise SkipCheckError("it needs valid rows for peakbox and for a peer")
    fastest = max(peers, key=lambda name: peers[name].loaded.throughput)
    lowest_latency = min(peers, key=lambda name: peers[name].single_client.p50_ms)
    throughput_ratio = default.loaded.throughput / peers[fastest].loaded.throughput
    latency_ratio = default.single_client.p50_ms / peers[lowest_latency].single_client.p50_ms
    return (
        f"throughput {throughput_ratio:.2f} times that of {fastest}; "
        f"1 client p50 {latency_ratio:.2f} times that of {lowest_latency}"
    )


def _wait_until_idle(endpoint: Endpoint, image: RequestImage) -> None:
    """Wait for the requests that wrk left queued, by sending one more behind them."""
    run_load(endpoint, [image], 1, 1)
    time.sleep(0.2)


def _sample_gpu_until_done(pending: Future[WrkResult]) -> str:
    samples: list[tuple[str, str]] = []
    while not wait([pending], _SAMPLING_INTERVAL_SECONDS).done:
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.check_output(_GPU_QUERY, text=True, timeout=5)
            if not pending.done():
                samples += re.findall(r"(\d+) %, (\d+) MiB", output)
    if not samples:
        return "no GPU samples from nvidia-smi"
    utilization, memory_mib = (list(map(int, column)) for column in zip(*samples, strict=True))
    return f"GPU {mean(utilization):.0f}%, {max(memory_mib)} MiB"


def _format_cores(seconds_by_role: dict[str, list[float]], elapsed_seconds: float) -> str:
    """Format the cores that each process used, omitting idle processes."""
    total = sum(map(sum, seconds_by_role.values())) / elapsed_seconds
    groups = []
    for role, cpu_seconds in seconds_by_role.items():
        cores = [seconds / elapsed_seconds for seconds in cpu_seconds]
        if busy := [f"{value:.1f}" for value in cores if value >= 0.05]:
            groups.append(" ".join(busy if role == "other" else [role, *busy]))
    return f"{total:.1f} cores ({', '.join(groups)})"


def _fetch_graph_note(endpoint: Endpoint, model_name: str) -> str:
    with closing(endpoint.connect()) as connection:
        connection.request("GET", f"/v1/models/{model_name}")
        return str(json.load(connection.getresponse())["graph"])
