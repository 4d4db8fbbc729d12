"""The I/O in which `Client` and `AsyncClient` differ. All logic above it is shared coroutines."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx2

from peakbox.client.server import Server
from peakbox.errors import BadParameter, NotReady


class Transport(Protocol):
    async def send_request(self, server: Server, request: httpx2.Request) -> httpx2.Response: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run_blocking[Value](self, function: Callable[[], Value]) -> Value: ...


def run_synchronously[Value](coroutine: Coroutine[Any, Any, Value]) -> Value:
    """Run a coroutine that awaits only a `BlockingTransport`, and so needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as completion:
        value: Value = completion.value
        return value
    raise RuntimeError(f"{coroutine!r} was suspended, and there is no event loop to resume it.")


class BlockingTransport:
    """A thread-safe transport whose coroutines block the calling thread and never suspend."""

    def __init__(self, servers: Sequence[Server]) -> None:
        try:
            self._pools = {server: httpx2.Client(**server.http_options) for server in servers}
        except (httpx2.InvalidURL, ImportError) as error:  # the second is for SOCKS
            raise BadParameter(f"Cannot use the environment's proxy: {error}") from error
        self._closed = threading.Event()

    async def send_request(self, server: Server, request: httpx2.Request) -> httpx2.Response:
        try:
            return self._pools[server].send(request)
        except RuntimeError:  # from a closed pool
            _validate_open(self._closed)
            raise

    async def sleep(self, seconds: float) -> None:
        self._closed.wait(seconds)

    async def run_blocking[Value](self, function: Callable[[], Value]) -> Value:
        return function()

    def close(self) -> None:
        self._closed.set()
        for pool in self._pools.values():
            pool.close()


@dataclass
class _LoopState:
    """The objects that are bound to one event loop."""

    semaphore: asyncio.Semaphore
    pools: dict[Server, httpx2.AsyncClient] = field(default_factory=dict)


class AsyncioTransport:
    """Cancelling `send_request` closes its connection. Each event loop has its own connections."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._states: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self._closed = threading.Event()

    def get_semaphore(self) -> asyncio.Semaphore:
        """Return the semaphore that limits this event loop to `concurrency` calls."""
        return self._get_state().semaphore

    async def send_request(self, server: Server, request: httpx2.Request) -> httpx2.Response:
        pools = self._get_state().pools
        if server not in pools:
            pools[server] = httpx2.AsyncClient(**server.http_options)
        return await pools[server].send(request)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run_blocking[Value](self, function: Callable[[], Value]) -> Value:
        return await asyncio.to_thread(function)

    async def aclose(self) -> None:
        self._closed.set()
        if state := self._states.pop(asyncio.get_running_loop(), None):
            for pool in state.pools.values():
                await pool.aclose()
        self._states.clear()

    def _get_state(self) -> _LoopState:
        _validate_open(self._closed)
        loop = asyncio.get_running_loop()
        if loop not in self._states:
            for other_loop in list(self._states):
                if other_loop.is_closed():  # as after `asyncio.run`
                    self._states.pop(other_loop, None)
            self._states[loop] = _LoopState(asyncio.Semaphore(self._concurrency))
        return self._states[loop]


class ClientClosedError(NotReady):
    """The client was closed. Unlike a server's 503, this is never retried."""


def _validate_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise ClientClosedError("The client was closed.")
