"""Checksums of the lines that a job wrote to a JSON Lines output, to detect the user's edits."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from peakbox.jobs.resume.append_file import AppendFile
from peakbox.records import ResultRecord

_CHECKSUM_SIZE = 8


def compute_checksum(record: ResultRecord | bytes) -> bytes:
    """Return the checksum of a record, or of its JSON text as the job writes it."""
    text = record if isinstance(record, bytes) else json.dumps(record).encode()
    return hashlib.blake2b(text, digest_size=_CHECKSUM_SIZE).digest()


class ChecksumLog:
    """An append-only file of fixed-size checksums."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = AppendFile(path)
        if path.exists() and (size := path.stat().st_size) % _CHECKSUM_SIZE:  # after ENOSPC
            os.truncate(path, size - size % _CHECKSUM_SIZE)

    def read(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from iter(partial(file.read, _CHECKSUM_SIZE), b"")

    def append(self, checksum: bytes) -> None:
        self._file.write(checksum)

    def close(self) -> None:
        self._file.close()

    def find_edited_names(self, records: Iterable[ResultRecord]) -> set[str]:
        """Return the `file` of each result in `records` that the job did not write."""
        names = {
            compute_checksum(record): record["file"] for record in records if "error" not in record
        }
        for checksum in self.read() if names else ():
            names.pop(checksum, None)
        return set(names.values())
