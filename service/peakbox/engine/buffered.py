"""Batched inference at a few fixed batch sizes, through preallocated and bound buffers.

cuDNN plans a convolution again whenever its shape changes, and a CUDA graph replays fixed
addresses. Nothing here is specific to CUDA, so batching on a CPU runs the same code.
"""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray

from peakbox.boxes.postprocess import Candidates
from peakbox.card import Card
from peakbox.engine.bound_session import BoundSession, LockFactory, list_buffer_layouts
from peakbox.engine.session import OUTPUTS
from peakbox.imaging.resize import PreprocessedImage, create_dummy_input

# While one execution slot's batch computes, the other's is uploaded or downloaded.
EXECUTION_SLOT_COUNT = 2


def list_batch_sizes(max_batch: int) -> list[int]:
    """Return 1, 4, 16, ..., `max_batch`. Each size needs a session and its working memory."""
    return [4**i for i in range(max_batch.bit_length()) if 4**i < max_batch] + [max_batch]


class Copier:
    """Copies an execution slot's buffers between host and device. This base class is for a CPU."""

    def allocate_host_array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def select_device(self) -> None:
        """Prepare the calling thread for copies."""

    def copy_to_device(self, address: int, rows: NDArray[Any]) -> None:
        ctypes.memmove(address, rows.ctypes.data, rows.nbytes)

    def copy_to_host(self, rows: NDArray[Any], address: int) -> None:
        ctypes.memmove(rows.ctypes.data, address, rows.nbytes)

    def synchronize(self) -> None:
        """Wait for the pending copies."""


class BufferedSlot:
    """An execution slot that computes on `thread`, since a CUDA graph belongs to one thread."""

    def __init__(
        self,
        sessions: dict[int, ort.InferenceSession],
        card: Card,
        device: tuple[str, int],
        thread: ThreadPoolExecutor,
        graph_id: int,
        copier: Copier,
        run_lock: LockFactory = nullcontext,
    ) -> None:
        self.max_batch = max_batch = max(sessions)
        self._spec = card.input
        self._thread = thread
        self._copier = copier
        self._run_lock = run_lock
        self._host_buffers = {
            name: copier.allocate_host_array(*layout)
            for name, layout in list_buffer_layouts(card, max_batch).items()
        }
        self._bound_sessions = {
            batch_size: BoundSession(session, card, batch_size, device, graph_id)
            for batch_size, session in sessions.items()
        }

    def warm_up(self, capture_lock: LockFactory = nullcontext) -> None:
        """Run every batch size once, holding `capture_lock` only while a graph is captured."""
        self._copier.select_device()
        for batch_size, bound in self._bound_sessions.items():
            images = [create_dummy_input(self._spec)] * batch_size
            self._upload(bound, images)
            self._thread.submit(bound.capture_graph, capture_lock).result()
            self.run(images)

    def run(self, items: Sequence[PreprocessedImage]) -> list[Candidates]:
        bound = self._bound_sessions[
            min(batch_size for batch_size in self._bound_sessions if batch_size >= len(items))
        ]
        with self._run_lock():
            self._copier.select_device()
            self._upload(bound, items)
            self._thread.submit(bound.compute_outputs).result()
            return self._download(bound, len(items))

    def close(self) -> None:
        del self._bound_sessions, self._host_buffers, self._copier

    def _upload(self, bound: BoundSession, items: Sequence[PreprocessedImage]) -> None:
        # Device rows past the last item hold stale images, whose results are not read.
        staging, start = self._host_buffers["images"], bound.addresses["images"]
        row_bytes = staging.strides[0]
        for row, item in enumerate(items):
            address = start + row * row_bytes
            if item.is_pinned:
                self._copier.copy_to_device(address, item.pixels)
            else:
                staging[row] = item.pixels
                self._copier.copy_to_device(address, staging[row])
        regions = self._host_buffers["regions"][: len(items)]
        regions[:] = [item.transform.region for item in items]
        self._copier.copy_to_device(bound.addresses["regions"], regions)
        self._copier.synchronize()

    def _download(self, bound: BoundSession, count: int) -> list[Candidates]:
        for name in OUTPUTS:
            self._copier.copy_to_host(self._host_buffers[name][:count], bound.addresses[name])
        self._copier.synchronize()
        outputs = [self._host_buffers[name][:count].copy() for name in OUTPUTS]
        return [Candidates(*row) for row in zip(*outputs, strict=True)]


def create_cpu_slots(
    sessions: dict[int, ort.InferenceSession],
    card: Card,
    device: tuple[str, int],
    thread: ThreadPoolExecutor,
) -> list[BufferedSlot]:
    """Create and warm up execution slots over CPU `sessions`, which are keyed by batch size."""
    slots = [
        BufferedSlot(sessions, card, device, thread, graph_id, Copier())
        for graph_id in range(1, EXECUTION_SLOT_COUNT + 1)
    ]
    for slot in slots:
        slot.warm_up()
    return slots
