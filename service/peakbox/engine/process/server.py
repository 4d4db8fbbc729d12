"""The engine process's server: it loads each model once, and batches all workers' images."""

import math
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from peakbox.config import EngineConfig
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.process.handler import ConnectionHandler
from peakbox.engine.process.messages import (
    LoadResponse,
    make_picklable,
)
from peakbox.engine.process.shared_memory import SharedMemorySlots
from peakbox.engine.runner import LocalRunner
from peakbox.errors import ModelError
from peakbox.store.model_file import ModelFile, read_model_file
from peakbox.system.cores import count_usable_cores
from peakbox.system.tuning import release_memory

_MIN_SLOTS = 16  # so that one request's images or tiles can fill a batch
# Their responses fit a socket buffer, so a hung worker cannot block inference.
_MAX_SLOTS = 256


@dataclass
class _SharedModel:
    runner: Future[LocalRunner] = field(default_factory=Future)
    connection_count: int = 0


class EngineServer:
    def __init__(self, config: EngineConfig, worker_count: int) -> None:
        self._config = config
        self._worker_count = worker_count
        self._in_flight = InFlightCounter()
        self._models: dict[tuple[Path, str], _SharedModel] = {}
        self._lock = threading.Lock()

    def accept_connections(self, control_socket: socket.socket) -> None:
        """Accept worker connections from `control_socket` until EOF."""
        while descriptors := socket.recv_fds(control_socket, 1, 2)[1]:
            threading.Thread(target=self._serve_connection, args=descriptors, daemon=True).start()

    def _serve_connection(self, socket_descriptor: int, memory_descriptor: int) -> None:
        # The connection closes when the worker unloads the model or exits.
        with suppress(EOFError, OSError, pickle.UnpicklingError), ExitStack() as cleanup:
            cleanup.callback(os.close, memory_descriptor)
            connection = cleanup.enter_context(socket.socket(fileno=socket_descriptor))
            reader = cleanup.enter_context(open(socket_descriptor, "rb", closefd=False))
            file = pickle.load(reader)
            try:
                runner = cleanup.enter_context(self._acquire_runner(file))
                slot_count = self._count_slots(runner)
                slots = SharedMemorySlots(memory_descriptor, file.card, slot_count)
            except Exception as error:
                connection.sendall(pickle.dumps(make_picklable(error)))
                return
            connection.sendall(pickle.dumps(LoadResponse(runner.device, runner.status, slot_count)))
            ConnectionHandler(connection, slots, runner, self._in_flight).serve_requests(reader)
            connection.close()  # the worker waits for this, and not for the model to unload
        release_memory()

    def _count_slots(self, runner: LocalRunner) -> int:
        """Return twice a worker's fraction of the concurrency, since load is uneven."""
        worker_slots = math.ceil(2 * runner.concurrency / self._worker_count)
        # One more than the engine can run, to be decoded meanwhile.
        return min(max(worker_slots, _MIN_SLOTS), runner.concurrency + 1, _MAX_SLOTS)

    @contextmanager
    def _acquire_runner(self, file: ModelFile) -> Iterator[LocalRunner]:
        """Yield a shared runner. The first connection loads it, and the last closes it."""
        key = (file.path, file.revision)
        with self._lock:
            model = self._models.setdefault(key, _SharedModel())
            model.connection_count += 1
            is_first = model.connection_count == 1
        try:
            if is_first:
                try:
                    model.runner.set_result(self._load_runner(file))
                except Exception as error:
                    model.runner.set_exception(error)
            yield model.runner.result()
        finally:
            with self._lock:
                model.connection_count -= 1
                is_last = model.connection_count == 0
                if is_last:
                    del self._models[key]
            if is_last and not model.runner.exception():
                model.runner.result().close()

    def _load_runner(self, file: ModelFile) -> LocalRunner:
        """Load `file`, and verify that it is the revision whose card the worker read."""
        with ExitStack() as on_failure:
            _validate_revision(file)
            core_count = self._config.threads or count_usable_cores()
            runner = LocalRunner(file, self._config, core_count, self._in_flight)
            on_failure.callback(runner.close)
            _validate_revision(file)
            on_failure.pop_all()
        return runner


def _validate_revision(file: ModelFile) -> None:
    if read_model_file(file.path).revision != file.revision:
        raise ModelError(f"{file.path} has changed since the server read it.")
