"""Encoding of frames as browser-compatible H.264."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from peakbox.errors import SetupError
from peakbox.video.containers import import_av

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}

_TIME_BASE = Fraction(1, 90_000)
_DEFAULT_FRAME_TICKS = 3600  # 25 fps
_VALID_FRAME_TICKS = range(90, 3600 * 90_000)  # from 1 ms to 1 hour
_MAX_PENDING_FRAMES = 4
_BT_601, _LIMITED_RANGE = 6, 1  # FFmpeg enum values for OpenCV's YUV output
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23", "g": "50"}


class VideoWriter:
    """H.264 encoder on a background thread. A `live` file is playable while it is written.

    `suffix` selects the container, so that `path` may be a temporary name.
    """

    def __init__(self, path: Path, suffix: str, live: bool = False) -> None:
        self._av = import_av()
        if "libx264" not in self._av.codecs_available:
            raise SetupError("This build of PyAV has no libx264. Install PyAV's own wheel.")
        format, options = CONTAINERS[suffix.lower()], {}
        if format != "matroska":  # put the MP4 index first, or fragment the file
            options["movflags"] = "frag_keyframe+empty_moov" if live else "faststart"
        if live:
            options["flush_packets"] = "1"
        self._container = self._av.open(str(path.absolute()), "w", format, options=options)
        self._is_live = live
        # Buffered until the second.
        self._first_frame: tuple[NDArray[np.uint8], float] | None = None
        self._stream: Any = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="peakbox-encoder")
        self._pending: deque[Future[None]] = deque()
        self._error: Exception | None = None  # the encoder thread's first failure
        self._last_pts = -1
        self._previous_packet: Any = None  # its duration depends on the next PTS
        self._duration = _DEFAULT_FRAME_TICKS

    def add_frame(self, pixels: NDArray[np.uint8], time: float) -> None:
        """Queue RGB `pixels` for display at `time`. The caller must not modify them afterward."""
        self._pending.append(self._executor.submit(self._try_frame, pixels, time))
        if len(self._pending) > _MAX_PENDING_FRAMES:
            self._pending.popleft().result()
        self._raise_encoder_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        try:
            self._raise_encoder_error()
            if self._first_frame is not None:  # single-frame video
                self._start_stream(_DEFAULT_FRAME_TICKS)
            if self._stream is not None:
                self._mux_packets([*self._stream.encode(None), None])
        except Exception:
            with suppress(self._av.FFmpegError):  # the first error names the cause
                self._container.close()
            raise
        self._container.close()

    def _raise_encoder_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _try_frame(self, pixels: NDArray[np.uint8], time: float) -> None:
        # A muxer that has failed, as on a full disk, cannot take another packet.
        if self._error is None:
            try:
                self._process_frame(pixels, time)
            except Exception as error:
                self._error = error

    def _process_frame(self, pixels: NDArray[np.uint8], time: float) -> None:
        """Encode a frame. The first is buffered, because the header needs the frame rate."""
        if self._stream is None and self._first_frame is None:
            self._first_frame = (pixels, time)
            return
        if self._first_frame is not None:
            ticks = round((time - self._first_frame[1]) / _TIME_BASE)
            # Camera frames arrive with jitter, so one interval does not give the frame rate.
            is_steady = ticks in _VALID_FRAME_TICKS and not self._is_live
            self._start_stream(ticks if is_steady else _DEFAULT_FRAME_TICKS)
        self._encode_frame(pixels, time)

    def _encode_frame(self, pixels: NDArray[np.uint8], time: float) -> None:
        yuv = cv2.cvtColor(self._match_stream_size(pixels), cv2.COLOR_RGB2YUV_I420)
        frame = self._av.VideoFrame.from_numpy_buffer(yuv, "yuv420p")
        # Output timestamps must increase strictly, even if the source's do not.
        self._last_pts = max(round(time / _TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, _TIME_BASE
        self._mux_packets(self._stream.encode(frame))

    def _start_stream(self, frame_ticks: int) -> None:
        assert self._first_frame is not None
        (pixels, time), self._first_frame = self._first_frame, None
        height, width = pixels.shape[:2]
        rate = 1 / (frame_ticks * _TIME_BASE)
        self._stream = self._container.add_stream("libx264", rate, options=_ENCODER_OPTIONS)
        self._stream.time_base = _TIME_BASE
        codec = self._stream.codec_context
        codec.time_base = _TIME_BASE
        # 4:2:0 chroma subsampling requires an even width and height.
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", _BT_601, _LIMITED_RANGE
        self._encode_frame(pixels, time)

    def _match_stream_size(self, pixels: NDArray[np.uint8]) -> Any:
        codec = self._stream.codec_context
        pad_bottom, pad_right = codec.height - pixels.shape[0], codec.width - pixels.shape[1]
        if pad_bottom == pad_right == 0:
            return pixels
        if {pad_bottom, pad_right} <= {0, 1}:
            return cv2.copyMakeBorder(pixels, 0, pad_bottom, 0, pad_right, cv2.BORDER_REPLICATE)
        return cv2.resize(pixels, (codec.width, codec.height))  # the resolution changed

    def _mux_packets(self, packets: list[Any]) -> None:
        """Mux `packets`. None ends the stream: the last frame repeats the previous duration."""
        for packet in packets:
            if self._previous_packet is not None:
                if packet is not None:
                    self._duration = packet.pts - self._previous_packet.pts
                self._previous_packet.duration = self._duration
                self._container.mux(self._previous_packet)
            self._previous_packet = packet
