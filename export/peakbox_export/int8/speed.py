"""Latency comparison of the autotuned int8 and float32 models on this machine."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from peakbox.card import Card
from peakbox.detector import Detector
from peakbox.store.model_file import write_model_file
from peakbox_export.verify import samples

_MIN_SPEEDUP = 1.1  # less is within the noise of this short benchmark
_IMAGE_COUNT, _ITERATION_COUNT = 4, 3


def benchmark_int8(int8: Path, float32: ir.Model, card: Card, files: Sequence[Path]) -> str:
    with tempfile.TemporaryDirectory() as directory:
        float32_path = Path(directory, "float32.onnx")
        write_model_file(float32, card.model_copy(update={"precision": "fp32"}), float32_path)
        return format_speedup(*_measure_latencies([float32_path, int8], files, card))


def format_speedup(float32_seconds: float, int8_seconds: float) -> str:
    times = f"{1000 * int8_seconds:.1f} ms per image, against {1000 * float32_seconds:.1f} in fp32"
    if float32_seconds / int8_seconds < _MIN_SPEEDUP:
        return (
            f"On this CPU int8 is no faster: {times}. It helps wide networks, mostly on CPUs "
            "with VNNI. Unless you serve on another CPU, export again without it."
        )
    return f"On this CPU int8 is {float32_seconds / int8_seconds:.1f} times as fast: {times}."


def _measure_latencies(models: list[Path], files: Sequence[Path], card: Card) -> list[float]:
    """Return each model's mean of per-image minimum latencies, from interleaved runs."""
    images = [
        samples.load_image(file, card.input).pixels
        for file in samples.sample_evenly(files, _IMAGE_COUNT)
    ]
    min_seconds = [[float("inf")] * len(images) for _ in models]
    with Detector(models[0], device="cpu") as first, Detector(models[1], device="cpu") as second:
        for _ in range(_ITERATION_COUNT):
            for detector, times in zip((first, second), min_seconds, strict=True):
                for index, image in enumerate(images):
                    start = time.perf_counter()
                    detector.detect(image)
                    times[index] = min(times[index], time.perf_counter() - start)
    return [sum(times) / len(times) for times in min_seconds]
