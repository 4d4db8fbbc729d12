"""Asynchronous copies between pinned memory and a GPU, on a dedicated stream.

ONNX Runtime's own copies use pageable memory, are synchronous, and hold the GIL.
"""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from peakbox.engine.buffered import Copier
from peakbox.engine.cuda.runtime import call_runtime, load_runtime, release_with_owner

_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2  # cudaMemcpyKind
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_NON_BLOCKING = 1  # such a stream does not wait for the default one


class PinnedCopier(Copier):
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._stream = c_void_p()
        call_runtime("cudaSetDevice", gpu)
        call_runtime("cudaStreamCreateWithFlags", byref(self._stream), _NON_BLOCKING)
        release_with_owner(self, load_runtime().cudaStreamDestroy, self._stream)

    def allocate_host_array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = c_void_p()
        call_runtime("cudaMallocHost", byref(block), c_size_t(size))
        assert block.value
        memory = (ctypes.c_uint8 * size).from_address(block.value)
        release_with_owner(memory, load_runtime().cudaFreeHost, block)
        return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)

    def select_device(self) -> None:
        # Any thread may run an execution slot, and each thread starts on GPU 0.
        call_runtime("cudaSetDevice", self._gpu)

    def copy_to_device(self, address: int, rows: NDArray[Any]) -> None:
        self._enqueue_copy(address, rows.ctypes.data, rows.nbytes, _HOST_TO_DEVICE)

    def copy_to_host(self, rows: NDArray[Any], address: int) -> None:
        self._enqueue_copy(rows.ctypes.data, address, rows.nbytes, _DEVICE_TO_HOST)

    def synchronize(self) -> None:
        call_runtime("cudaStreamSynchronize", self._stream)

    def _enqueue_copy(self, destination: int, source: int, size: int, kind: int) -> None:
        call_runtime(
            "cudaMemcpyAsync",
            c_void_p(destination),
            c_void_p(source),
            c_size_t(size),
            kind,
            self._stream,
        )


def register_host_memory(buffer: NDArray[Any]) -> bool:
    """Page-lock `buffer`, and return whether the system allowed it."""
    address, size = c_void_p(buffer.ctypes.data), c_size_t(buffer.nbytes)
    if load_runtime().cudaHostRegister(address, size, _PORTABLE):
        load_runtime().cudaGetLastError()  # clears the error, which is not the device's
        return False
    return True


def unregister_host_memory(buffer: NDArray[Any]) -> None:
    load_runtime().cudaHostUnregister(c_void_p(buffer.ctypes.data))
