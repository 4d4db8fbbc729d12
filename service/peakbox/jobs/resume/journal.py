"""The job journal: JSON Lines with one record per image or frame."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from peakbox.errors import BadParameter
from peakbox.files import add_path_to_errors, write_atomically
from peakbox.jobs.resume.append_file import AppendFile
from peakbox.jobs.resume.archive import Archive
from peakbox.jobs.resume.checksums import ChecksumLog, compute_checksum
from peakbox.records import ResultRecord

_RECORD_PREFIX = b'{"file": "'
_POSITION_CONTEXT_BYTES = 4096

# A byte offset, and the CRC-32 of the bytes before it, which detects rotation and rewriting.
type JournalPosition = list[int]


class Journal:
    """An append-only log. Another process may rename or truncate it while the job appends."""

    def __init__(self, path: Path, revision: str | None, archive: Archive) -> None:
        self.path = path
        self.revision = revision  # that every result must have, or None to accept any
        self.checksums: ChecksumLog | None = None  # if the user may edit the journal
        self._archive = archive
        self._partial_line = b""
        self._lacks_newline = False

    def read(self, start: int = 0) -> Iterator[ResultRecord]:
        """Yield each complete record from the byte offset `start`.

        Raise BadParameter on a line that is not from this job.
        """
        self._partial_line, self._lacks_newline = b"", False
        with self._open_for_reading() as lines:
            lines.seek(start)
            for line_number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                record = self._parse_line(line)
                if not line.endswith(b"\n"):
                    self._lacks_newline = record is not None  # many editors add none
                    # A crash or ENOSPC leaves a partial last line, and power loss leaves zeros.
                    prefix = line[: len(_RECORD_PREFIX)].rstrip(b"\0")
                    if record is None and _RECORD_PREFIX.startswith(prefix):
                        self._partial_line = line
                        return
                if record is None:
                    offset_text = f" after byte {start}" if start else ""
                    raise BadParameter(
                        f"Line {line_number}{offset_text} of {self.path} was not written by this "
                        "job. The file was not modified. Choose another output."
                    )
                yield record

    def get_end_position(self) -> JournalPosition:
        with self._open_for_reading() as file:
            offset = file.seek(0, os.SEEK_END)
            return [offset, _compute_context_crc(file, offset)]

    def resolve_position(self, position: JournalPosition | None) -> int:
        """Return the byte offset of `position`, or 0 if the journal was rotated or rewritten."""
        if position is None:
            return 0
        offset, crc = position
        with self._open_for_reading() as file:
            return offset if _compute_context_crc(file, offset) == crc else 0

    def truncate_partial_line(self) -> None:
        """Make the journal end with a complete line. `read` must have been exhausted first."""
        if self._partial_line:
            self._archive.append_partial_line(self._partial_line)
            os.truncate(self.path, self.path.stat().st_size - len(self._partial_line))
        elif self._lacks_newline:
            with add_path_to_errors(self.path), self.path.open("ab") as file:
                file.write(b"\n")
        self._partial_line, self._lacks_newline = b"", False

    def remove_records(
        self, is_stale: Callable[[ResultRecord], bool], temporary_path: Path
    ) -> None:
        """Remove the stale records, and archive those that are not errors."""
        results = (record for record in self.read() if "error" not in record and is_stale(record))
        if first := next(results, None):
            self._archive.append_lines(map(_encode_line, chain([first], results)))
        remaining = (record for record in self.read() if not is_stale(record))
        self.write_copy(remaining, self.path, temporary_path)

    def archive_prefix(self, end: int, temporary_path: Path) -> None:
        """Move the records before the byte offset `end` to the archive."""

        def iter_prefix_lines() -> Iterator[bytes]:
            with self.path.open("rb") as file:
                while file.tell() < end:
                    yield file.readline()

        self._archive.append_lines(iter_prefix_lines())
        self.write_copy(self.read(end), self.path, temporary_path)

    def write_copy(self, records: Iterable[ResultRecord], path: Path, temporary_path: Path) -> None:
        """Write `records` to `path` atomically, with the journal's permissions."""
        with write_atomically(path, temporary_path):
            with temporary_path.open("wb") as lines:
                lines.writelines(map(_encode_line, records))
            shutil.copymode(self.path, temporary_path)

    def append(self, records: Iterable[ResultRecord]) -> None:
        """Write each record before taking the next one."""
        with closing(AppendFile(self.path)) as file:
            for record in records:
                line = _encode_line(record)
                if self.checksums is not None:
                    self.checksums.append(compute_checksum(line[:-1]))
                file.write(line)

    def sync(self) -> None:
        """Make the appended records durable, before other state refers to them."""
        with add_path_to_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _open_for_reading(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:  # rotated
            self.path.touch()
            return self.path.open("rb")

    def _parse_line(self, line: bytes) -> ResultRecord | None:
        with suppress(ValueError, TypeError, KeyError):
            record: ResultRecord = json.loads(line.decode().removeprefix("\ufeff"))
            is_valid = (
                "detail" in record["error"] if "error" in record else self._is_valid_result(record)
            )
            if is_valid and isinstance(record["file"], str):
                return record
        return None

    def _is_valid_result(self, record: ResultRecord) -> bool:
        return self.revision in (record["revision"], None) and "detections" in record


def _encode_line(record: ResultRecord) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _compute_context_crc(file: BinaryIO, offset: int) -> int:
    start = file.seek(max(0, offset - _POSITION_CONTEXT_BYTES))
    return zlib.crc32(file.read(offset - start))
