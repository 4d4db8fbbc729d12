"""A bootstrap of AP over images.

A resample is a weight for each image, so matching and ranking are done once for all resamples.
"""

from typing import NamedTuple

import numpy as np

from peakbox.evaluation.average_precision import (
    RECALL_THRESHOLDS,
    Evaluation,
    Outcomes,
    rank_by_class,
)
from peakbox.evaluation.box_matching import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from peakbox.type_aliases import Float64Array, Int64Array

RESAMPLE_COUNT = 1000

_SEED = 0
_MAX_CHUNK_ELEMENTS = 4_000_000  # resamples times detections, which bounds memory


class _ClassMatches(NamedTuple):
    target_images: Int64Array  # the image index of each ground-truth box
    detection_images: Int64Array  # the image index of each detection, by descending score
    matched_ranks: Int64Array  # the detections that match a box at any IoU threshold
    outcomes: Outcomes  # [IoU, matched detection]


class WeightedAp:
    """Computes the AP of a dataset in which each image is repeated a given number of times."""

    def __init__(self, evaluation: Evaluation) -> None:
        images, class_ids = evaluation.images, evaluation.class_ids
        scores = [image.predictions.scores for image in images]
        classes = np.concatenate([image.predictions.classes for image in images])
        outcomes = np.concatenate([image.outcomes[0] for image in images], axis=1)
        targets = [
            image.ground_truth.classes[image.ground_truth.is_evaluated[0]] for image in images
        ]
        target_classes = np.concatenate(targets)
        detection_images = np.repeat(np.arange(len(images)), list(map(len, scores)))
        target_images = np.repeat(np.arange(len(images)), list(map(len, targets)))

        self._classes = []
        rankings = rank_by_class(classes, np.concatenate(scores), class_ids)
        for class_id, rows in zip(class_ids, rankings, strict=True):
            ranks = np.flatnonzero((outcomes[:, rows] != FALSE_POSITIVE).any(axis=0))
            self._classes.append(
                _ClassMatches(
                    target_images[target_classes == class_id],
                    detection_images[rows[: ranks.max(initial=-1) + 1]],
                    ranks,
                    outcomes[:, rows[ranks]],
                )
            )
        self.max_row_count = max(
            len(matches.detection_images) + len(matches.target_images) for matches in self._classes
        )

    def compute(self, weights: Int64Array) -> Float64Array:
        """Return the AP in percent for each row of `weights`, or NaN if it selects no box."""
        ap_sums, class_counts = np.zeros(len(weights)), np.zeros(len(weights))
        for matches in self._classes:
            box_counts = weights[:, matches.target_images].sum(axis=1, keepdims=True)
            ap_sums += _compute_class_ap(matches, weights, np.maximum(box_counts, 1))
            class_counts += box_counts[:, 0] > 0
        return 100 * ap_sums / np.where(class_counts, class_counts, np.nan)


def resample_ap(evaluation: Evaluation) -> Float64Array:
    """Return the AP of each resample. All evaluations of one dataset get the same resamples."""
    weighted_ap, image_count = WeightedAp(evaluation), len(evaluation.images)
    generator = np.random.default_rng(_SEED)
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // max(weighted_ap.max_row_count, image_count))
    chunks = []
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        weights = [
            np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)
            for _ in range(min(chunk_size, RESAMPLE_COUNT - start))
        ]
        chunks.append(weighted_ap.compute(np.array(weights)))
    return np.concatenate(chunks)


def _compute_class_ap(
    matches: _ClassMatches, weights: Int64Array, box_counts: Int64Array
) -> Float64Array:
    """Return `compute_precision_curve`'s mean over all IoU thresholds, for each resample."""
    all_weights = weights[:, matches.detection_images]
    matched_weights = all_weights[:, matches.matched_ranks]
    cumulative_counts = all_weights.cumsum(axis=1)[:, matches.matched_ranks]
    precision_sums = np.zeros(len(weights))
    for outcomes in matches.outcomes:
        is_true_positive = outcomes == TRUE_POSITIVE  # only these can raise the envelope
        true_positives = matched_weights[:, is_true_positive].cumsum(axis=1)
        ignored_counts = (matched_weights * (outcomes == IGNORED)).cumsum(axis=1)
        detection_counts = (cumulative_counts - ignored_counts)[:, is_true_positive]
        precision = true_positives / np.maximum(detection_counts, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached_counts = np.searchsorted(RECALL_THRESHOLDS, true_positives / box_counts, "right")
        precision_sums += (envelope * np.diff(reached_counts, prepend=0)).sum(axis=1)
    return precision_sums / (len(matches.outcomes) * len(RECALL_THRESHOLDS))
