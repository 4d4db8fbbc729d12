"""The AP drop of a model variant relative to float32, in points.

With enough labels, it is the difference in AP against them. Otherwise float32's confident
detections serve as pseudo-labels. AP against those falls much faster than true AP, since a model's
localization error already exceeds the effect of rounding. So this drift is compared with the drift
from a small shift of the images. Independent errors add in quadrature, so the AP drop is
proportional to the squared ratio. See docs/precision.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime as ort

from peakbox.boxes.postprocess import Candidates, PostprocessConfig
from peakbox.boxes.scales import select_multiscale_detections
from peakbox.card import AP_MIN_SCORE, DEFAULT_MIN_SCORE, Card
from peakbox.datasets import Box, Dataset, Sample
from peakbox.datasets.matching import match_classes
from peakbox.engine.session import run_batch
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import PreprocessedImage, ResizeTransform, preprocess_scales
from peakbox.results import Detection, Options, Result
from peakbox_export.verify import samples
from peakbox_export.verify.image_set import MAX_UNLABELED_IMAGES, Accuracy, ImageSet

MIN_CONFIDENT_BOXES = 20  # fewer cannot support an estimate
MIN_LABELED_BOXES = 200  # with fewer, sampling noise exceeds the AP drop limits

# The AP drop of a variant whose drift equals the baseline drift, fitted on real checkpoints.
_AP_DROP_AT_EQUAL_DRIFT = 5.5
_MIN_BASELINE_DRIFT = 10.0  # for a model whose boxes the shift does not change
_SHIFT_FRACTION = 0.05  # of each side, added as padding at the top and left
_CLASS_OFFSET = 1e6  # wider than any image


@dataclass(frozen=True)
class ImageRun:
    """A graph's output for one image. `result` includes low scores, for AP."""

    candidates: Candidates
    transform: ResizeTransform
    result: Result


