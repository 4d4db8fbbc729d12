"""COCO average precision (mAP), per-class AP, and the score threshold with the best F1."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from peakbox.datasets import Dataset, Sample, ValidationIssue
from peakbox.datasets.matching import ClassMapping
from peakbox.evaluation.box_matching import (
    AREA_RANGES,
    FALSE_POSITIVE,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    ImageMatches,
    match_image,
)
from peakbox.notes import NoteCode
from peakbox.results import Result, remove_notes
from peakbox.type_aliases import Float64Array, Int64Array

RECALL_THRESHOLDS = np.linspace(0, 1, 101)  # where COCO samples precision
COCO_MAX_DETECTIONS = 100  # per image and class

_DENSE_MEAN_OBJECT_COUNT = 30  # per image; COCO has 7
_CROWD_NOTE_FRACTION = 0.05  # of all boxes; COCO has 0.01
# A class gets its own threshold only with enough boxes and gain that it is unlikely to be noise.
_MIN_CLASS_THRESHOLD_BOXES, _MIN_CLASS_F1_GAIN = 20, 1.0
_IOU_50, _IOU_75 = 0, 5  # indices into IOU_THRESHOLDS

Outcomes = NDArray[np.int8]


class ClassMetrics(BaseModel):
    name: str
    boxes: int
    ap: float | None
    ap50: float | None


class OperatingPoint(BaseModel):
    """The score threshold with the best F1 at IoU 0.5, and its metrics in percent."""

    min_score: float
    precision: float
    recall: float
    f1: float


class Metrics(BaseModel):
    """Metrics in percent. An area range with no ground-truth boxes is None."""

    images: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    unmatched_categories: list[str] = Field(description="Annotated, but unknown to the model.")
    ignored_boxes: int = Field(description="Annotations of images that the file does not list.")
    split: str
    classes: list[ClassMetrics] = Field(description="The classes that have boxes.")
    threshold: OperatingPoint | None
    class_min_scores: dict[str, float] = Field(description="Suggested overrides of `threshold`.")
    faults: list[str]
    notes: list[str] = Field(description="Assumptions and truncation warnings.")


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    curves: Float64Array  # per class: precision at RECALL_THRESHOLDS, IoU 0.5
    class_ids: list[int]  # for each of `metrics.classes`
    names: list[str]  # all class names, by ID
    images: list[ImageMatches]


def is_dense(dataset: Dataset) -> bool:
    """Return whether COCO's limit on detections per image would distort the AP."""
    counts = [sum(box.is_evaluated for box in sample.boxes) for sample in dataset.samples]
    has_dense_mean = sum(counts) > _DENSE_MEAN_OBJECT_COUNT * len(counts)
    return has_dense_mean or max(counts, default=0) > COCO_MAX_DETECTIONS


def evaluate_detections(
    dataset: Dataset,
    mapping: ClassMapping,
    results: Iterable[Result],
    min_score: float,
    keep_all: bool = False,
) -> Evaluation:
    """Evaluate `results`, which are in sample order and thresholded at `min_score`.

    As in pycocotools, only the top 100 detections per image and class count, unless `keep_all` is
    set or the dataset is dense.
    """
    limit = None if keep_all or is_dense(dataset) else COCO_MAX_DETECTIONS
    images, issues = [], list(dataset.issues)
    image_notes: Counter[str] = Counter()
    for raw_sample, result in zip(dataset.samples, results, strict=True):
        size = result.width, result.height
        sample = raw_sample.to_pixels(size)
        images.append(match_image(sample, result, mapping, limit))
        issues += _validate_sample_size(sample, size)
        image_notes.update(_filter_relevant_notes(result, sample))

    box_counts = count_boxes(images, len(dataset.classes))
    class_ids = np.flatnonzero(box_counts[0]).tolist()
    scores = np.concatenate([image.predictions.scores for image in images])
    classes = np.concatenate([image.predictions.classes for image in images])
    outcomes = np.concatenate([image.outcomes for image in images], axis=2)
    by_class = rank_by_class(classes, scores, class_ids)
    ap, curves = _compute_ap_and_curves(outcomes, by_class, box_counts[:, class_ids])

    outcomes_at_50 = outcomes[0, _IOU_50]
    threshold = _find_best_threshold(scores, outcomes_at_50, int(box_counts[0].sum()), min_score)
    class_min_scores = {}
    for id, rows in zip(class_ids, by_class, strict=True):
        if threshold is None or (box_count := int(box_counts[0, id])) < _MIN_CLASS_THRESHOLD_BOXES:
            continue
        class_matches = scores[rows], outcomes_at_50[rows], box_count
        best = _find_best_threshold(*class_matches, min_score)
        shared = _select_operating_point(*class_matches, np.array([threshold.min_score]))
        if best and best.f1 - (shared.f1 if shared else 0) >= _MIN_CLASS_F1_GAIN:
            class_min_scores[dataset.classes[id]] = best.min_score

    matched = set(mapping.model_to_dataset.values())
    metrics = Metrics(
        images=len(images),
        ap=_compute_mean_percent(ap[0]),
        ap50=_compute_mean_percent(ap[0, _IOU_50]),
        ap75=_compute_mean_percent(ap[0, _IOU_75]),
        ap_small=_compute_mean_percent(ap[1]),
        ap_medium=_compute_mean_percent(ap[2]),
        ap_large=_compute_mean_percent(ap[3]),
        unmatched_categories=[dataset.classes[id] for id in class_ids if id not in matched],
        ignored_boxes=dataset.orphan_box_count,
        split=dataset.split,
        classes=[
            ClassMetrics(
                name=dataset.classes[id],
                boxes=box_counts[0, id],
                ap=_compute_mean_percent(ap[0, :, column]),
                ap50=_compute_mean_percent(ap[0, _IOU_50, column]),
            )
            for column, id in enumerate(class_ids)
        ],
        threshold=threshold,
        class_min_scores=class_min_scores,
        faults=list(map(str, issues)),
        notes=[
            *dataset.notes,
            *dataset.build_crowd_notes(
                "count neither found nor missed", threshold=_CROWD_NOTE_FRACTION
            ),
            *(f"{count:,} of the images: {note}" for note, count in image_notes.items()),
        ],
    )
    return Evaluation(metrics, curves, class_ids, dataset.classes, images)


