"""Folding of the linear operators before a convolution into its weights."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from peakbox.engine.rewrite.nodes import (
    get_per_channel_constant,
    is_channel_reversal,
    is_dense_convolution,
)
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import RewritePass
from peakbox.onnx_utils.values import get_constant, get_static_shape

Weights = NDArray[np.float32]  # [out_channels, in_channels, height, width]


class FoldIntoConvolutionsPass(RewritePass):
    """Folds scaling, channel reordering, SpaceToDepth and 1x1 convolutions into the next Conv."""

    def rewrite(self, model: ir.Model) -> bool:
        builder = GraphBuilder(model.graph, self.name)
        changed = False
        for conv in [node for node in model.graph if is_dense_convolution(node)]:
            while _fold_producer(builder, conv):
                changed = True
        return changed


def _fold_producer(builder: GraphBuilder, conv: ir.Node) -> bool:
    source = conv.inputs[0]
    producer = source.producer() if source else None
    if source is None or producer is None or producer.domain or source.is_graph_output():
        return False
    if len(source.uses()) > 1:
        return False
    weights = get_constant(conv.inputs[1])
    assert weights is not None

    folded: Weights | None = None
    if producer.op_type == "Mul" and get_static_shape(producer.inputs[0]) == get_static_shape(
        source
    ):
        scales = get_per_channel_constant(producer.inputs[1], weights.shape[1])
        folded = None if scales is None else weights * scales[:, None, None]
    elif is_channel_reversal(producer):
        folded = weights[:, ::-1]
    elif producer.op_type == "Gather":
        folded = _fold_channel_permutation(producer, weights)
    elif producer.op_type == "SpaceToDepth":
        folded = _fold_space_to_depth(producer, conv, weights)
    elif _is_pointwise_convolution(producer) and _is_pointwise_convolution(conv):
        folded = _fuse_pointwise_convolutions(builder, producer, conv, weights)
    if folded is None:
        return False
    conv.replace_input_with(0, producer.inputs[0])
    conv.replace_input_with(1, builder.add_constant(folded))
    producer.replace_input_with(0, None)  # so that its input has one consumer again
    return True


def _fold_channel_permutation(gather: ir.Node, weights: Weights) -> Weights | None:
    """Return the weights with a channel-permuting Gather folded in, or None."""
    source, order = gather.inputs[0], get_constant(gather.inputs[1])
    if source is None or source.shape is None or order is None:
        return None
    channels = weights.shape[1]
    if gather.attributes.get_int("axis", 0) != 1 or source.shape[1] != channels:
        return None
    if order.ndim != 1 or sorted(order) != list(range(channels)):
        return None
    return weights[:, np.argsort(order)]


def _fold_space_to_depth(producer: ir.Node, conv: ir.Node, weights: Weights) -> Weights | None:
    """Fold SpaceToDepth, as in YOLOX's stem, into a larger strided kernel."""
    attributes = conv.attributes
    dilated = set(attributes.get_ints("dilations", [1])) != {1}
    if dilated or attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    block = producer.attributes["blocksize"].as_int()
    out_channels, _, height, width = weights.shape
    attributes.pop("kernel_shape", None)
    for name, default in (("strides", [1, 1]), ("pads", [0, 0, 0, 0])):
        attributes[name] = ir.AttrInt64s(
            name, [block * n for n in attributes.get_ints(name, default)]
        )
    blocked_weights = weights.reshape(out_channels, block, block, -1, height, width)
    return blocked_weights.transpose(0, 3, 4, 1, 5, 2).reshape(
        out_channels, -1, height * block, width * block
    )


def _is_pointwise_convolution(node: ir.Node) -> bool:
    """Check for a 1x1 convolution with no stride or padding."""
    weights = get_constant(node.inputs[1]) if is_dense_convolution(node) else None
    return (
        weights is not None
        and weights.shape[2:] == (1, 1)
        and set(node.attributes.get_ints("strides", [1])) == {1}
        and not any(node.attributes.get_ints("pads", []))
    )


def _fuse_pointwise_convolutions(
    builder: GraphBuilder, first: ir.Node, second: ir.Node, weights: Weights
) -> Weights | None:
    """Return the fused weights, or None if the two convolutions are cheaper."""
    first_weights = get_constant(first.inputs[1])
    assert first_weights is not None
    second_weights, first_weights = weights[:, :, 0, 0], first_weights[:, :, 0, 0]
    fused: Weights = second_weights @ first_weights
    if fused.size >= second_weights.size + first_weights.size:
        return None
    bias = second_weights @ _get_bias(first, len(first_weights)) + _get_bias(
        second, len(second_weights)
    )
    second.resize_inputs(3)
    second.replace_input_with(2, builder.add_constant(bias))
    return fused[:, :, None, None]


def _get_bias(conv: ir.Node, out_channels: int) -> NDArray[np.float32]:
    bias = get_constant(conv.inputs[2]) if len(conv.inputs) > 2 else None
    return np.zeros(out_channels, np.float32) if bias is None else bias
