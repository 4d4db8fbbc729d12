"""Line crossings and zone counts for known trajectories."""

import cv2
import numpy as np
import pytest

from peakbox import Detection
from peakbox.errors import BadParameter
from peakbox.video.tracking.counts import TrackCounter
from peakbox.video.tracking.regions import Line, Zone


def make_detection(x, y, id=1, label="car"):
    box = (x - 20, y - 20, x + 20, y + 20)
    return Detection(label=label, class_id=0, score=1, box=box, track_id=id)


@pytest.mark.parametrize("line", ["0,100,200,100", "(200, 100), (0, 100)"])
@pytest.mark.parametrize(
    ("path", "down", "up"),
    [
        ([(50, 50), (50, 150)], 1, 0),
        ([(50, 150), (50, 100), (50, 50), (50, 150)], 1, 1),
        ([(50, 50), *[(50, 98), (50, 102)] * 9, (50, 150)], 1, 0),  # jitter on the line
        ([(50, 50), (50, 102), (50, 50)], 0, 0),
        ([(250, 50), (250, 150), (50, 150)], 0, 0),  # around the endpoint
        ([(250, 50), (50, 150)], 1, 0),
    ],
)
def test_line_crossings_are_counted_by_direction(line, path, down, up):
    counts = TrackCounter([Line.parse(line)])
    for time, point in enumerate(path):
        counts.add_frame([make_detection(*point)], time)
    crossed = counts.get_totals()["lines"][line]
    assert (crossed["down"].get("car", 0), crossed["up"].get("car", 0)) == (down, up)


def test_track_uses_majority_label_and_single_frame_track_is_ignored():
    counts = TrackCounter(zones=[Zone.parse("0,0,99,99")])
    for time, label in enumerate(["truck", "car", "car", "truck", "car"]):
        counts.add_frame(
            [make_detection(50, 50, 1, label), *([make_detection(60, 60, 2)] if time == 3 else [])],
            time,
        )
    totals = counts.get_totals()
    assert totals["objects"] == {"car": 1}
    zone = {"objects": {"car": 1}, "now": 1, "most": 2, "most_at": 3, "mean": 1.2}
    assert totals["zones"] == {"0,0,99,99": zone}


def test_old_tracks_are_evicted_but_still_counted():
    counts = TrackCounter()
    for frame in range(10_000):
        counts.add_frame([make_detection(0, 0, frame // 2)], frame)
    assert counts.get_totals()["objects"] == {"car": 5000}
    assert len(counts.dump_state()["expired_tracks"]) <= 1000


def test_concave_zone_matches_opencv_point_polygon_test():
    zone = Zone.parse("0,0 100,0 100,100 50,30 0,100")
    for x, y in np.random.default_rng(0).uniform(-10, 110, (300, 2)):
        assert zone.contains((x, y)) == (
            cv2.pointPolygonTest(np.float32(zone.vertices), (x, y), 0) > 0
        )


@pytest.mark.parametrize("text", ["", "1,2,3", "1,2,1,2", "a,b,c,d", "0,0,nan,1"])
@pytest.mark.parametrize("region_type", [Line, Zone])
def test_invalid_region_is_rejected(region_type, text):
    with pytest.raises(BadParameter, match="x1,y1,x2,y2"):
        region_type.parse(text)


@pytest.mark.parametrize("region_type", [Line, Zone])
def test_normalized_coordinates_are_rejected(region_type):
    with pytest.raises(BadParameter, match="in pixels"):
        region_type.parse("0.25,0,0.5,1")


def collect_events(counter, path, size=None):
    """Return the events of a track with a center, or None if it is missed, for each second."""
    return [
        (time, event.type, event.direction, event.dwell_seconds)
        for time, point in enumerate(path)
        for event in counter.add_frame([make_detection(*point)] if point else [], time, size)
    ]


@pytest.mark.parametrize(
    ("xs", "expected"),
    [
        (
            [50, 150, 150, 250],
            [(1, "zone_entry", None, None), (3, "zone_exit", None, 2)],
        ),
        ([50, 250], [(1, "zone_entry", None, None), (1, "zone_exit", None, 0.5)]),  # in one step
        ([50, *[102, 98] * 5], [(1, "zone_entry", None, None)]),  # jitter on the boundary
        (
            [150, 150, *[None] * 5],  # appears and disappears inside
            [(1, "zone_entry", None, None), (5, "zone_exit", None, 1)],
        ),
        *(  # the time within the hysteresis margin is outside the zone
            (
                [50, 150, 198, 202, 203, *xs],
                [(1, "zone_entry", None, None), (exit_time, "zone_exit", None, dwell_seconds)],
            )
            for xs, exit_time, dwell_seconds in [
                ([250], 5, 2),
                ([None] * 4, 8, 2),  # disappears there
                ([150, 250], 6, 5),  # returns
                ([150, *[None] * 4], 9, 4.5),
            ]
        ),
        ([150, *[None] * 5], []),  # a false positive
    ],
)
def test_zone_events_have_dwell_time(xs, expected):
    counter = TrackCounter(zones=[Zone.parse("100,0,200,200")])
    assert collect_events(counter, [x and (x, 100) for x in xs]) == expected


@pytest.mark.parametrize(
    ("xs", "crossing_count"),
    [
        ([None, 40, 100, 160, 220, 270, *[None] * 4], 2),  # enters and leaves between frames
        ([None, 120, 140, 160, *[None] * 4], 0),  # appears and disappears far from the borders
        ([None, *[21, 20] * 4, *[None] * 4], 0),  # stands at a border
    ],
)
def test_crossings_beyond_the_first_and_last_detection(xs, crossing_count):
    counter = TrackCounter([Line.parse("5,0,5,200"), Line.parse("295,0,295,200")])
    events = collect_events(counter, [x and (x, 100) for x in xs], (300, 200))
    assert [event[1:3] for event in events] == [("crossing", "right")] * crossing_count
