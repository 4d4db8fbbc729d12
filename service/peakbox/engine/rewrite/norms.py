"""GroupNorm over an NHWC matrix, so that a head tower needs no layout conversions."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from peakbox.engine.rewrite.nhwc import NhwcMatrix
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.values import get_constant, get_static_shape
from peakbox.type_aliases import Float32Array

# The operators that PyTorch exports for it, in reverse order.
_PATTERN = ("Add", "Mul", "Reshape", "InstanceNormalization", "Reshape")


@dataclass(frozen=True)
class GroupNorm:
    source: ir.Value
    groups: int
    epsilon: float
    scale: Float32Array  # for each channel
    shift: Float32Array

    @classmethod
    def from_last_node(cls, last: ir.Node) -> "GroupNorm | None":
        nodes: list[ir.Node] = []
        source: ir.Value | None = last.outputs[0]
        for op_type in _PATTERN:
            node = source.producer() if source else None
            if node is None or node.op_identifier() != ("", op_type, ""):
                return None
            nodes.append(node)
            source = node.inputs[0]
        add, multiply, _, norm, _ = nodes
        parameters = (add.inputs[1], multiply.inputs[1], *norm.inputs[1:])
        arrays = [array for array in map(get_constant, parameters) if array is not None]
        shape = get_static_shape(source)
        if source is None or len(arrays) != 4 or shape != get_static_shape(multiply.inputs[0]):
            return None
        shift, scale, ones, zeros = arrays
        is_per_channel = all(array.shape[-3:] == (shape[1], 1, 1) for array in (shift, scale))
        if not is_per_channel or shape[1] % len(ones) or (ones != 1).any() or zeros.any():
            return None
        epsilon = norm.attributes.get_float("epsilon", 1e-5)
        return cls(source, len(ones), epsilon, scale.ravel(), shift.ravel())


def build_group_norm(builder: GraphBuilder, norm: GroupNorm, matrix: NhwcMatrix) -> NhwcMatrix:
    """Compute the means as matrix products, in which padding rows have zero weight."""
    pixel_weights = builder.add_constant(
        np.bincount(matrix.row_index.ravel(), minlength=matrix.row_count)[None]
        / matrix.row_index.size
    )
    group_size = matrix.channels // norm.groups
    group_weights = builder.add_constant(
        np.kron(np.eye(norm.groups), np.full((group_size, group_size), 1 / group_size))
    )

    def build_group_mean(value: ir.Value) -> ir.Value:
        return builder.add_node(
            "MatMul", builder.add_node("MatMul", pixel_weights, value), group_weights
        )

    centered = builder.add_node("Sub", matrix.value, build_group_mean(matrix.value))
    variance = builder.add_node(
        "Add", build_group_mean(builder.add_node("Mul", centered, centered)), [norm.epsilon]
    )
    scale = builder.add_node("Div", norm.scale, builder.add_node("Sqrt", variance))
    value = builder.add_node("Add", builder.add_node("Mul", centered, scale), norm.shift)
    return replace(matrix, value=value, has_zero_row=False)
