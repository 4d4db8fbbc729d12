"""The supervisor, which starts, restarts and stops the worker and engine processes."""

import fcntl
import logging
import math
import multiprocessing
import os
import socket
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from peakbox.engine.devices import select_device
from peakbox.errors import PeakboxError
from peakbox.server.config import ServerConfig
from peakbox.server.logs import configure_json_logging, log
from peakbox.server.models.repository import ModelRepository
from peakbox.server.models.shared_state import StateStore
from peakbox.server.run import ReadyCallback
from peakbox.server.workers.children import (
    METRICS_DIRECTORY_VARIABLE,
    WorkerSetup,
    run_engine,
    run_worker,
)
from peakbox.system.cores import count_usable_cores

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_MAX_RESTARTS_PER_PROCESS = 3
_RESTART_WINDOW_SECONDS = 300


def serve_with_workers(
    repository: ModelRepository,
    config: ServerConfig,
    listener: socket.socket,
    on_ready: ReadyCallback,
) -> None:
    configure_json_logging()
    with tempfile.TemporaryDirectory(prefix="peakbox-", ignore_cleanup_errors=True) as directory:
        # It holds the workers' metrics, their shared state, and snapshots of the served files.
        os.environ[METRICS_DIRECTORY_VARIABLE] = directory
        _lock_directory(directory)
        supervisor = _Supervisor(
            repository, config, listener, on_ready, StateStore(Path(directory))
        )
        try:
            with suppress(KeyboardInterrupt):
                supervisor.start()
                supervisor.restart_exited_processes()
        finally:
            supervisor.stop()
            logging.shutdown()


class _Supervisor:
    def __init__(
        self,
        repository: ModelRepository,
        config: ServerConfig,
        listener: socket.socket,
        on_ready: ReadyCallback,
        store: StateStore,
    ) -> None:
        self._config = config
        self._gpu_count = select_device(config.engine.device).gpu_count
        # Holding both ends of each control socket keeps it open across an engine restart.
        socket_pairs = [socket.socketpair() for _ in range(self._gpu_count or 1)]
        self._engine_sockets = [engine_end for engine_end, _ in socket_pairs]
        worker_sockets = [worker_end for _, worker_end in socket_pairs]
        self._setup = WorkerSetup(
            repository, _build_worker_config(config), listener, on_ready, worker_sockets, store
        )
        self._engines: dict[int, BaseProcess] = {}
        self._workers: dict[int, BaseProcess] = {}
        self._pipes: dict[BaseProcess, Connection] = {}  # to each worker
        self._exit_times: deque[float] = deque()

    def start(self) -> None:
        for index in range(len(self._engine_sockets)):
            self._start_engine(index)
        for index in range(self._config.workers):
            self._start_worker(index, is_restart=False)
        self._run_barrier()  # models are loaded
        self._run_barrier()  # models are being served

    def restart_exited_processes(self) -> None:
        """Restart exited processes until one fails in a way that a restart cannot fix."""
        while True:
            for process in self._wait_for_exits():
                self._validate_restartable(process)
                fields = {"process": process.name, "cause": _describe_exit(process)}
                log.error("process exited, restarting", extra={"fields": fields})
                role, index = process.name.split()[0], int(process.name.split()[1])
                with self._setup.store.edit() as state:
                    state.restart_counts[role] += 1
                    if process in self._pipes:
                        state.release_worker(index)
                if process in self._pipes:
                    self._pipes.pop(process).close()
                    mark_process_dead(process.pid, os.environ[METRICS_DIRECTORY_VARIABLE])  # type: ignore[no-untyped-call]
                    self._start_worker(index, is_restart=True)
                else:
                    self._start_engine(index)

    def stop(self) -> None:
        """Drain the workers until the shutdown deadline or a second Ctrl-C, then kill all."""
        for open_socket in (self._setup.listener, *self._engine_sockets):
            open_socket.close()
        deadline = time.monotonic() + self._config.max_shutdown_seconds
        with suppress(KeyboardInterrupt):
            for worker in self._workers.values():
                worker.terminate()
            for worker in self._workers.values():
                worker.join(max(0, deadline - time.monotonic()))
        # Includes any interrupted during startup.
        remaining = multiprocessing.active_children()
        for process in remaining:
            process.kill()
        for process in remaining:
            process.join(1)

    def _start_engine(self, index: int) -> None:
        gpu_index = index if self._gpu_count else None
        arguments = (
            self._engine_sockets[index],
            self._config.engine,
            self._config.workers,
            gpu_index,
        )
        engine = _SPAWN.Process(target=run_engine, args=arguments, name=f"engine {index}")
        self._engines[index] = _start_process(engine)

    def _start_worker(self, index: int, is_restart: bool) -> None:
        parent_pipe, child_pipe = _SPAWN.Pipe()
        arguments = (self._setup, index, child_pipe, is_restart)
        worker = _SPAWN.Process(target=run_worker, args=arguments, name=f"worker {index}")
        with child_pipe:
            self._workers[index] = _start_process(worker)
        self._pipes[worker] = parent_pipe

    def _list_processes(self) -> list[BaseProcess]:
        return [*self._engines.values(), *self._workers.values()]

    def _wait_for_exits(self, *pipes: Connection) -> list[BaseProcess]:
        ready = wait([*pipes, *(process.sentinel for process in self._list_processes())])
        exited = [process for process in self._list_processes() if process.sentinel in ready]
        for process in exited:
            process.join()
        return exited

    def _run_barrier(self) -> None:
        """Wait for a message from every worker, then release them all."""
        for worker, pipe in self._pipes.items():
            if exited := self._wait_for_exits(pipe):
                raise self._build_exit_error(exited[0])
            try:
                if error := pipe.recv():
                    raise error
            except (EOFError, OSError):
                worker.join()
                raise self._build_exit_error(worker) from None
        for pipe in self._pipes.values():
            with suppress(OSError):  # the exit is detected later
                pipe.send(None)

    def _validate_restartable(self, process: BaseProcess) -> None:
        if (process.exitcode or 0) > 0:  # it reported an error, such as a device failure
            raise self._build_exit_error(process)
        now = time.monotonic()
        self._exit_times.append(now)
        while now - self._exit_times[0] > _RESTART_WINDOW_SECONDS:
            self._exit_times.popleft()
        if len(self._exit_times) > _MAX_RESTARTS_PER_PROCESS * len(self._list_processes()):
            raise self._build_exit_error(process, "Processes are exiting repeatedly")

    def _build_exit_error(self, process: BaseProcess, detail: str = "") -> PeakboxError:
        """Return the error that a worker sent before exiting, or one with its exit status."""
        if pipe := self._pipes.get(process):
            with suppress(EOFError, OSError):
                while True:
                    if isinstance(message := pipe.recv(), PeakboxError):
                        return message
        reason = f". {detail}" if detail else ""
        return PeakboxError(
            f"Process {process.name!r} {_describe_exit(process)}{reason}, so the server stopped."
        )


def _build_worker_config(config: ServerConfig) -> ServerConfig:
    """Give a worker twice its fraction of the cores, as connections are unevenly spread."""
    core_count = config.engine.threads or count_usable_cores()
    thread_count = min(core_count, math.ceil(2 * core_count / config.workers))
    return replace(config, engine=replace(config.engine, threads=thread_count))


def _lock_directory(directory: str) -> None:
    """Hold a lock until exit: systemd-tmpfiles deletes old files, except in a locked directory."""
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)


def _start_process(process: BaseProcess) -> BaseProcess:
    process.start()
    log.info("process started", extra={"fields": {"process": process.name, "pid": process.pid}})
    return process


def _describe_exit(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