def _compute_ap_and_curves(
    outcomes: Outcomes, by_class: list[Int64Array], box_counts: Int64Array
) -> tuple[Float64Array, Float64Array]:
    """Return AP by [area, IoU, class] (NaN with no boxes), and PR curves at IoU 0.5."""
    ap = np.full((len(AREA_RANGES), len(IOU_THRESHOLDS), len(by_class)), np.nan)
    curves = np.zeros((len(by_class), len(RECALL_THRESHOLDS)))
    for column, rows in enumerate(by_class):
        for area in np.flatnonzero(box_counts[:, column]):
            for iou in range(len(IOU_THRESHOLDS)):
                curve = compute_precision_curve(outcomes[area, iou, rows], box_counts[area, column])
                ap[area, iou, column] = curve.mean()
        curves[column] = compute_precision_curve(outcomes[0, _IOU_50, rows], box_counts[0, column])
    return ap, curves


def count_boxes(images: list[ImageMatches], class_count: int) -> Int64Array:
    """Count the non-ignored ground-truth boxes by [area, class]."""
    classes = np.concatenate([image.ground_truth.classes for image in images])
    is_evaluated = np.concatenate([image.ground_truth.is_evaluated for image in images], axis=1)
    return np.array([np.bincount(classes[mask], minlength=class_count) for mask in is_evaluated])


def rank_by_class(
    classes: Int64Array, scores: Float64Array, class_ids: list[int]
) -> list[Int64Array]:
    """Return each class's detection indices, stably sorted by descending score."""
    order = np.lexsort((-scores, classes))
    starts = np.searchsorted(classes[order], class_ids, side="left")
    ends = np.searchsorted(classes[order], class_ids, side="right")
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]


def compute_precision_curve(outcomes: Outcomes, box_count: int) -> Float64Array:
    """Interpolate precision at RECALL_THRESHOLDS. `outcomes` is in descending score order."""
    true_positives = np.cumsum(outcomes == TRUE_POSITIVE)
    false_positives = np.cumsum(outcomes == FALSE_POSITIVE)
    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = np.searchsorted(true_positives / box_count, RECALL_THRESHOLDS)
    return np.append(envelope, 0)[indices]


def _validate_sample_size(sample: Sample, size: tuple[int, int]) -> list[ValidationIssue]:
    if sample.size not in (None, size):
        sizes = (
            f"the image size is {size} after EXIF orientation, but {sample.size} in its annotation"
        )
        return [ValidationIssue(sample.image, f"{sizes}. Its boxes may be misaligned.")]
    if outside_count := sum(box.is_outside(size) for box in sample.boxes):
        return [
            ValidationIssue(
                sample.image, f"{outside_count} boxes are outside the image, and count as missed."
            )
        ]
    return []


def _filter_relevant_notes(result: Result, sample: Sample) -> list[str]:
    """Drop the top-k note except for crowded images: at a low threshold it is common."""
    is_crowd = 2 * len(sample.boxes) > max(len(result.detections), COCO_MAX_DETECTIONS)
    return (result if is_crowd else remove_notes(result, NoteCode.CANDIDATE_LIMIT)).notes


def _find_best_threshold(
    scores: Float64Array, outcomes: Outcomes, box_count: int, min_score: float
) -> OperatingPoint | None:
    thresholds = np.arange(1, 100) / 100
    thresholds = np.append(min_score, thresholds[thresholds > min_score])
    return _select_operating_point(scores, outcomes, box_count, thresholds)


def _select_operating_point(
    scores: Float64Array, outcomes: Outcomes, box_count: int, thresholds: Float64Array
) -> OperatingPoint | None:
    """Return the one of `thresholds` with the best F1, or None if none has a true positive."""

    def count_above_thresholds(outcome: int) -> Int64Array:
        ascending = np.sort(scores[outcomes == outcome])
        return len(ascending) - np.searchsorted(ascending, thresholds)

    true_positives = count_above_thresholds(TRUE_POSITIVE)
    false_positives = count_above_thresholds(FALSE_POSITIVE)
    if not true_positives.any():
        return None
    detection_counts = true_positives + false_positives
    f1 = 2 * true_positives / (detection_counts + box_count)
    ties = np.flatnonzero(f1 == f1.max())
    best = ties[len(ties) // 2]  # the middle one has the widest margin
    return OperatingPoint(
        min_score=thresholds[best],
        precision=round(100 * true_positives[best] / detection_counts[best], 2),
        recall=round(100 * true_positives[best] / box_count, 2),
        f1=round(100 * f1[best], 2),
    )


def _compute_mean_percent(fractions: Float64Array) -> float | None:
    """Return the mean of the non-NaN `fractions` in percent, or None if there are none."""
    valid = fractions[~np.isnan(fractions)]
    return round(100 * float(valid.mean()), 2) if valid.size else None
