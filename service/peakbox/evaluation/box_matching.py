"""Matching of predictions to ground-truth boxes, by COCO's rules.

pycocotools loops in Python over every same-class pair, for 40 combinations of IoU threshold and
area range, which takes minutes for one crowded image. This module loops over overlapping pairs
only.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.geometry import box_area, box_intersection
from peakbox.datasets import Sample
from peakbox.datasets.matching import ClassMapping
from peakbox.results import Result
from peakbox.type_aliases import BoolArray, Float64Array, Int64Array

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# COCO's area ranges, in square pixels: all, small, medium and large.
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1  # a prediction's outcome
NO_INDEX = -1

_CHUNK_SIZE = 256  # predictions per IoU matrix


class GroundTruth(NamedTuple):
    """An image's ground-truth boxes."""

    boxes: Float64Array  # [N, 4]: x1, y1, x2, y2
    classes: Int64Array
    crowd: BoolArray
    is_evaluated: BoolArray  # [area, N]: whether the box counts toward recall


class Predictions(NamedTuple):
    """An image's detections by descending score, with the dataset's class IDs."""

    boxes: Float64Array
    classes: Int64Array
    scores: Float64Array


class Overlaps(NamedTuple):
    """Pairs of a prediction and a ground-truth box, sorted by prediction, then by IoU."""

    prediction_indices: Int64Array
    target_indices: Int64Array
    iou: Float64Array  # for a crowd box, intersection over the prediction's area


@dataclass(frozen=True)
class ImageMatches:
    image: Path
    size: tuple[int, int]
    ground_truth: GroundTruth
    predictions: Predictions
    outcomes: NDArray[np.int8]  # [area, IoU, prediction]
    matched_targets: Int64Array  # per prediction at IoU 0.5: its box, or NO_INDEX


def match_image(
    sample: Sample, result: Result, mapping: ClassMapping, max_per_class: int | None
) -> ImageMatches:
    ground_truth = _build_ground_truth(sample, mapping)
    predictions = _build_predictions(result, mapping, max_per_class)
    # An unmatched prediction is a false positive in its area range, and ignored in the others.
    unmatched = np.where(
        _get_area_range_mask(box_area(predictions.boxes)), FALSE_POSITIVE, IGNORED
    ).astype(np.int8)
    outcomes = unmatched[:, None].repeat(len(IOU_THRESHOLDS), axis=1)
    matched_targets = np.full(len(predictions.scores), NO_INDEX)

    pairs = find_overlaps(predictions, ground_truth, IOU_THRESHOLDS[0])
    same_class = (
        predictions.classes[pairs.prediction_indices] == ground_truth.classes[pairs.target_indices]
    )
    detections, targets, ious = (part[same_class] for part in pairs)
    is_available = np.ones((len(AREA_RANGES), len(IOU_THRESHOLDS), len(ground_truth.classes)), bool)
    for detection, start, count in zip(
        *np.unique(detections, return_index=True, return_counts=True), strict=True
    ):
        candidates = slice(start, start + count)
        selected = _select_targets(
            targets[candidates], ious[candidates], is_available, ground_truth.is_evaluated
        )
        area, iou = np.nonzero(selected != NO_INDEX)
        target = selected[area, iou]
        outcomes[area, iou, detection] = np.where(
            ground_truth.is_evaluated[area, target], TRUE_POSITIVE, IGNORED
        )
        # A crowd box stays available.
        is_available[area, iou, target] = ground_truth.crowd[target]
        matched_targets[detection] = selected[0, 0]
    return ImageMatches(
        sample.image,
        (result.width, result.height),
        ground_truth,
        predictions,
        outcomes,
        matched_targets,
    )


