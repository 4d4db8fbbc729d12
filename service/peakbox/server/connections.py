"""Per-connection limits and timeouts, which apply outside admission control.

Uvicorn's limits are insufficient: its httptools parser has no header size limit, its timeout covers
only keep-alive, and its connection limit also rejects health checks.
"""

import asyncio
import math
import resource
import time
from collections import Counter
from collections.abc import Callable, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, cast

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from peakbox.server.logs import log
from peakbox.server.problems import Problem

MAX_HEADER_BYTES = 64 * 1024  # the request line, the headers and the trailers
MAX_HEADER_LINES = 200
MAX_PIPELINED_REQUESTS = 32  # queued behind the active request
KEEP_ALIVE_SECONDS = 75  # longer than most proxies', so that they close a connection first

_RESERVED_DESCRIPTORS = 256  # for models, logs, and connections being closed
_HEADERS_TOO_LARGE = Problem.from_status(
    431,
    f"The request line and headers exceed {MAX_HEADER_BYTES // 1024} KiB or "
    f"{MAX_HEADER_LINES} lines. Send the image in the body.",
)


def raise_open_file_limit(max_connections: int) -> int:
    """Raise RLIMIT_NOFILE for `max_connections`, and return how many connections fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = max_connections + _RESERVED_DESCRIPTORS
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required:
        return max_connections
    new_limit = required if hard_limit == resource.RLIM_INFINITY else min(required, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    return min(max_connections, max(new_limit - _RESERVED_DESCRIPTORS, new_limit // 2))


@dataclass
class ConnectionState:
    """State that a connection shares with its requests, as `scope["state"]["connection"]`."""

    is_admitted: bool = False  # holds a queue slot, so it is never evicted
    body_deadline: float = math.inf  # when to wake a request that is waiting for its body
    is_disconnected: bool = False
    on_disconnect: Callable[[], object] | None = None


class ManagedConnection(Protocol):
    """An HTTP or WebSocket connection."""

    state: ConnectionState

    def enforce_timeouts(self, now: float, timeout: float) -> None: ...

    def abort(self, cause: str) -> None: ...


class WriteMonitor:
    """Detects a client that has stopped reading, from samples of the write buffer's size."""

    def __init__(self) -> None:
        self._buffered_bytes = 0
        self._last_write_time = time.monotonic()

    def is_stalled(self, buffered_bytes: int, now: float, timeout: float) -> bool:
        if not buffered_bytes or buffered_bytes != self._buffered_bytes:
            self._buffered_bytes, self._last_write_time = buffered_bytes, now
        return now - self._last_write_time > timeout


class ConnectionManager:
    """A worker's open connections. Only the event loop uses this, so it needs no lock."""

    def __init__(self, limit: int, timeout: float) -> None:
        self._max_connections = limit
        self._timeout = timeout
        self._connections: dict[ManagedConnection, None] = {}  # least recently used first
        self.close_counts: Counter[str] = Counter()  # by cause, since they were last logged

    def add(self, connection: ManagedConnection) -> None:
        """Add a connection, evicting another if necessary so that health checks succeed."""
        if len(self._connections) >= self._max_connections:
            # One exists, since the total queue capacity is below the connection limit.
            least_recent = next(
                candidate for candidate in self._connections if not candidate.state.is_admitted
            )
            least_recent.abort("over --max-connections")
        self._connections[connection] = None

    def touch(self, connection: "Connection") -> None:
        if connection in self._connections:
            self._connections[connection] = self._connections.pop(connection)

    def remove(self, connection: ManagedConnection) -> None:
        self._connections.pop(connection, None)

    def enforce_timeouts(self) -> None:
        """Close timed-out connections. A periodic scan is cheaper than per-connection timers."""
        now = time.monotonic()
        for connection in list(self._connections):
            connection.enforce_timeouts(now, self._timeout)
        if self.close_counts:
            log.warning("connections closed", extra={"fields": {"causes": dict(self.close_counts)}})
            self.close_counts.clear()

    def abort_all(self) -> None:
        for connection in list(self._connections):
            connection.abort("server shutdown")
        self.enforce_timeouts()


class _StopParsingError(Exception):
    """Raised in a parser callback to stop the parser."""


class _PipelineFlowControl(FlowControl):
    """Flow control that pauses reading while pipelined, unadmitted requests are queued."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _SingleWriteTransport:
    """Holds a response's headers until its body, to save a system call and a TCP segment."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._header_block: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._header_block is None:
            self._header_block = data
        else:
            self._transport.writelines((self._header_block, data))
            self._header_block = b""

    def close(self) -> None:
        self._transport.close()


