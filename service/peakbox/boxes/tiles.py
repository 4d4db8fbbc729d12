"""Sliced inference: splitting an image into overlapping tiles, and merging their detections.

A seam is a tile edge that is not an image edge. A box is truncated if a seam cuts it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.geometry import box_area, box_intersection, box_iou, clip_boxes
from peakbox.errors import TooLarge
from peakbox.results import Detection
from peakbox.type_aliases import Float64Array, Int64Array, Size

MAX_TILES = 2000
_MIN_OVERLAP = 0.2  # as a fraction of the tile size, like the next two
_SEAM_TOLERANCE = 0.02  # a box that ends this close to a seam is truncated
_MAX_SEAM_DISTANCE = 0.1  # so is one this close, if another window's box extends past the seam
_MIN_CONTAINMENT = 0.8  # that box must contain this fraction of the truncated box
_MIN_SCORE_RATIO = 0.5  # and have this fraction of its score
_MATCH_IOU = 0.5  # minimum IoU of two boxes of one object, in the region that both windows cover
_MAX_NESTED_AREA_RATIO = 9  # nested boxes whose areas differ by more are two objects
_BLOCK_SIZE = 256  # boxes compared at a time, which bounds the memory
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])  # the direction of each coordinate as a box grows

Window = tuple[int, int, int, int]  # x1, y1, x2, y2


def compute_windows(size: Size, tile_size: int) -> list[Window]:
    """Return the full image followed by its tiles, or one tile if the image fits in it."""
    columns = _compute_spans(size[0], tile_size)
    rows = _compute_spans(size[1], tile_size)
    tile_count = len(columns) * len(rows)
    if tile_count > MAX_TILES:
        raise TooLarge(
            f"tile={tile_size} splits this {size[0]}x{size[1]} image into {tile_count:,} tiles, "
            f"and the limit is {MAX_TILES:,}. Use a larger tile."
        )
    tiles = [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]
    return [(0, 0, *size), *tiles] if tile_count > 1 else tiles


def _compute_spans(length: int, tile_size: int) -> list[tuple[int, int]]:
    if length <= tile_size:
        return [(0, length)]
    step_count = math.ceil((length - tile_size) / (tile_size * (1 - _MIN_OVERLAP)))
    starts = (round(step * (length - tile_size) / step_count) for step in range(step_count + 1))
    return [(start, start + tile_size) for start in starts]


class _TileDetections(NamedTuple):
    """The detections of all windows, one per row, in image coordinates."""

    boxes: Float64Array
    scores: Float64Array
    windows: Float64Array  # the window of each detection
    seam_distances: Float64Array  # per box edge, in tile sizes; infinite at an image edge

    def take(self, rows: Int64Array) -> "_TileDetections":
        return _TileDetections(
            self.boxes[rows], self.scores[rows], self.windows[rows], self.seam_distances[rows]
        )


def merge_tile_detections(
    window_detections: Sequence[Sequence[Detection]],
    windows: Sequence[Window],
    max_detections: int,
    across_classes: bool = False,
) -> list[Detection]:
    """Merge per-window detections into one box per object, by descending score.

    The input boxes are relative to their windows, and the output boxes to the image.
    """
    detections = [detection for group in window_detections for detection in group]
    if len(windows) == 1 or not detections:
        return detections
    counts = [len(group) for group in window_detections]
    table = _stack_detections(detections, windows, counts)
    classes = np.array([0 if across_classes else d.class_id for d in detections])
    scores = table.scores.tolist()

    matches: list[list[int]] = [[] for _ in detections]  # other boxes of the same object
    is_truncated = np.asarray((table.seam_distances <= _SEAM_TOLERANCE).any(axis=1))
    nested_pairs: list[tuple[int, int]] = []
    for first, second in _find_intersecting_pairs(table.boxes, classes, windows, counts):
        pairs = table.take(first), table.take(second)
        is_match, is_first_truncated, is_second_truncated = _match_pairs(*pairs)
        is_nested = ~is_match & _are_nested(*pairs, is_first_truncated | is_second_truncated)
        nested_pairs += zip(first[is_nested].tolist(), second[is_nested].tolist(), strict=True)
        is_truncated[first[(is_match | is_nested) & is_first_truncated]] = True
        is_truncated[second[(is_match | is_nested) & is_second_truncated]] = True
        for a, b in zip(first[is_match].tolist(), second[is_match].tolist(), strict=True):
            matches[a].append(b)
            matches[b].append(a)

    merged: list[Detection] = []
    truncated_flags = is_truncated.tolist()
    boxes = table.boxes.round(2).tolist()
    visited = _resolve_nested_pairs(nested_pairs, matches, truncated_flags, scores, counts)
    for best in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if best in visited:
            continue
        rows = _collect_object_rows(best, matches, truncated_flags, scores, visited)
        x1, y1, x2, y2 = zip(*(boxes[row] for row in rows), strict=True)
        box = (min(x1), min(y1), max(x2), max(y2))
        merged.append(detections[best].model_copy(update={"box": box}))
        if len(merged) == max_detections:
            break
    return merged


def _stack_detections(
    detections: Sequence[Detection], windows: Sequence[Window], counts: Sequence[int]
) -> _TileDetections:
    box_windows = np.repeat(np.array(windows, np.float64), counts, axis=0)
    boxes = np.array([detection.box for detection in detections]) + np.tile(box_windows[:, :2], 2)
    seam_distances = np.abs(boxes - box_windows) / _get_window_sizes(box_windows)
    scores = np.array([detection.score for detection in detections])
    return _TileDetections(
        boxes, scores, box_windows, np.where(box_windows == windows[0], np.inf, seam_distances)
    )


def _get_window_sizes(windows: Float64Array) -> Float64Array:
    longest: Float64Array = (windows[:, 2:] - windows[:, :2]).max(axis=1, keepdims=True)
    return longest


def _find_intersecting_pairs(
    boxes: Float64Array, classes: Int64Array, windows: Sequence[Window], counts: Sequence[int]
) -> Iterator[tuple[Int64Array, Int64Array]]:
    """Yield intersecting same-class boxes from different windows, as two index arrays."""
    bounds = np.array(windows, np.float64)
    rows_by_window = np.split(np.arange(len(boxes)), np.cumsum(counts)[:-1])
    # Each tile is compared with the full image and a few neighbors, so the cost is linear.
    for tile in range(1, len(windows)):
        neighbors = np.flatnonzero(box_intersection(bounds[:tile], bounds[tile]))
        others = np.concatenate([rows_by_window[window] for window in neighbors])
        others = others[box_intersection(boxes[others], bounds[tile]) > 0]
        for start in range(0, counts[tile], _BLOCK_SIZE):
            block = rows_by_window[tile][start : start + _BLOCK_SIZE]
            intersects = box_intersection(boxes[block, None], boxes[others]) > 0
            block_index, other_index = np.nonzero(
                intersects & (classes[block, None] == classes[others])
            )
            yield block[block_index], others[other_index]


def _match_pairs(
    a: _TileDetections, b: _TileDetections
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
    """Return three masks: the pair is one object, `a` is truncated, and `b` is truncated."""
    a_truncated = _find_truncated_edges(a, b)
    b_truncated = _find_truncated_edges(b, a)
    # Predicted boxes often end just before a seam, so extend truncated edges to it.
    a_boxes = np.where(a_truncated, a.windows, a.boxes)
    b_boxes = np.where(b_truncated, b.windows, b.boxes)
    ious = box_iou(
        clip_boxes(a_boxes, _get_visible_bounds(b, b_truncated)),
        clip_boxes(b_boxes, _get_visible_bounds(a, a_truncated)),
    )
    return ious > _MATCH_IOU, np.any(a_truncated, axis=1), np.any(b_truncated, axis=1)


def _are_nested(
    a: _TileDetections, b: _TileDetections, is_inner_truncated: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return where one box contains the other, and both windows cover both, or a seam cuts it."""
    a_areas, b_areas = box_area(a.boxes), box_area(b.boxes)
    smaller, larger = np.minimum(a_areas, b_areas), np.maximum(a_areas, b_areas)
    is_covered = (box_intersection(a.windows, b.boxes) >= _MIN_CONTAINMENT * b_areas) & (
        box_intersection(b.windows, a.boxes) >= _MIN_CONTAINMENT * a_areas
    )
    is_nested: NDArray[np.bool_] = (
        (box_intersection(a.boxes, b.boxes) >= _MIN_CONTAINMENT * smaller)
        & (larger <= _MAX_NESTED_AREA_RATIO * smaller)
        & (is_covered | is_inner_truncated)
    )
    return is_nested