def _select_targets(
    targets: Int64Array, ious: Float64Array, is_available: BoolArray, is_evaluated: BoolArray
) -> Int64Array:
    """Select the available box with the highest IoU for each [area, IoU threshold].

    A non-ignored box takes precedence over an ignored one.
    """
    is_eligible = is_available[:, :, targets] & (ious >= IOU_THRESHOLDS[:, None])
    rank = np.arange(1, len(targets) + 1) + len(targets) * is_evaluated[:, None, targets]
    best = (rank * is_eligible).argmax(axis=2)
    return np.where(is_eligible.any(axis=2), targets[best], NO_INDEX)


def find_overlaps(predictions: Predictions, ground_truth: GroundTruth, min_iou: float) -> Overlaps:
    """Return all pairs with an IoU of at least `min_iou`, regardless of class."""
    parts = [Overlaps(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    left_to_right = np.argsort(predictions.boxes[:, 0])
    for start in range(0, len(left_to_right), _CHUNK_SIZE):
        chunk = left_to_right[start : start + _CHUNK_SIZE]
        left, right = predictions.boxes[chunk, 0].min(), predictions.boxes[chunk, 2].max()
        nearby = np.flatnonzero(
            (ground_truth.boxes[:, 2] > left) & (ground_truth.boxes[:, 0] < right)
        )
        if len(nearby):
            ious = _compute_coco_iou(
                predictions.boxes[chunk], ground_truth.boxes[nearby], ground_truth.crowd[nearby]
            )
            rows, columns = np.nonzero(ious >= min_iou)
            parts.append(Overlaps(chunk[rows], nearby[columns], ious[rows, columns]))
    detections, targets, ious = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((targets, ious, detections))
    return Overlaps(detections[order], targets[order], ious[order])


def _build_ground_truth(sample: Sample, mapping: ClassMapping) -> GroundTruth:
    annotations = sample.boxes
    boxes = np.array([(b.x1, b.y1, b.x2, b.y2) for b in annotations], np.float64).reshape(-1, 4)
    annotated_areas = np.array([box.area or 0 for box in annotations])
    areas = np.where(annotated_areas > 0, annotated_areas, box_area(boxes))
    return GroundTruth(
        boxes,
        np.array([mapping.canonical_ids[box.class_id] for box in annotations], np.int64),
        np.array([box.crowd for box in annotations], bool),
        _get_area_range_mask(areas) & np.array([box.is_evaluated for box in annotations], bool),
    )


def _build_predictions(
    result: Result, mapping: ClassMapping, max_per_class: int | None
) -> Predictions:
    kept = []
    counts = dict.fromkeys(mapping.model_to_dataset.values(), 0)
    for detection in sorted(result.detections, key=lambda detection: -detection.score):
        class_id = mapping.model_to_dataset.get(detection.class_id)
        if class_id is not None and counts[class_id] != max_per_class:
            counts[class_id] += 1
            kept.append((*detection.box, class_id, detection.score))
    rows = np.array(kept, np.float64).reshape(-1, 6)
    return Predictions(rows[:, :4], rows[:, 4].astype(np.int64), rows[:, 5])


def _compute_coco_iou(
    predictions: Float64Array, targets: Float64Array, is_crowd: BoolArray
) -> Float64Array:
    """Return IoU by [prediction, target]. For a crowd target, divide by the prediction's area."""
    intersection = box_intersection(
        _round_like_xywh(predictions)[:, None], _round_like_xywh(targets)
    )
    prediction_areas = box_area(predictions)[:, None]
    union = np.where(
        is_crowd, prediction_areas, prediction_areas + box_area(targets) - intersection
    )
    return np.divide(intersection, union, out=np.zeros_like(union), where=intersection > 0)


def _round_like_xywh(boxes: Float64Array) -> Float64Array:
    """Recompute x2 as x + width, as pycocotools does, so that ties with a threshold agree."""
    origins = boxes[:, :2]
    return np.hstack([origins, origins + (boxes[:, 2:] - origins)])


def _get_area_range_mask(areas: Float64Array) -> BoolArray:
    return (areas >= AREA_RANGES[:, :1]) & (areas <= AREA_RANGES[:, 1:])
