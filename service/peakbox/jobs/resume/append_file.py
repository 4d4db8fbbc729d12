"""Unbuffered appending to a file that another process may rename, replace or truncate."""

import os
from contextlib import suppress
from io import FileIO
from pathlib import Path

from peakbox.files import add_path_to_errors


class AppendFile:
    """Appends to the file that `path` names at the time of each write, creating it if absent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None

    def write(self, data: bytes) -> None:
        with add_path_to_errors(self._path):
            if self._file is None or not self._is_at_path(self._file):
                self.close()
                self._file = FileIO(self._path, "a")
            while data:  # retry short writes, so that ENOSPC is raised
                data = data[self._file.write(data) :]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _is_at_path(self, file: FileIO) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), self._path.stat())
        return False
