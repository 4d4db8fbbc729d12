"""One decoding pass over a video file: frame indices, timestamps and lost frames."""

import heapq
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from peakbox.errors import BadImage
from peakbox.video.frames import DecodeFailure, DisplayTransform, Frame

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_DEFAULT_FPS = 25
_DISCONTINUITY_SECONDS = 1
_END_PTS = 2**63  # sentinel PTS for the data after a demuxing error
# These headers declare a duration. For other formats, FFmpeg estimates it from the data.
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi", "flv")
_CORRUPT_REFERENCE_NOTE = "The frame is built on a damaged one, so parts of it may be wrong."


class ThreadedDecodeError(Exception):
    """A frame is missing, and a multi-threaded decoder cannot identify it."""


class VideoDecoder:
    """Decoder for one stream. Unless `single_threaded`, corruption raises ThreadedDecodeError."""

    def __init__(
        self, container: "InputContainer", stream: "VideoStream", single_threaded: bool
    ) -> None:
        self._container, self._stream, self._single_threaded = container, stream, single_threaded
        stream.codec_context.thread_type = "NONE" if single_threaded else "AUTO"
        self._format = container.format.name.partition(",")[0]
        # An elementary stream always reports an average rate of 25, so prefer the codec's.
        declared_fps = stream.codec_context.framerate
        self._fps = float(declared_fps or stream.average_rate or _DEFAULT_FPS)
        self._is_fps_assumed = not declared_fps

        self._transform: DisplayTransform | None = None
        self._next_index = 0
        self._lost_count = 0  # consecutive lost frames before the next one
        self._has_corrupt_reference = False  # from a lost frame until the next key frame
        self._start_seconds: float | None = None  # stream time that maps to `_offset_seconds`
        self._offset_seconds = 0.0
        self._time = self._frame_interval = 0.0  # of the latest frame
        self._pending_pts: list[int] = []  # min-heap of the PTS inside the decoder
        self._corrupt_pts: set[int] = set()  # the subset with corrupt packets
        self._has_timestamps = True
        self._packet_count = 0
        self._demuxed_seconds = 0.0  # end of the latest packet of any stream

    def iter_frames(self) -> Iterator[Frame | DecodeFailure]:
        for decoded in self._decode_packets():
            pts = self._pop_frame_pts(decoded)
            if decoded.is_corrupt or pts in self._corrupt_pts:
                self._record_lost_frame(pts)
                continue
            if self._lost_count:
                yield DecodeFailure(
                    self._next_index - self._lost_count, self._describe_lost_frames()
                )
                self._lost_count = 0
            yield self._build_frame(decoded, pts)

        if self._pending_pts and not self._single_threaded:
            raise ThreadedDecodeError
        for pts in sorted(self._corrupt_pts.intersection(self._pending_pts)):
            self._record_lost_frame(pts)
        if self._lost_count or self._is_truncated():
            message = f"The video is truncated or damaged: it stops after {self._time:.1f} s."
            if self._transform is None:
                raise BadImage("The video is truncated or damaged: no frame can be decoded.")
            yield DecodeFailure(self._next_index - self._lost_count, message, is_truncated=True)

    def _decode_packets(self) -> Iterator["VideoFrame"]:
        from av import FFmpegError

        for packet in self._iter_video_packets():
            pts = self._get_packet_pts(packet)
            if not packet.is_discard:  # set on packets trimmed by an edit list
                heapq.heappush(self._pending_pts, pts)
            try:
                frames = self._stream.codec_context.decode(packet)
                # MPEG-TS flags every concatenation point as corrupt, so rely on the decoder there.
                is_corrupt = packet.is_corrupt and self._format != "mpegts"
            except FFmpegError:
                frames, is_corrupt = [], True
            if is_corrupt:
                self._raise_if_multi_threaded()
                self._corrupt_pts.add(pts)
            yield from frames
        try:
            yield from self._stream.codec_context.decode(None)
        except FFmpegError:
            self._record_lost_frame(None)

    def _iter_video_packets(self) -> Iterator[Any]:
        """Yield video packets. All streams count toward the duration: audio may be longer."""
        from av import FFmpegError

        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self._demuxed_seconds = max(self._demuxed_seconds, end)
                if packet.size and packet.stream_index == self._stream.index:
                    self._packet_count += 1
                    yield packet
        except FFmpegError as error:
            if isinstance(error, OSError):
                raise
            self._raise_if_multi_threaded()
            heapq.heappush(self._pending_pts, _END_PTS)
            self._corrupt_pts.add(_END_PTS)

    def _get_packet_pts(self, packet: Any) -> int:
        """Return the packet's timestamp, or its position in the file if it has none."""
        pts = packet.dts if self._format == "avi" else packet.pts
        self._has_timestamps = pts is not None
        return int(pts if self._has_timestamps else self._packet_count)

    def _pop_frame_pts(self, decoded: "VideoFrame") -> int | None:
        """Return the frame's PTS, and treat earlier pending ones as lost."""
        # AVI and elementary streams store frames in decoding order, without a PTS.
        in_decode_order = decoded.pts is None or self._format == "avi"
        while self._pending_pts:
            if in_decode_order and self._pending_pts[0] not in self._corrupt_pts:
                return heapq.heappop(self._pending_pts)
            if not in_decode_order and self._pending_pts[0] > (decoded.pts or 0):
                break
            pts = heapq.heappop(self._pending_pts)
            if not in_decode_order and pts == decoded.pts:
                break
            if pts in self._corrupt_pts:
                self._record_lost_frame(pts)
            elif self._transform is not None:  # a recording may start between key frames
                self._raise_if_multi_threaded()
        return None if in_decode_order else decoded.pts

    def _build_frame(self, decoded: "VideoFrame", pts: int | None) -> Frame:
        if self._transform is None:
            self._transform = DisplayTransform(self._stream, decoded)
        self._has_corrupt_reference &= not decoded.key_frame
        notes = [_CORRUPT_REFERENCE_NOTE] if self._has_corrupt_reference else []
        if pts is not None and self._has_timestamps:
            time = self._pts_to_seconds(pts)
            if time < self._time - _DISCONTINUITY_SECONDS:  # timestamp reset
                self._start_seconds = None
                self._offset_seconds = self._time + self._frame_interval
                time = self._pts_to_seconds(pts)
        else:
            time = self._time + 1 / self._fps if self._next_index else 0.0
            if self._is_fps_assumed:
                notes.append(f"The video states no times, so {self._fps:g} a second is assumed.")
        self._frame_interval, self._time = time - self._time, time
        self._next_index += 1
        return Frame(self._next_index - 1, time, decoded, self._transform, tuple(notes))

    def _record_lost_frame(self, pts: int | None) -> None:
        self._raise_if_multi_threaded()
        self._corrupt_pts.discard(pts)
        if not self._has_timestamps:
            self._time = self._next_index / self._fps
        elif pts is not None:
            self._pts_to_seconds(pts)  # the first frame sets the start time, even if lost
        self._next_index += 1
        self._lost_count += 1
        self._has_corrupt_reference = True

    def _pts_to_seconds(self, pts: int) -> float:
        seconds = pts * float(self._stream.time_base or 0)
        if self._start_seconds is None:
            self._start_seconds = seconds
        return self._offset_seconds + seconds - self._start_seconds

    def _raise_if_multi_threaded(self) -> None:
        if not self._single_threaded:
            raise ThreadedDecodeError

    def _describe_lost_frames(self) -> str:
        first, last = self._next_index - self._lost_count, self._next_index - 1
        frames = f"frame {first}" if first == last else f"frames {first} to {last}"
        return f"The video is damaged: {frames} cannot be decoded."

    def _is_truncated(self) -> bool:
        """Return whether the data ends before the declared duration, beyond a tolerance."""
        declared_frame_count = self._stream.frames
        if (
            self._format not in _FORMATS_WITH_DURATION
            or 0 < declared_frame_count <= self._packet_count
        ):
            return False
        if self._format == "avi":  # FFmpeg corrects the duration, not the frame count
            declared_seconds = declared_frame_count * float(self._stream.time_base or 0)
        else:
            declared_seconds = (self._container.duration or 0) / 1e6
        frame_interval = self._frame_interval or 1 / self._fps
        # An edit list or a repeated frame also gives fewer packets than frames, with no loss.
        tolerance_seconds = (
            frame_interval / 2 if declared_frame_count else max(1.5 * frame_interval, 0.15)
        )
        return declared_seconds - self._demuxed_seconds > tolerance_seconds
