"""The layout pass: converts to NHWC matrices at each convolution that benefits."""

import math
from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import (
    DeduplicateHashedInitializersPass,
)

from peakbox.engine.rewrite.convolutions import Convolution, build_convolution
from peakbox.engine.rewrite.nhwc import (
    ELEMENTWISE_OPS,
    ZERO_PRESERVING_OPS,
    NhwcBuilder,
    NhwcMatrix,
)
from peakbox.engine.rewrite.norms import GroupNorm, build_group_norm
from peakbox.engine.rewrite.winograd import Tiling
from peakbox.onnx_utils.passes import RewritePass, clean_up_graph, infer_shapes
from peakbox.onnx_utils.values import get_constant, get_static_shape

MAX_EXTRA_BYTES = 1_000_000_000


class ConvertToNhwcPass(RewritePass):
    """Rewrites a model with batch size 1 and static shapes."""

    def rewrite(self, model: ir.Model) -> bool:
        infer_shapes(model)
        is_modified = _LayoutConverter(model.graph, self.name).convert_graph()
        clean_up_graph(model)  # so that replaced weights are not hashed
        DeduplicateHashedInitializersPass()(model)  # pyramid levels share their towers' weights
        return is_modified


def _is_feature_map(value: ir.Value | None) -> bool:
    shape = get_static_shape(value)
    return (
        value is not None and value.dtype == ir.DataType.FLOAT and len(shape) == 4 and shape[0] == 1
    )


def _is_column_gather(node: ir.Node) -> bool:
    """Check for a Gather of columns, which copies single values in NCHW and rows in NHWC."""
    is_last_axis = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 3
    return is_last_axis and _is_feature_map(node.inputs[0])


def _select_tilings(convolutions: dict[ir.Node, Convolution]) -> dict[ir.Node, Tiling]:
    """Select tilings within MAX_EXTRA_BYTES, large maps first: they gain most for each byte."""
    tilings, extra_bytes = {}, 0
    # A pyramid's levels share their weights, and each further tiling would need another copy.
    tiling_by_weights: dict[ir.Value | None, Tiling] = {}
    for node, conv in sorted(
        convolutions.items(), key=lambda item: -math.prod(item[1].output_size)
    ):
        weights = node.inputs[1]
        if shared := tiling_by_weights.get(weights):
            if conv.select_tile_size([shared.tile_size]):
                tilings[node] = shared
        elif tile_size := conv.select_tile_size():
            total_bytes = extra_bytes + conv.count_extra_bytes(tile_size)
            if total_bytes <= MAX_EXTRA_BYTES:
                tilings[node] = tiling_by_weights[weights] = conv.create_tiling(tile_size)
                extra_bytes = total_bytes
    return tilings


