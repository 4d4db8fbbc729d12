"""Jobs on object storage and archives, whose memory does not grow with the number of images.

Each record stores its image's signature, so the journal alone determines what is done.
"""

import json
import os
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from peakbox.archives import Member
from peakbox.errors import BadImage
from peakbox.imaging.inputs import ImageSource
from peakbox.jobs.inputs import is_within
from peakbox.jobs.job import Job
from peakbox.jobs.layout import OutputLayout
from peakbox.jobs.object_storage import is_object_url
from peakbox.jobs.read_ahead import detect_images, read_images
from peakbox.jobs.resumable_job import ResumableJob
from peakbox.jobs.resume.crash_guard import CrashGuard
from peakbox.jobs.sources import Source, StreamedInputs, get_location, to_virtual_path
from peakbox.records import ResultRecord, needs_retry
from peakbox.video.tasks import Task


class SignatureIndex:
    """A map from each image's location to its signature, in a temporary file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE images (location BLOB PRIMARY KEY, signature, line) WITHOUT ROWID"
        )
        self.changed_count = 0

    def add_record(self, location: str, signature: str | None, line: int | None) -> int | None:
        """Store a journal line, and return the index of the line that it supersedes."""
        previous = self._find_row(location)
        self._database.execute(
            "REPLACE INTO images VALUES (?, ?, ?)", (os.fsencode(location), signature, line)
        )
        return None if previous is None else previous[1]

    def claim_image(self, location: str, signature: str) -> bool:
        """Return whether the image is new or changed, and record it as done."""
        previous = self._find_row(location)
        # A deleted image has an empty signature, and keeps its result.
        if previous is not None and signature in (previous[0], ""):
            return False
        self.changed_count += previous is not None
        self.add_record(location, signature, None)
        return True

    def count_members(self, archive_location: str) -> int:
        prefix = os.fsencode(archive_location)
        query = "SELECT count(*) FROM images WHERE location > ? AND location < ?"
        return int(self._database.execute(query, (prefix + b"/", prefix + b"0")).fetchone()[0])

    def clear(self) -> None:
        self._database.execute("DELETE FROM images")

    def close(self) -> None:
        self._database.close()

    def _find_row(self, location: str) -> tuple[str | None, int | None] | None:
        query = "SELECT signature, line FROM images WHERE location = ?"
        row = self._database.execute(query, (os.fsencode(location),)).fetchone()
        return None if row is None else (row[0], row[1])


class StreamedLayout(OutputLayout):
    """Treats a bucket or an archive as a directory, and reads its images again for rendering."""

    _archive: str | None = None
    _members: Iterator[Member] = iter(())

    def get_source_path(self, record: ResultRecord) -> str:
        return _to_path(get_location(record, self.working_directory))

    def load_image(self, record: ResultRecord) -> ImageSource | None:
        location = get_location(record, self.working_directory)
        with suppress(BadImage):
            if "archive" not in record:
                return Source(location, record["file"], 0, "").read()
            name = record["file"][len(record["archive"]) + 1 :]
            return self._read_member(location[: -len(name) - 1], name, record["signature"])
        return None

    def _read_member(self, archive: str, name: str, signature: str) -> bytes | None:
        """Scan forward, since records are in archive order, and else once more from the start."""
        for is_restart in (True,) if archive != self._archive else (False, True):
            if is_restart:
                self._archive = archive
                self._members = Source(archive, archive, 0, "").iter_members()
            for member in self._members:
                if (member.name, member.signature) == (name, signature):
                    return member.read()
        return None


class StreamingJob(Job):
    _layout_class = StreamedLayout

    def process_sources(self, inputs: StreamedInputs) -> None:
        with closing(SignatureIndex()) as index:
            sources = inputs.iter_sources(inputs.local.get_name)
            self._images = read_images(sources, index.claim_image)
            self.process_files(inputs.local)

    def _count_records(self, tasks: Iterable[Task], expected_count: int) -> Iterator[ResultRecord]:
        return super()._count_records(tasks, 0)  # the total is unknown until the listing ends

    def _run_inference(self, *_: object, **__: object) -> Iterator[Task]:
        return detect_images(self._pipeline, self._images)


class ResumableStreamingJob(ResumableJob):
    def process_sources(self, inputs: StreamedInputs) -> None:
        output, local = self._output, inputs.local
        with output.lock_output(local), closing(SignatureIndex()) as index:
            roots = output.manifest.root, local.get_root()
            if not (is_within(*roots) or is_within(*reversed(roots))):
                raise output.build_input_mismatch_error()
            output.enable_checksums()
            self._register_inputs(local)
            self._load_journal(index, keep_errors=False)
            resumed_count = self.summary.resumed_count = self.summary.image_count
            self._crash_guard = CrashGuard(output)
            with self._crash_guard.guard_inference():
                output.journal.append(self._detect_pending(inputs, index))
            if index.changed_count:
                self._load_journal(index, keep_errors=True)
                self.summary.changed_file_count = index.changed_count
                self.summary.resumed_count = max(0, resumed_count - index.changed_count)
            if self._writer.coco is not None:
                names = (record["file"] for record in output.journal.read())
                self._writer.coco.validate_inputs(names, output.manifest.directory)
            self._writer.write_outputs(self.summary)

    def _load_journal(self, index: SignatureIndex, keep_errors: bool) -> None:
        """Fill `index` and the summary, and remove the superseded records from the journal."""
        journal, directory = self._output.journal, self._output.manifest.directory
        edited_labels, self.summary = self.summary.stale_edited_labels, self._create_summary()
        self.summary.stale_edited_labels = edited_labels
        # An image's records are consecutive, one for each page, and are superseded together.
        stale_starts: set[int | None] = set()
        page_counts: dict[int, int] = {}  # by first line, if over 1
        start = 0
        index.clear()
        for line, record in enumerate(self._progress(journal.read(), 0, "Resuming")):
            location = get_location(record, directory)
            page = record.get("page", 0)
            if page:
                page_counts[start] = line - start + 1
            else:
                start = line
            signature = record.get("signature") if _is_last_page(record) else None
            if (previous_start := index.add_record(location, signature, start)) != start:
                stale_starts.add(previous_start)
            if needs_retry(record) and not keep_errors:
                stale_starts.add(start)
            self.summary.add_record(record)
        journal.truncate_partial_line()
        stale_lines = {
            first + offset
            for first in stale_starts
            if first is not None
            for offset in range(page_counts.get(first, 1))
        }
        if stale_lines:
            self._remove_lines(stale_lines)
            self._load_journal(index, keep_errors)

    def _remove_lines(self, lines: set[int]) -> None:
        """Remove records by their index in the journal, and archive those that are results."""
        output = self._output

        def select_records(is_removed: bool) -> Iterator[ResultRecord]:
            records = enumerate(output.journal.read())
            return (record for line, record in records if (line in lines) == is_removed)

        if output.journal.checksums is not None:
            names = output.journal.checksums.find_edited_names(select_records(is_removed=True))
            self.summary.stale_edited_labels |= names
            # Keep the user's correction, which is a file's first record, and remove its successors.
            seen_pages = set()
            for line, record in enumerate(output.journal.read() if names else ()):
                if (key := (record["file"], record.get("page"))) in seen_pages:
                    lines.add(line)
                elif record["file"] in names:
                    lines.discard(line)
                    seen_pages.add(key)
        self._writer.remove_stale_outputs(self.summary, select_records(is_removed=True))
        if any("error" not in record for record in select_records(is_removed=True)):
            output.archive.append_lines(
                json.dumps(record).encode() + b"\n" for record in select_records(is_removed=True)
            )
        remaining = select_records(is_removed=False)
        output.journal.write_copy(remaining, output.journal.path, output.temporary_path)

    def _detect_pending(
        self, inputs: StreamedInputs, index: SignatureIndex
    ) -> Iterator[ResultRecord]:
        output = self._output
        archives = _ArchiveLog(output.get_state_path("read-archives.jsonl"), index)
        sources = inputs.iter_sources(
            lambda file: output.manifest.get_record_name(file, inputs.local)
        )
        # Each archive is logged once the journal has all of the images before its end.
        ended_archives: deque[tuple[int, Source, int]] = deque()
        read_count = written_count = 0

        def queue_archive(source: Source, image_count: int) -> None:
            ended_archives.append((read_count, source, image_count))

        def log_archives() -> None:
            while ended_archives and ended_archives[0][0] <= written_count:
                archives.add_archive(*ended_archives.popleft()[1:])

        def iter_images() -> Iterator[Task]:
            nonlocal read_count
            pending_sources = filter(archives.is_pending, sources)
            for image in read_images(pending_sources, index.claim_image, queue_archive):
                read_count += 1
                yield image

        tasks = self._crash_guard.run_images(iter_images(), partial(detect_images, self._pipeline))
        for record in self._count_records(tasks, 0):
            yield record
            written_count += _is_last_page(record)
            log_archives()
        log_archives()

    def _build_layout(self) -> OutputLayout:
        manifest = self._output.manifest
        has_per_image_files = self._output.is_directory or manifest.draw_folders
        records: Iterable[ResultRecord] = self._output.journal.read() if has_per_image_files else ()
        files = (_to_path(get_location(record, manifest.directory)) for record in records)
        return StreamedLayout(manifest.root, manifest.directory, files)


class _ArchiveLog:
    """The archives that were read to their end, so that resuming does not open them."""

    def __init__(self, path: Path, index: SignatureIndex) -> None:
        self._path, self._index = path, index
        self._entries: dict[str, tuple[str, int]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a partial line
                location, signature, image_count = json.loads(line)
                self._entries[location] = signature, image_count

    def is_pending(self, source: Source) -> bool:
        signature, image_count = self._entries.get(source.location, (None, 0))
        # The count is lower if a member has an error to retry, or the job was restarted.
        return (
            signature != source.signature
            or self._index.count_members(source.location) < image_count
        )

    def add_archive(self, source: Source, image_count: int) -> None:
        with self._path.open("a") as file:
            file.write("\n" + json.dumps([source.location, source.signature, image_count]))


def _is_last_page(record: ResultRecord) -> bool:
    return bool(record.get("page", 0) + 1 == record.get("page_count", 1))


def _to_path(location: str) -> str:
    return to_virtual_path(location) if is_object_url(location) else location
