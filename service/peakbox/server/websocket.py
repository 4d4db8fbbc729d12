"""WebSocket connections, with the limits that `connections.py` gives HTTP connections.

Uvicorn limits only a message's size: it has no memory accounting, and no read or write timeout.
"""

import asyncio
import base64
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from peakbox.errors import PeakboxError, TooLarge
from peakbox.server.connections import ConnectionManager, WriteMonitor
from peakbox.server.uploads.body import build_upload_timeout_error, compute_upload_deadline

SUBPROTOCOL = "peakbox"
KEY_SUBPROTOCOL_PREFIX = "peakbox.key."  # followed by the API key in unpadded base64url

_READ_AHEAD_BYTES = 64 * 1024  # reading pauses above this, unless `read_message` is waiting
_MAX_QUEUED_MESSAGES = 4096  # more than one read can hold of the smallest images
_MAX_FRAGMENTS = 100_000  # of one message


class WebSocketConnection(WebSocketsSansIOProtocol):
    """A WebSocket connection, which a route finds in `scope["state"]["websocket"]`."""

    def __init__(self, manager: ConnectionManager, **settings: Any) -> None:
        super().__init__(**settings)
        self.state = self.app_state["connection"]
        self.app_state = self.app_state | {"websocket": self}
        self._manager = manager
        self._write_monitor = WriteMonitor()
        self._payload_bytes = 0  # parsed, and not yet returned by `read_message`
        self._is_paused = False
        self._is_waiting = False
        self._wakeup = asyncio.Event()

    async def read_message(self, reserve: Callable[[int], None], timeout: float) -> bytes | str:
        """Return the next message. `reserve` gets its size so far, and may raise to reject it."""
        deadline, start_time, size = time.monotonic() + timeout, None, 0
        try:
            while self.queue.empty():
                now = time.monotonic()
                if self._unread_bytes > size:
                    size, start_time = self._unread_bytes, start_time or now
                    reserve(size)
                    deadline = compute_upload_deadline(start_time, size, timeout)
                if len(self.frames) > _MAX_FRAGMENTS:
                    raise TooLarge(f"The message has more than {_MAX_FRAGMENTS:,} fragments.")
                if now > deadline:
                    raise build_upload_timeout_error(timeout)
                self.state.body_deadline, self._is_waiting = deadline, True
                self._update_flow_control()
                self._wakeup.clear()
                await self._wakeup.wait()
        finally:
            self.state.body_deadline, self._is_waiting = math.inf, False
        message: Any = self.queue.get_nowait()
        if message["type"] != "websocket.receive" or self.transport.is_closing():
            raise ClientDisconnect
        content: bytes | str = message["text"] if "text" in message else message["bytes"]
        size = len(content.encode() if isinstance(content, str) else content)
        self._payload_bytes -= size
        reserve(size)
        return content

    async def write_text(self, text: bytes) -> None:
        """Send UTF-8 `text` as a message, and wait until the transport has released it."""
        if self.close_sent or self.transport.is_closing():
            raise ClientDisconnect
        self.conn.send_text(text)
        self.transport.writelines(self.conn.data_to_send())
        await self.writable.wait()

    async def close(self, error: PeakboxError) -> None:
        """Close with the code 4000 plus the error's HTTP status."""
        if self.close_sent or self.transport.is_closing():
            return
        await self.send({"type": "websocket.close", "code": 4000 + error.status})
        # Half-close: a full close while the client is sending would lose the last messages.
        self.transport.write_eof()
        self.frames.clear()
        self.conn.reader.discard()
        self._update_flow_control()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(high=0)  # so `write_text` waits for the last byte
        self.read_paused = True  # so that uvicorn leaves pausing to `_update_flow_control`
        self._manager.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.remove(self)
        super().connection_lost(exc)
        self._wakeup.set()
        self.state.is_disconnected = True
        if self.state.on_disconnect:
            self.state.on_disconnect()

    def data_received(self, data: bytes) -> None:
        if self.close_sent:
            return
        super().data_received(data)
        if self.queue.qsize() > _MAX_QUEUED_MESSAGES:
            self.abort("too many queued messages")
        self._wakeup.set()
        self._update_flow_control()

    def handle_bytes(self, event: Frame) -> None:
        self._payload_bytes += len(event.data)
        super().handle_bytes(event)

    def handle_text(self, event: Frame) -> None:
        self._payload_bytes += len(event.data)
        super().handle_text(event)

    def handle_cont(self, event: Frame) -> None:
        self._payload_bytes += len(event.data)
        super().handle_cont(event)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_flow_control()

    def shutdown(self) -> None:
        if not self.transport.is_closing():
            super().shutdown()

    def enforce_timeouts(self, now: float, timeout: float) -> None:
        if self._write_monitor.is_stalled(self.transport.get_write_buffer_size(), now, timeout):
            self.abort("response write timeout")
        elif now > self.state.body_deadline:
            self._wakeup.set()

    def abort(self, cause: str) -> None:
        self._manager.close_counts[cause] += 1
        self._manager.remove(self)
        self.transport.abort()

    @property
    def _unread_bytes(self) -> int:
        return self._payload_bytes + len(self.conn.reader.buffer)

    def _update_flow_control(self) -> None:
        """Pause reading if the client is too fast, or does not read: each ping queues a pong."""
        # The awaited message does not count, or each frame would pause and resume reading.
        is_partial = bool(self.frames or self.conn.reader.buffer)
        is_needed = self._is_waiting and self.queue.qsize() + is_partial <= 1
        is_ahead = not is_needed and self._unread_bytes > _READ_AHEAD_BYTES
        should_pause = not self.close_sent and (is_ahead or not self.writable.is_set())
        if should_pause != self._is_paused and not self.transport.is_closing():
            self._is_paused = should_pause
            if should_pause:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()


