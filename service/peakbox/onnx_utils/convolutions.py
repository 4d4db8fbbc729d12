"""The parameters of Conv and ConvTranspose nodes."""

import numpy as np
import onnx_ir as ir

from peakbox.onnx_utils.values import get_constant
from peakbox.type_aliases import Float32Array


def read_conv_parameters(node: ir.Node) -> tuple[Float32Array, Float32Array, int, int] | None:
    """Return the weights, bias, stride and padding, or None for an unsupported node."""
    constants = [get_constant(value) for value in node.inputs[1:] if value is not None]
    arrays = [array for array in constants if array is not None]
    attributes = node.attributes
    strides, pads = set(attributes.get_ints("strides", [1])), set(attributes.get_ints("pads", [0]))
    if not (
        len(arrays) == len(constants)
        and arrays[0].shape[2:] == arrays[0].shape[2:3] * 2
        and len(strides) == len(pads) == attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("dilations", [1])) == {1}
        and not any(attributes.get_ints("output_padding", []))
        and "output_shape" not in attributes
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    ):
        return None
    weights = arrays[0].transpose((2, 3, 1, 0) if node.op_type == "Conv" else (2, 3, 0, 1))
    bias = arrays[1] if len(arrays) > 1 else np.zeros(weights.shape[3], np.float32)
    return weights, bias, strides.pop(), pads.pop()


def convert_transposed_kernel(node: ir.Node) -> tuple[Float32Array, Float32Array] | None:
    """Convert a 4x4 stride-2 ConvTranspose to the weights and bias of a padded 2x2 Conv.

    Inputs i - 1 and i produce outputs 2i - 1 and 2i, so its channels hold a 2x2 block of pixels.
    """
    if node.op_type != "ConvTranspose" or not (parameters := read_conv_parameters(node)):
        return None
    weights, bias, stride, pad = parameters
    if (len(weights), stride, pad) != (4, 2, 1):
        return None
    taps = weights.reshape(2, 2, 2, 2, *weights.shape[2:])[::-1, :, ::-1]
    return taps.transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, -1, 4 * len(bias)), np.tile(bias, 4)
