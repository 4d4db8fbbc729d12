"""Winograd convolution, in standard ONNX operators.

An 8x8 input tile gives 6x6 outputs of a 3x3 kernel with 64 multiplications instead of 324. Tile and
kernel are treated as polynomials, and multiplied by their values at a few points.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from peakbox.engine.rewrite.nhwc import PADDING_INDEX, NhwcBuilder, NhwcMatrix, get_window_rows
from peakbox.type_aliases import Float32Array, Int64Array

# Interpolation points by tile size, plus infinity. Fractions cause less rounding error than 3.
_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 0.5, -2), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}
TILE_SIZES = tuple(_POINTS)


class Tiling(NamedTuple):
    tile_size: int
    has_split_weights: bool  # one weight matrix for each point of a tile, not one 3-D tensor


@cache
def _compute_transforms(tile_size: int, kernel: int) -> list[Float32Array]:
    """Return the 1-D input, kernel and output transforms."""

    def evaluate_at_points(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS[tile_size], terms, increasing=True), np.eye(terms)[-1]])

    matrices = (
        np.linalg.inv(evaluate_at_points(tile_size)).T,
        evaluate_at_points(kernel),
        evaluate_at_points(tile_size + 1 - kernel).T,
    )
    return [matrix.astype(np.float32) for matrix in matrices]


def count_tiles(output_size: tuple[int, int], tile_size: int, kernel: int) -> tuple[int, int]:
    stride = tile_size + 1 - kernel
    return math.ceil(output_size[0] / stride), math.ceil(output_size[1] / stride)


def build_convolution(
    builder: NhwcBuilder,
    matrix: NhwcMatrix,
    weights: Float32Array,
    bias: Float32Array,
    pad: int,
    output_size: tuple[int, int],
    tiling: Tiling,
) -> NhwcMatrix:
    """Build a convolution with `weights` of [kernel, kernel, in_channels, out_channels]."""
    kernel, _, in_channels, out_channels = weights.shape
    tile_size = tiling.tile_size
    area, stride = tile_size * tile_size, tile_size + 1 - kernel
    matrix = builder.append_zero_row(matrix)
    count_y, count_x = count_tiles(output_size, tile_size, kernel)
    tiles = get_window_rows(matrix.row_index, tile_size, stride, pad, (count_y, count_x)).reshape(
        -1, area
    )
    # One more tile, of padding and with no bias, gives the next layer its row of zeros.
    tiles = np.vstack([tiles, np.full(area, PADDING_INDEX)])
    biases = np.outer(np.arange(len(tiles)) < len(tiles) - 1, bias)

    input_transform, kernel_transform, output_transform = _compute_transforms(tile_size, kernel)
    factors = np.kron(kernel_transform, kernel_transform) @ weights.reshape(kernel * kernel, -1)
    factors = factors.reshape(area, in_channels, out_channels)
    constants = [
        builder.add_constant(factor)
        for factor in (factors if tiling.has_split_weights else [factors])
    ]
    # Process the tiles in chunks, so that intermediate tensors stay in the CPU cache.
    tiles_per_chunk = 200 if min(in_channels, out_channels) >= 256 else 100
    chunk_count = 1 if tiling.has_split_weights else max(1, round(len(tiles) / tiles_per_chunk))

    chunks, chunk_rows = [], []
    for tile_indices in np.array_split(np.arange(len(tiles)), chunk_count):
        x = builder.add_node("Gather", matrix.value, tiles[tile_indices].T.ravel())
        x = _apply_transform(builder, input_transform, x)
        x = _multiply_by_weights(builder, x, constants, area, in_channels)
        x = _apply_transform(builder, output_transform, x)
        x = builder.add_node("Add", x, biases[tile_indices].ravel())
        chunks.append(builder.add_reshape(x, -1, out_channels))
        first_row = tile_indices[0] * stride * stride
        chunk_rows.append(
            first_row
            + np.arange(stride * stride * len(tile_indices)).reshape(-1, len(tile_indices)).T
        )
    value = chunks[0] if chunk_count == 1 else builder.add_node("Concat", *chunks, axis=0)
    row_index: Int64Array = np.concatenate(chunk_rows)[:-1].reshape(
        count_y, count_x, stride, stride
    )
    row_index = row_index.swapaxes(1, 2).reshape(count_y * stride, count_x * stride)[
        : output_size[0], : output_size[1]
    ]
    return NhwcMatrix(
        value, row_index, len(tiles) * stride * stride, out_channels, has_zero_row=True
    )


def _apply_transform(builder: NhwcBuilder, matrix: Float32Array, x: ir.Value) -> ir.Value:
    """Apply `matrix` to the columns, then the rows, of tiles [tile_size, tile_size, ...]."""
    row_count, tile_size = matrix.shape
    x = builder.add_node("MatMul", matrix, builder.add_reshape(x, tile_size, -1))
    return builder.add_node("MatMul", matrix, builder.add_reshape(x, row_count, tile_size, -1))


def _multiply_by_weights(
    builder: NhwcBuilder, x: ir.Value, factors: list[ir.Value], area: int, in_channels: int
) -> ir.Value:
    """Multiply each of a tile's `area` points by its weights, batched or split by point."""
    if len(factors) == 1:
        return builder.add_node("MatMul", builder.add_reshape(x, area, -1, in_channels), factors[0])
    points = builder.add_multi_output_node(
        "Split", [builder.add_reshape(x, -1, in_channels)], {"num_outputs": area}, area
    )
    products = [builder.add_node("MatMul", *pair) for pair in zip(points, factors, strict=True)]
    return builder.add_node("Concat", *products, axis=0)
