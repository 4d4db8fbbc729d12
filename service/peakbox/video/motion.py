"""Change detection, which lets a still scene reuse its last result."""

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame

MAX_REUSE_SECONDS = 1.0
# Of a block's mean, in 8-bit levels. Averaging takes sensor and compression noise below it.
_CHANGE_THRESHOLD = 8
_PLANAR_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")


class ChangeDetector:
    """Compares frames with the last detected one, so that slow motion accumulates to a change."""

    def __init__(self) -> None:
        self._reference: list[Any] = []
        self._reference_time = self._previous_time = 0.0

    def needs_detection(self, frame: "VideoFrame", time: float, force: bool = False) -> bool:
        """Return whether the network must run on `frame`, which then becomes the reference."""
        next_time = time + (time - self._previous_time)
        self._previous_time = time
        planes = _compute_block_means(frame)
        is_due = force or next_time - self._reference_time > MAX_REUSE_SECONDS
        if not is_due and self._matches(planes):
            return False
        self._reference, self._reference_time = planes, time
        return True

    def _matches(self, planes: list[Any]) -> bool:
        return len(planes) == len(self._reference) and all(
            plane.shape == reference.shape
            and cv2.norm(plane, reference, cv2.NORM_INF) <= _CHANGE_THRESHOLD
            for plane, reference in zip(planes, self._reference, strict=True)
        )


def _compute_block_means(frame: "VideoFrame") -> list[Any]:
    """Return the means of 4 x 4 blocks in each YUV plane, which avoids a conversion to RGB."""
    if frame.format.name not in _PLANAR_FORMATS:
        frame = frame.reformat(format="yuv420p")
    planes = []
    for plane in frame.planes:
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
        planes.append(halve_image(halve_image(rows[:, : plane.width])))
    return planes


def halve_image(pixels: Any) -> Any:
    """Return the means of 2 x 2 blocks. OpenCV vectorizes only this factor."""
    height, width = pixels.shape[:2]
    return cv2.resize(pixels, ((width + 1) // 2, (height + 1) // 2), interpolation=cv2.INTER_AREA)
