"""A live camera stream that buffers only the latest frame."""

import errno
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from peakbox.errors import BadImage, BadParameter, NotReady
from peakbox.video import urls
from peakbox.video.containers import import_av, open_container, select_video_stream
from peakbox.video.frames import DisplayTransform, Frame
from peakbox.video.pinning import PinnedCertificate

if TYPE_CHECKING:
    from av.container import InputContainer

READ_TIMEOUT_SECONDS = 10
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 5.0  # between reconnection attempts
_STOP_CHECK_SECONDS = 0.2
_FFMPEG_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets under CPU load
    "allowed_media_types": "video",
    "analyzeduration": "500000",  # microseconds
    "protocol_whitelist": "rtsp,rtsps,rtp,http,https,httpproxy,tcp,tls",
    "tls_verify": "1",
}


@dataclass(frozen=True)
class LiveFrame:
    frame: Frame  # its index includes dropped frames
    received_at: datetime
    dropped_count: int  # since the previously yielded frame


class Camera:
    """A camera stream, decoded on a background thread that reconnects automatically.

    A skipped frame is decoded too, unless the codec is intra-only, since later frames reference it.
    `on_status` receives a message on each disconnection and reconnection. A failure before the
    first frame is raised, unless `retry_at_start` is set. `certificate` is the SHA-256 fingerprint
    of the only one to accept.
    """

    def __init__(
        self,
        url: str,
        on_status: Callable[[str], None] = lambda _: None,
        *,
        name: str | None = None,
        certificate: str | None = None,
        retry_at_start: bool = False,
    ) -> None:
        self._url = urls.validate_camera_url(url)
        self.name = name or urls.redact_url(url)
        self._certificate = PinnedCertificate(self._url, certificate) if certificate else None
        self._retry_at_start = retry_at_start
        self._format = "v4l2" if urls.is_webcam(url) else None
        self._options = dict(_FFMPEG_OPTIONS)
        if ca_file := ssl.get_default_verify_paths().cafile:
            self._options["ca_file"] = ca_file
        self._on_status = on_status
        self._av = import_av()
        self._condition = threading.Condition()
        self._latest: tuple[Frame, datetime] | None = None
        self._error: Exception | None = None
        self._closed = threading.Event()
        self._received_count = 0
        self._yielded_index = -1
        self._min_index = 0  # of the next frame to yield
        self._start_time = 0.0
        self._is_disconnected = False

    def create_fingerprint(self) -> str:
        """Return a digest, safe to store, that distinguishes cameras with the same `name`."""
        return urls.create_fingerprint(self._url)

    def matches_fingerprint(self, fingerprint: str) -> bool:
        return urls.matches_fingerprint(self._url, fingerprint)

    def iter_frames(self, every: int, stop: threading.Event) -> Iterator[LiveFrame]:
        """Yield the latest frame, at least `every` frames apart, until `stop` is set."""
        thread = threading.Thread(target=self._run, name="peakbox-camera", daemon=True)
        thread.start()
        try:
            yield from iter(partial(self._wait_for_frame, every, stop), None)
        finally:
            self._closed.set()
            thread.join(1)  # it may be blocked on a read

    def _wait_for_frame(self, every: int, stop: threading.Event) -> LiveFrame | None:
        with self._condition:
            while not stop.is_set():
                if self._error is not None:
                    raise self._error
                if self._latest is not None and self._latest[0].index >= self._min_index:
                    frame, received_at = self._latest
                    dropped_count = frame.index - self._yielded_index - 1
                    self._yielded_index, self._min_index = frame.index, frame.index + every
                    return LiveFrame(frame, received_at, dropped_count)
                self._condition.wait(_STOP_CHECK_SECONDS)
        return None

    def _run(self) -> None:
        try:
            self._read_with_reconnection()
        except Exception as error:  # re-raised in the consumer thread
            with self._condition:
                self._error = error
                self._condition.notify()

    def _read_with_reconnection(self) -> None:
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while not self._closed.is_set():
            previous_count = self._received_count
            cause = self._read_until_disconnected()
            if self._closed.is_set():
                return
            if not self._received_count and not self._retry_at_start:
                raise NotReady(f"Cannot read the camera {self.name}: {cause}.")
            if not self._is_disconnected:
                self._is_disconnected = True
                state = "disconnected" if self._received_count else "is unavailable"
                self._on_status(f"Camera {self.name} {state}: {cause}. Reconnecting.")
            had_frames = self._received_count > previous_count
            backoff_seconds = (
                _MIN_BACKOFF_SECONDS
                if had_frames
                else min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            )
            self._closed.wait(backoff_seconds)

    def _read_until_disconnected(self) -> str:
        """Read frames until the connection ends, and return the cause.

        PyAV exceptions contain the unredacted URL, so they must not propagate.
        """
        try:
            with ExitStack() as stack:
                container = self._connect(stack)
                if self._url.startswith("http") and (container.size or 0) > 0:
                    if self._retry_at_start:
                        return "the URL is a file, not a stream"
                    raise BadParameter(f"{self.name} is a file, not a camera. Download it first.")
                self._decode_stream(container)
        except (self._av.ExitError, TimeoutError):
            return f"no data received for {READ_TIMEOUT_SECONDS} s"
        except (self._av.FFmpegError, OSError) as error:
            is_verified = self._url.startswith(("https", "rtsps")) and not self._certificate
            if error.errno == errno.EIO and is_verified:
                return f"{error.strerror} (possibly an untrusted certificate: see --certificate)"
            return str(error.strerror)
        except BadImage:
            return "no video stream that PyAV can decode"
        return "end of stream"

    def _connect(self, stack: ExitStack) -> "InputContainer":
        try:
            return self._open_container(stack, self._format)
        except self._av.InvalidDataError:
            if not self._url.startswith("http"):
                raise
        # FFmpeg's multipart demuxer needs a delimiter before the first part, which ESP32 cameras
        # omit. Its raw MJPEG demuxer splits at the JPEG markers instead.
        return self._open_container(stack, "mjpeg")

    def _open_container(self, stack: ExitStack, format: str | None) -> "InputContainer":
        url, options = self._url, self._options
        if self._certificate is not None:
            url = stack.enter_context(self._certificate.open_relay(READ_TIMEOUT_SECONDS))
            options = options | {"http_proxy": "none"}  # FFmpeg ignores a value that is no URL
        if format == "mjpeg":  # its packets have no timestamps, so only a size ends the probing
            options = options | {"probesize": "32"}
        return stack.enter_context(
            open_container(url, format=format, options=options, timeout=READ_TIMEOUT_SECONDS)
        )

    def _decode_stream(self, container: "InputContainer") -> None:
        stream = select_video_stream(container)
        stream.codec_context.thread_type = "SLICE"  # frame threading would add latency
        is_intra_only = stream.codec_context.codec.intra_only
        transform = None
        for packet in container.demux(stream):
            if self._closed.is_set():
                return
            if is_intra_only and self._received_count < self._min_index:
                self._received_count += 1
                continue
            arrival_time, received_at = time.monotonic(), datetime.now(UTC)
            try:
                frames = [] if packet.is_corrupt else packet.decode()
            except self._av.FFmpegError:
                frames = []
                self._received_count += self._received_count > 0  # counted as a dropped frame
            for decoded in frames:
                transform = transform or DisplayTransform(stream, decoded, thread_count=1)
                if not self._received_count:
                    self._start_time = arrival_time
                frame_time = arrival_time - self._start_time
                self._publish_frame(
                    Frame(self._received_count, frame_time, decoded, transform), received_at
                )

    def _publish_frame(self, frame: Frame, received_at: datetime) -> None:
        if self._is_disconnected:
            self._is_disconnected = False
            state = "reconnected" if self._received_count else "connected"
            self._on_status(f"Camera {self.name} {state}.")
        with self._condition:
            self._latest = frame, received_at
            self._received_count += 1
            if frame.index >= self._min_index:
                self._condition.notify()
