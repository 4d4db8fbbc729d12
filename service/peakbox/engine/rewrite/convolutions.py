"""Convolutions over NHWC matrices, and the cost model that selects Winograd or im2col."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from peakbox.engine.rewrite import winograd
from peakbox.engine.rewrite.nhwc import (
    NhwcBuilder,
    NhwcMatrix,
    create_raster_index,
    get_window_rows,
)
from peakbox.engine.rewrite.winograd import Tiling
from peakbox.onnx_utils.convolutions import convert_transposed_kernel, read_conv_parameters
from peakbox.onnx_utils.values import get_static_shape
from peakbox.type_aliases import Float32Array

# Costs in multiply-adds, fitted to timings of single layers. They only need to rank the algorithms:
# the whole rewritten graph is timed on the host before it is used.
_WEIGHT_READ_COST = 21
_TRANSFORM_COST = {4: 44, 6: 54, 8: 64}  # for each value, by tile size


@dataclass(frozen=True)
class Convolution:
    """A square kernel with one group and no dilation."""

    weights: Float32Array  # [kernel, kernel, in_channels, out_channels]
    bias: Float32Array
    stride: int
    pad: int
    output_size: tuple[int, int]  # (height, width)
    is_transposed: bool = False  # see `convert_transposed_kernel`

    @classmethod
    def from_node(cls, node: ir.Node) -> "Convolution | None":
        if kernel := convert_transposed_kernel(node):
            _, _, height, width = get_static_shape(node.inputs[0])
            return cls(*kernel, 1, 1, (height + 1, width + 1), is_transposed=True)
        if node.op_type != "Conv" or not (parameters := read_conv_parameters(node)):
            return None
        weights, bias, stride, pad = parameters
        _, _, height, width = get_static_shape(node.outputs[0])
        return cls(weights, bias, stride, pad, (height, width))

    def select_tile_size(self, tile_sizes: Sequence[int] = winograd.TILE_SIZES) -> int | None:
        """Return the cheapest Winograd tile size, or None if direct convolution is cheaper."""
        kernel, _, in_channels, out_channels = self.weights.shape
        if self.stride != 1 or kernel not in (2, 3):
            return None
        costs: dict[int | None, float] = {
            None: 0.9 * math.prod(self.output_size) * self.weights.size
        }
        for tile_size in tile_sizes:
            tile_count, area = (
                math.prod(winograd.count_tiles(self.output_size, tile_size, kernel)),
                tile_size * tile_size,
            )
            products = (tile_count + _WEIGHT_READ_COST) * in_channels * out_channels
            transforms = tile_count * (in_channels + out_channels) * _TRANSFORM_COST[tile_size]
            costs[tile_size] = area * (products + transforms)
        return min(costs, key=lambda tile_size: costs[tile_size])

    def create_tiling(self, tile_size: int) -> Tiling:
        """Split large weights if tiles are few: reads dominate, and only 2-D ones are prepacked."""
        tile_count = math.prod(winograd.count_tiles(self.output_size, tile_size, len(self.weights)))
        is_large = self.weights.nbytes + self.count_extra_bytes(tile_size) > 5e6
        return Tiling(tile_size, has_split_weights=is_large and tile_count < 200)

    def count_extra_bytes(self, tile_size: int) -> int:
        """Return the bytes that the Winograd transform adds to the weights."""
        kernel = len(self.weights)
        return self.weights.nbytes // kernel**2 * (tile_size**2 - kernel**2)


def build_convolution(
    builder: NhwcBuilder, conv: Convolution, matrix: NhwcMatrix, tiling: Tiling | None
) -> NhwcMatrix:
    if tiling is None:
        result = _build_im2col_convolution(builder, conv, matrix)
    else:
        result = winograd.build_convolution(
            builder, matrix, conv.weights, conv.bias, conv.pad, conv.output_size, tiling
        )
    if conv.is_transposed:
        result = _build_depth_to_space(builder, result)
    # Tiles that extend past a small map add unused rows, which later layers would compute.
    return (
        builder.compact_rows(result) if result.row_count > 1.15 * result.row_index.size else result
    )


def _build_im2col_convolution(
    builder: NhwcBuilder, conv: Convolution, matrix: NhwcMatrix
) -> NhwcMatrix:
    """Gather each output pixel's window into one row, and multiply by the weights."""
    kernel, out_channels = len(conv.weights), len(conv.bias)
    weights = conv.weights.reshape(-1, out_channels)
    if (kernel, conv.stride, conv.pad) == (1, 1, 0):
        return NhwcMatrix(
            builder.add_node("Gemm", matrix.value, weights, conv.bias),
            matrix.row_index,
            matrix.row_count,
            out_channels,
        )
    if conv.pad:
        matrix = builder.append_zero_row(matrix)
    window_rows = get_window_rows(matrix.row_index, kernel, conv.stride, conv.pad, conv.output_size)
    patches = builder.add_reshape(
        builder.add_node("Gather", matrix.value, window_rows.ravel()), -1, len(weights)
    )
    value = builder.add_node("Gemm", patches, weights, conv.bias)
    return NhwcMatrix(
        value, create_raster_index(*conv.output_size), math.prod(conv.output_size), out_channels
    )


def _build_depth_to_space(builder: NhwcBuilder, matrix: NhwcMatrix) -> NhwcMatrix:
    """Expand each row into a 2x2 block of pixels, and crop the outermost pixels."""
    height, width = matrix.row_index.shape
    row_index = (
        4 * matrix.row_index[:, None, :, None] + create_raster_index(2, 2)[:, None]
    ).reshape(2 * height, 2 * width)
    channels = matrix.channels // 4
    value = builder.add_reshape(matrix.value, -1, channels)
    return replace(
        matrix,
        value=value,
        row_index=row_index[1:-1, 1:-1],
        row_count=4 * matrix.row_count,
        channels=channels,
    )
