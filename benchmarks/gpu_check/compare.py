"""Comparison of a model's output with the expected output for a test image."""

from collections.abc import Sequence

import numpy as np

from benchmarks.gpu_check.setup import ReferenceImage
from peakbox.boxes.compare import compare_candidates
from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
from peakbox.card import Card
from peakbox.results import Detection, Options

# Reduced precision perturbs boxes and scores, and can move a peak to the next cell, so only most of
# the top candidates must match. `prepare` verifies that no other test image's output does.
_TOP_CANDIDATE_COUNT, MIN_MATCHED_FRACTION = 10, 0.7
_BOX_ATOL_PX, _BOX_RTOL, _SCORE_ATOL = 1.0, 0.02, 0.03


class MismatchError(Exception):
    pass


def verify_exact(candidates: Candidates, test_image: ReferenceImage) -> float:
    """Verify agreement within float32 rounding, and return the largest difference in pixels."""
    verify_close(candidates, test_image.candidates)
    differences = [
        compare_candidates(test_image.candidates, candidates, test_image.stable_score),
        compare_candidates(candidates, test_image.candidates, test_image.stable_score),
    ]
    max_difference = float(max(difference.box_errors.max(initial=0) for difference in differences))
    if not all(difference.is_matched.all() for difference in differences):
        raise MismatchError(f"boxes differ from the reference, by up to {max_difference:.3g} px")
    return max_difference


def verify_close(candidates: Candidates, expected: Candidates) -> float:
    """Verify approximate agreement, and return the fraction of top candidates that match."""
    if (
        not np.isfinite(candidates.scores).all()
        or not np.isfinite(candidates.boxes[candidates.scores > 0]).all()
    ):
        raise MismatchError("a box or score is NaN or infinite")
    fraction = compute_agreement(candidates, expected)
    if fraction < MIN_MATCHED_FRACTION:
        raise MismatchError(f"only {fraction:.0%} of the best boxes agree with the reference")
    return fraction


def compute_agreement(candidates: Candidates, others: Candidates) -> float:
    return min(
        _compute_matched_fraction(candidates, others), _compute_matched_fraction(others, candidates)
    )


def _compute_matched_fraction(candidates: Candidates, others: Candidates) -> float:
    """Return the fraction of top candidates matched in class, box and score, or 0 if none."""
    top_indices = [
        index
        for index in np.argsort(-candidates.scores)[:_TOP_CANDIDATE_COUNT]
        if candidates.scores[index] > 0
    ]
    matched_count = 0
    for index in top_indices:
        box = candidates.boxes[index]
        tolerance = _BOX_ATOL_PX + _BOX_RTOL * np.abs(box[2:] - box[:2]).max()
        same_class = others.classes == candidates.classes[index]
        same_box = np.abs(others.boxes - box).max(1, initial=0) <= tolerance
        same_score = np.abs(others.scores - candidates.scores[index]) <= _SCORE_ATOL
        matched_count += bool((same_class & same_box & same_score).any())
    return matched_count / len(top_indices) if top_indices else 0


def compute_expected_response(test_image: ReferenceImage, card: Card) -> Candidates:
    """Return the detections that a server should return at min_score=0."""
    config = PostprocessConfig.from_options(card, Options(min_score=0))
    return to_candidates(
        select_detections(test_image.candidates, test_image.preprocessed.transform, config)
    )


def to_candidates(detections: Sequence[Detection]) -> Candidates:
    return Candidates(
        np.array([detection.box for detection in detections], np.float32).reshape(-1, 4),
        np.array([detection.score for detection in detections], np.float32),
        np.array([detection.class_id for detection in detections], np.int64),
    )
