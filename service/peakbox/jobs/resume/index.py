"""index.sqlite: the version of each watched file, and the per-image files that a job wrote."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from peakbox.errors import SetupError

# With an exclusive lock, WAL needs no shared memory, which network file systems lack.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS versions (
    file BLOB PRIMARY KEY, number, size, mtime_ns, digest, is_done
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS written (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS staged (path BLOB);
"""


class FileVersion(NamedTuple):
    number: int  # from 1
    size: int
    mtime_ns: int
    digest: str | None = None  # SHA-256 of the content
    is_done: bool = False  # whether the journal got all of its results, and no error


class JobIndex:
    """The database is created on first use. Each method is one transaction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # rendering threads look up versions

    def get_version(self, file: str) -> FileVersion | None:
        rows = self._execute("SELECT * FROM versions WHERE file = ?", os.fsencode(file))
        return FileVersion(*rows[0][1:]) if rows else None

    def set_versions(self, versions: Iterable[tuple[str, FileVersion]]) -> None:
        with self._begin_transaction() as database:
            database.executemany(
                "REPLACE INTO versions VALUES (?, ?, ?, ?, ?, ?)",
                ((os.fsencode(file), *version) for file, version in versions),
            )

    def is_written(self, key: str) -> bool:
        return bool(self._execute("SELECT 1 FROM written WHERE key = ?", os.fsencode(key)))

    def mark_written(self, keys: Iterable[str], staged_paths: Iterable[str] = ()) -> None:
        """Record `keys`, and the paths to which their temporary files must still be renamed."""
        with self._begin_transaction() as database:
            database.executemany(
                "REPLACE INTO written VALUES (?)", ((os.fsencode(key),) for key in keys)
            )
            database.executemany(
                "INSERT INTO staged VALUES (?)", ((os.fsencode(path),) for path in staged_paths)
            )

    def unmark_written(self, key: str) -> None:
        self._execute("DELETE FROM written WHERE key = ?", os.fsencode(key))

    def list_staged_paths(self) -> list[str]:
        return [os.fsdecode(path) for (path,) in self._execute("SELECT path FROM staged")]

    def clear_staged_paths(self) -> None:
        self._execute("DELETE FROM staged")

    def close(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, check_same_thread=False)
        database.executescript(_SCHEMA)
        return database

    def _execute(self, query: str, *parameters: object) -> list[Any]:
        with self._begin_transaction() as database:
            return database.execute(query, parameters).fetchall()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database as database:
                yield database
        except sqlite3.DatabaseError as error:  # such as a full disk
            raise SetupError(f"Cannot use {self._path}: {error}.") from error