class _LayoutConverter:
    """Builds new nodes beside the old ones, which are removed once they have no consumers."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._nodes = [node for node in graph if node.domain == "" and node.inputs]
        self._builder = NhwcBuilder(graph, prefix)
        self._computed: dict[ir.Value, NhwcMatrix] = {}
        self._converted: dict[ir.Value, NhwcMatrix] = {}
        self._convolutions = {
            node: conv
            for node in self._nodes
            if _is_feature_map(node.inputs[0])
            and _is_feature_map(node.outputs[0])
            and (conv := Convolution.from_node(node))
        }
        self._tilings = _select_tilings(self._convolutions)

    def convert_graph(self) -> bool:
        """Convert every node that benefits, and return whether there was one."""
        handlers: dict[str, Callable[[ir.Node], NhwcMatrix | None]] = {
            **dict.fromkeys(ELEMENTWISE_OPS, self._convert_elementwise),
            "Concat": self._convert_concat,
            "Resize": self._convert_upsample,
            "Gather": self._convert_spatial_gather,
        }
        for node in self._nodes:
            matrix = None
            if node in self._convolutions:
                matrix = self._convert_convolution(node)
            elif node.op_type == "GatherElements":
                self._convert_sparse_gather(node)
            elif (norm := GroupNorm.from_last_node(node)) and norm.source in self._computed:
                matrix = build_group_norm(self._builder, norm, self._get_matrix(norm.source))
            elif node.op_type in handlers and _is_feature_map(node.outputs[0]):
                has_matrix_input = any(value in self._computed for value in node.inputs)
                matrix = (
                    handlers[node.op_type](node)
                    if has_matrix_input or _is_column_gather(node)
                    else None
                )
            if matrix is not None:
                self._computed[node.outputs[0]] = matrix
        nchw_values = {
            value: self._builder.to_nchw(matrix)
            for value, matrix in self._computed.items()
            if not value.is_graph_output()
        }
        for old, new in nchw_values.items():
            old.replace_all_uses_with(new)
        return bool(nchw_values)

    def _get_matrix(self, value: ir.Value | None) -> NhwcMatrix:
        assert value is not None
        if value not in self._computed and value not in self._converted:
            self._converted[value] = self._builder.from_nchw(value)
        return self._computed.get(value) or self._converted[value]

    def _convert_convolution(self, node: ir.Node) -> NhwcMatrix | None:
        conv = self._convolutions[node]
        kernel, _, in_channels, out_channels = conv.weights.shape
        # im2col only saves a layout conversion. ONNX Runtime's Conv is faster with few channels,
        # and for a 1x1 expansion, where it fuses the following sum and activation.
        is_im2col_faster = out_channels <= in_channels if kernel == 1 else out_channels >= 64
        keeps_layout = node.inputs[0] in self._computed and (is_im2col_faster or conv.stride > 1)
        if node in self._tilings or conv.is_transposed or keeps_layout:
            return build_convolution(
                self._builder, conv, self._get_matrix(node.inputs[0]), self._tilings.get(node)
            )
        return None

    def _convert_elementwise(self, node: ir.Node) -> NhwcMatrix | None:
        if any(
            get_static_shape(value) != get_static_shape(node.outputs[0]) for value in node.inputs
        ):
            return None
        return self._apply_to_matrices(node, keeps_zero=node.op_type in ZERO_PRESERVING_OPS)

    def _convert_concat(self, node: ir.Node) -> NhwcMatrix | None:
        are_all_matrices = all(value in self._computed for value in node.inputs)
        if node.attributes.get_int("axis") != 1 or not are_all_matrices:
            return None
        return self._apply_to_matrices(node, keeps_zero=True)

    def _apply_to_matrices(self, node: ir.Node, keeps_zero: bool) -> NhwcMatrix:
        """Apply the node's operator to matrices, in which the channels are axis 1 too."""
        matrices = self._builder.align_rows([self._get_matrix(value) for value in node.inputs])
        value = self._builder.add_node(
            node.op_type, *(matrix.value for matrix in matrices), **node.attributes
        )
        has_zero_row = keeps_zero and all(matrix.has_zero_row for matrix in matrices)
        return replace(
            matrices[0],
            value=value,
            channels=get_static_shape(node.outputs[0])[1],
            has_zero_row=has_zero_row,
        )

    def _convert_upsample(self, node: ir.Node) -> NhwcMatrix | None:
        """Convert nearest-neighbor upsampling, which changes only the row index."""
        names = ("mode", "coordinate_transformation_mode", "nearest_mode")
        modes = [node.attributes.get_string(name) for name in names]
        input_shape, output_shape = (
            get_static_shape(node.inputs[0]),
            get_static_shape(node.outputs[0]),
        )
        factor = output_shape[2] // input_shape[2]
        is_integer_scale = output_shape == (
            *input_shape[:2],
            input_shape[2] * factor,
            input_shape[3] * factor,
        )
        if modes != ["nearest", "asymmetric", "floor"] or not is_integer_scale:
            return None
        matrix = self._get_matrix(node.inputs[0])
        return replace(matrix, row_index=matrix.row_index.repeat(factor, 0).repeat(factor, 1))

    def _convert_spatial_gather(self, node: ir.Node) -> NhwcMatrix | None:
        """Convert a spatial Gather, as in corner pooling, which changes only the row index."""
        axis, indices = node.attributes.get_int("axis", 0), get_constant(node.inputs[1])
        if axis not in (2, 3) or indices is None:
            return None
        matrix = self._get_matrix(node.inputs[0])
        return replace(matrix, row_index=matrix.row_index.take(indices, axis - 2))

    def _convert_sparse_gather(self, node: ir.Node) -> None:
        """Convert a sparse head's read of all channels at a few cells into a Gather of rows."""
        flatten, expand = (value.producer() if value else None for value in node.inputs)
        if not (flatten and expand and (flatten.op_type, expand.op_type) == ("Reshape", "Expand")):
            return
        source, cells = flatten.inputs[0], expand.inputs[0]
        if source not in self._computed or cells is None or node.attributes.get_int("axis") != 2:
            return
        matrix, builder = self._get_matrix(source), self._builder
        count = get_static_shape(cells)[-1:]
        shapes = [get_static_shape(value) for value in (flatten.outputs[0], cells, node.outputs[0])]
        if shapes == [
            (1, matrix.channels, matrix.row_index.size),
            (1, 1, *count),
            (1, matrix.channels, *count),
        ]:
            row_indices = builder.add_node(
                "Gather", matrix.row_index.ravel(), builder.add_reshape(cells, 1, -1)
            )
            gathered = builder.add_node("Gather", matrix.value, row_indices)
            node.outputs[0].replace_all_uses_with(
                builder.add_node("Transpose", gathered, perm=[0, 2, 1])
            )
