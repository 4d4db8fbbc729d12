"""Comparison of models on one dataset: AP differences, and latency."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from peakbox.evaluation.average_precision import Evaluation, Metrics
from peakbox.evaluation.bootstrap import resample_ap

MIN_RELIABLE_IMAGE_COUNT = 30  # with fewer, a percentile interval is too narrow

_LATENCY_SAMPLE_COUNT = 20


class ModelMetrics(Metrics):
    model: str
    revision: str
    latency_ms: float | None = Field(None, exclude_if=lambda latency: latency is None)


@dataclass(frozen=True)
class ModelEvaluation:
    name: str  # unique within a comparison
    revision: str
    default_min_score: float
    evaluation: Evaluation
    latency_ms: float | None = None

    @property
    def metrics(self) -> ModelMetrics:
        return ModelMetrics(
            **dict(self.evaluation.metrics),
            model=self.name,
            revision=self.revision,
            latency_ms=self.latency_ms,
        )


class ApDifference(BaseModel):
    """The AP of `model` minus that of `baseline`, with its 95% confidence interval."""

    model: str
    baseline: str
    ap: float
    interval: tuple[float, float]
    is_significant: bool

    def describe(self) -> str:
        low, high = self.interval
        better_model = self.model if low > 0 else self.baseline
        conclusion = (
            f"{better_model} is more accurate"
            if self.is_significant
            else "These images do not show which is more accurate"
        )
        return (
            f"{self.model} minus {self.baseline}: {self.ap:+.2f} AP, "
            f"95% interval {low:+.2f} to {high:+.2f}. {conclusion}."
        )


class ModelComparison(BaseModel):
    models: list[ModelMetrics]
    differences: list[ApDifference]
    notes: list[str]

    def list_class_rows(self) -> list[tuple[str, int, list[float | None]]]:
        """Return each class's name, box count, and AP by model.

        An AP is None if that model's labels merge the class with another spelling of it.
        """
        rows: dict[str, tuple[str, int, list[float | None]]] = {}
        for index, metrics in enumerate(self.models):
            for row in metrics.classes:
                _, _, values = rows.setdefault(
                    row.name, (row.name, row.boxes, [None] * len(self.models))
                )
                values[index] = row.ap
        return list(rows.values())


def compare_models(models: Sequence[ModelEvaluation]) -> ModelComparison:
    """Compare each model with the first, by a paired bootstrap over images."""
    baseline = models[0].metrics
    baseline_resamples = resample_ap(models[0].evaluation)
    is_reliable = baseline.images >= MIN_RELIABLE_IMAGE_COUNT
    differences = []
    for model in models[1:]:
        resampled_differences = resample_ap(model.evaluation) - baseline_resamples
        low, high = np.nanpercentile(resampled_differences, [2.5, 97.5]).round(2).tolist()
        differences.append(
            ApDifference(
                model=model.name,
                baseline=baseline.model,
                ap=round((model.metrics.ap or 0) - (baseline.ap or 0), 2),
                interval=(low, high),
                is_significant=is_reliable and not low <= 0 <= high,
            )
        )
    note = f"With fewer than {MIN_RELIABLE_IMAGE_COUNT} images, the interval is unreliable."
    return ModelComparison(
        models=[model.metrics for model in models],
        differences=differences,
        notes=[] if is_reliable else [note],
    )


def measure_latencies(
    detect_functions: Sequence[Callable[[bytes], object]], image_paths: Sequence[Path]
) -> list[float]:
    """Return each function's median milliseconds per image, with one image in flight.

    The functions alternate, so that a change in the machine's load affects all of them.
    """
    durations: list[list[float]] = [[] for _ in detect_functions]
    for sample_index in range(_LATENCY_SAMPLE_COUNT):
        image = image_paths[sample_index * len(image_paths) // _LATENCY_SAMPLE_COUNT].read_bytes()
        for detect, samples in zip(detect_functions, durations, strict=True):
            start = time.perf_counter()
            detect(image)
            samples.append(time.perf_counter() - start)
    return [round(1000 * statistics.median(samples), 2) for samples in durations]
