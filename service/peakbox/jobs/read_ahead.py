"""Reading the images of streamed sources ahead of the model, within a memory bound."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

from peakbox.archives import Member, is_archive
from peakbox.errors import BadImage, SetupError
from peakbox.files import UnreadableFileError
from peakbox.jobs.object_storage import StorageUnavailableError
from peakbox.jobs.pages import catch_decoder_errors, split_into_pages
from peakbox.jobs.sources import Source
from peakbox.records import ResultRecord, to_record_fields
from peakbox.video.pipeline import DetectionPipeline
from peakbox.video.tasks import Task

_READ_THREAD_COUNT = 64
_MAX_READ_AHEAD_COUNT = 128
_MAX_READ_AHEAD_BYTES = 256_000_000
_MAX_CONSECUTIVE_OUTAGES = 10
_MAX_BUFFERED_ERRORS = 64


def detect_images(pipeline: DetectionPipeline, images: Iterable[Task]) -> Iterator[Task]:
    """Yield a completed task for each page of each image from `read_images`."""
    tasks = chain.from_iterable(
        catch_decoder_errors(image.record, split_into_pages(image)) for image in images
    )
    # The pipeline buffers errors until its next result, which a denied prefix would never give.
    for first_task in tasks:
        yield from pipeline.run_concurrently(_take_until_errors(chain([first_task], tasks)))


def _take_until_errors(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield `tasks` up to `_MAX_BUFFERED_ERRORS` consecutive errors."""
    error_count = 0
    for task in tasks:
        error_count = error_count + 1 if task.image is None else 0
        yield task
        if error_count == _MAX_BUFFERED_ERRORS:
            return


def read_images(
    sources: Iterable[Source],
    is_pending: Callable[[str, str], bool] = lambda location, signature: True,
    on_archive_end: Callable[[Source, int], None] = lambda source, image_count: None,
) -> Iterator[Task]:
    """Yield a task with the bytes or error of each image file that `is_pending` accepts, in order.

    `on_archive_end` is called after the last task of an intact archive has been yielded.
    """
    queue: deque[_Read | tuple[Source, int]] = deque()
    queued_bytes = outage_count = 0

    def pop_task() -> Iterator[Task]:
        nonlocal queued_bytes, outage_count
        item = queue.popleft()
        if isinstance(item, tuple):
            on_archive_end(*item)
            return
        queued_bytes -= item.size
        try:
            data = item.data.result()
        except BadImage as error:
            outage_count = outage_count + 1 if isinstance(error, StorageUnavailableError) else 0
            if outage_count >= _MAX_CONSECUTIVE_OUTAGES:
                raise SetupError(f"The object store is unavailable. {error}") from None
            yield Task(item.record | to_record_fields(error), None)
        else:
            outage_count = 0
            yield Task(item.record, data)

    pool = ThreadPoolExecutor(_READ_THREAD_COUNT)
    try:
        for source in sources:
            for item in _start_reads(source, is_pending, pool):
                queue.append(item)
                queued_bytes += 0 if isinstance(item, tuple) else item.size
                # One for each new read, so that the number of reads in flight does not drop.
                if isinstance(queue[0], tuple) or queue[0].data.done():
                    yield from pop_task()
                while len(queue) > _MAX_READ_AHEAD_COUNT or queued_bytes > _MAX_READ_AHEAD_BYTES:
                    yield from pop_task()
        while queue:
            yield from pop_task()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class _Read:
    record: ResultRecord
    size: int
    data: Future[bytes]


def _start_reads(
    source: Source, is_pending: Callable[[str, str], bool], pool: ThreadPoolExecutor
) -> Iterator[_Read | tuple[Source, int]]:
    """Yield a read for each pending image, and then an intact archive with its image count."""
    if not is_archive(source.location):
        if is_pending(source.location, source.signature):
            record = {"file": source.name, "signature": source.signature}
            yield _Read(record, source.size, pool.submit(source.read))
        return
    image_count = 0
    try:
        for member in source.iter_members():
            image_count += 1
            if is_pending(f"{source.location}/{member.name}", member.signature):
                name = f"{source.name}/{member.name}"
                record = {"file": name, "archive": source.name, "signature": member.signature}
                yield _read_member(record, member)
        if not image_count:
            raise UnreadableFileError("The archive contains no images.")
    except UnreadableFileError as error:
        if is_pending(source.location, source.signature):
            yield _create_failed_read({"file": source.name}, error)
    else:
        yield source, image_count


def _read_member(record: ResultRecord, member: Member) -> _Read:
    try:
        data = member.read()
    except StorageUnavailableError:  # the remaining members would fail too
        raise
    except BadImage as error:
        return _create_failed_read(record, error)
    read = _Read(record, len(data), Future())
    read.data.set_result(data)
    return read


def _create_failed_read(record: ResultRecord, error: BadImage) -> _Read:
    read = _Read(record, 0, Future())
    read.data.set_exception(error)
    return read
