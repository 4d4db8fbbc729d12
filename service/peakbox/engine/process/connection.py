"""A worker's connection to one engine process, for one model."""

import pickle
import socket
import threading
from contextlib import ExitStack, suppress

from peakbox.boxes.postprocess import Candidates
from peakbox.engine.batcher import Callback, Outcome
from peakbox.engine.process.messages import RESPONSE, LoadResponse
from peakbox.engine.process.shared_memory import SharedMemorySlots, create_memory_file
from peakbox.engine.status import EngineStatus
from peakbox.errors import NotReady
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.model_file import ModelFile


class EngineExitedError(NotReady):
    def __str__(self) -> str:
        return "The engine process has exited. Retry the request."


class EngineConnection:
    """The engine keeps the model loaded while any connection to it is open."""

    def __init__(self, control_socket: socket.socket, file: ModelFile) -> None:
        """Wait until the engine behind `control_socket` has loaded the model."""
        self._socket, engine_socket = socket.socketpair()
        self._reader = open(self._socket.fileno(), "rb", closefd=False)  # noqa: SIM115
        with ExitStack() as on_failure, create_memory_file() as memory:
            on_failure.enter_context(self._socket)
            try:
                with engine_socket:
                    descriptors = [engine_socket.fileno(), memory.fileno()]
                    socket.send_fds(control_socket, [b"."], descriptors)
                self._socket.sendall(pickle.dumps(file))
                response = pickle.load(self._reader)
            except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
                raise EngineExitedError from error
            if not isinstance(response, LoadResponse):
                raise response
            self._slots = SharedMemorySlots(memory.fileno(), file.card, response.slot_count)
            on_failure.pop_all()
        self.load_response = response
        self.is_closed = False
        self._free_slots = list(range(response.slot_count))  # a stack: light load touches few pages
        self._callbacks: dict[int, Callback[Candidates]] = {}
        self._slot_freed = threading.Condition(threading.Lock())  # guards the three above
        self._send_lock = threading.Lock()
        self._receiver = threading.Thread(
            target=self._receive_responses, name="peakbox-engine-connection", daemon=True
        )
        self._receiver.start()

    def submit(self, image: PreprocessedImage, on_done: Callback[Candidates]) -> None:
        """Wait for a free slot, and send the image. The receiving thread calls `on_done`."""
        with self._slot_freed:
            while not self._free_slots and not self.is_closed:
                self._slot_freed.wait()
            if self.is_closed:
                raise EngineExitedError
            slot = self._free_slots.pop()
            self._callbacks[slot] = on_done
        request = self._slots.write_input(slot, image)
        # If the engine has exited, the receiving thread fails every callback.
        with suppress(OSError), self._send_lock:
            self._socket.sendall(request)

    def close(self) -> None:
        """Wait for the images in flight: the engine closes its end after the last of them."""
        with suppress(OSError):  # some systems reject this once the other end has closed
            self._socket.shutdown(socket.SHUT_WR)
        self._receiver.join()
        with self._send_lock:
            self._socket.close()

    def _receive_responses(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while len(response := self._reader.read(RESPONSE.size)) == RESPONSE.size:
                slot, row_count, batch_size, pickle_size = RESPONSE.unpack(response)
                if not pickle_size:
                    candidates = self._slots.read_candidates(slot, row_count)
                    self._complete_request(slot, (candidates, batch_size))
                elif isinstance(
                    value := pickle.loads(self._reader.read(pickle_size)), EngineStatus
                ):
                    self.load_response = self.load_response._replace(status=value)
                else:
                    self._complete_request(slot, value)
        with self._slot_freed:
            self.is_closed = True
            self._slot_freed.notify_all()
        while self._callbacks:
            self._callbacks.popitem()[1](EngineExitedError())

    def _complete_request(self, slot: int, outcome: Outcome[Candidates]) -> None:
        with self._slot_freed:
            on_done = self._callbacks.pop(slot)
            self._free_slots.append(slot)
            self._slot_freed.notify()
        on_done(outcome)
