"""Reads the checkpoint format of PyTorch before 1.6, in which many detectors are published.

`torch.load` rejects it with `weights_only=True`. The file is five pickles (a magic number, a
version, system information, the saved object and its storage keys), then each storage as a
little-endian int64 element count and the elements.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION


class _LegacyUnpickler(Unpickler):
    """PyTorch's restricted unpickler. Its storages hold zeros until `read_storages` fills them."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self._file = file
        self._unallocated_bytes = os.fstat(file.fileno()).st_size
        self._buffers: dict[str, NDArray[np.uint8]] = {}  # each is [element count, element size]

    def persistent_load(self, pid: Any) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view = pid
        dtype = storage_type.dtype
        if key not in self._buffers:
            self._unallocated_bytes -= int(element_count) * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise EOFError("The storages are larger than the file.")
            self._buffers[key] = np.zeros((element_count, dtype.itemsize), np.uint8)
        buffer = self._buffers[key]
        if view is not None:
            _, offset, length = view
            buffer = buffer[offset : offset + length]
        # Storage that NumPy owns cannot be resized, so a tensor that exceeds it is an error.
        storage = torch.from_numpy(buffer).untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

    def read_storages(self, keys: list[str]) -> None:
        if sorted(keys) != sorted(self._buffers):
            raise ValueError("The storage keys differ from those that the tensors refer to.")
        for key in keys:
            buffer = self._buffers[key]
            element_count = int.from_bytes(self._file.read(8), "little")
            data = self._file.read(buffer.nbytes)
            if (element_count, len(data)) != (len(buffer), buffer.nbytes):
                raise EOFError(f"Storage {key} does not have {len(buffer)} elements.")
            buffer[:] = np.frombuffer(data, np.uint8).reshape(buffer.shape)


def is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) != b"PK\x03\x04"  # the signature of the current format, a zip archive


def load_legacy_checkpoint(path: Path) -> object:
    """Load `path` as `torch.load(path, "cpu", weights_only=True)` would, with `safe_globals`."""
    with path.open("rb") as file:
        unpickler = _LegacyUnpickler(file)
        load_pickle: Callable[[], Any] = unpickler.load
        if load_pickle() != MAGIC_NUMBER or load_pickle() != PROTOCOL_VERSION:
            raise ValueError("The magic number or the protocol version is not PyTorch's.")
        load_pickle()  # system information
        saved = load_pickle()
        unpickler.read_storages(load_pickle())
    torch._utils._validate_loaded_sparse_tensors()
    return saved
