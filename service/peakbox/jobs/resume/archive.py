"""OUTPUT.peakbox/archive: data that left the output, and that only the user may delete."""

import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from peakbox.files import add_path_to_errors


class Archive:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.is_modified = False  # by this run

    def move_file(self, path: Path, name: str | Path | None = None) -> None:
        """Move `path`, if it exists, to the first numbered subdirectory that has no `name`."""
        if not os.path.lexists(path):
            return
        candidates = (self.directory / str(number) / (name or path.name) for number in count(1))
        destination = next(path for path in candidates if not os.path.lexists(path))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, destination)  # a --draw directory may be on another file system
        self.is_modified = True

    def append_lines(self, lines: Iterable[bytes]) -> None:
        """Append journal lines to records.jsonl, and sync it before the caller removes them."""
        self._append_and_sync(self.directory / "records.jsonl", lines)
        self.is_modified = True

    def append_partial_line(self, line: bytes) -> None:
        """Keep an invalid last line. A crash usually leaves it, but so may an edit."""
        self._append_and_sync(self.directory / "partial-lines.txt", [line + b"\n"])

    def _append_and_sync(self, path: Path, lines: Iterable[bytes]) -> None:
        self.directory.mkdir(exist_ok=True)
        with add_path_to_errors(path), path.open("ab+") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":  # a partial line must not corrupt the next one
                    file.write(b"\n")
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
