"""The messages between a worker and an engine process.

The handshake and errors are pickled. The two messages for each image are fixed-size records, so
one buffered read takes all that have arrived.
"""

import pickle
import struct
import traceback
from typing import NamedTuple

from peakbox.engine.status import EngineStatus
from peakbox.errors import PeakboxError

# Slot index, input width and height, and the `ResizeTransform`: image width and height, left, top,
# width, height.
REQUEST = struct.Struct("5I4d")
# Slot index, candidate count, batch size, and the byte count of a pickle that follows: the
# slot's error, or the model's new `status` after background autotuning.
RESPONSE = struct.Struct("4I")


class LoadResponse(NamedTuple):
    """The response to a connection's first message, which is the `ModelFile` to load."""

    device: str
    status: EngineStatus
    slot_count: int


def pack_object(value: Exception | EngineStatus, slot: int = 0) -> bytes:
    """Build a `RESPONSE` that carries an error or a status."""
    pickled = pickle.dumps(value)
    return RESPONSE.pack(slot, 0, 0, len(pickled)) + pickled


def make_picklable(error: BaseException) -> Exception:
    """Convert `error` for another process to raise. Not every library's errors can be pickled."""
    if isinstance(error, PeakboxError):
        return error
    converted = RuntimeError(str(error))
    converted.add_note("In the engine process:\n" + "".join(traceback.format_exception(error)))
    return converted
