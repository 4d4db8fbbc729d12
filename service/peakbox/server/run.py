"""Server lifecycle: listen, load models in the background, watch devices, and shut down."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from opentelemetry.trace import Tracer

from peakbox.engine.runner import LocalRunner, RunnerFactory
from peakbox.errors import SetupError
from peakbox.loaded_model import SharedResources
from peakbox.server.admission import split_memory_limit
from peakbox.server.app import create_app
from peakbox.server.config import ServerConfig
from peakbox.server.connections import (
    KEEP_ALIVE_SECONDS,
    Connection,
    ConnectionManager,
    raise_open_file_limit,
)
from peakbox.server.logs import configure_json_logging, log
from peakbox.server.models.lazy_loader import LazyModelLoader
from peakbox.server.models.loader import ModelLoader
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.models.repository import ModelRepository
from peakbox.server.models.shared_state import StateStore
from peakbox.server.request_context import Service
from peakbox.server.tracing import open_tracer
from peakbox.server.websocket import WebSocketConnection
from peakbox.system.memory import MemoryBudget
from peakbox.system.tuning import tune_process

ReadyCallback = Callable[[ModelRegistry], None]

_MAINTENANCE_INTERVAL_SECONDS = 0.5
_FINAL_FLUSH_SECONDS = 0.2
_LOADER_JOIN_SECONDS = 1


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --port or --host."
        ) from error


class _Server(uvicorn.Server):
    def __init__(self, service: Service, on_loopback: bool, tracer: Tracer | None) -> None:
        config = service.config
        self._service = service
        self._connections = ConnectionManager(config.max_connections, config.upload_timeout)
        self.shutdown_started = threading.Event()
        settings = uvicorn.Config(
            create_app(service, on_loopback, tracer),
            http=cast(type[Connection], partial(Connection, self._connections)),
            interface="asgi3",  # some middleware returns the next layer's coroutine
            log_config=None,
            access_log=False,
            server_header=False,
            ws=cast(type[asyncio.Protocol], partial(WebSocketConnection, self._connections)),
            ws_max_size=sys.maxsize,  # the route applies --max-body-mb
            ws_ping_interval=None,  # the route has an idle timeout
            ws_per_message_deflate=False,  # images are compressed already
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=config.drain_delay,
            timeout_graceful_shutdown=config.stop_timeout,
        )
        super().__init__(settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._maintenance_task = asyncio.create_task(self._run_maintenance())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.shutdown_started.set()
        await super().shutdown(sockets)
        # At the shutdown timeout, uvicorn cancels requests but leaves their connections open.
        if self.server_state.connections:
            await asyncio.sleep(_FINAL_FLUSH_SECONDS)
        self._connections.abort_all()
        await asyncio.sleep(0)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.models.is_draining = True
        super().handle_exit(sig, frame)

    async def _run_maintenance(self) -> None:
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)
            if self.shutdown_started.is_set() and not self.servers[0].is_serving():
                # Uvicorn shuts down each connection once, and misses one accepted concurrently.
                for connection in list(self.server_state.connections):
                    connection.shutdown()
            self._connections.enforce_timeouts()
            self._service.metrics.flush()


def serve(
    repository: ModelRepository,
    config: ServerConfig,
    listener: socket.socket,
    on_ready: ReadyCallback,
    before_serving: Callable[[], object] = lambda: None,
    open_runner: RunnerFactory = LocalRunner,
    store: StateStore | None = None,
    worker_index: int = 0,
    is_restart: bool = False,
) -> None:
    """Run the server. A restarted worker accepts no connection until it has loaded the models."""
    tune_process()
    configure_json_logging()
    config = replace(config, max_connections=raise_open_file_limit(config.max_connections))
    models = ModelRegistry(config.default_model, config.max_loaded_models)
    _, max_decode_bytes = split_memory_limit(config)
    decode_budget = MemoryBudget(max_decode_bytes)
    resources = SharedResources(decode_budget, open_runner=open_runner)
    store = store or StateStore()
    loader_class = LazyModelLoader if config.max_loaded_models else ModelLoader
    loader = loader_class(repository, models, config, resources, store, worker_index)
    on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    service = Service(config, models, decode_budget)
    service.metrics.register_restart_counts(lambda: store.read().restart_counts)
    tracing = ExitStack()
    server = _Server(service, on_loopback, tracing.enter_context(open_tracer()))
    load_errors: list[Exception] = []
    stopped = threading.Event()
    if is_restart:
        loader.restore()

    def manage_models() -> None:
        try:
            if not is_restart:
                loader.start(before_serving)
            if not server.should_exit:
                on_ready(models)
            loader.run(stopped)
        except Exception as error:
            load_errors.append(error)
            server.should_exit = True
        stopped.wait()
        models.replace({}, {})
        models.close_unused()

    loader_thread = threading.Thread(target=manage_models, daemon=True)
    loader_thread.start()
    threading.Thread(
        target=_run_device_watchdog, args=(models, config.run_timeout), daemon=True
    ).start()
    threading.Thread(
        target=_enforce_shutdown_deadline, args=(server, config.max_shutdown_seconds), daemon=True
    ).start()
    # After draining the in-flight requests, uvicorn raises the signal again.
    with tracing, suppress(KeyboardInterrupt):
        server.run([listener])
    stopped.set()
    loader_thread.join(_LOADER_JOIN_SECONDS)
    logging.shutdown()
    if load_errors:
        raise load_errors[0]
    if loader_thread.is_alive():
        # It is loading a model, or waiting for a cancelled image. Interpreter exit would wait for
        # that image too, and ONNX Runtime aborts if it exits during session creation.
        os._exit(0)


def _enforce_shutdown_deadline(server: _Server, seconds: float) -> None:
    """Force an exit if the graceful shutdown hangs despite its timeouts."""
    server.shutdown_started.wait()
    time.sleep(seconds - 1)
    os._exit(0)


def _run_device_watchdog(models: ModelRegistry, timeout_seconds: float) -> None:
    """Exit if a device fails or hangs, since only a process restart recovers from that."""
    while not (failure := models.get_device_failure(timeout_seconds)):
        time.sleep(0.5)
    models.is_draining = True
    log.critical("device failed, shutting down", extra={"fields": {"cause": failure}})
    time.sleep(1)  # let pending responses be sent
    os._exit(1)