class WebSocketHandshakeMiddleware:
    """ASGI middleware that presents a WebSocket handshake as the HTTP GET request that it is.

    So authentication, error responses, logs and metrics need no WebSocket variant. A response
    with status 101 accepts the connection.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "websocket":
            return self._handle_handshake(scope, send)
        return self._app(scope, receive, send)

    async def _handle_handshake(self, scope: Scope, send: Send) -> None:
        scope["state"]["websocket"].queue.get_nowait()  # the `websocket.connect` event
        subprotocols = scope["subprotocols"]
        is_accepted = False

        async def receive_empty_body() -> Message:
            return {"type": "http.request", "body": b"", "more_body": False}

        async def send_handshake(message: Message) -> None:
            nonlocal is_accepted
            if message.get("status") == 101:
                is_accepted = True
                subprotocol = SUBPROTOCOL if SUBPROTOCOL in subprotocols else None
                await send({**message, "type": "websocket.accept", "subprotocol": subprotocol})
            elif not is_accepted:
                await send({**message, "type": f"websocket.{message['type']}"})

        headers = [(name.lower(), value) for name, value in scope["headers"]]
        headers += _build_key_headers(subprotocols)
        request_scope = {**scope, "type": "http", "method": "GET", "headers": headers}
        with suppress(ClientDisconnected):
            await self._app(request_scope, receive_empty_body, send_handshake)


def _build_key_headers(subprotocols: list[str]) -> list[tuple[bytes, bytes]]:
    """Move the key to a header. Subprotocols are all that a browser can set, except the URL."""
    for subprotocol in subprotocols:
        if subprotocol.startswith(KEY_SUBPROTOCOL_PREFIX):
            encoded = subprotocol.removeprefix(KEY_SUBPROTOCOL_PREFIX)
            with suppress(ValueError):
                return [(b"x-api-key", base64.urlsafe_b64decode(encoded + "=="))]
    return []