@dataclass(frozen=True)
class AccuracyEvaluator:
    """The float32 graph's `runs` on an image set: the baseline for other variants."""

    session: ort.InferenceSession
    card: Card
    image_set: ImageSet
    runs: list[ImageRun]

    @classmethod
    def from_session(
        cls, session: ort.InferenceSession, card: Card, image_set: ImageSet
    ) -> "AccuracyEvaluator":
        evaluator = cls(session, card, image_set, [])
        return replace(evaluator, runs=evaluator.run_session(session))

    def select_subset(self, indices: Sequence[int]) -> "AccuracyEvaluator":
        runs = [self.runs[index] for index in indices]
        return replace(self, image_set=self.image_set.select_subset(indices), runs=runs)

    @property
    def uses_labels(self) -> bool:
        return self.image_set.labeled_box_count >= MIN_LABELED_BOXES

    @cached_property
    def accuracy(self) -> Accuracy | None:
        return (
            self.image_set.compute_accuracy(get_results(self.runs))
            if self.image_set.labeled_box_count
            else None
        )

    @property
    def confident_box_count(self) -> int:
        return sum(len(self._get_confident_detections(run)) for run in self.runs)

    def find_densest_images(self, count: int) -> list[int]:
        """Return the indices of the `count` images with the most confident detections."""
        boxes = [len(self._get_confident_detections(run)) for run in self.runs]
        return sorted(range(len(boxes)), key=lambda index: -boxes[index])[:count]

    def run_session(self, session: ort.InferenceSession) -> list[ImageRun]:
        spec = self.card.input
        images = (samples.load_image(file, spec) for file in self.image_set.files)
        return [self._run_image(session, preprocess_scales(image, spec)) for image in images]

    def compute_ap_drop(self, runs: Sequence[ImageRun]) -> float:
        """Return float32's AP minus that of `runs`. Sampling noise can make it negative."""
        if self.uses_labels and self.accuracy:
            return round(
                self.accuracy.ap - self.image_set.compute_accuracy(get_results(runs)).ap, 2
            )
        return self.estimate_ap_drop(runs)

    def estimate_ap_drop(self, runs: Sequence[ImageRun]) -> float:
        drift = self.compute_drift(runs)
        if drift == 0:
            return 0.0
        return round(min(100, _AP_DROP_AT_EQUAL_DRIFT * (drift / self._baseline_drift) ** 2), 2)

    def compute_drift(self, runs: Sequence[ImageRun]) -> float:
        """Return 100 minus the class-pooled AP of `runs` against float32's pseudo-labels."""
        pseudo_labels = [
            Sample(
                file,
                None,
                [
                    Box(0, *_offset_by_class(detection).box)
                    for detection in self._get_confident_detections(run)
                ],
            )
            for file, run in zip(self.image_set.files, self.runs, strict=True)
        ]
        results = [
            run.result.model_copy(
                update={
                    "detections": [
                        _offset_by_class(detection)
                        for detection in filter_detections(run, self._missed_threshold)
                    ]
                }
            )
            for run in runs
        ]
        dataset, match = Dataset(["any"], pseudo_labels), match_classes(["any"], ["any"])
        ap = evaluate_detections(
            dataset, match, results, self._missed_threshold, keep_all=True
        ).metrics.ap
        return 0.0 if ap is None else 100 - ap

    @cached_property
    def _baseline_drift(self) -> float:
        subset = self.select_subset(
            samples.sample_evenly(range(len(self.runs)), MAX_UNLABELED_IMAGES)
        )
        runs = [
            self._run_image(self.session, self._preprocess_shifted(file))
            for file in subset.image_set.files
        ]
        return max(subset.compute_drift(runs), _MIN_BASELINE_DRIFT)

    def _preprocess_shifted(self, file: Path) -> list[PreprocessedImage]:
        """Preprocess a slightly shrunk and shifted image, whose boxes map to the original."""
        image = samples.load_image(file, self.card.input)
        height, width = image.pixels.shape[:2]
        left, top = round(width * _SHIFT_FRACTION), round(height * _SHIFT_FRACTION)
        pixels = np.pad(image.pixels, ((top, 0), (left, 0), (0, 0)), "edge")
        scales = []
        for preprocessed in preprocess_scales(DecodedImage.from_pixels(pixels), self.card.input):
            transform = preprocessed.transform
            x, y = transform.width * left / (left + width), transform.height * top / (top + height)
            corner, sides = (
                (transform.left + x, transform.top + y),
                (transform.width - x, transform.height - y),
            )
            scales.append(
                PreprocessedImage(preprocessed.pixels, ResizeTransform(image.size, *corner, *sides))
            )
        return scales

    def _run_image(
        self, session: ort.InferenceSession, scales: list[PreprocessedImage]
    ) -> ImageRun:
        min_score = (
            AP_MIN_SCORE
            if self.image_set.match
            else min(self._missed_threshold, self.card.min_score)
        )
        config = PostprocessConfig.from_options(self.card, Options(min_score=min_score))
        candidates = [run_batch(session, [preprocessed])[0] for preprocessed in scales]
        detections = select_multiscale_detections(candidates, scales, config)
        width, height = scales[0].transform.image_size
        result = Result(model="", revision="", width=width, height=height, detections=detections)
        return ImageRun(candidates[0], scales[0].transform, result)

    @property
    def _confident_threshold(self) -> float:
        """The card's `min_score`, clamped to keep enough boxes and exclude noise."""
        return min(max(self.card.min_score, 0.1), DEFAULT_MIN_SCORE)

    @property
    def _missed_threshold(self) -> float:
        """The score below which a confident detection counts as missed."""
        return self._confident_threshold / 3

    def _get_confident_detections(self, run: ImageRun) -> list[Detection]:
        return filter_detections(run, self._confident_threshold)


def filter_detections(run: ImageRun, min_score: float) -> list[Detection]:
    return [detection for detection in run.result.detections if detection.score >= min_score]


def get_results(runs: Sequence[ImageRun]) -> list[Result]:
    return [run.result for run in runs]


def _offset_by_class(detection: Detection) -> Detection:
    """Offset the box by its class, so that all classes share one precision-recall curve."""
    x1, y1, x2, y2 = detection.box
    shift = detection.class_id * _CLASS_OFFSET
    box = (x1 + shift, y1, x2 + shift, y2)
    return Detection(label="any", class_id=0, score=detection.score, box=box)
