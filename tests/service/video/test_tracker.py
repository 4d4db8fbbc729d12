"""Track IDs on scenes with known motion."""

from itertools import count

import numpy as np
import pytest

from peakbox import Detection
from peakbox.boxes.geometry import box_intersection
from peakbox.video.tracking.matching import find_overlapping_pairs
from peakbox.video.tracking.tracker import Tracker


def make_detection(x, score=0.9, class_id=0):
    return Detection(label="a", class_id=class_id, score=score, box=(x, 0, x + 40, 40))


def get_track_ids(frames, frame_interval=0.1):
    tracker = Tracker(0.5, count(1))
    tracked = [
        tracker.update(detections, n * frame_interval) for n, detections in enumerate(frames)
    ]
    return [[detection.track_id for detection in detections] for detections in tracked]


@pytest.mark.parametrize("box_count", [45, 300])  # without and with the grid
def test_overlapping_pairs_match_exhaustive_search(box_count):
    rng = np.random.default_rng(0)
    a, b = (
        np.hstack([starts, starts + rng.lognormal(3, 1, starts.shape)])
        for starts in rng.uniform(-100, 1000, (2, box_count, 2))
    )
    expected = np.nonzero(box_intersection(a[:, None], b[None]))
    assert len(expected[0]) > 0
    np.testing.assert_array_equal(find_overlapping_pairs(a, b), expected)


def test_crossing_objects_keep_ids():
    assert (
        get_track_ids([[make_detection(10 * n), make_detection(200 - 10 * n)] for n in range(20)])
        == [[1, 2]] * 20
    )


@pytest.mark.parametrize(("occluded_frames", "id"), [(15, 1), (25, 2)])
def test_occluded_track_survives_two_seconds(occluded_frames, id):
    frames = [[] if 5 <= n < 5 + occluded_frames else [make_detection(10 * n)] for n in range(35)]
    assert get_track_ids(frames)[-1] == [id]


def test_low_score_detections_only_extend_existing_tracks():
    frames = [
        [make_detection(10 * n, 0.2 if 3 <= n < 40 else 0.9), make_detection(900, 0.2)]
        for n in range(41)
    ]
    assert get_track_ids(frames) == [[1]] * 3 + [[]] * 37 + [[1]]


def test_low_score_detections_extend_a_track_with_one_detection():
    frames = [[make_detection(5 * n, 0.2 if 1 <= n < 8 else 0.9)] for n in range(9)]
    assert get_track_ids(frames) == [[1]] + [[]] * 7 + [[1]]


@pytest.mark.parametrize(("missed_frames", "height", "id"), [(0, 70, 1), (3, 50, 1), (3, 70, 2)])
def test_lost_track_requires_a_similar_height(missed_frames, height, id):
    detection = Detection(label="a", class_id=0, score=0.9, box=(0, 0, 40, height))
    frames = [[make_detection(0)]] * 3 + [[]] * missed_frames + [[detection]]
    assert get_track_ids(frames)[-1] == [id]


def test_track_may_change_class_but_prefers_same_class():
    frames = [
        [make_detection(0)],
        [make_detection(0)],
        [make_detection(0, class_id=1)],
        [make_detection(0)],
        [make_detection(0, class_id=1), make_detection(8)],
    ]
    assert get_track_ids(frames) == [[1], [1], [1], [1], [2, 1]]


def test_distant_detection_starts_new_track():
    assert get_track_ids([[make_detection(0)]] * 5 + [[make_detection(100)]])[-1] == [2]


def test_non_overlapping_boxes_are_associated_at_low_frame_rate():
    assert (
        get_track_ids([[make_detection(60 * n)] for n in range(6)], frame_interval=0.5) == [[1]] * 6
    )
