"""Reuse of results on a still scene."""

import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import av
import numpy as np
import pytest

from peakbox import Client
from peakbox.video.camera import LiveFrame
from peakbox.video.file import read_frames
from peakbox.video.motion import ChangeDetector
from peakbox.video.pipeline import DetectionPipeline
from peakbox.video.tasks import iter_camera_tasks
from peakbox.video.tracking.regions import Line, Zone
from peakbox.video.tracking.totals import SourceCounters
from tests.support.videos import make_frame, save_video

# The red box, and a brightness factor, for each of 40 frames.
SCENES = {
    "stop and go": lambda index: ((60 + 10 * np.clip(index - 15, 0, 10), 50, 40), 1),
    "small and slow": lambda index: ((121 + index // 4, 50, 6), 1),
    "changing light": lambda index: ((90 + index, 50, 30), 1 - index / 200),
    "light switch": lambda index: ((60 + 10 * np.clip(index - 25, 0, 9), 50, 40), index > 12),
}


def count_objects(client, path, skip_still):
    frames = (LiveFrame(frame, datetime.now(UTC), 0) for frame in read_frames(str(path), 1))
    camera = SimpleNamespace(name="camera", iter_frames=lambda *_: frames)
    tasks = iter_camera_tasks(camera, 1, threading.Event(), skip_still=skip_still)
    pipeline = DetectionPipeline(client, {}, track=True, keep_images=False)
    records = [task.record for task in pipeline.run_sequentially(tasks)]
    counters = SourceCounters([Line.parse("128,0,128,192")], [Zone.parse("128,0,256,192")])
    events = [event for record in records for event in counters.add_record(record)]
    return records, [(event.type, event.direction, event.track_id) for event in events]


@pytest.mark.parametrize("scene", SCENES)
def test_skipping_still_frames_gives_the_same_events(server, tmp_path, scene):
    random, frames = np.random.default_rng(0), []
    for index in range(40):
        (x, y, side), brightness = SCENES[scene](index)
        pixels = make_frame(red=(x, y, x + side, y + side)) * float(brightness)
        frames.append(np.clip(pixels + random.normal(0, 2, pixels.shape), 0, 255).astype(np.uint8))
    path = save_video(tmp_path / "clip.mp4", frames, "libx264")

    with Client(server.url) as client:
        all_records, expected = count_objects(client, path, skip_still=False)
        records, actual = count_objects(client, path, skip_still=True)

    assert actual == expected
    assert ("crossing", "right", 1) in actual
    assert not any("reused" in record for record in all_records)
    times = [record["time"] for record in records if "reused" not in record]
    assert np.diff(times).max() <= 1.001
    assert len(times) <= (40 if scene == "changing light" else 20)


def test_false_positive_in_one_frame_is_not_reused(server, tmp_path):
    path = save_video(tmp_path / "clip.mp4", [make_frame()] * 8, "libx264")
    with Client(server.url) as client:
        results = iter([client.detect(make_frame(red=(150, 50, 190, 90)))])
        empty_result = client.detect(make_frame())
        target = SimpleNamespace(
            info=client.info, detect=lambda *_, **__: next(results, empty_result)
        )
        records, events = count_objects(target, path, skip_still=True)

    assert events == []
    assert ["reused" in record for record in records] == [False] * 3 + [True] * 5


@pytest.mark.parametrize("format", ["yuv420p", "yuvj422p", "yuyv422", "yuv420p10le", "gray"])
def test_small_object_or_new_size_needs_detection(format):
    still, changed = make_frame((250, 190)), make_frame((250, 190), red=(101, 51, 105, 55))
    detector = ChangeDetector()
    actual = [
        detector.needs_detection(av.VideoFrame.from_ndarray(pixels).reformat(format=format), 0)
        for pixels in (still, still, changed, changed, make_frame())
    ]
    assert actual == [True, False, True, False, True]
