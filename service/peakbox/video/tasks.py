"""Inference tasks, and their creation from the frames of a video or camera."""

import threading
from collections import Counter, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from peakbox.errors import BadImage
from peakbox.imaging.inputs import ImageSource
from peakbox.records import ResultRecord, to_record_fields
from peakbox.video.camera import Camera
from peakbox.video.file import read_frames
from peakbox.video.frames import DecodeFailure, Frame
from peakbox.video.motion import ChangeDetector

REPLAYED_FRAMES = 120  # enough to rebuild the tracker state on resume

_ObjectCounts = Counter[tuple[int, int | None]]  # by class ID and track ID


@dataclass
class Task:
    record: ResultRecord
    image: ImageSource | None  # None if the record is an error, or is marked as `reused`
    notes: Sequence[str] = ()
    # Set on a recording's first task, to reset the tracker: the records to restore it from.
    previous_records: Sequence[ResultRecord] | None = None
    # The record is from a previous run. The frame is detected again only to restore the tracker.
    is_replay: bool = False


@dataclass
class VideoProgress:
    """The frames of one video that previous runs processed."""

    done_indices: set[int] = field(default_factory=set)
    recent_records: deque[ResultRecord] = field(
        default_factory=lambda: deque(maxlen=REPLAYED_FRAMES)
    )
    last_frame: int | None = None
    has_errors: bool = False

    def add_record(self, record: ResultRecord) -> None:
        self.done_indices.add(record["frame"])
        self.recent_records.append(record)
        self.has_errors |= "error" in record
        if "last" in record:
            self.last_frame = record["frame"]

    def is_complete(self, every: int) -> bool:
        """Return whether all sampled frames are done. A video with errors must be read again."""
        if self.last_frame is None or self.has_errors:
            return False
        return len(self.done_indices) == self.last_frame // every + 1


def iter_video_tasks(
    file: str, name: str, every: int, progress: VideoProgress, is_continuation: bool = False
) -> Generator[Task, None, None]:
    """Yield a task for each pending frame, after a replay task for each recent one."""
    is_first = not is_continuation
    replayed = {
        record["frame"]: record for record in progress.recent_records if "error" not in record
    }
    try:
        for item in read_frames(file, every):
            if item.index not in progress.done_indices:
                task = _create_task(item, name)
            elif item.index in replayed and isinstance(item, Frame):
                task = Task(replayed[item.index], item.to_rgb(), is_replay=True)
            else:
                continue
            if is_first:
                task.previous_records, is_first = [], False
            yield task
    except BadImage as error:
        yield Task({"file": name} | to_record_fields(error), None)


def iter_camera_tasks(
    camera: Camera,
    every: int,
    stop: threading.Event,
    last_record: ResultRecord | None = None,
    skip_still: bool = False,
) -> Generator[Task, None, None]:
    """Yield tasks, continuing the frame indices and times of a previous run's `last_record`.

    With `skip_still`, a frame that equals the last detected one is marked as `reused`, once the
    last two results agree. So the caller must complete each task before it requests the next.
    """
    change_detector = ChangeDetector()
    objects: _ObjectCounts | None = None
    is_stable = False
    first_index = last_record["frame"] + 1 if last_record else 0
    first_time = None
    for live in camera.iter_frames(every, stop):
        frame = live.frame
        is_reused = skip_still and not change_detector.needs_detection(
            frame.decoded, frame.time, force=not is_stable
        )
        task = Task({"file": camera.name}, None if is_reused else frame.to_rgb())
        if first_time is None:
            task.previous_records, first_time = [], 0.0
            if last_record is not None:
                downtime = live.received_at - datetime.fromisoformat(last_record["timestamp"])
                first_time = last_record["time"] + max(0, downtime.total_seconds())
        task.record |= {
            "frame": first_index + frame.index,
            "time": round(first_time + frame.time, 3),
            "timestamp": live.received_at.isoformat(timespec="milliseconds"),
            "dropped": live.dropped_count,
        }
        if is_reused:
            task.record["reused"] = True
        del live, frame  # so that the decoder can reuse the buffer
        yield task
        if skip_still and not is_reused:
            # Reuse would turn one frame's false positive into an object, or its miss into an exit.
            new_objects = _count_objects(task.record)
            objects, is_stable = new_objects, new_objects == objects


def _count_objects(record: ResultRecord) -> _ObjectCounts:
    return Counter((item["class_id"], item.get("track_id")) for item in record["detections"])


def _create_task(item: Frame | DecodeFailure, name: str) -> Task:
    record: ResultRecord = {"file": name, "frame": item.index}
    last = {"last": True} if item.is_last else {}
    if isinstance(item, DecodeFailure):
        return Task(record | last | to_record_fields(BadImage(item.message)), None)
    return Task(record | {"time": round(item.time, 3)} | last, item.to_rgb(), item.notes)
