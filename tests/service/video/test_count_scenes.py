"""Counts of whole scenes, which must not depend on the frame rate, the files or a restart."""

import json
import shutil
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest

from peakbox import Detection
from peakbox.video.tracking.counts import TrackCounter
from peakbox.video.tracking.regions import Line
from peakbox.video.tracking.tracker import Tracker
from tests.support.jobs import run_detect
from tests.support.server import run_server

CASES = Path(__file__).parent / "cases"
BELT_SIZE, BELT_SPEED, BELT_FRAME_COUNT = (640, 480), 16, 121
LINE_X = 320


def sum_counts(counts):
    return sum(counts.values())


def count_scene(frames, line, size):
    """Return the objects and the crossings by direction of (detections, time, image) frames."""
    tracker, counter = Tracker(0.5, count(1)), TrackCounter([Line.parse(line)])
    for detections, time, image in frames:
        counter.add_frame(tracker.update(detections, time, image), time, size)
    totals = counter.get_totals(has_ended=True)
    return sum_counts(totals["objects"]), {
        direction: sum_counts(counts) for direction, counts in totals["lines"][line].items()
    }


@pytest.fixture(scope="module")
def belt():
    """Return the pixels of a belt with similar, closely packed 100 px cells, and their centers."""
    rng = np.random.default_rng(0)
    length = BELT_SIZE[0] + BELT_SPEED * BELT_FRAME_COUNT
    pixels, centers = np.full((BELT_SIZE[1], length, 3), 205, np.uint8), np.zeros((0, 2), int)
    for center in rng.integers((0, 50), (length, BELT_SIZE[1] - 50), (3000, 2)):
        # A center on the line in the first or the last frame would make the count ambiguous.
        line_gap = np.abs(center[0] - LINE_X - BELT_SPEED * np.array([1, BELT_FRAME_COUNT])).min()
        if line_gap > 20 and np.linalg.norm(centers - center, axis=1).min(initial=100) >= 100:
            centers = np.vstack([centers, center])
            cv2.circle(pixels, center.tolist(), 50, (185, 140, 145), -1)
            cv2.circle(pixels, center.tolist(), int(rng.integers(12, 25)), (200, 175, 175), -1)
    return cv2.add(pixels, rng.integers(0, 6, pixels.shape, np.uint8)), centers


def iter_belt_frames(belt, every):
    """Yield frames in which a cell is detected if a third of it is visible, at times weakly."""
    pixels, centers = belt
    rng = np.random.default_rng(1)
    for index in range(0, BELT_FRAME_COUNT, every):
        left = BELT_SPEED * (BELT_FRAME_COUNT - index)
        boxes = np.tile(centers - (left, 0), 2) + rng.normal(
            (-50, -50, 50, 50), 2, (len(centers), 4)
        )
        boxes = boxes.clip(0, BELT_SIZE * 2)
        detections = [
            Detection(label="cell", class_id=0, score=rng.uniform(0.47, 1), box=tuple(box))
            for box in boxes[boxes[:, 2] - boxes[:, 0] > 33]
        ]
        yield detections, index / 25, pixels[:, left : left + BELT_SIZE[0]]


@pytest.mark.parametrize("every", [1, 4])  # 16 and 64 px a frame
def test_belt_count_does_not_depend_on_frame_rate(belt, every):
    first_xs = belt[1][:, 0] - BELT_SPEED * BELT_FRAME_COUNT
    last_xs = first_xs + BELT_SPEED * (BELT_FRAME_COUNT - 1)

    _, crossings = count_scene(iter_belt_frames(belt, every), f"{LINE_X},0,{LINE_X},480", BELT_SIZE)

    assert crossings == {"right": ((first_xs < LINE_X) & (last_xs > LINE_X)).sum(), "left": 0}


@pytest.mark.parametrize("stop_index", [1, 2, 17])
def test_replay_restores_the_tracker_exactly(belt, stop_index):
    frames = list(iter_belt_frames(belt, 4))
    tracker = Tracker(0.5, count(1))
    expected = [tracker.update(*frame) for frame in frames]
    max_id = max(item.track_id for tracked in expected[:stop_index] for item in tracked)

    tracker = Tracker(0.5, count(max_id + 1))
    for tracked, (detections, time, image) in zip(expected[:stop_index], frames, strict=False):
        tracker.replay(tracked, time, image, detections)

    assert [tracker.update(*frame) for frame in frames[stop_index:]] == expected[stop_index:]


