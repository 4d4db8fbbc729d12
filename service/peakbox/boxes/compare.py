"""Comparison of the outputs of two runs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes import geometry
from peakbox.boxes.postprocess import Candidates
from peakbox.results import Detection

# float32 rounding errors are far below these.
BOX_TOLERANCE_PX = 0.25
BOX_RELATIVE_TOLERANCE = 1e-3
SCORE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class CandidateDifferences:
    """Per candidate: its score, and its difference from the closest one in another run."""

    scores: NDArray[np.float64]
    box_errors: NDArray[np.float64]
    score_errors: NDArray[np.float64]
    is_matched: NDArray[np.bool_]


def compare_candidates(
    candidates: Candidates, others: Candidates, min_score: float = 0
) -> CandidateDifferences:
    """Match each candidate above `min_score` to the closest of `others`, in any order."""
    matches = []
    is_selected = candidates.scores > min_score
    for box, score, class_id in zip(*(array[is_selected] for array in candidates), strict=True):
        is_same_class = others.classes == class_id
        box_errors = np.abs(others.boxes[is_same_class] - box).max(1, initial=0)
        score_errors = np.abs(others.scores[is_same_class] - score)
        tolerance = BOX_TOLERANCE_PX + BOX_RELATIVE_TOLERANCE * np.abs(box[2:] - box[:2]).max()
        costs = np.maximum(box_errors / tolerance, score_errors / SCORE_TOLERANCE)
        if len(costs):
            best = costs.argmin()
            matches.append((score, box_errors[best], score_errors[best], costs[best]))
        else:
            matches.append((score, np.inf, np.inf, np.inf))
    scores, box_error, score_error, cost = np.array(matches, np.float64).reshape(-1, 4).T
    return CandidateDifferences(scores, box_error, score_error, cost <= 1)


def count_matches(
    detections: Sequence[Detection],
    others: Sequence[Detection],
    min_iou: float = 0.85,
    score_tolerance: float = 0.05,
) -> int:
    """Count the `detections` that match one of `others` in class, IoU and score."""
    if not detections or not others:
        return 0
    boxes = np.array([d.box for d in detections])
    ious = geometry.box_iou(boxes[:, None], np.array([d.box for d in others]))
    is_similar = np.array(
        [
            [a.class_id == b.class_id and abs(a.score - b.score) <= score_tolerance for b in others]
            for a in detections
        ]
    )
    return int(((ious >= min_iou) & is_similar).any(1).sum())
