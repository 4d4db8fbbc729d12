"""The size and modification time of each input when it was read, for change detection."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from peakbox.files import add_path_to_errors, write_atomically
from peakbox.jobs.inputs import Inputs, resolve_path


class FileSignature(NamedTuple):
    size: int
    mtime_ns: int


STALE_SIGNATURE = FileSignature(-1, 0)  # matches no file


def get_file_signature(file: str) -> FileSignature | None:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path is slow)
    except (OSError, ValueError):
        return None
    return FileSignature(status.st_size, status.st_mtime_ns)


class SignatureLog:
    """stamps.jsonl. A line is appended before each read of a file, and the last one applies."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Iterator[tuple[str, FileSignature]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as lines:
            for line in lines:
                try:
                    name, size, mtime_ns = json.loads(line)
                except ValueError:  # partial line: the file was never read
                    continue
                yield name, FileSignature(size, mtime_ns)

    def iter_files(self, directory: str) -> Iterator[str]:
        return (resolve_path(name, directory) for name, _ in self.read())

    def find_changed_files(self, inputs: Inputs, directory: str) -> set[str]:
        """Return the inputs whose signature changed. Deleted files keep their results."""
        changed = set()
        for name, signature in self.read():
            file = resolve_path(name, directory)
            if file not in inputs.files:
                continue
            if get_file_signature(file) in (signature, None):
                changed.discard(file)
            else:
                changed.add(file)
        return changed

    @contextmanager
    def open_for_append(self) -> Iterator[Callable[[str, str], None]]:
        """Yield a function that appends a signature, given a record name and a canonical path."""
        with add_path_to_errors(self.path):
            lines = self.path.open("ab", buffering=0)

        def append_signature(name: str, file: str) -> None:
            line = _encode_line(name, get_file_signature(file) or STALE_SIGNATURE)
            with add_path_to_errors(self.path):
                while line:  # retry short writes, so that ENOSPC is raised
                    line = line[lines.write(line) :]

        with lines:
            yield append_signature


def write_signatures(
    signatures: Iterable[tuple[str, FileSignature]], path: Path, temporary_path: Path
) -> None:
    with write_atomically(path, temporary_path), temporary_path.open("wb") as lines:
        lines.writelines(_encode_line(name, signature) for name, signature in signatures)


def _encode_line(name: str, signature: FileSignature) -> bytes:
    # A leading newline keeps a partial line from corrupting the next one.
    return b"\n" + json.dumps([name, *signature]).encode()
