"""A session whose inputs and outputs are bound to fixed buffers on its device."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import onnxruntime as ort

from peakbox.card import Card
from peakbox.engine.session import INPUTS, OUTPUTS

_NO_CAPTURE_ID = -1  # the id under which ONNX Runtime neither captures nor replays

LockFactory = Callable[[], AbstractContextManager[object]]


def list_buffer_layouts(card: Card, batch_size: int) -> dict[str, tuple[tuple[int, ...], type]]:
    """Return the shape and type of each input and output of a fixed-shape model."""
    return {
        "images": ((batch_size, card.input.height, card.input.width, 3), np.uint8),
        "regions": ((batch_size, 4), np.int32),
        "boxes": ((batch_size, card.top_k, 4), np.float32),
        "scores": ((batch_size, card.top_k), np.float32),
        "classes": ((batch_size, card.top_k), np.int64),
    }


class BoundSession:
    """Use it on one thread: a CUDA graph belongs to the thread that captured it."""

    def __init__(
        self,
        session: ort.InferenceSession,
        card: Card,
        batch_size: int,
        device: tuple[str, int],
        graph_id: int,
    ) -> None:
        self._session = session
        self._graph_id = graph_id
        self._binding = session.io_binding()
        self.values = {
            name: ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, *device)
            for name, (shape, dtype) in list_buffer_layouts(card, batch_size).items()
        }
        self.addresses: dict[str, int] = {
            name: value.data_ptr() for name, value in self.values.items()
        }
        for name in INPUTS:
            self._binding.bind_ortvalue_input(name, self.values[name])
        for name in OUTPUTS:
            self._binding.bind_ortvalue_output(name, self.values[name])

    def capture_graph(self, capture_lock: LockFactory) -> None:
        self._run_graph(_NO_CAPTURE_ID)  # plans the convolutions, which is slow, outside the lock
        with capture_lock():
            self.compute_outputs()

    def compute_outputs(self) -> None:
        """Run the session on the buffers, and wait for the device to finish."""
        self._run_graph(self._graph_id)

    def _run_graph(self, graph_id: int) -> None:
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self._session.run_with_iobinding(self._binding, options)
