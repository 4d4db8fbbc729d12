"""Jobs on a model-free target, which are fast enough to run hundreds of times and to kill."""

import itertools
import os
import sys
import traceback
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

from peakbox.errors import BadImage, NotReady
from peakbox.imaging.inputs import load_image
from peakbox.jobs.inputs import find_inputs
from peakbox.jobs.job import JobConfig
from peakbox.jobs.resumable_job import ResumableJob
from peakbox.results import Detection, ModelInfo, Result
from peakbox.video.camera_config import CameraConfig
from peakbox.video.camera_group import CameraGroup
from peakbox.video.tasks import Task
from tests.support.blobs import CARD

KILLED_STATUS = 137
_KILL_EVENTS = ("open", "os.rename", "os.remove", "os.truncate", "os.mkdir", "fake.detect")
_MTIMES = itertools.count(1_700_000_000)


def touch_file(path):
    os.utime(path, (0, next(_MTIMES)))


def save_numbered_image(path, number):
    """Save an image for which `FakeTarget` returns a box whose x2 is `number`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (250, 4), (number, 0, 0)).save(path)
    touch_file(path)


def get_record_number(record):
    return int(record["detections"][0]["box"][2])


class FakeTarget:
    def __init__(self, revision="first", labels=CARD.labels, label="red"):
        self.set_model(revision, labels, label)
        self.on_image = lambda number: None

    def set_model(self, revision, labels=CARD.labels, label="red"):
        card = CARD.model_copy(update={"labels": labels})
        self.info = ModelInfo.model_construct(name="fake", revision=revision, card=card)
        self._label = label

    def detect(self, image, **_):
        sys.audit("fake.detect")
        pixels = load_image(image, 10**6).pixels
        number = int(pixels[0, 0, 0])
        self.on_image(number)
        class_id = self.info.card.labels.index(self._label)
        detection = Detection(label=self._label, class_id=class_id, score=1, box=(0, 0, number, 4))
        height, width = pixels.shape[:2]
        return Result(
            model="fake",
            revision=self.info.revision,
            width=width,
            height=height,
            detections=[detection],
        )

    def detect_many(self, images, **_):
        for image in images:
            try:
                yield self.detect(image)
            except BadImage as error:
                yield error


def create_job(output, format, target=None, job_class=ResumableJob, **config):
    return job_class(
        target or FakeTarget(),
        JobConfig(options={}, **config),
        lambda records, *_: records,
        output,
        format,
        None,
    )


def run_file_job(directory, output, format, target=None, steps=None, **config):
    """Run a job on `directory`/in. With `steps`, watch it, and scan once more after each step."""

    def scan_inputs():
        return find_inputs(["in"], include_videos=False, allow_empty=True, allow_missing=True)

    def iter_batches():
        yield scan_inputs()
        for step in steps:
            step()
            yield scan_inputs()

    with chdir(directory):
        job = create_job(Path(output), format, target, **config)
        job.process_files(scan_inputs(), None if steps is None else iter_batches())
    return job.summary


def run_in_child(function, kill_after=None):
    """Run `function` in a fork, which exits without cleanup at file operation `kill_after`."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    event_counts = itertools.count()

    def kill_at_event(event, _):
        if event in _KILL_EVENTS and next(event_counts) == kill_after:
            os._exit(KILLED_STATUS)

    status = 1
    try:
        sys.addaudithook(kill_at_event)
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


class FakeCameras(CameraGroup):
    """One camera, `door`, whose tracked box moves right by 10 pixels a frame."""

    def __init__(self, frame_count, on_frame=lambda frame: None):
        super().__init__([CameraConfig(SimpleNamespace(name="door"), is_named=True)], print)
        self._frame_count, self._on_frame = frame_count, on_frame

    def iter_tasks(self, pipeline, every, stop, last_records):
        first = last_records["door"]["frame"] + 1 if last_records else 0
        for frame in range(first, first + self._frame_count):
            sys.audit("fake.detect")
            box = [10 * frame, 0, 10 * frame + 20, 20]
            detection = {"label": "red", "class_id": 0, "score": 1, "box": box, "track_id": 1}
            record = {"file": "door", "frame": frame, "time": frame / 10, "dropped": 0}
            record |= {"timestamp": "2027-01-01T00:00:00.000+00:00", "width": 10_000, "height": 20}
            record |= {"model": "fake", "revision": pipeline.info.revision}
            yield Task(record | {"detections": [detection]}, None)
            self._on_frame(frame)  # the job has appended it
        if not self._frame_count:
            raise NotReady("The camera is off.")


def run_camera_job(output, format, cameras, target=None, **config):
    job = create_job(output, format, target, **config)
    job.process_cameras(cameras)
    return job.summary
