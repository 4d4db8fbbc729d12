"""Opening a file or URL with PyAV."""

from typing import TYPE_CHECKING, Any

from peakbox.errors import BadImage
from peakbox.extras import build_missing_extra_error

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise build_missing_extra_error("A video or camera", "PyAV", ["video"]) from error
    return av


def open_container(source: str, **options: Any) -> "InputContainer":
    container: InputContainer = import_av().open(source, "r", **options)
    return container


def select_video_stream(container: "InputContainer") -> "VideoStream":
    """Return the main video stream, ignoring cover art and thumbnails."""
    from av.stream import Disposition

    still_image_flags = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [
        stream for stream in container.streams.video if not stream.disposition & still_image_flags
    ]
    if not streams:
        raise BadImage("The file holds no video stream.")
    best = container.streams.best("video")
    selected = next(
        (selected for selected in streams if best and selected.index == best.index), streams[0]
    )
    if selected.codec_context is None:
        raise BadImage("The video's codec is one that PyAV cannot decode.")
    if selected.codec_context.name == "mjpeg":
        # By default, the decoder fills in a truncated frame and reports no error.
        selected.codec_context.options = {"err_detect": "explode"}
    return selected
