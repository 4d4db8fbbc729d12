"""AP on labeled images, in each precision, against float32 on the CPU."""

from dataclasses import replace
from functools import cache, partial

from benchmarks.accuracy import compute_ap, load_coco
from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.setup import PRECISIONS, Checks, Setup
from peakbox import Detector
from peakbox.card import AP_MIN_SCORE

_MAX_AP_DIFFERENCE = 0.3
_MIN_AP = 5  # so that two runs without detections do not pass by agreeing


def list_checks(model: str, setup: Setup) -> Checks:
    for precision in (*PRECISIONS, "default"):
        yield precision, partial(check_accuracy, model, precision, setup)


def check_accuracy(model: str, precision: str, setup: Setup) -> str:
    expected = measure_ap(model, "fp32", replace(setup, device="cpu", max_batch=1))
    actual = measure_ap(model, precision, setup)
    detail = f"AP {actual:.2f}, and {expected:.2f} on the CPU"
    if not (expected >= _MIN_AP and abs(actual - expected) <= _MAX_AP_DIFFERENCE):
        raise MismatchError(detail)
    return detail


@cache
def measure_ap(model: str, precision: str, setup: Setup) -> float:
    path, config = setup.get_model_path(model, precision), setup.create_engine_config(precision)
    dataset = load_coco()
    dataset.samples = dataset.samples[: setup.image_count]
    with Detector(
        path,
        device=config.device,
        max_batch=config.max_batch,
        tf32=config.tf32,
        bf16=config.bf16,
        rewrite=config.rewrite,
    ) as detector:
        image_paths = [sample.image for sample in dataset.samples]
        outcomes = detector.detect_many(image_paths, min_score=AP_MIN_SCORE)
        return float(compute_ap(dataset, outcomes))