def _resolve_nested_pairs(
    pairs: Sequence[tuple[int, int]],
    matches: list[list[int]],
    is_truncated: Sequence[bool],
    scores: Sequence[float],
    counts: Sequence[int],
) -> set[int]:
    """Add the nested `pairs` that are one object to `matches`, and return the rows to discard.

    The full image's box yields to a tile's complete one, which has the higher resolution. Other
    boxes are one object unless either window detects both.
    """
    window_indices = np.repeat(np.arange(len(counts)), counts).tolist()
    matched_windows = [{window_indices[row] for row in rows} for rows in matches]
    discarded = set()
    for a, b in pairs:
        if window_indices[b] == 0 and not is_truncated[a]:
            if scores[a] >= _MIN_SCORE_RATIO * scores[b]:
                discarded.add(b)
        elif not (
            window_indices[a] in matched_windows[b] or window_indices[b] in matched_windows[a]
        ):
            matches[a].append(b)
            matches[b].append(a)
    return discarded


def _find_truncated_edges(
    detections: _TileDetections, others: _TileDetections
) -> NDArray[np.bool_]:
    """Return a mask of the box edges near a seam that the other box extends past."""
    extends_past = (
        others.boxes - detections.windows
    ) * _OUTWARD_SIGNS > _SEAM_TOLERANCE * _get_window_sizes(detections.windows)
    is_contained = box_intersection(detections.boxes, others.boxes) >= _MIN_CONTAINMENT * box_area(
        detections.boxes
    )
    is_confident = others.scores >= _MIN_SCORE_RATIO * detections.scores
    is_truncated: NDArray[np.bool_] = (
        extends_past
        & (detections.seam_distances <= _MAX_SEAM_DISTANCE)
        & (is_contained & is_confident)[:, None]
    )
    return is_truncated


def _get_visible_bounds(
    detections: _TileDetections, is_truncated: NDArray[np.bool_]
) -> Float64Array:
    """Return, per box edge, the coordinate of the seam that truncates it, or infinity."""
    return np.where(
        is_truncated | (detections.seam_distances <= _SEAM_TOLERANCE),
        detections.windows,
        _OUTWARD_SIGNS * np.inf,
    )


def _collect_object_rows(
    best: int,
    matches: Sequence[Sequence[int]],
    is_truncated: Sequence[bool],
    scores: Sequence[float],
    visited: set[int],
) -> list[int]:
    """Add one object's rows to `visited`, and return those whose union is its box."""
    visited.add(best)
    members = [best]
    complete_row = None if is_truncated[best] else best
    next_index = 0
    # Breadth-first search over truncated boxes, until a complete box is found.
    while complete_row is None and next_index < len(members):
        new_rows = [row for row in matches[members[next_index]] if row not in visited]
        visited.update(new_rows)
        members += new_rows
        next_index += 1
        complete_rows = [row for row in new_rows if not is_truncated[row]]
        complete_row = max(complete_rows, key=scores.__getitem__, default=None)
    if complete_row is None:
        return members
    visited.update(matches[complete_row])
    return [complete_row]
