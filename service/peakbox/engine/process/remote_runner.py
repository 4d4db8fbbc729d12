"""A worker's runner: each image goes to the engine process with the fewest in flight."""

import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from peakbox.boxes.postprocess import Candidates
from peakbox.engine.batcher import Callback, Outcome, unwrap_outcome
from peakbox.engine.process.connection import EngineConnection, EngineExitedError
from peakbox.engine.status import EngineStatus
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.model_file import ModelFile


class _EngineClient:
    """A connection that reconnects after its engine process has been restarted."""

    def __init__(self, control_socket: socket.socket, file: ModelFile) -> None:
        self._control_socket = control_socket
        self._file = file
        self._reconnect_lock = threading.Lock()
        try:
            self.connection = EngineConnection(control_socket, file)
        # Other workers may reach the restarted engine and serve this file.
        except EngineExitedError:
            self.connection = EngineConnection(control_socket, file)
        self.in_flight: set[object] = set()

    def submit(self, image: PreprocessedImage, on_done: Callback[Candidates]) -> None:
        """Submit an image, and pass any error to `on_done`."""

        def finish_request(outcome: Outcome[Candidates]) -> None:
            self.in_flight.remove(on_done)
            on_done(outcome)

        self.in_flight.add(on_done)
        try:
            self._get_open_connection().submit(image, finish_request)
        except Exception as error:
            finish_request(error)

    def _get_open_connection(self) -> EngineConnection:
        with self._reconnect_lock:
            if self.connection.is_closed:
                self.connection.close()
                self.connection = EngineConnection(self._control_socket, self._file)
            return self.connection


class RemoteRunner:
    is_remote = True

    def __init__(
        self, control_sockets: Sequence[socket.socket], file: ModelFile, preferred_index: int = 0
    ) -> None:
        """Connect to every engine. The one at `preferred_index` wins ties in load."""
        with ThreadPoolExecutor(len(control_sockets)) as executor:
            futures = [executor.submit(_EngineClient, control, file) for control in control_sockets]
        engines = [future.result() for future in futures if not future.exception()]
        self._engines = engines[preferred_index:] + engines[:preferred_index]
        for future in futures:
            if error := future.exception():
                self.close()
                raise error
        self._first_engine = engines[0]
        response = engines[0].connection.load_response
        self.device = response.device
        if response.device.startswith("cuda"):  # each engine sees one GPU, and calls it 0
            self.device = "cuda:" + ",".join(map(str, range(len(engines))))
        self.concurrency = response.slot_count * len(engines)

    @property
    def status(self) -> EngineStatus:
        return self._first_engine.connection.load_response.status

    def run(self, image: PreprocessedImage) -> tuple[Candidates, int]:
        outcomes: SimpleQueue[Outcome[Candidates]] = SimpleQueue()
        self.submit(image, outcomes.put)
        return unwrap_outcome(outcomes.get())

    def submit(self, image: PreprocessedImage, on_done: Callback[Candidates]) -> None:
        least_busy, *others = sorted(self._engines, key=lambda engine: len(engine.in_flight))

        def retry_if_engine_exited(outcome: Outcome[Candidates]) -> None:
            if not isinstance(outcome, EngineExitedError):
                on_done(outcome)
                return
            # Retry once only: this input may be what crashed the engine process. Reconnecting
            # blocks, so it takes a thread of its own.
            retry = (others[0] if others else least_busy).submit
            threading.Thread(target=retry, args=(image, on_done), daemon=True).start()

        least_busy.submit(image, retry_if_engine_exited)

    def close(self) -> None:
        for engine in self._engines:
            engine.connection.close()
        self._engines = []
