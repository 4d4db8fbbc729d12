"""Feature maps as NHWC matrices, with a row for each pixel.

ONNX Runtime's CPU convolution does every multiplication, and its matrix product is as fast. With
pixels as rows, one Gather of constant indices does any padding, tiling or striding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.values import get_static_shape
from peakbox.type_aliases import Int64Array

PADDING_INDEX = -1  # Gather then reads the last row, which holds zeros

ZERO_PRESERVING_OPS = {"Relu", "LeakyRelu", "Mish", "Tanh", "Add", "Mul", "Max"}
ELEMENTWISE_OPS = {*ZERO_PRESERVING_OPS, "Sigmoid", "Softplus"}


@dataclass(frozen=True)
class NhwcMatrix:
    """`value` is [row_count, channels], and pixel (y, x) is its row `row_index[y, x]`."""

    value: ir.Value
    row_index: Int64Array
    row_count: int
    channels: int
    has_zero_row: bool = False  # the last row is zeros, which padding reads


def create_raster_index(height: int, width: int) -> Int64Array:
    return np.arange(height * width).reshape(height, width)


class NhwcBuilder(GraphBuilder):
    """Appends the nodes that convert and reorder NHWC matrices."""

    def from_nchw(self, value: ir.Value) -> NhwcMatrix:
        """Convert a value of shape [1, C, H, W] to a matrix."""
        _, channels, height, width = get_static_shape(value)
        # ONNX Runtime merges a four-axis Transpose into its own change of layout.
        matrix = self.add_reshape(
            self.add_node("Transpose", value, perm=[0, 2, 3, 1]), -1, channels
        )
        return NhwcMatrix(matrix, create_raster_index(height, width), height * width, channels)

    def to_nchw(self, source: NhwcMatrix) -> ir.Value:
        matrix = self.compact_rows(replace(source, has_zero_row=False)).value
        pixels = self.add_reshape(matrix, 1, *source.row_index.shape, source.channels)
        return self.add_node("Transpose", pixels, perm=[0, 3, 1, 2])

    def compact_rows(self, matrix: NhwcMatrix) -> NhwcMatrix:
        """Reorder to one row for each pixel, in raster order, keeping any zero row."""
        row_count = matrix.row_index.size + matrix.has_zero_row
        return self._reorder_rows(
            replace(
                matrix, row_index=create_raster_index(*matrix.row_index.shape), row_count=row_count
            ),
            matrix,
        )

    def append_zero_row(self, matrix: NhwcMatrix) -> NhwcMatrix:
        if matrix.has_zero_row:
            return matrix
        value = self.add_node("Concat", matrix.value, np.zeros((1, matrix.channels)), axis=0)
        return replace(matrix, value=value, row_count=matrix.row_count + 1, has_zero_row=True)

    def align_rows(self, matrices: Sequence[NhwcMatrix]) -> list[NhwcMatrix]:
        """Reorder matrices of one size so that each pixel has the same row in all of them."""
        # After an upsampling or a shift, pixels share rows, so such a map cannot set the order.
        distinct = [
            matrix
            for matrix in matrices
            if len(np.unique(matrix.row_index)) == matrix.row_index.size
        ]
        if not distinct:
            return self.align_rows([self.compact_rows(matrices[0]), *matrices[1:]])
        return [self._reorder_rows(distinct[0], matrix) for matrix in matrices]

    def _reorder_rows(self, reference: NhwcMatrix, matrix: NhwcMatrix) -> NhwcMatrix:
        if matrix.row_count == reference.row_count and np.array_equal(
            matrix.row_index, reference.row_index
        ):
            return matrix
        sources = np.full(reference.row_count, matrix.row_count - 1)
        sources[reference.row_index] = matrix.row_index
        value = self.add_node("Gather", matrix.value, sources)
        has_zero_row = matrix.has_zero_row and reference.has_zero_row
        return NhwcMatrix(
            value, reference.row_index, reference.row_count, matrix.channels, has_zero_row
        )


def get_window_rows(
    row_index: Int64Array, window_size: int, stride: int, pad: int, counts: tuple[int, int]
) -> Int64Array:
    """Return the row indices of square windows, as [count_y, count_x, size, size]."""
    padded = np.pad(row_index, (pad, pad + window_size), constant_values=PADDING_INDEX)
    views = np.lib.stride_tricks.sliding_window_view(padded, (window_size, window_size))
    return views[::stride, ::stride][: counts[0], : counts[1]]
