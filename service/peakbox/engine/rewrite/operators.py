"""Replacement of operators that a backend runs slowly, or not at all, with equivalent ones."""

from abc import abstractmethod

import onnx_ir as ir

from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import RewritePass
from peakbox.onnx_utils.values import get_static_shape

_SIMD_WIDTH = 8  # float32 values in an AVX2 register


class _ReplaceOperatorPass(RewritePass):
    op_type: str

    @abstractmethod
    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        """Build the replacement for the output of `node`, or return None to keep the node."""

    def rewrite(self, model: ir.Model) -> bool:
        builder, is_modified = GraphBuilder(model.graph, self.name), False
        for node in [node for node in model.graph if node.op_type == self.op_type]:
            if (replacement := self.build_replacement(builder, node)) is not None:
                _replace_output(node, replacement)
                is_modified = True
        return is_modified


class ReplaceGatherElementsPass(_ReplaceOperatorPass):
    """Uses Gather where the indices are broadcast, since GatherElements copies single values."""

    op_type = "GatherElements"

    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        data, indices = node.inputs
        expand = indices.producer() if indices else None
        if data is None or expand is None or expand.op_type != "Expand":
            return None
        row_indices, output_shape = expand.inputs[0], get_static_shape(indices)
        if row_indices is None or not output_shape:
            return None
        axis = node.attributes.get_int("axis", 0) % len(output_shape)
        vector_shape = tuple(size if i == axis else 1 for i, size in enumerate(output_shape))
        if get_static_shape(row_indices) != vector_shape:
            return None
        gathered = builder.add_node("Gather", data, builder.add_reshape(row_indices, -1), axis=axis)
        data_shape = get_static_shape(data)
        gathered_shape = (*data_shape[:axis], output_shape[axis], *data_shape[axis + 1 :])
        if gathered_shape == output_shape:
            return gathered
        # The indices may be narrower than the data, which not every backend's kernel accepts.
        return builder.add_node("Slice", gathered, [0] * len(output_shape), output_shape)


class ReplaceInnerGatherElementsPass(ReplaceGatherElementsPass):
    """Skips the last axis, along which ONNX Runtime's Gather is no faster."""

    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        if _is_along_last_axis(node, default_axis=0):
            return None
        return super().build_replacement(builder, node)


class DecomposeSoftmaxPass(_ReplaceOperatorPass):
    """Decomposes a Softmax along an inner axis, which would transpose the tensor twice."""

    op_type = "Softmax"

    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        source = node.inputs[0]
        if source is None or not get_static_shape(source):
            return None
        if _is_along_last_axis(node, default_axis=-1):
            return None
        axes = [node.attributes.get_int("axis", -1)]
        shifted = builder.add_node("Sub", source, builder.add_node("ReduceMax", source, axes))
        exponentials = builder.add_node("Exp", shifted)
        total = builder.add_node("ReduceSum", exponentials, axes)
        return builder.add_node("Div", exponentials, total)


class TransposeShortSoftmaxPass(_ReplaceOperatorPass):
    """Transposes a Softmax along a last axis that is too short to fill a SIMD register."""

    op_type = "Softmax"

    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        source, shape = node.inputs[0], get_static_shape(node.inputs[0])
        if source is None or len(shape) != 3 or not _is_along_last_axis(node, default_axis=-1):
            return None
        if not shape[2] < _SIMD_WIDTH <= shape[1]:
            return None
        transposed = builder.add_node("Transpose", source, perm=[0, 2, 1])
        probabilities = builder.add_node("Softmax", transposed, axis=1)
        return builder.add_node("Transpose", probabilities, perm=[0, 2, 1])


class DecomposeHardSigmoidPass(_ReplaceOperatorPass):
    """Decomposes HardSigmoid into Mul, Add and Clip, which have vectorized kernels."""

    op_type = "HardSigmoid"

    def build_replacement(self, builder: GraphBuilder, node: ir.Node) -> ir.Value | None:
        if (source := node.inputs[0]) is None:
            return None
        scaled = builder.add_node("Mul", source, node.attributes.get_float("alpha", 0.2))
        shifted = builder.add_node("Add", scaled, node.attributes.get_float("beta", 0.5))
        return builder.add_node("Clip", shifted, 0.0, 1.0)


def _replace_output(node: ir.Node, new: ir.Value) -> None:
    old = node.outputs[0]
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        old.name, new.name = f"{old.name}_replaced", old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _is_along_last_axis(node: ir.Node, default_axis: int) -> bool:
    rank = len(get_static_shape(node.inputs[0]))
    return node.attributes.get_int("axis", default_axis) in (-1, rank - 1)
