"""The implementation of `detect_video`: a video or camera as an iterator of results."""

import os
import threading
from collections.abc import Generator
from contextlib import closing
from datetime import datetime
from typing import Any

from PIL import Image
from pydantic import Field

from peakbox.config import DrawStyle
from peakbox.errors import BadParameter, PeakboxError, build_error_from_status
from peakbox.imaging.drawing import encode_jpeg
from peakbox.imaging.inputs import ImageSource
from peakbox.results import DetectKeywords, Result
from peakbox.video.camera import Camera
from peakbox.video.pipeline import DetectionPipeline, DetectionTarget
from peakbox.video.tasks import VideoProgress, iter_camera_tasks, iter_video_tasks
from peakbox.video.urls import is_camera


class FrameResult(Result):
    file: str = Field(description="The video's path, or the camera's URL without its secrets.")
    frame: int = Field(description="Counted from 0.")
    time: float = Field(description="Seconds after the first frame.")
    timestamp: datetime | None = Field(default=None, description="When a camera's frame arrived.")
    dropped: int = Field(default=0, description="A camera's frames since the previous result.")
    image: Any = Field(default=None, exclude=True, repr=False, description="The RGB array.")

    def draw(self, image: ImageSource | None = None, *, style: DrawStyle = "boxes") -> Image.Image:
        """Return the frame with its detections boxed or blurred."""
        if image is None and self.image is None:
            raise BadParameter("To draw a frame, pass keep_images=True to detect_video.")
        return super().draw(self.image if image is None else image, style=style)

    def _repr_jpeg_(self) -> bytes | None:
        """Return the annotated frame as JPEG, for display in Jupyter."""
        return None if self.image is None else encode_jpeg(self.draw())


FrameResults = Generator[FrameResult | PeakboxError, None, None]


def detect_frames(
    target: DetectionTarget,
    source: str | os.PathLike[str],
    every: int,
    track: bool,
    keep_images: bool,
    options: DetectKeywords,
    stop: threading.Event,
) -> FrameResults:
    """Validate the arguments eagerly, and return a generator of per-frame results."""
    if not isinstance(every, int) or every < 1:
        raise BadParameter(f"every must be a positive integer, not {every!r}.")
    pipeline = DetectionPipeline(target, options, track, keep_images)
    name = os.fspath(source)
    if is_camera(name):
        tasks = iter_camera_tasks(Camera(name), every, stop)
        run = pipeline.run_sequentially
    else:
        tasks = iter_video_tasks(os.path.abspath(name), name, every, VideoProgress())  # noqa: PTH100
        run = pipeline.run_concurrently

    def generate_results() -> FrameResults:
        with closing(tasks):  # disconnects the camera
            for task in run(tasks):
                if "error" not in task.record:
                    yield FrameResult(**task.record, image=task.image if keep_images else None)
                    continue
                error_fields = task.record["error"]
                error = build_error_from_status(error_fields["status"], error_fields["detail"])
                if "frame" not in task.record:
                    raise error
                yield error

    return generate_results()
