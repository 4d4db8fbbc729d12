"""Multi-object tracking based on ByteTrack (Zhang et al., ECCV 2022), with optical flow.

Detections above the score threshold are associated first. Low-score detections, such as those of
occluded objects, then update the remaining tracks but are not reported. A track's position is
measured in the pixels where possible, and is otherwise predicted by a Kalman filter.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

import numpy as np
from numpy.typing import NDArray

from peakbox.results import Detection
from peakbox.type_aliases import BoolArray, Float64Array, Int64Array
from peakbox.video.tracking import kalman
from peakbox.video.tracking.association import UNASSIGNED, Association, Boxes, xyxy_to_cxcywh
from peakbox.video.tracking.flow import BoxMotion, FlowFrame, measure_motion
from peakbox.video.tracking.timeline import Timeline

LOW_SCORE_FRACTION = 1 / 3  # of min_score: the lowest score that is used

_MIN_IOU = 0.2
_MIN_LOW_SCORE_IOU = 0.4
_MIN_MISSED_TENTATIVE_IOU = 0.5  # a box that was detected once and then missed is probably false
_MAX_TENTATIVE_FRAMES = 3
_MAX_DISTANCE_STDS = 3.5
# In box sizes. The larger distance needs evidence in the pixels that the object has moved.
_MAX_DISTANCE, _MAX_UNVERIFIED_SPEED, _MAX_LOST_DISTANCE = 4.0, 4.0, 0.7

_TRACK_DTYPE = np.dtype(
    [
        ("id", "i8"),
        ("class_id", "i8"),
        ("hit_count", "i8"),
        ("last_frame", "i8"),
        ("has_had_duplicate", "?"),
        *kalman.FILTER_FIELDS,
    ]
)


class Tracker:
    """Tracker for one recording. Trackers that share the `ids` iterator assign distinct IDs."""

    def __init__(
        self,
        min_score: float,
        ids: Iterator[int],
        class_min_scores: Mapping[int, float] | None = None,
    ) -> None:
        self._min_score = min_score
        self._class_min_scores = class_min_scores or {}
        self._ids = ids
        self._timeline = Timeline()
        self._tracks = np.zeros(0, _TRACK_DTYPE)  # in the first frame's pixels
        self._previous_frame: FlowFrame | None = None

    def update(
        self,
        detections: Sequence[Detection],
        time: float,
        image: NDArray[np.uint8] | None = None,
        is_repeat: bool = False,
    ) -> list[Detection]:
        """Process the next frame, and return its high-score detections in order, with track IDs.

        `image` is the frame's RGB pixels. The tracker neither modifies it nor keeps a reference.
        With `is_repeat`, the pixels are those of the previous frame, and `image` is not needed.
        Boxes of one object in several classes get the same ID.
        """
        high_score = [detection for detection in detections if self._is_high_score(detection)]
        ids = self._track_frame(high_score, detections, time, image, is_repeat=is_repeat)
        return [
            detection.model_copy(update={"track_id": id})
            for detection, id in zip(high_score, ids.tolist(), strict=True)
        ]

    def replay(
        self,
        tracked: Sequence[Detection],
        time: float,
        image: NDArray[np.uint8] | None = None,
        detections: Sequence[Detection] = (),
    ) -> None:
        """Restore the state from a frame that a previous run tracked, preserving its IDs.

        `detections` supplies the frame's low-score detections, which records omit.
        """
        ids = np.array([detection.track_id for detection in tracked], np.int64)
        self._track_frame(tracked, detections, time, image, ids)

    def _track_frame(
        self,
        high_score: Sequence[Detection],
        all_detections: Sequence[Detection],
        time: float,
        image: NDArray[np.uint8] | None,
        recorded_ids: Int64Array | None = None,
        is_repeat: bool = False,
    ) -> Int64Array:
        """Update the tracks, and return the track ID of each high-score detection."""
        timeline = self._timeline
        timeline.add_frame(time, None if image is None else (image.shape[1], image.shape[0]))
        self._remove_expired_tracks()
        detections = [*high_score, *filterfalse(self._is_high_score, all_detections)]
        if not high_score and not len(self._tracks):
            return np.zeros(0, np.int64)
        is_high_score = np.arange(len(detections)) < len(high_score)
        detected = Boxes(
            np.array([detection.box for detection in detections]).reshape(-1, 4) * timeline.scale,
            np.array([detection.class_id for detection in detections], np.int64),
        )

        motion = self._estimate_motion(image, is_repeat)
        association = self._associate(detected, is_high_score, motion)
        track_indices = association.track_indices
        ids = self._choose_ids(association, is_high_score) if recorded_ids is None else recorded_ids
        low_score_ids = np.append(self._tracks["id"], UNASSIGNED)[track_indices[len(ids) :]]
        self._update_tracks(np.concatenate([ids, low_score_ids]), detected, motion)
        return ids

    def _is_high_score(self, detection: Detection) -> bool:
        return detection.score >= self._class_min_scores.get(detection.class_id, self._min_score)

    def _remove_expired_tracks(self) -> None:
        tracks, timeline = self._tracks, self._timeline
        is_false_positive = (tracks["hit_count"] == 1) & (
            timeline.frame_count - tracks["last_frame"] > _MAX_TENTATIVE_FRAMES
        )
        is_expired = timeline.is_expired(tracks["last_frame"], tracks["time"])
        self._tracks = tracks[~(is_false_positive | is_expired)]

    def _select_recent_tracks(self) -> BoolArray:
        """Return which tracks were detected in the previous frame."""
        return np.asarray(self._tracks["last_frame"] == self._timeline.frame_count - 1)

    def _estimate_motion(self, image: NDArray[np.uint8] | None, is_repeat: bool) -> BoxMotion:
        """Return each track's displacement since its last detection."""
        tracks, timeline = self._tracks, self._timeline
        displacements = kalman.predict_centers(tracks, timeline.time) - tracks["center"]
        is_measured, has_changed = np.zeros((2, len(tracks)), bool)
        is_recent = self._select_recent_tracks()
        if is_repeat:
            displacements[is_recent] = 0
            return BoxMotion(displacements, is_recent, has_changed)
        previous = self._previous_frame
        current = self._previous_frame = None if image is None else FlowFrame.from_image(image)
        if previous is None or current is None or timeline.size is None or not is_recent.any():
            return BoxMotion(displacements, is_measured, has_changed)
        boxes = np.hstack([tracks["center"], tracks["size"]])[is_recent]
        motion = measure_motion(previous, current, timeline.size, boxes, displacements[is_recent])
        displacements[is_recent] = motion.displacements
        is_measured[is_recent], has_changed[is_recent] = motion.is_measured, motion.has_changed
        return BoxMotion(displacements, is_measured, has_changed, motion.consensus)

    def _associate(
        self, detected: Boxes, is_high_score: BoolArray, motion: BoxMotion
    ) -> Association:
        tracks = self._tracks
        centers, half_sizes = tracks["center"] + motion.displacements, tracks["size"] / 2
        predicted = Boxes(
            np.hstack([centers - half_sizes, centers + half_sizes]), tracks["class_id"]
        )
        # A track with one hit may be a false positive, so it waits unless the pixels support it.
        is_confirmed, is_recent = tracks["hit_count"] > 1, self._select_recent_tracks()
        association = Association(
            predicted, motion.displacements, ~is_recent, detected, self._timeline.size
        )
        association.match_by_overlap(is_confirmed | is_recent, is_high_score, 0.5)
        association.match_by_overlap(is_confirmed, is_high_score, _MIN_IOU)
        association.match_by_overlap(is_confirmed, ~is_high_score, _MIN_LOW_SCORE_IOU)
        association.match_by_overlap(motion.is_measured, is_high_score, _MIN_IOU)
        association.match_by_overlap(~is_confirmed, is_high_score, _MIN_MISSED_TENTATIVE_IOU)
        if association.has_free_pair(is_high_score):
            association.match_by_distance(self._compute_max_distances(motion), is_high_score)
        # An object may be occluded just after its first detection.
        association.match_by_overlap(is_recent, ~is_high_score, _MIN_LOW_SCORE_IOU)
        return association

    def _compute_max_distances(self, motion: BoxMotion) -> Float64Array:
        """Return how far from its predicted position each track may be detected, in box sizes."""
        tracks, timeline = self._tracks, self._timeline
        unverified_distance = max(_MAX_LOST_DISTANCE, _MAX_UNVERIFIED_SPEED * timeline.interval)
        limits = np.select(
            [motion.is_measured, motion.has_changed, self._select_recent_tracks()],
            [0, _MAX_DISTANCE, min(unverified_distance, _MAX_DISTANCE)],
            np.where(tracks["hit_count"] > 1, _MAX_LOST_DISTANCE, 0),
        )
        stds = kalman.predict_innovation_stds(tracks, timeline.time)
        return np.asarray(np.minimum(limits, _MAX_DISTANCE_STDS * stds))

    def _choose_ids(self, association: Association, is_high_score: BoolArray) -> Int64Array:
        """Return the high-score detections' IDs: their track's, their original's, or a new one."""
        count = int(is_high_score.sum())
        originals = association.find_duplicates(is_high_score, self._tracks["has_had_duplicate"])
        ids = np.append(self._tracks["id"], UNASSIGNED)[association.track_indices[:count]]
        for index in np.flatnonzero((ids == UNASSIGNED) & (originals[:count] == np.arange(count))):
            ids[index] = next(self._ids)
        return np.asarray(ids[originals[:count]])

    def _update_tracks(self, ids: Int64Array, detected: Boxes, motion: BoxMotion) -> None:
        """Update or create the track of each ID, from the first detection that has it."""
        tracks, timeline = self._tracks, self._timeline
        # A measured displacement gives a new track its velocity, even if it is not detected now.
        is_starting = (tracks["hit_count"] == 1) & self._select_recent_tracks()
        if timeline.interval:
            tracks["velocity"][is_starting] = motion.displacements[is_starting] / timeline.interval

        ids, columns, counts = np.unique(ids, return_index=True, return_counts=True)
        ids, columns, counts = (values[ids != UNASSIGNED] for values in (ids, columns, counts))
        boxes = xyxy_to_cxcywh(detected.corners[columns])
        is_new = ~np.isin(ids, tracks["id"])
        rows = np.searchsorted(tracks["id"], ids[~is_new])

        updated = np.zeros(len(ids), _TRACK_DTYPE)
        if motion.consensus is not None and timeline.interval:
            updated["velocity"] = motion.consensus / timeline.interval
        kalman.initialize_filters(updated, boxes, timeline.time)
        matched = tracks[rows]
        kalman.update_filters(matched, boxes[~is_new], timeline.time)
        updated[~is_new] = matched
        updated["id"], updated["class_id"] = ids, detected.class_ids[columns]
        updated["hit_count"] += 1
        updated["last_frame"] = timeline.frame_count
        updated["has_had_duplicate"] |= counts > 1

        tracks[rows] = updated[~is_new]
        if is_new.any():
            tracks = np.concatenate([tracks, updated[is_new]])
            self._tracks = tracks[np.argsort(tracks["id"], kind="stable")]
