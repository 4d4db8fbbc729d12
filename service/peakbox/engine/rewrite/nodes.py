"""Node predicates that several passes use."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from peakbox.onnx_utils.values import get_constant, get_static_shape

_CHANNEL_REVERSAL = (-1, 1, -1)  # a Slice's start, axis and step, for RGB to BGR


def is_dense_convolution(node: ir.Node) -> bool:
    """Check for a 2-D convolution with constant weights and one group."""
    return _is_convolution(node) and node.attributes.get_int("group", 1) == 1


def is_depthwise_convolution(node: ir.Node) -> bool:
    """Check for a 2-D convolution with constant weights and one group for each channel."""
    if not _is_convolution(node):
        return False
    groups = node.attributes.get_int("group", 1)
    return groups > 1 and _get_weights_shape(node)[:2] == (groups, 1)


def _is_convolution(node: ir.Node) -> bool:
    return (
        node.op_identifier() == ("", "Conv", "")
        and all(get_constant(value) is not None for value in node.inputs[1:])
        and len(_get_weights_shape(node)) == 4
    )


def _get_weights_shape(conv: ir.Node) -> tuple[int, ...]:
    weights = get_constant(conv.inputs[1])
    return () if weights is None else weights.shape


def is_channel_reversal(node: ir.Node) -> bool:
    """Check for the Slice with which export converts RGB to BGR."""
    if node.op_type != "Slice" or get_static_shape(node.inputs[0])[1:2] != (3,):
        return False
    bounds = [bound for value in node.inputs[1:] if (bound := get_constant(value)) is not None]
    if len(bounds) != 4 or any(bound.size != 1 for bound in bounds):
        return False
    start, end, axis, step = (bound.item() for bound in bounds)
    return (start, axis, step) == _CHANNEL_REVERSAL and end < -3


def get_per_channel_constant(value: ir.Value | None, channels: int) -> NDArray[np.float32] | None:
    """Return the values of a constant of shape [channels, 1, 1], or None."""
    array = get_constant(value)
    if array is None or array.shape != (channels, 1, 1):
        return None
    return array.ravel()
