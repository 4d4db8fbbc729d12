"""Decoded frames, their display transform, and decoding failures."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from peakbox.config import EngineConfig
from peakbox.errors import BadImage
from peakbox.type_aliases import Size
from peakbox.video.color import convert_to_rgb

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

_MAX_SAMPLE_ASPECT_RATIO = 8  # a more extreme value means an invalid header
_BOTTOM_FIRST_FIELD_ORDERS = (3, 5)  # FFmpeg's AV_FIELD_BB and AV_FIELD_BT


class DisplayTransform:
    """A stream's field order, sample aspect ratio, rotation and flip."""

    def __init__(
        self, stream: "VideoStream", first_frame: "VideoFrame", thread_count: int = 0
    ) -> None:
        """`thread_count` is for the conversion to RGB, and 0 selects all cores."""
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        self._thread_count = thread_count
        self._first_field = int(stream.codec_context.field_order in _BOTTOM_FIRST_FIELD_ORDERS)
        ratio = float(stream.sample_aspect_ratio or 1)
        self._sample_aspect_ratio = (
            ratio if 1 / _MAX_SAMPLE_ASPECT_RATIO <= ratio <= _MAX_SAMPLE_ASPECT_RATIO else 1
        )

        # The matrix maps a stored point (x, y) to (a x + c y, b x + d y).
        a, b, c, d = 1, 0, 0, 1
        if (matrix := first_frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        self._transpose = abs(b) > abs(a)
        x_scale, y_scale = (c, b) if self._transpose else (a, d)
        self._column_step = -1 if x_scale < 0 else 1
        self._row_step = -1 if y_scale < 0 else 1

    def get_stored_size(self, frame: "VideoFrame") -> Size:
        """Return the size after rotation, without the sample aspect ratio."""
        return (frame.height, frame.width) if self._transpose else (frame.width, frame.height)

    def to_rgb(self, frame: "VideoFrame") -> NDArray[np.uint8]:
        width = max(1, round(frame.width * self._sample_aspect_ratio))
        if width * frame.height > EngineConfig.max_pixels:
            raise BadImage(
                f"The video's frames are {width}x{frame.height}, and the limit is "
                f"{EngineConfig.max_pixels:,} pixels."
            )
        if frame.interlaced_frame:
            frame = _deinterlace(frame, self._first_field)
        pixels = convert_to_rgb(frame, width, self._reformatter, self._thread_count)
        if self._transpose:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: self._row_step, :: self._column_step]


def _deinterlace(frame: "VideoFrame", first_field: int) -> "VideoFrame":
    """Clamp each row of the second field between its neighbors in the first, in every plane.

    This vertical median removes combing and keeps most static detail. Unlike a temporal filter, it
    needs no other frame, so it adds no latency and costs nothing on skipped frames.
    """
    if not frame.format.name.startswith("yuv") or frame.format.is_big_endian:
        frame = frame.reformat(format="rgb24" if frame.format.is_rgb else "yuv444p")
    frame.make_writable()  # copies the planes if the decoder still refers to them
    dtype = np.dtype("<u2" if frame.format.components[0].bits > 8 else "u1")
    for plane in frame.planes:
        rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
        if len(rows) > 1:
            first, second = rows[first_field::2], rows[1 - first_field :: 2]
            padded = np.concatenate([first[:1], first, first[-1:]])[1 - first_field :]
            above, below = padded[: len(second)], padded[1 : len(second) + 1]
            np.clip(second, np.minimum(above, below), np.maximum(above, below), out=second)
    return frame


@dataclass(frozen=True)
class Frame:
    index: int
    time: float  # seconds after the first frame
    decoded: "VideoFrame"
    transform: DisplayTransform
    notes: tuple[str, ...] = ()
    is_last: bool = False

    def to_rgb(self) -> NDArray[np.uint8]:
        """Return the RGB pixels in display orientation."""
        return self.transform.to_rgb(self.decoded)


@dataclass(frozen=True)
class DecodeFailure:
    """One or more consecutive undecodable frames, starting at `index`."""

    index: int
    message: str
    is_truncated: bool = False  # whether the file ends prematurely here
    is_last: bool = False
