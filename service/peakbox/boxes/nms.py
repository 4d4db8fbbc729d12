"""Non-maximum suppression within each class, hard or soft."""

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.geometry import box_iou
from peakbox.card import Nms
from peakbox.type_aliases import Float64Array

# IoUs are computed in blocks of rows: one NumPy pass for a few candidates, and no full matrix for
# thousands.
_IOUS_PER_BLOCK = 10_000
_MAX_CACHED_ROWS = 1024  # Soft-NMS caches its blocks up to this many boxes.

_MIN_THRESHOLD = 1e-30  # far below this, a threshold rounds to 0 in float32

# ExtremeNet's ghost box removal considers this many boxes.
_GHOST_TOP_K = 100


def passes_threshold(scores: NDArray[np.floating], min_score: float) -> NDArray[np.bool_]:
    """Return a mask of `scores >= min_score`. Unused rows, with score 0, never pass."""
    return scores >= min_score if min_score > _MIN_THRESHOLD else scores > 0


def apply_nms(
    boxes: Float64Array,
    scores: NDArray[np.floating],
    classes: NDArray[np.integer],
    config: Nms,
    image_size: tuple[int, int],
    *,
    min_score: float = 0,
    max_detections: int | None = None,
) -> tuple[list[int], list[float]]:
    """Return the kept row indices by descending score, and their scores after Soft-NMS."""
    if config.ghosts and config.iou < 1:
        return _apply_nms_with_ghost_removal(
            boxes, scores, classes, config, image_size, min_score, max_detections
        )
    if max_detections is None:
        max_detections = len(boxes)
    if config.kind != "hard" and config.iou < 1:
        return _apply_soft_nms(
            boxes, scores, classes, config, image_size, min_score, max_detections
        )

    passing_count = np.count_nonzero(passes_threshold(scores, min_score))
    remaining = (-scores).argsort(kind="stable")[:passing_count]
    if config.iou < 1:
        remaining = _apply_hard_nms(boxes, classes, remaining, config, image_size, max_detections)
    kept = remaining[:max_detections]
    return kept.tolist(), scores[kept].tolist()


def _apply_hard_nms(
    boxes: Float64Array,
    classes: NDArray[np.integer],
    remaining: NDArray[np.intp],
    config: Nms,
    image_size: tuple[int, int],
    max_detections: int,
) -> NDArray[np.intp]:
    """Run greedy NMS on the row indices `remaining`, sorted by descending score."""
    kept: list[np.intp] = []
    while len(remaining) and len(kept) < max_detections:
        block_size = _get_block_size(len(remaining))
        is_overlapping, _ = _find_overlaps(
            slice(block_size), boxes[remaining], classes[remaining], config, image_size
        )
        is_suppressed = np.zeros(len(remaining), bool)
        for index in range(len(is_overlapping)):
            if not is_suppressed[index]:
                kept.append(remaining[index])
                is_suppressed |= is_overlapping[index]
        remaining = remaining[block_size:][~is_suppressed[block_size:]]
    return np.array(kept, np.intp)


def _apply_soft_nms(
    boxes: Float64Array,
    scores: NDArray[np.floating],
    classes: NDArray[np.integer],
    config: Nms,
    image_size: tuple[int, int],
    min_score: float,
    max_detections: int,
) -> tuple[list[int], list[float]]:
    def compute_factors(rows: slice) -> Float64Array:
        """Return the decay factor that each of `rows` applies to every box's score."""
        is_overlapping, ious = _find_overlaps(rows, boxes, classes, config, image_size)
        return np.where(is_overlapping, _compute_decay(ious, config), 1.0)

    block_size = _get_block_size(len(boxes))
    blocks: dict[int, Float64Array] = {}

    def get_row_factors(row: int) -> Float64Array:
        if len(boxes) > _MAX_CACHED_ROWS:
            return compute_factors(slice(row, row + 1)).ravel()
        index = row % block_size
        start = row - index
        if start not in blocks:
            blocks[start] = compute_factors(slice(start, start + block_size))
        row_factors: Float64Array = blocks[start][index]
        return row_factors

    current_scores = scores.astype(np.float64)
    kept: list[int] = []
    kept_scores: list[float] = []
    for _ in range(min(max_detections, len(current_scores))):
        best = int(current_scores.argmax())
        score = float(current_scores[best])
        if score <= 0 or score < min_score:
            break
        kept.append(best)
        kept_scores.append(score)
        current_scores[best] = 0
        factor = get_row_factors(best)
        current_scores *= factor
        if min_score < config.floor:  # otherwise such a row is never reached
            current_scores[(factor < 1) & (current_scores < config.floor)] = 0
    return kept, kept_scores


