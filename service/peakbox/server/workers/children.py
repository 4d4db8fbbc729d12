"""Entry points of the worker and engine processes."""

import multiprocessing
import os
import shutil
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from peakbox.config import EngineConfig
from peakbox.engine.process.remote_runner import RemoteRunner
from peakbox.engine.process.server import EngineServer
from peakbox.errors import PeakboxError
from peakbox.server.config import ServerConfig
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.models.repository import ModelRepository
from peakbox.server.models.shared_state import StateStore
from peakbox.server.run import ReadyCallback, serve
from peakbox.system.tuning import tune_process

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(frozen=True)
class WorkerSetup:
    repository: ModelRepository
    config: ServerConfig
    listener: socket.socket
    on_ready: ReadyCallback
    control_sockets: Sequence[socket.socket]  # one per engine
    store: StateStore


def run_worker(setup: WorkerSetup, index: int, parent: Connection, is_restart: bool) -> None:
    """Run a worker. With `is_restart`, it joins a server that is already ready."""
    os.setpgrp()  # Ctrl-C reaches only the parent, which forwards it once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def wait_at_barrier() -> None:
        if not is_restart:
            # The parent has exited, so this worker will too.
            with suppress(EOFError, OSError):
                parent.send(None)
                parent.recv()

    def report_ready(models: ModelRegistry) -> None:
        wait_at_barrier()
        if index == 0 and not is_restart:
            setup.on_ready(models)

    first_engine = index % len(setup.control_sockets)
    with _forward_errors(parent):
        serve(
            setup.repository,
            setup.config,
            setup.listener,
            report_ready,
            # No worker reports ready until all are, since a client may reach any of them.
            before_serving=wait_at_barrier,
            open_runner=lambda file, *_: RemoteRunner(setup.control_sockets, file, first_engine),
            store=setup.store,
            worker_index=index,
            is_restart=is_restart,
        )


@contextmanager
def _forward_errors(parent: Connection) -> Iterator[None]:
    """Send an error to the parent, which prints it once however many workers raise it."""
    try:
        try:
            yield
        except PeakboxError as error:
            with suppress(OSError):
                parent.send(error)
            os._exit(1)
    except KeyboardInterrupt:  # the parent's SIGTERM for that error may precede the exit
        os._exit(0)  # a thread may be waiting for an engine


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def run_engine(
    control_socket: socket.socket, config: EngineConfig, worker_count: int, gpu_index: int | None
) -> None:
    """Run an engine until the parent and all workers have exited, so workers can drain."""
    os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all processes at once
    if gpu_index is not None:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = (
            visible_devices.split(",")[gpu_index] if visible_devices else str(gpu_index)
        )
    tune_process()
    EngineServer(config, worker_count).accept_connections(control_socket)
    # In case the parent was killed.
    shutil.rmtree(os.environ[METRICS_DIRECTORY_VARIABLE], ignore_errors=True)
    os._exit(0)  # do not wait for a hung inference
