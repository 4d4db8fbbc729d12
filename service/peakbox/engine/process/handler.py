"""The engine process's end of one worker's connection."""

import socket
import threading
from contextlib import ExitStack, suppress
from functools import partial
from io import BufferedReader

from peakbox.boxes.postprocess import Candidates
from peakbox.engine.batcher import Outcome, unwrap_outcome
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.process.messages import (
    REQUEST,
    RESPONSE,
    make_picklable,
    pack_object,
)
from peakbox.engine.process.shared_memory import SharedMemorySlots
from peakbox.engine.runner import LocalRunner
from peakbox.imaging.resize import PreprocessedImage


class ConnectionHandler:
    """Runs the images of one worker. It holds no thread or future for an image."""

    def __init__(
        self,
        connection: socket.socket,
        slots: SharedMemorySlots,
        runner: LocalRunner,
        in_flight: InFlightCounter,
    ) -> None:
        self._connection = connection
        self._slots = slots
        self._runner = runner
        self._in_flight_counter = in_flight
        self._is_pinned: dict[int, bool] = {}
        self._busy_slots: set[int] = set()
        self._responses: list[bytes] = []
        self._responses_sent = threading.Condition()  # its lock also orders writes to the socket

    def serve_requests(self, reader: BufferedReader) -> None:
        """Run requests until EOF, and wait for the last of them."""
        self._runner.add_status_callback(self._send_status)
        with ExitStack() as pinned_slots:
            with suppress(OSError):
                while requests := _read_requests(reader):
                    images = [self._submit_request(request, pinned_slots) for request in requests]
                    # Under full load, later requests then collect in the socket, and one wake-up
                    # for each batch reads them all.
                    self._runner.wait_if_backlogged(images[-1])
            with self._responses_sent:
                self._responses_sent.wait_for(lambda: not self._busy_slots)
            self._send_responses()

    def _submit_request(self, request: bytes, pinned_slots: ExitStack) -> PreprocessedImage:
        slot = REQUEST.unpack(request)[0]
        if slot not in self._is_pinned:  # at its first use, as pinning makes it resident
            pinning = self._runner.pin_memory(self._slots.get_pixel_buffer(slot))
            self._is_pinned[slot] = pinned_slots.enter_context(pinning)
        self._busy_slots.add(slot)
        self._in_flight_counter.add((self, slot))
        image = self._slots.read_input(request, self._is_pinned[slot])
        self._runner.submit(image, partial(self._queue_response, slot), self._send_responses)
        return image

    def _queue_response(self, slot: int, outcome: Outcome[Candidates]) -> None:
        try:
            candidates, batch_size = unwrap_outcome(outcome)
            self._slots.write_candidates(slot, candidates)
            response = RESPONSE.pack(slot, len(candidates.scores), batch_size, 0)
        except Exception as error:
            response = pack_object(make_picklable(error), slot)
        self._in_flight_counter.remove((self, slot))
        with self._responses_sent:
            self._busy_slots.remove(slot)
            self._responses.append(response)

    def _send_status(self) -> None:
        with self._responses_sent:
            self._responses.append(pack_object(self._runner.status))
        self._send_responses()

    def _send_responses(self) -> None:
        with self._responses_sent:
            with suppress(OSError):  # the worker may have exited, or the connection closed
                self._connection.sendall(b"".join(self._responses))
            self._responses.clear()
            self._responses_sent.notify()


def _read_requests(reader: BufferedReader) -> list[bytes]:
    """Wait for a request, and return all that have arrived. Return none at EOF."""
    data = reader.read1()
    data += reader.read(-len(data) % REQUEST.size)
    starts = range(0, len(data) - REQUEST.size + 1, REQUEST.size)
    return [data[start : start + REQUEST.size] for start in starts]
