"""The entry point of `detect_video`. It imports the decoders on first use, so it needs no extra."""

import os
import threading
from typing import TYPE_CHECKING

from peakbox.extras import translate_import_errors
from peakbox.results import DetectKeywords

if TYPE_CHECKING:
    from peakbox.video.pipeline import DetectionTarget
    from peakbox.video.results import FrameResults


def detect_video(
    target: "DetectionTarget",
    source: str | os.PathLike[str],
    every: int,
    track: bool,
    keep_images: bool,
    options: DetectKeywords,
    stop: threading.Event | None = None,
) -> "FrameResults":
    """Return a result generator. Setting `stop` interrupts the wait for a camera frame."""
    with translate_import_errors("detect_video", "video"):
        from peakbox.video.results import detect_frames

    stop = stop or threading.Event()
    return detect_frames(target, source, every, track, keep_images, options, stop)