def test_object_detected_in_two_classes_counts_once():
    rng = np.random.default_rng(0)
    frames = []
    for index in range(60):
        box = (10 + 5 * index, 50, 90 + 5 * index, 110)
        detections = [
            Detection(label=label, class_id=id, score=rng.uniform(0.5, 1), box=rng.normal(box, 3))
            for id, label in enumerate(["dog", "cat"])
        ]
        frames.append((sorted(detections, key=lambda item: -item.score), index / 10, None))
    assert count_scene(frames, "200,0,200,200", (400, 200)) == (1, {"left": 0, "right": 1})


@pytest.mark.parametrize("has_pixels", [False, True])
def test_false_boxes_in_empty_scene_are_not_linked(has_pixels):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (18, 32, 3), np.uint8).repeat(10, 0).repeat(10, 1)
    frames = []
    for index in range(1000):
        corners = rng.uniform(0, (308, 152), (rng.poisson(0.3), 2))
        detections = [
            Detection(label="a", class_id=0, score=0.6, box=(x, y, x + 12, y + 28))
            for x, y in corners
        ]
        frames.append((detections, index / 5, image if has_pixels else None))
    object_count, _ = count_scene(frames, "160,0,160,180", (320, 180))
    assert object_count <= 1  # what ByteTrack of trackers 2.6.1 gives for these boxes


@pytest.fixture(scope="module")
def cells_server():
    with run_server("cells-centernet") as server:
        yield server


def count_videos(server, directory, *arguments):
    """Return the job's totals and its messages."""
    completed = run_detect(server, directory, *arguments, "-o", "out.jsonl")
    assert completed.returncode == 0, completed.stderr
    return json.loads((directory / "out.jsonl.peakbox/totals.json").read_text()), completed.stderr


def sum_crossings(totals):
    return [
        {direction: sum_counts(counts) for direction, counts in line.items() if counts}
        for line in totals["lines"].values()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 5])
def test_lines_near_borders_and_narrow_zone_count_every_object(cells_server, tmp_path, every):
    regions = [f"--line={x},0,{x},192" for x in (10, 130, 246)] + ["--zone=120,0,140,192"]
    totals, _ = count_videos(
        cells_server, tmp_path, CASES / "conveyor.ts", "--every", every, *regions
    )
    assert sum_crossings(totals) == [{"right": 4}] * 3
    assert sum_counts(totals["zones"]["120,0,140,192"]["objects"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "line", "object_count", "crossings"),
    [("lanes.mp4", "0,96,256,96", 2, {}), ("changing.ts", "100,0,100,192", 4, {"right": 4})],
)
def test_ids_follow_objects(cells_server, tmp_path, name, line, object_count, crossings):
    """In lanes.mp4 one object disappears near another; changing.ts changes its resolution."""
    totals, _ = count_videos(cells_server, tmp_path, CASES / name, "--line", line)
    assert (sum_counts(totals["objects"]), sum_crossings(totals)) == (object_count, [crossings])


@pytest.mark.slow
def test_continuous_segments_count_as_one_recording_after_resume(cells_server, tmp_path):
    (tmp_path / "in").mkdir()
    for number, segment in enumerate(sorted((CASES / "segments").iterdir()), 8):
        shutil.copy(segment, tmp_path / f"in/{number}.mp4")  # 9 precedes 10
    job = ("in", "--videos", "--continuous", "--line", "128,0,128,192")
    totals, _ = count_videos(cells_server, tmp_path, *job)
    assert (sum_counts(totals["objects"]), sum_crossings(totals)) == (3, [{"right": 3}])

    output = tmp_path / "out.jsonl"
    lines = output.read_text().splitlines(keepends=True)
    segment_end = next(index for index, line in enumerate(lines) if '"last"' in line) + 1
    for line_count in (segment_end, segment_end + 1):
        output.write_text("".join(lines[:line_count]))
        assert count_videos(cells_server, tmp_path, *job)[0] == totals


@pytest.mark.slow
def test_separate_videos_have_their_own_totals(cells_server, tmp_path):
    totals, stderr = count_videos(
        cells_server, tmp_path, CASES / "segments", "--videos", "--track", "--every", 2
    )
    counts = [sum_counts(source["objects"]) for source in totals["sources"].values()]
    assert (counts, sum_counts(totals["objects"])) == ([1, 2, 2, 1], 6)
    assert "add --continuous" in stderr
