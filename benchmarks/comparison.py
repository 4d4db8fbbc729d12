"""Interleaved timing of Peakbox and its peers."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from benchmarks import servers
from benchmarks.load import LoadResult, RequestImage, run_load
from peakbox.boxes.compare import count_matches
from peakbox.system.cores import count_usable_cores

LaunchFactory = Callable[[], servers.LaunchConfig]

# A runtime's threads spin after their last run, which would slow the next measurement.
_COOLDOWN_SECONDS = 0.25


class _Round(NamedTuple):
    load: LoadResult
    memory_mb: float


class ServerMetrics(BaseModel):
    throughput: float  # images/s
    p50_ms: float
    p99_ms: float
    memory_mb: float


class ComparisonResult(BaseModel):
    """Peakbox against the fastest of a group of peers. Metrics cover all rounds."""

    peer: str
    peakbox_metrics: ServerMetrics
    peer_metrics: ServerMetrics
    ratios: list[float]  # throughput ratio of each round, ascending
    agreement: float  # fraction of Peakbox's boxes that the peer also returned
    peer_throughputs: dict[str, float]  # empty if the group has only one peer

    @property
    def ratio(self) -> float:
        return median(self.ratios)


@dataclass(frozen=True)
class Comparison:
    images: Sequence[RequestImage]
    client_count: int
    seconds: float  # duration of each measurement
    round_count: int

    def run(
        self, peakbox_server: servers.RunningServer, peers: dict[str, LaunchFactory]
    ) -> ComparisonResult:
        """Select the fastest peer, then alternate with it, so that drift affects both servers."""
        peer_throughputs = {}
        for name, launch in peers.items() if len(peers) > 1 else ():
            with servers.run_server(launch(), self.images[0]) as server:
                peer_throughputs[name] = self._measure_server(
                    server, self._estimate_request_count(server)
                ).load.throughput
        best = max(peers, key=lambda name: peer_throughputs.get(name, 0))
        with servers.run_server(peers[best](), self.images[0]) as peer_server:
            # Both servers receive the same images.
            request_count = min(
                self._estimate_request_count(peakbox_server),
                self._estimate_request_count(peer_server),
            )
            rounds = [
                (
                    self._measure_server(peakbox_server, request_count),
                    self._measure_server(peer_server, request_count),
                )
                for _ in range(self.round_count)
            ]
        return ComparisonResult(
            peer=best,
            peakbox_metrics=_combine_rounds([peakbox_run for peakbox_run, _ in rounds]),
            peer_metrics=_combine_rounds([peer_run for _, peer_run in rounds]),
            ratios=sorted(
                peakbox_run.load.throughput / peer_run.load.throughput
                for peakbox_run, peer_run in rounds
            ),
            agreement=_compute_agreement(rounds[0][0].load, rounds[0][1].load),
            peer_throughputs=peer_throughputs,
        )

    def _estimate_request_count(self, server: servers.RunningServer) -> int:
        """Warm up `server`, and return a request count for `seconds` that divides among cores."""
        concurrency = min(self.client_count, count_usable_cores())
        warmup = run_load(server.endpoint, self.images, concurrency, concurrency)
        if warmup.throughput > 3:  # a fast model needs more requests for a stable estimate
            warmup = run_load(
                server.endpoint,
                self.images,
                concurrency,
                concurrency * math.ceil(warmup.throughput / 4),
            )
        return concurrency * max(2, round(warmup.throughput * self.seconds / concurrency))

    def _measure_server(self, server: servers.RunningServer, request_count: int) -> _Round:
        time.sleep(_COOLDOWN_SECONDS)
        run = run_load(
            server.endpoint, self.images, min(self.client_count, request_count), request_count
        )
        return _Round(run, server.get_memory_mb())


def measure_startup_seconds(
    launchers: Sequence[LaunchFactory], image: RequestImage, restart_count: int
) -> list[float]:
    """Start the servers in turn, and return each one's median time to its first response."""

    def start_and_stop(launcher: LaunchFactory) -> float:
        with servers.run_server(launcher(), image) as server:
            return server.startup_seconds

    rounds = [list(map(start_and_stop, launchers)) for _ in range(restart_count)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def _combine_rounds(rounds: Sequence[_Round]) -> ServerMetrics:
    # One round has too few requests for a 99th percentile.
    latencies = np.concatenate([load.latencies for load, _ in rounds])
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000
    return ServerMetrics(
        throughput=median(load.throughput for load, _ in rounds),
        p50_ms=p50,
        p99_ms=p99,
        memory_mb=median(memory_mb for _, memory_mb in rounds),
    )


def _compute_agreement(peakbox_run: LoadResult, peer_run: LoadResult) -> float:
    pairs = list(zip(peakbox_run.detections, peer_run.detections, strict=True))
    if not (total := sum(len(detections) for detections, _ in pairs)):
        raise ValueError("Peakbox returned no detections, so the workload is not representative.")
    return sum(count_matches(*pair) for pair in pairs) / total
