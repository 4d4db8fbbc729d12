"""The images that the timed stages send, and the detections expected for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.data import COCO_IMAGE_DIRECTORY
from benchmarks.gpu_check.setup import TRAINED_MODEL, Setup, SkipCheckError
from peakbox import Detector
from peakbox.boxes.compare import count_matches
from peakbox.files import find_images
from peakbox.results import Detection

_IMAGE_COUNT = 30
_BOXES_PER_IMAGE = 10
# The peers resize and pad differently, and random weights score many boxes near `min_score`.
MIN_AGREEMENT = 0.5


@dataclass(frozen=True)
class Workload:
    image_paths: list[Path]
    min_score: float
    reference: list[list[Detection]]  # from float32 on the CPU, including those below `min_score`

    def compute_agreement(self, responses: Sequence[Sequence[Detection]]) -> float:
        """Return the number of matching boxes divided by the returned or the expected count.

        The larger count applies, so that both wrong and missing boxes lower the result.
        """
        pairs = zip(responses, self.reference, strict=True)
        matched_count = sum(count_matches(*pair) for pair in pairs)
        expected_count = sum(box.score >= self.min_score for row in self.reference for box in row)
        return matched_count / max(expected_count, sum(map(len, responses)), 1)


def list_image_paths() -> list[Path]:
    if not COCO_IMAGE_DIRECTORY.is_dir():
        raise SkipCheckError("it needs the test data directory, at ../shared or $PEAKBOX_TEST_DATA")
    return find_images([COCO_IMAGE_DIRECTORY])[:_IMAGE_COUNT]


def create_workload(model: str, setup: Setup) -> Workload:
    image_paths = list_image_paths()[: setup.image_count]
    path = setup.get_model_path(model, "fp32")
    with Detector(path, device="cpu", bf16=False, rewrite=False) as detector:
        min_score = detector.card.min_score
        reference = [
            detector.detect(image_path, min_score=0, max_detections=1000).detections
            for image_path in image_paths
        ]
    if model != TRAINED_MODEL:  # random weights have an arbitrary score range
        min_score = median(row[:_BOXES_PER_IMAGE][-1].score for row in reference if row)
    return Workload(image_paths, min_score, reference)
