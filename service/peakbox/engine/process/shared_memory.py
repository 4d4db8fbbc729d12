"""Shared memory between a worker and an engine, with a slot for each image in flight."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
from typing import BinaryIO

import numpy as np

from peakbox.boxes.postprocess import Candidates
from peakbox.card import Card
from peakbox.engine.process.messages import REQUEST
from peakbox.imaging.decode import Pixels
from peakbox.imaging.resize import PreprocessedImage, ResizeTransform
from peakbox.type_aliases import Size

_MFD_CLOEXEC = 1


def create_memory_file() -> BinaryIO:
    """Create an anonymous file outside /dev/shm, which the system frees with its last user."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # Standalone builds of Python lack os.memfd_create, which the C library has.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"peakbox", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


class SharedMemorySlots:
    """An array of slots. Only the pages that an image has written are resident."""

    def __init__(self, descriptor: int, card: Card, slot_count: int) -> None:
        # Memory is pinned in whole pages, so no two slots' pixels may share one.
        pixel_bytes = _round_up_to_page(_get_max_pixels(card) * 3)
        fields = [
            ("pixels", np.uint8, pixel_bytes),
            ("classes", np.int64, (card.top_k,)),
            ("boxes", np.float32, (card.top_k, 4)),
            ("scores", np.float32, (card.top_k,)),
        ]
        field_bytes = np.dtype(fields).itemsize
        layout = np.dtype([*fields, ("padding", np.uint8, -field_bytes % mmap.PAGESIZE)])
        size = layout.itemsize * slot_count
        os.ftruncate(descriptor, size)
        slots = np.frombuffer(mmap.mmap(descriptor, size), layout)
        self._pixels = slots["pixels"]
        self._candidates = [slots[name] for name in Candidates._fields]

    def get_image_view(self, slot: int, shape: Size) -> Pixels:
        """Return a view of the slot's pixels, which its next image overwrites."""
        width, height = shape
        return self._pixels[slot, : width * height * 3].reshape(height, width, 3)

    def write_input(self, slot: int, image: PreprocessedImage) -> bytes:
        """Copy an input into `slot`, and return the `REQUEST` that describes it."""
        self.get_image_view(slot, image.shape)[:] = image.pixels
        transform = image.transform
        box = transform.left, transform.top, transform.width, transform.height
        return REQUEST.pack(slot, *image.shape, *transform.image_size, *box)

    def read_input(self, request: bytes, is_pinned: bool) -> PreprocessedImage:
        """Return a view of the input that `request` describes."""
        slot, width, height, image_width, image_height, *box = REQUEST.unpack(request)
        transform = ResizeTransform((image_width, image_height), *box)
        return PreprocessedImage(self.get_image_view(slot, (width, height)), transform, is_pinned)

    def get_pixel_buffer(self, slot: int) -> Pixels:
        """Return the slot's entire pixel buffer."""
        buffer: Pixels = self._pixels[slot]
        return buffer

    def read_candidates(self, slot: int, row_count: int) -> Candidates:
        return Candidates(*(array[slot, :row_count].copy() for array in self._candidates))

    def write_candidates(self, slot: int, candidates: Candidates) -> None:
        row_count = len(candidates.scores)
        for array, values in zip(self._candidates, candidates, strict=True):
            array[slot, :row_count] = values


def _round_up_to_page(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _get_max_pixels(card: Card) -> int:
    spec = card.input
    if not spec.is_dynamic:
        return max(shape.width * shape.height for shape in spec.list_variants())
    # Rounding can add `size_multiple` to a side, and padding can add it again.
    size_multiple, scale = spec.resize.step, max(spec.scales, default=1)
    return math.prod(
        math.ceil((side + size_multiple) * scale) + size_multiple
        for side in (spec.width, spec.height)
    )
