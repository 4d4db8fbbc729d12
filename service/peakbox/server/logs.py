"""Structured logging: one JSON line per event, on standard output."""

import json
import logging
import os
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

_STDOUT_FD = 1
_MAX_BUFFERED_EVENTS = 10_000
_FLUSH_INTERVAL_SECONDS = 0.05  # waking the writer per request would cost more than the write

log = logging.getLogger("peakbox")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _JsonLinesHandler(logging.Handler):
    """Handler with a background writer, so that a blocked stdout cannot block the server."""

    def __init__(self) -> None:
        super().__init__()
        self._events: deque[tuple[float, dict[str, Any]]] = deque()
        self._has_events = threading.Event()

    def enqueue_event(self, level: str, message: str, fields: dict[str, Any]) -> None:
        if len(self._events) < _MAX_BUFFERED_EVENTS:
            event = {"level": level, "message": message, "request_id": request_id.get(), **fields}
            self._events.append((time.time(), event))
            if not self._has_events.is_set():
                self._has_events.set()

    def emit(self, record: logging.LogRecord) -> None:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(*record.exc_info)).rstrip()
        self.enqueue_event(record.levelname.lower(), record.getMessage(), fields)

    def flush(self) -> None:
        deadline = time.monotonic() + 1
        while self._events and time.monotonic() < deadline:
            time.sleep(0.01)

    def run_writer(self) -> None:
        while self._has_events.wait():
            time.sleep(_FLUSH_INTERVAL_SECONDS)
            self._has_events.clear()
            while self._events:
                # One write per line, so that workers' lines are not interleaved.
                with suppress(OSError):
                    os.write(_STDOUT_FD, _format_event(*self._events[0]))
                self._events.popleft()


def _format_event(created: float, event: dict[str, Any]) -> bytes:
    """Serialize an event. JSON escapes control characters, which prevents log injection."""
    line = {"time": datetime.fromtimestamp(created, UTC).isoformat(timespec="milliseconds")}
    line |= {name: value for name, value in event.items() if value is not None}
    return f"{json.dumps(line, default=str)}\n".encode()


_handler = _JsonLinesHandler()


def log_request(failed: bool, fields: dict[str, Any]) -> None:
    """Log a request, bypassing `logging`, whose records are too costly per request."""
    _handler.enqueue_event("warning" if failed else "info", "request", fields)


def configure_json_logging() -> None:
    threading.Thread(target=_handler.run_writer, daemon=True).start()
    logging.basicConfig(handlers=[_handler], level=logging.WARNING, force=True)
    log.setLevel(logging.INFO)
    # It logs request bodies.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # A client could flood the log with uvicorn's warnings about invalid requests.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
