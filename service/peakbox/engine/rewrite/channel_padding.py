"""Zero padding of channel counts to a multiple of the SIMD block size.

ONNX Runtime's fast convolutions work on blocks of 8 or 16 channels. Any other count takes a slower
path, with a layout conversion on both sides.
"""

import cv2
import numpy as np
import onnx_ir as ir

from peakbox.engine.rewrite.nhwc import ELEMENTWISE_OPS
from peakbox.engine.rewrite.nodes import is_dense_convolution, is_depthwise_convolution
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import RewritePass
from peakbox.onnx_utils.values import get_constant, get_static_shape

_AVX2, _AVX_512 = 11, 13  # OpenCV's CPU feature IDs
BLOCK_SIZE = 8 if cv2.checkHardwareSupport(_AVX2) and not cv2.checkHardwareSupport(_AVX_512) else 16


class PadChannelsPass(RewritePass):
    """Pads the feature maps between convolutions to a multiple of BLOCK_SIZE channels."""

    def rewrite(self, model: ir.Model) -> bool:
        builder = GraphBuilder(model.graph, self.name)
        padded: set[ir.Value] = set()
        for start in [node.outputs[0] for node in model.graph if is_dense_convolution(node)]:
            shape = get_static_shape(start)
            extra_channels = -shape[1] % BLOCK_SIZE if shape and start not in padded else 0
            maps = _find_coupled_maps(start) if extra_channels else set()
            for value in maps:
                if (producer := value.producer()) and producer.op_type == "Conv":
                    if is_depthwise_convolution(producer):
                        producer.attributes["group"] = ir.AttrInt64(
                            "group", shape[1] + extra_channels
                        )
                    _pad_weights(builder, producer, 0, extra_channels)
                for consumer in filter(is_dense_convolution, value.consumers()):
                    _pad_weights(builder, consumer, 1, extra_channels)
            padded |= maps
        for value in padded:
            value.shape = None
        return bool(padded)


def _find_coupled_maps(start: ir.Value) -> set[ir.Value]:
    """Return the maps that share the channels of `start`, if convolutions bound them all."""
    maps: set[ir.Value] = set()
    pending: list[ir.Value | None] = [start]
    while pending:
        value = pending.pop()
        if value is None or value.is_graph_output() or not _has_same_channels(value, start):
            return set()
        if value not in maps:
            maps.add(value)
            for node in (value.producer(), *value.consumers()):
                if node is not None and node.domain == "" and node.op_type in ELEMENTWISE_OPS:
                    pending += [*node.inputs, *node.outputs]
                elif node is not None and is_depthwise_convolution(node):
                    pending += [node.inputs[0], *node.outputs]
                elif node is None or not is_dense_convolution(node):
                    return set()
    return maps


def _has_same_channels(value: ir.Value, other: ir.Value) -> bool:
    shape = get_static_shape(value)
    return len(shape) == 4 and shape[1] == get_static_shape(other)[1]


def _pad_weights(builder: GraphBuilder, conv: ir.Node, axis: int, extra_channels: int) -> None:
    """Append zeros to the output channels (axis 0) or input channels (axis 1)."""
    for index, value in enumerate(conv.inputs[1:], 1):
        if (array := get_constant(value)) is not None and axis < array.ndim:
            padding = [(0, extra_channels * (dimension == axis)) for dimension in range(array.ndim)]
            conv.replace_input_with(index, builder.add_constant(np.pad(array, padding)))
