"""Detection error types and their effect on AP, after TIDE (Bolya et al., 2020)."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from peakbox.evaluation.average_precision import (
    Evaluation,
    compute_precision_curve,
    count_boxes,
    rank_by_class,
)
from peakbox.evaluation.box_matching import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_THRESHOLDS,
    NO_INDEX,
    TRUE_POSITIVE,
    ImageMatches,
    find_overlaps,
)
from peakbox.type_aliases import BoolArray, Int64Array

BACKGROUND_IOU = 0.1  # below this, a detection is not associated with the object


class ErrorType(IntEnum):
    CLASSIFICATION = 0
    LOCALIZATION = 1
    DUPLICATE = 2
    BACKGROUND = 3
    MISS = 4


class ErrorRecord(NamedTuple):
    error_type: ErrorType
    class_id: int  # the ground truth's, or else the prediction's
    prediction_index: int  # or NO_INDEX
    target_index: int  # the ground-truth box, or NO_INDEX


@dataclass(frozen=True)
class ImageErrors:
    """An image's matches at IoU 0.5, with the error type of each false positive."""

    matches: ImageMatches
    error_types: Int64Array  # per prediction: an ErrorType, or NO_INDEX
    target_indices: Int64Array  # per prediction: its ground-truth box, or NO_INDEX

    def get_score_mask(self, min_score: float) -> BoolArray:
        return self.matches.predictions.scores >= min_score

    def find_true_positives(self, min_score: float) -> Int64Array:
        return np.flatnonzero(
            self.get_score_mask(min_score) & (self.matches.outcomes[0, 0] == TRUE_POSITIVE)
        )

    def find_missed_targets(self, min_score: float) -> Int64Array:
        """Return the ground-truth boxes with no associated prediction, even a false positive."""
        missed = self.matches.ground_truth.is_evaluated[0].copy()
        missed[
            self.target_indices[self.get_score_mask(min_score) & (self.target_indices != NO_INDEX)]
        ] = False
        return np.flatnonzero(missed)

    def list_errors(self, min_score: float) -> list[ErrorRecord]:
        ground_truth, predictions = self.matches.ground_truth, self.matches.predictions
        errors = []
        for prediction_index in np.flatnonzero(
            self.get_score_mask(min_score) & (self.error_types != NO_INDEX)
        ).tolist():
            target_index = int(self.target_indices[prediction_index])
            class_id = (
                predictions.classes[prediction_index]
                if target_index == NO_INDEX
                else ground_truth.classes[target_index]
            )
            errors.append(
                ErrorRecord(
                    ErrorType(self.error_types[prediction_index]),
                    int(class_id),
                    prediction_index,
                    target_index,
                )
            )
        for target_index in self.find_missed_targets(min_score).tolist():
            errors.append(
                ErrorRecord(
                    ErrorType.MISS, int(ground_truth.classes[target_index]), NO_INDEX, target_index
                )
            )
        return errors

    def get_correctable_mask(self) -> BoolArray:
        """Mark the highest-scoring false positive of each unmatched ground-truth box."""
        candidates = np.flatnonzero(
            (self.error_types != NO_INDEX)
            & (self.target_indices != NO_INDEX)
            & ~np.isin(self.target_indices, self.matches.matched_targets)
        )
        _, first_indices = np.unique(self.target_indices[candidates], return_index=True)
        mask = np.zeros(len(self.error_types), bool)
        mask[candidates[first_indices]] = True
        return mask


def classify_errors(matches: ImageMatches) -> ImageErrors:
    ground_truth, predictions = matches.ground_truth, matches.predictions
    is_false_positive = matches.outcomes[0, 0] == FALSE_POSITIVE
    error_types = np.where(is_false_positive, ErrorType.BACKGROUND, NO_INDEX)
    target_indices = matches.matched_targets.copy()

    pairs = find_overlaps(predictions, ground_truth, BACKGROUND_IOU)
    same_class = (
        predictions.classes[pairs.prediction_indices] == ground_truth.classes[pairs.target_indices]
    )
    is_localized = pairs.iou >= IOU_THRESHOLDS[0]
    is_relevant = (
        is_false_positive[pairs.prediction_indices]
        & ground_truth.is_evaluated[0, pairs.target_indices]
        & (same_class | is_localized)
    )
    pair_types = np.select(
        [~same_class, is_localized],
        [ErrorType.CLASSIFICATION, ErrorType.DUPLICATE],
        ErrorType.LOCALIZATION,
    )
    # A prediction's pairs are sorted by ascending IoU, so its last pair is the best.
    reversed_pairs = np.flatnonzero(is_relevant)[::-1]
    detections, best_pairs = np.unique(pairs.prediction_indices[reversed_pairs], return_index=True)
    error_types[detections] = pair_types[reversed_pairs[best_pairs]]
    target_indices[detections] = pairs.target_indices[reversed_pairs[best_pairs]]
    return ImageErrors(matches, error_types, target_indices)


