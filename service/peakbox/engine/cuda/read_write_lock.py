"""A readers-writer lock in which a waiting writer blocks new readers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    def __init__(self) -> None:
        self._entry_lock = threading.Lock()
        self._changed = threading.Condition()
        self._reader_count = 0

    @contextmanager
    def acquire_read(self) -> Iterator[None]:
        with self._entry_lock, self._changed:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._changed:
                self._reader_count -= 1
                self._changed.notify()

    @contextmanager
    def acquire_write(self) -> Iterator[None]:
        with self._entry_lock:
            with self._changed:
                self._changed.wait_for(lambda: not self._reader_count)
            yield
