"""Frame iteration over a video file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from peakbox.errors import BadImage
from peakbox.files import UnreadableFileError
from peakbox.type_aliases import Size
from peakbox.video.containers import import_av, open_container, select_video_stream
from peakbox.video.decoder import ThreadedDecodeError, VideoDecoder
from peakbox.video.frames import DecodeFailure, Frame

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer


def read_frames(file: str, every: int = 1) -> Iterator[Frame | DecodeFailure]:
    """Yield every `every`th frame, and a DecodeFailure for each run of undecodable frames.

    Raises BadImage if no frame can be decoded.
    """
    pending: Frame | DecodeFailure | None = None  # one item of lookahead, to flag the last one
    for item in _read_all_frames(file):
        if isinstance(item, DecodeFailure) or item.index % every == 0:
            if pending is not None:
                yield pending
            pending = item
    if pending is None:
        raise BadImage("The video has no frames.")
    is_truncated = isinstance(pending, DecodeFailure) and pending.is_truncated
    yield replace(pending, is_last=not is_truncated)


def estimate_frame_count(file: str, every: int) -> int:
    """Estimate the number of sampled frames from the header, for progress reporting."""
    try:
        with _open_video(file) as (container, stream):
            seconds = (container.duration or 0) / 1e6
            frame_count = stream.frames or seconds * float(stream.average_rate or 0)
    except BadImage:
        return 1
    return max(1, math.ceil(frame_count / every))


def read_stored_size(file: str) -> Size | None:
    """Return the first frame's size without its sample aspect ratio, or None if unreadable."""
    with suppress(BadImage):
        for item in _read_all_frames(file):
            if isinstance(item, Frame):
                return item.transform.get_stored_size(item.decoded)
    return None


def _read_all_frames(file: str) -> Iterator[Frame | DecodeFailure]:
    yielded_count = 0
    try:
        with _open_video(file) as (container, stream):
            for item in VideoDecoder(container, stream, single_threaded=False).iter_frames():
                yield item
                yielded_count += 1
    except ThreadedDecodeError:
        with _open_video(file) as (container, stream):
            yield from islice(
                VideoDecoder(container, stream, single_threaded=True).iter_frames(),
                yielded_count,
                None,
            )


@contextmanager
def _open_video(file: str) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    """Open `file`, which must be absolute so that FFmpeg cannot parse it as a URL."""
    av = import_av()
    try:
        with open_container(file) as container:
            yield container, select_video_stream(container)
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {file}: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise BadImage(f"The video is truncated or damaged: {error.strerror}.") from error