def apply_box_voting(
    boxes: Float64Array,
    scores: NDArray[np.floating],
    classes: NDArray[np.integer],
    kept: list[int],
    config: Nms,
) -> Float64Array:
    """Return each kept box as the weighted mean of itself and the boxes that it suppressed."""
    assert config.merge_power is not None
    merged = boxes[kept]
    current_scores = scores.astype(np.float64)  # decayed as in Soft-NMS
    for index, row in enumerate(kept):
        current_scores[row] = 0
        ious = box_iou(boxes[row], boxes, config.plus_one)
        is_overlapping = (current_scores > 0) & (ious > config.iou) & (classes == classes[row])
        factor = np.where(is_overlapping, _compute_decay(ious, config), 1.0)
        weights = scores * (1 - factor) ** config.merge_power
        weights[row] = scores[row]
        merged[index] = np.average(boxes, 0, weights)
        current_scores *= factor
        current_scores[is_overlapping & (current_scores < config.floor)] = 0
    return merged


def _apply_nms_with_ghost_removal(
    boxes: Float64Array,
    scores: NDArray[np.floating],
    classes: NDArray[np.integer],
    config: Nms,
    image_size: tuple[int, int],
    min_score: float,
    max_detections: int | None,
) -> tuple[list[int], list[float]]:
    base_config = config.model_copy(update={"ghosts": False})
    max_rows = max(max_detections or len(boxes), _GHOST_TOP_K)
    # Boxes below `min_score` contribute to ghost detection, so threshold afterwards.
    rows, kept_scores = apply_nms(
        boxes, scores, classes, base_config, image_size, max_detections=max_rows
    )
    kept_scores = _penalize_ghost_boxes(boxes[rows], np.array(kept_scores), classes[rows])
    order = [
        i
        for i in np.argsort(np.negative(kept_scores), kind="stable")
        if kept_scores[i] >= min_score
    ]
    return [rows[i] for i in order[:max_detections]], [
        kept_scores[i] for i in order[:max_detections]
    ]


def _penalize_ghost_boxes(
    boxes: Float64Array, scores: Float64Array, classes: NDArray[np.integer]
) -> list[float]:
    """Halve the score of ghost boxes, which enclose several collinear objects of one class.

    The rows must be sorted by descending score.
    """
    for row in np.flatnonzero(scores[:_GHOST_TOP_K] > 0.2):
        is_contained = (boxes[:, :2] >= boxes[row, :2]).all(1) & (
            boxes[:, 2:] <= boxes[row, 2:]
        ).all(1)
        if (scores * (is_contained & (classes == classes[row])))[:_GHOST_TOP_K].sum() > 3 * scores[
            row
        ]:
            scores[row] /= 2
    return [float(score) for score in scores]


def _get_block_size(row_count: int) -> int:
    return _IOUS_PER_BLOCK // (row_count + 1) + 1


def _find_overlaps(
    rows: slice,
    boxes: Float64Array,
    classes: NDArray[np.integer],
    config: Nms,
    image_size: tuple[int, int],
) -> tuple[NDArray[np.bool_], Float64Array]:
    """Return the suppression mask and the IoU matrix of `rows` against all boxes."""
    ious = box_iou(boxes[rows, None], boxes, config.plus_one)
    is_overlapping = (ious > config.iou) & (classes[rows, None] == classes)
    if config.distance_power is not None:  # The penalty only lowers the IoU.
        row_indices, column_indices = is_overlapping.nonzero()
        distances = _compute_diou_penalty(
            boxes[rows][row_indices], boxes[column_indices], image_size
        )
        ious[row_indices, column_indices] -= distances**config.distance_power
        is_overlapping &= ious > config.iou
    return is_overlapping, ious


def _compute_decay(ious: Float64Array, config: Nms) -> Float64Array | float:
    if config.kind == "gaussian":
        return np.exp(-(ious**2) / config.sigma)
    return 1 - ious if config.kind == "linear" else 0.0


def _compute_diou_penalty(
    a: Float64Array, b: Float64Array, image_size: tuple[int, int]
) -> Float64Array:
    """Return the squared center distance over the enclosing box's squared diagonal, per row.

    Darknet measures both in coordinates normalized by `image_size`.
    """
    scale = np.array(image_size * 2)
    ax1, ay1, ax2, ay2 = (a / scale).T
    bx1, by1, bx2, by2 = (b / scale).T
    squared_distance = ((ax1 + ax2 - (bx1 + bx2)) ** 2 + (ay1 + ay2 - (by1 + by2)) ** 2) / 4
    width = np.maximum(ax2, bx2) - np.minimum(ax1, bx1)
    height = np.maximum(ay2, by2) - np.minimum(ay1, by1)
    ratio: Float64Array = squared_distance / np.maximum(width**2 + height**2, 1e-12)
    return ratio
