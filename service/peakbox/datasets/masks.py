"""Bounding boxes of the run-length encoded (RLE) masks of CVAT and Label Studio."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from peakbox.config import EngineConfig
from peakbox.datasets.shapes import Corners, compute_point_bounds
from peakbox.type_aliases import Point, Size


def compute_rle_bounds(lengths: Sequence[int], width: int) -> Corners:
    """Return the bounds of a CVAT mask: row-major runs, alternately 0 and 1."""
    edges: list[Point] = []
    start = 0
    for index, length in enumerate(lengths):
        if index % 2 and length:
            top, left = divmod(start, width)
            bottom, right = divmod(start + length - 1, width)
            if bottom > top:  # a run that wraps touches both edges
                left, right = 0, width - 1
            edges += [(left, top), (right + 1, bottom + 1)]
        start += length
    return compute_point_bounds(edges or [(0, 0)])


def compute_component_bounds(encoded: bytes, size: Size) -> list[Corners | None]:
    """Return a box per connected component of a Label Studio mask, as its COCO export does.

    A component with no area, such as an eraser artifact, gives None.
    """
    width, height = size
    if width * height > EngineConfig.max_pixels:
        raise ValueError(f"a mask has over {EngineConfig.max_pixels:,} pixels")
    alpha = np.zeros(width * height, np.uint8)
    for start, stop, value in _decode_runs(_BitReader(encoded), 4 * len(alpha)):
        if value:
            alpha[start // 4 : stop // 4] = 1  # RGBA: four values per pixel

    contours, _ = cv2.findContours(
        alpha.reshape(height, width), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    boxes: list[Corners | None] = []
    for contour in contours:
        x, y, box_width, box_height = cv2.boundingRect(contour)
        boxes.append((x, y, x + box_width, y + box_height) if len(contour) >= 3 else None)
    return boxes


class _BitReader:
    """Reads unsigned integers of any bit width, most significant bit first."""

    def __init__(self, data: bytes) -> None:
        self._bits = f"{int.from_bytes(data):0{8 * len(data)}b}"
        self._position = 0

    def read(self, length: int) -> int:
        start, self._position = self._position, self._position + length
        if self._position > len(self._bits):
            raise ValueError("a mask's RLE data is truncated")
        return int(self._bits[start : self._position], 2)


def _decode_runs(bits: _BitReader, count: int) -> Iterator[tuple[int, int, int]]:
    """Yield (start, stop, value) for `count` values encoded by thi.ng's rle-pack."""
    if bits.read(32) != count:
        raise ValueError("a mask's size differs from its original_width and original_height")
    value_bits = bits.read(5) + 1
    length_bits = [bits.read(4) + 1 for _ in range(4)]
    start = 0
    while start < count:
        is_repeat = bits.read(1)
        stop = start + 1 + bits.read(length_bits[bits.read(2)])
        if is_repeat:
            yield start, stop, bits.read(value_bits)
        else:
            for position in range(start, stop):
                yield position, position + 1, bits.read(value_bits)
        start = stop