class Connection(HttpToolsProtocol):
    def __init__(self, manager: ConnectionManager, **settings: Any) -> None:
        super().__init__(**settings)
        self.state = ConnectionState()
        self.app_state = {"connection": self.state}
        self._manager = manager
        self._active_cycle: RequestResponseCycle | None = None
        self._is_rejected = False
        self._is_upgrade_declined = False
        self._unparsed_bytes = 0  # the parser buffers a line until it is complete
        self._is_between_requests = False
        self._idle_since = time.monotonic()
        self._write_monitor = WriteMonitor()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        # The transport retains an entire response until its last byte is sent.
        transport.set_write_buffer_limits(high=HIGH_WATER_LIMIT, low=0)
        self._manager.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.remove(self)
        self._unset_keepalive_if_required()
        self._cancel_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_rejected:
            return
        if self._is_between_requests:
            self._is_between_requests = False
            self._idle_since = time.monotonic()
        self._unparsed_bytes += len(data)
        self._parse_data(data)
        too_many_lines = self.headers and len(self.headers) > MAX_HEADER_LINES
        if not self._is_rejected and (too_many_lines or self._unparsed_bytes > MAX_HEADER_BYTES):
            self._reject_headers()

    def _parse_data(self, data: bytes | memoryview) -> None:
        """Feed the parser, and serve a request that offers `Upgrade: h2c` as plain HTTP/1.1.

        httptools skips the body of every upgrade request, so a declined one is parsed again
        without its `Upgrade` header.
        """
        while data and self.parser is not None:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._is_upgrade_declined:
                    data = self._restart_request_without_upgrade() + data[upgrade.args[0] :]
                elif self._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                else:  # CONNECT: uvicorn closes the connection after the response
                    self.parser = None  # type: ignore[assignment]

    def _restart_request_without_upgrade(self) -> bytes:
        """Replace the parser, and return the request line and headers that it must parse."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._is_upgrade_declined = False
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return b"\r\n".join([*lines, b"", b""])

    def handle_websocket_upgrade(self) -> None:
        if self._active_cycle:
            self.abort("WebSocket handshake pipelined behind a request")
        else:
            self._manager.remove(self)
            super().handle_websocket_upgrade()

    def on_headers_complete(self) -> None:
        self._validate_header_size()
        if (
            self.parser.should_upgrade()
            and not self._should_upgrade()
            and self.parser.get_method() != b"CONNECT"
        ):
            self._is_upgrade_declined = True
            return
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self.abort("too many pipelined requests")
            raise _StopParsingError
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        cycle = self.cycle
        if cycle is self._active_cycle and not cycle.body:
            # The request is about to consume this chunk. Uvicorn would copy it twice and pause
            # reading.
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()
            return
        if not isinstance(cycle.body, bytearray):
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_upgrade_declined:
            return
        self._validate_header_size()  # trailers were appended to the headers
        self._is_between_requests = True
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        # Otherwise, the first write may be the only one, or an interim response.
        if cycle.scope["method"] == "POST" and not cycle.waiting_for_100_continue:
            cycle.transport = cast(asyncio.Transport, _SingleWriteTransport(self.transport))
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._active_cycle = None
        self._idle_since = time.monotonic()
        self._manager.touch(self)
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # skip uvicorn's redundant keep-alive timer
            self.flow.resume_reading()

    def shutdown(self) -> None:
        if self._active_cycle:
            super().shutdown()
        else:
            self.transport.close()

    def send_400_response(self, msg: str) -> None:
        """Handle a parser error, which includes `_StopParsingError`."""
        if not self._is_rejected:
            self._cancel_requests()
            super().send_400_response(msg)

    def enforce_timeouts(self, now: float, timeout: float) -> None:
        buffered_bytes = self.transport.get_write_buffer_size()
        idle_seconds = now - self._idle_since
        if self._write_monitor.is_stalled(buffered_bytes, now, timeout):
            self.abort("response write timeout")
        elif self._active_cycle:
            if now > self.state.body_deadline:
                self._active_cycle.message_event.set()
        elif buffered_bytes:
            self._idle_since = now
        elif self._is_between_requests and not self._is_rejected:
            if idle_seconds > KEEP_ALIVE_SECONDS:
                self.transport.close()
        elif idle_seconds > timeout:
            self.abort("request read timeout")

    def abort(self, cause: str) -> None:
        self._is_rejected = True
        self._manager.close_counts[cause] += 1
        self._manager.remove(self)
        self._cancel_requests()
        self.transport.abort()

    def _validate_header_size(self) -> None:
        self._unparsed_bytes = 0
        size = len(self.url) + sum(map(len, chain.from_iterable(self.headers)))
        if size > MAX_HEADER_BYTES or len(self.headers) > MAX_HEADER_LINES:
            self._reject_headers()
            raise _StopParsingError

    def _reject_headers(self) -> None:
        cause = "headers too large"
        if self.headers:
            self.headers.clear()
        if self.pipeline or (self._active_cycle and self._active_cycle.response_started):
            self.abort(cause)  # the 431 would be interleaved with other responses
            return
        self._is_rejected = True
        self._manager.close_counts[cause] += 1
        self._cancel_requests()
        response = _HEADERS_TOO_LARGE.to_response("", {"Connection": "close"})
        header_block = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        status = b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
        self.transport.write(status + header_block + b"\r\n" + response.body)
        # Half-close: a full close while the client is sending would reset the connection and lose
        # this response.
        self.transport.write_eof()
        self.flow.resume_reading()

    def _cancel_requests(self) -> None:
        """Signal a disconnect to the active request. Uvicorn signals only the last pipelined."""
        self.pipeline.clear()
        if self._active_cycle:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
            self._active_cycle = None
            self._idle_since = time.monotonic()
        self.state.is_disconnected = True
        if self.state.on_disconnect:
            self.state.on_disconnect()