def compute_ap_gains(evaluation: Evaluation, images: list[ImageErrors]) -> dict[ErrorType, float]:
    """Return the AP50 points gained by correcting each error type in isolation."""
    class_count, class_ids = len(evaluation.names), evaluation.class_ids
    box_counts = count_boxes(evaluation.images, class_count)[0]
    scores = np.concatenate([image.matches.predictions.scores for image in images])
    classes = np.concatenate([image.matches.predictions.classes for image in images])
    outcomes = np.concatenate([image.matches.outcomes[0, 0] for image in images])
    error_types = np.concatenate([image.error_types for image in images])
    is_correctable = np.concatenate([image.get_correctable_mask() for image in images])
    true_classes = np.concatenate([_get_target_classes(image) for image in images])
    missed = np.concatenate(
        [image.matches.ground_truth.classes[image.find_missed_targets(0)] for image in images]
    )

    def compute_corrected_ap50(error_type: ErrorType | None) -> float:
        # Each object's best false positive becomes a true positive. The others are ignored.
        has_type = error_types == error_type
        is_corrected = has_type & is_correctable
        new_outcomes = np.select(
            [is_corrected, has_type], [TRUE_POSITIVE, IGNORED], outcomes
        ).astype(np.int8)
        new_classes = np.where(is_corrected, true_classes, classes)
        target_counts = (
            box_counts - np.bincount(missed, minlength=class_count)
            if error_type == ErrorType.MISS
            else box_counts
        )
        class_aps = [
            compute_precision_curve(new_outcomes[rows], count).mean() if count else 1
            for rows, count in zip(
                rank_by_class(new_classes, scores, class_ids), target_counts[class_ids], strict=True
            )
        ]
        return 100 * float(np.mean(class_aps))

    baseline = compute_corrected_ap50(None)
    return {
        error_type: max(0, compute_corrected_ap50(error_type) - baseline)
        for error_type in ErrorType
    }


def _get_target_classes(image: ImageErrors) -> Int64Array:
    """Return each prediction's ground-truth class. Index -1 selects the appended NO_INDEX."""
    return np.append(image.matches.ground_truth.classes, NO_INDEX)[image.target_indices]


def count_confusions(images: list[ImageErrors], min_score: float) -> Counter[tuple[int, int]]:
    """Count (ground-truth class, predicted class) pairs. Either may be NO_INDEX.

    Each ground-truth box and each prediction is counted once.
    """
    counts: Counter[tuple[int, int]] = Counter()
    for image in images:
        ground_truth, predictions = image.matches.ground_truth, image.matches.predictions
        predicted_classes = np.full(len(ground_truth.classes), NO_INDEX)
        unmatched_classes = []
        true_positives = image.find_true_positives(min_score)
        predicted_classes[image.target_indices[true_positives]] = predictions.classes[
            true_positives
        ]
        for error_type, _, prediction_index, target_index in image.list_errors(min_score):
            if (
                error_type == ErrorType.CLASSIFICATION
                and predicted_classes[target_index] == NO_INDEX
            ):
                predicted_classes[target_index] = predictions.classes[prediction_index]
            elif prediction_index != NO_INDEX:
                unmatched_classes.append(int(predictions.classes[prediction_index]))
        is_evaluated = ground_truth.is_evaluated[0]
        counts.update(
            zip(
                ground_truth.classes[is_evaluated].tolist(),
                predicted_classes[is_evaluated].tolist(),
                strict=True,
            )
        )
        counts.update((NO_INDEX, class_id) for class_id in unmatched_classes)
    return counts
