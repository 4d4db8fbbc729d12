"""Multi-page TIFF inputs, which a job treats as a sequence of images."""

from collections.abc import Iterator, Set
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from peakbox.config import EngineConfig
from peakbox.errors import BadImage, PeakboxError, TooLarge
from peakbox.files import has_suffix, read_image_file
from peakbox.imaging.formats.tiff_pages import find_page_ifds
from peakbox.imaging.inputs import load_image
from peakbox.records import ResultRecord, to_record_fields
from peakbox.video.tasks import Task

_TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
_TIFF_BYTE_ORDERS = (b"II", b"MM")


def count_pages(file: str) -> int:
    """Return the page count, or 1 for any file that decoding will report as invalid."""
    if not has_suffix(file, _TIFF_SUFFIXES):
        return 1
    try:
        with Path(file).open("rb") as stream:
            return _count_stream_pages(stream)
    except OSError:
        return 1


def _count_stream_pages(stream: BinaryIO) -> int:
    try:
        return len(find_page_ifds(stream)) if stream.read(2) in _TIFF_BYTE_ORDERS else 1
    except TooLarge:
        return 1


def split_into_pages(task: Task) -> Iterator[Task]:
    """Yield a task for each page if `task` has the bytes of a multi-page file, and else `task`."""
    data = task.image
    if isinstance(data, bytes) and (page_count := _count_stream_pages(BytesIO(data))) > 1:
        yield from _decode_pages(task.record, data, page_count, set())
    else:
        yield task


def catch_decoder_errors(file_record: ResultRecord, tasks: Iterator[Task]) -> Iterator[Task]:
    """Yield the `tasks` of one file. An unexpected exception ends them with an error record."""
    try:
        yield from tasks
    except PeakboxError:  # such as a missing dependency, which all files need
        raise
    except Exception as error:  # decoders raise any type, and one file must not end a job
        failure = PeakboxError(f"Decoding failed with {type(error).__name__}: {error}")
        yield Task(file_record | to_record_fields(failure), None)


def iter_page_tasks(file: str, name: str, page_count: int, done_pages: Set[int]) -> Iterator[Task]:
    """Yield a task for each other page. Pages are decoded here, so the file is read only once."""
    try:
        data = read_image_file(file)
    except (BadImage, TooLarge) as error:
        yield Task({"file": name} | to_record_fields(error), None)
        return
    yield from _decode_pages({"file": name}, data, page_count, done_pages)


def _decode_pages(
    file_record: ResultRecord, data: bytes, page_count: int, done_pages: Set[int]
) -> Iterator[Task]:
    for page in sorted(set(range(page_count)) - done_pages):
        record = file_record | {"page": page, "page_count": page_count}
        try:
            image = load_image(data, EngineConfig.max_pixels, page=page)
        except (BadImage, TooLarge) as error:
            yield Task(record | to_record_fields(error), None)
        else:
            yield Task(record, image.pixels, [note.text for note in image.notes])
