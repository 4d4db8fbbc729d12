"""The assignment of one frame's detections to tracks, in stages of decreasing certainty."""

from dataclasses import dataclass

import numpy as np

from peakbox.boxes import geometry
from peakbox.type_aliases import BoolArray, Float64Array, Int64Array, Size
from peakbox.video.tracking.matching import find_overlapping_pairs, match_greedily

UNASSIGNED = -1

_CLASS_MISMATCH_FACTOR = 0.45  # scales the IoU, to prefer the same class
_MAX_SIZE_RATIO = 1.6  # per side, in association by distance and of a lost track
# Boxes of different classes are one object above the first IoU. The second applies to a track that
# has had such a duplicate, so that jitter does not split it.
_DUPLICATE_IOU, _KNOWN_DUPLICATE_IOU = 0.7, 0.5


@dataclass(frozen=True)
class Boxes:
    corners: Float64Array  # x1, y1, x2, y2
    class_ids: Int64Array


class Association:
    """Assigns `detected` boxes to `predicted` ones, which have moved by `displacements`.

    A track that `is_lost` needs a box of a similar height, since its position is uncertain.
    """

    def __init__(
        self,
        predicted: Boxes,
        displacements: Float64Array,
        is_lost: BoolArray,
        detected: Boxes,
        frame_size: Size | None,
    ) -> None:
        self._predicted, self._detected = predicted, detected
        self.track_indices = np.full(len(detected.corners), UNASSIGNED)  # for each detection
        self._is_track_free = np.ones(len(predicted.corners), bool)

        self._rows, self._columns = find_overlapping_pairs(predicted.corners, detected.corners)
        a, b = predicted.corners[self._rows], detected.corners[self._columns]
        if frame_size is not None:  # compare only what both frames show
            frame = np.array([0, 0, *frame_size], np.float64)
            shifted_frames = frame + np.tile(displacements[self._rows], 2)
            a, b = geometry.clip_boxes(a, frame), geometry.clip_boxes(b, shifted_frames)
        is_same_class = predicted.class_ids[self._rows] == detected.class_ids[self._columns]
        self._ious = geometry.box_iou(a, b) * np.where(is_same_class, 1, _CLASS_MISMATCH_FACTOR)
        shorter, taller = np.sort([a[:, 3] - a[:, 1], b[:, 3] - b[:, 1]], 0)
        self._ious[is_lost[self._rows] & (taller > _MAX_SIZE_RATIO * shorter)] = 0

    def has_free_pair(self, detections: BoolArray) -> bool:
        """Return whether a track and one of the selected `detections` are both unassigned."""
        return bool(self._is_track_free.any() and self._select_free(detections).any())

    def match_by_overlap(self, tracks: BoolArray, detections: BoolArray, min_iou: float) -> None:
        """Match the free ones among the selected `tracks` and `detections`."""
        rows, columns = self._rows, self._columns
        is_free = (tracks & self._is_track_free)[rows] & self._select_free(detections)[columns]
        if is_free.any():
            self._assign_best(rows, columns, (self._ious - min_iou) * is_free)

    def match_by_distance(self, max_distances: Float64Array, detections: BoolArray) -> None:
        """Match similarly sized boxes whose centers are within `max_distances`, in box sizes."""
        rows = np.flatnonzero(self._is_track_free & (max_distances > 0))
        columns = np.flatnonzero(self._select_free(detections))
        if not len(rows) or not len(columns):
            return
        predicted = xyxy_to_cxcywh(self._predicted.corners)
        sizes = np.sqrt(predicted[:, 2] * predicted[:, 3])
        radii = (max_distances * sizes)[rows, None]
        regions = np.hstack([predicted[rows, :2] - radii, predicted[rows, :2] + radii])
        pairs = find_overlapping_pairs(regions, self._detected.corners[columns])
        rows, columns = rows[pairs[0]], columns[pairs[1]]

        a, b = predicted[rows], xyxy_to_cxcywh(self._detected.corners[columns])
        distances = np.linalg.norm(b[:, :2] - a[:, :2], axis=1) / sizes[rows]
        log_size_ratios = np.abs(np.log(b[:, 2:] / a[:, 2:])).max(1)
        is_same_class = self._predicted.class_ids[rows] == self._detected.class_ids[columns]
        is_within_gate = (
            (distances < max_distances[rows])
            & (is_same_class | (distances < _CLASS_MISMATCH_FACTOR))
            & (log_size_ratios < np.log(_MAX_SIZE_RATIO))
        )
        self._assign_best(rows, columns, is_within_gate / (1 + distances + 2 * log_size_ratios))

    def find_duplicates(self, detections: BoolArray, has_had_duplicate: BoolArray) -> Int64Array:
        """Return for each free detection the one that shows the same object, else its own index."""
        corners, class_ids = self._detected.corners, self._detected.class_ids
        originals = np.arange(len(corners))
        is_free = self._select_free(detections)
        if not is_free.any() or np.ptp(class_ids) == 0:
            return originals
        rows, columns = find_overlapping_pairs(corners[is_free], corners)
        rows = np.flatnonzero(is_free)[rows]
        ious = geometry.box_iou(corners[rows], corners[columns])
        is_known = np.append(has_had_duplicate, False)[self.track_indices[columns]]
        is_duplicate = (
            (ious > np.where(is_known, _KNOWN_DUPLICATE_IOU, _DUPLICATE_IOU))
            & (class_ids[rows] != class_ids[columns])
            & detections[columns]
            & (~is_free[columns] | (columns < rows))
        )
        order = np.lexsort((ious, rows))  # the best overlap is written last
        for pair in order[is_duplicate[order]]:
            originals[rows[pair]] = originals[columns[pair]]
        return originals

    def assign_pairs(self, rows: Int64Array, columns: Int64Array) -> None:
        self.track_indices[columns] = rows
        self._is_track_free[rows] = False

    def _assign_best(self, rows: Int64Array, columns: Int64Array, similarity: Float64Array) -> None:
        matches = match_greedily(rows, columns, similarity)
        self.assign_pairs(rows[matches], columns[matches])

    def _select_free(self, detections: BoolArray) -> BoolArray:
        return np.asarray(detections & (self.track_indices == UNASSIGNED))


def xyxy_to_cxcywh(boxes: Float64Array) -> Float64Array:
    """Convert (x1, y1, x2, y2) to (center x, center y, width, height), with a positive size."""
    start, end = boxes[:, :2], boxes[:, 2:]
    return np.hstack([(start + end) / 2, np.maximum(end - start, 1e-3)])
