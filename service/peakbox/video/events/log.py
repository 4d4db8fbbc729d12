"""The event log, and its outbox: a copy of the events that are not yet delivered."""

import json
import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from peakbox.files import add_path_to_errors, write_atomically

EventRecord = dict[str, Any]


class EventLog:
    """One thread may append while another reads and acknowledges."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A separate file, so that rotating the log drops nothing from the queue.
        self._outbox_path = path.with_suffix(".outbox")
        self._outbox_lock = threading.Lock()
        self._cursor_path = path.with_suffix(".cursor")
        # The offset and text of the last delivered line. The text reveals an emptied outbox.
        self._cursor = self._read_cursor = (0, "")
        with suppress(FileNotFoundError, ValueError):  # at worst, events are delivered again
            offset, line = json.loads(self._cursor_path.read_text())
            self._cursor = offset, line

    def create_outbox(self) -> None:
        """Queue the logged events and all later ones, unless an earlier run did."""
        if not self._outbox_path.exists():
            with write_atomically(self._outbox_path, self.path.with_suffix(".part")) as copy_path:
                copy_path.write_bytes(b"")
                with suppress(FileNotFoundError):
                    shutil.copyfile(self.path, copy_path)

    def append(self, events: Sequence[EventRecord]) -> None:
        lines = "".join(json.dumps(event) + "\n" for event in events).encode()
        _append_lines(self.path, lines)
        if self._outbox_path.exists():
            with self._outbox_lock:
                _append_lines(self._outbox_path, lines)

    def read_pending(self, max_count: int) -> list[EventRecord]:
        """Return the oldest undelivered events."""
        events: list[EventRecord] = []
        with suppress(FileNotFoundError), self._outbox_path.open("rb") as file:
            offset, delivered_line = self._cursor
            file.seek(offset)
            if delivered_line and file.readline().decode("latin-1") != delivered_line:
                file.seek(0)
            offset = file.tell()
            for line in file:
                if not line.endswith(b"\n") or len(events) == max_count:
                    break
                with suppress(ValueError):  # a partial line, whose frame was never recorded
                    events.append(json.loads(line))
                    self._read_cursor = offset, line.decode("latin-1")
                offset += len(line)
        return events

    def acknowledge(self) -> None:
        """Mark the events of the last `read_pending` as delivered."""
        self._cursor = offset, line = self._read_cursor
        with write_atomically(self._cursor_path, self.path.with_suffix(".part")) as temporary_path:
            temporary_path.write_text(json.dumps(self._cursor))
        with self._outbox_lock:
            if self._outbox_path.stat().st_size == offset + len(line):
                os.truncate(self._outbox_path, 0)


def _append_lines(path: Path, lines: bytes) -> None:
    with add_path_to_errors(path), path.open("a+b") as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            if file.read(1) != b"\n":  # a crash or ENOSPC left a partial line
                file.write(b"\n")
        file.write(lines)
