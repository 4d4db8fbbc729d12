"""Equivalent float32 graph transformations that prepare for quantization."""

from typing import Any

import numpy as np
import onnx_ir as ir

from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.convolutions import convert_transposed_kernel
from peakbox.onnx_utils.passes import clean_up_graph
from peakbox.onnx_utils.values import get_constant, get_sole_consumer
from peakbox.type_aliases import Float32Array
from peakbox_export.int8.calibrate import Statistics
from peakbox_export.int8.layers import Layer, to_layer

# A channel that is nearly zero in calibration may not be on other images, so limit its gain.
_MAX_CHANNEL_GAIN = 32


def replace_transposed_convolutions(model: ir.Model) -> None:
    """Rewrite ConvTranspose, which has no fast int8 kernel, as Conv and pixel shuffle."""
    builder = GraphBuilder(model.graph, "untransposed")

    def add_float_op(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        result = builder.add_node(op_type, *inputs, **attributes)
        result.dtype = ir.DataType.FLOAT
        return result

    for node in list(model.graph):
        source, kernel = node.inputs[0] if node.inputs else None, convert_transposed_kernel(node)
        if source is None or kernel is None:
            continue
        weights, bias = kernel
        channels, result = len(bias) // 4, node.outputs[0]
        x = add_float_op("Conv", source, weights.transpose(3, 2, 0, 1), bias, pads=[1] * 4)
        if relu := get_sole_consumer(result, "Relu"):
            # Directly after the convolution, ReLU lets all 256 levels cover positive values.
            x, result = add_float_op("Relu", x), relu.outputs[0]
        # Each pixel holds a 2x2 block. Use NHWC, the layout of int8 convolutions.
        sides = builder.add_node("Mul", builder.add_node("Shape", source, start=2), [2, 2])
        doubled = builder.add_node(
            "Concat", [-1], builder.add_node("Add", sides, [2, 2]), [channels], axis=0
        )
        x = add_float_op("Transpose", x, perm=[0, 2, 3, 1])
        x = add_float_op("Reshape", x, [0, 0, 0, 2, 2 * channels])
        x = add_float_op("Transpose", x, perm=[0, 1, 3, 2, 4])
        x = add_float_op("Reshape", x, doubled)
        x = add_float_op("Slice", x, [1, 1], [-1, -1], [1, 2])
        result.replace_all_uses_with(add_float_op("Transpose", x, perm=[0, 3, 1, 2]))
    clean_up_graph(model)


def prevent_gemm_fusion(model: ir.Model) -> None:
    """Expand each MatMul bias to the product's rank.

    ONNX Runtime would fuse a MatMul and a 1D bias into a Gemm, which it runs in float32.
    """
    builder = GraphBuilder(model.graph, "unfused")
    for node in model.graph:
        product = node.outputs[0]
        if node.op_type != "MatMul" or not to_layer(node) or product.shape is None:
            continue
        if add := get_sole_consumer(product, "Add"):
            for index, value in enumerate(add.inputs):
                if (constant := get_constant(value)) is not None:
                    bias = np.array(constant, ndmin=product.shape.rank())
                    add.replace_input_with(index, builder.add_constant(bias))


def equalize_channels(model: ir.Model, layers: list[Layer], statistics: Statistics) -> None:
    """Divide each activation channel by a factor, and multiply its consumers' weights by it.

    All channels share one scale, so a low-magnitude channel would otherwise get few levels.
    """
    builder = GraphBuilder(model.graph, "equalized")
    for source in dict.fromkeys(layer.source for layer in layers):
        consumers = [layer for node in source.consumers() if (layer := to_layer(node))]
        consumer_types = {consumer.node.op_type for consumer in consumers}
        producer = _find_scalable_producer(source)
        divisors = _compute_divisors(statistics[source.name].compute_magnitudes(), consumers)
        if "Conv" not in consumer_types:
            divided = builder.add_node("Mul", source, 1 / divisors)
            divided.type, divided.shape = source.type, source.shape
            statistics[divided.name] = statistics[source.name].divide_by(divisors)
            for consumer in consumers:
                consumer.node.replace_input_with(0, divided)
        elif producer and consumer_types == {"Conv"} and len(consumers) == len(source.consumers()):
            # A separate Mul over a feature map is too slow, so fold it into the producer.
            producer.node.replace_input_with(
                1, builder.add_constant((producer.weights.T / divisors).T)
            )
            if producer.bias is not None:
                producer.node.replace_input_with(2, builder.add_constant(producer.bias / divisors))
            for name in {source.name, producer.node.outputs[0].name} & statistics.keys():
                statistics[name] = statistics[name].divide_by(divisors)
        else:
            continue
        for consumer in consumers:
            weights = consumer.weights * consumer.broadcast_to_weights(divisors)
            consumer.node.replace_input_with(1, builder.add_constant(weights))
    clean_up_graph(model)


def _find_scalable_producer(value: ir.Value) -> Layer | None:
    """Return the convolution that produces `value`, directly or through a (leaky) ReLU."""
    node = value.producer()
    if node and node.op_type in ("Relu", "LeakyRelu") and (before := node.inputs[0]):
        node = before.producer() if len(before.consumers()) == 1 else None
    return to_layer(node) if node and node.op_type == "Conv" else None


def _compute_divisors(magnitudes: Float32Array, consumers: list[Layer]) -> Float32Array:
    """Return the equalization factor of each channel.

    A depthwise consumer has a scale per input channel, and absorbs factors without error. For other
    consumers the imbalance is split between activations and weights.
    """
    imbalance = _normalize_magnitudes(magnitudes)
    if all(consumer.is_depthwise for consumer in consumers):
        return imbalance**0.75
    for consumer in consumers:
        if consumer.groups == 1:
            imbalance = imbalance / _normalize_magnitudes(_compute_weight_magnitudes(consumer)) ** (
                1 / len(consumers)
            )
    return imbalance**0.5


def _compute_weight_magnitudes(layer: Layer) -> Float32Array:
    """Return each input channel's RMS weight magnitude, relative to its output's maximum."""
    weights = np.abs(layer.weights if layer.output_axis == 0 else layer.weights.T)
    rows = weights.reshape(*weights.shape[:2], -1).max(2)
    rows = rows / np.maximum(rows.max(1, keepdims=True), 1e-30)
    magnitudes: Float32Array = np.sqrt(np.square(rows).mean(0))
    return magnitudes


def _normalize_magnitudes(magnitudes: Float32Array) -> Float32Array:
    ratios: Float32Array = np.maximum(
        magnitudes / max(float(magnitudes.max()), 1e-30), 1 / _MAX_CHANNEL_GAIN
    )
    return ratios
