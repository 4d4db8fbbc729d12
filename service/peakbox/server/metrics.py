"""Prometheus metrics."""

import collections
from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from peakbox.pipeline.task import ImageTask
from peakbox.results import Result
from peakbox.server.admission import AdmissionController
from peakbox.server.models.registry import ModelRegistry
from peakbox.system.memory import MemoryBudget

_LATENCY_BUCKETS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30),
)


def list_labels(result: Result) -> list[str]:
    return [detection.label for detection in result.detections]


class Metrics:
    def __init__(
        self,
        models: ModelRegistry,
        admission: AdmissionController,
        decode_budget: MemoryBudget,
        worker_count: int,
    ) -> None:
        self._models = models
        self._admission = admission
        self._decode_budget = decode_budget
        self._exported_registry = registry = CollectorRegistry()
        if worker_count == 1:
            ProcessCollector(registry=registry)
        else:  # each worker writes its own files, and the scraped worker aggregates them
            self._exported_registry = CollectorRegistry()
            MultiProcessCollector(self._exported_registry)  # type: ignore[no-untyped-call]
        self._exported_registry.register(_ModelCollector(models))
        requests = Counter(
            "peakbox_requests",
            "Completed requests",
            ["model", "route", "status"],
            registry=registry,
        )
        detections = Counter(
            "peakbox_detections", "Returned detections", ["model", "label"], registry=registry
        )
        stages = Histogram(
            "peakbox_stage_seconds",
            "Per-image latency of each stage",
            ["model", "stage"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        batch_sizes = Histogram(
            "peakbox_batch_size",
            "Batch size at which each image ran; for a tiled image, the maximum",
            ["model"],
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self._queue_depth = Gauge(
            "peakbox_queue_depth",
            "Admitted requests in flight",
            ["model"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._reserved_bytes = Gauge(
            "peakbox_reserved_bytes",
            "Memory reserved for request bodies, responses and decoding",
            registry=registry,
            multiprocess_mode="livesum",
        )
        # A label lookup costs more than an increment.
        self._request_counter = cache(requests.labels)
        self._detection_counter = cache(detections.labels)
        self._stage_histogram = cache(stages.labels)
        self._batch_size_histogram = cache(batch_sizes.labels)
        self._pending_requests: list[tuple[str, str, int]] = []
        self._pending_labels = collections.defaultdict[str, list[str]](list)
        self._pending_images: list[tuple[str, dict[str, float], int]] = []

    def register_restart_counts(self, get_counts: Callable[[], collections.Counter[str]]) -> None:
        self._exported_registry.register(_RestartCollector(get_counts))

    def record_request(self, model: str | None, route: str, status: int) -> None:
        self._pending_requests.append((model or "", route, status))

    def record_detections(self, model: str, labels: list[str]) -> None:
        self._pending_labels[model] += labels

    def record_image(self, model: str, task: ImageTask) -> None:
        self._pending_images.append((model, task.stage_seconds, task.batch_size))

    def render_text(self) -> bytes:
        self.flush()
        return generate_latest(self._exported_registry)

    def flush(self) -> None:
        """Apply the pending observations. Call periodically, as another worker may be scraped.

        Applying them in bulk is much cheaper than applying each between two inferences, which evict
        the CPU caches.
        """
        for series, count in collections.Counter(self._pending_requests).items():
            self._request_counter(*series).inc(count)
        for model, labels in self._pending_labels.items():
            for label, count in collections.Counter(labels).items():
                self._detection_counter(model, label).inc(count)
        self._pending_labels.clear()
        for model, stages, batch_size in self._pending_images:
            for stage, seconds in stages.items():
                self._stage_histogram(model, stage).observe(seconds)
            if batch_size:
                self._batch_size_histogram(model).observe(batch_size)
        self._pending_requests, self._pending_images = [], []
        zero_depths = {info.name: 0 for info in self._models.list_model_info()}
        for name, depth in (zero_depths | self._admission.queue_depths).items():
            self._queue_depth.labels(name).set(depth)
        self._reserved_bytes.set(self._admission.reserved_bytes + self._decode_budget.used_bytes)


class _ModelCollector(Collector):
    """Model gauges, computed per scrape so that a replaced model leaves no stale series."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        loaded = GaugeMetricFamily(
            "peakbox_model_info", "1 for each served model", labels=["model", "revision", "device"]
        )
        for info in self._models.list_model_info():
            loaded.add_metric([info.name, info.revision, info.device], 1)
        failed = GaugeMetricFamily(
            "peakbox_model_load_failed", "1 for each file that cannot be loaded", labels=["model"]
        )
        for name in self._models.load_errors:
            failed.add_metric([name], 1)
        yield from (loaded, failed)


class _RestartCollector(Collector):
    """The supervisor's restart counts. Both series start at 0, so that `increase` sees a first."""

    def __init__(self, get_counts: Callable[[], collections.Counter[str]]) -> None:
        self._get_counts = get_counts

    def collect(self) -> Iterator[CounterMetricFamily]:
        restarts = CounterMetricFamily(
            "peakbox_process_restarts", "Processes that died and were restarted", labels=["process"]
        )
        counts = self._get_counts()
        for process in ("engine", "worker"):
            restarts.add_metric([process], counts[process])
        yield restarts
