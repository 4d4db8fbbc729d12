"""Insertion of QuantizeLinear and DequantizeLinear (QDQ) nodes.

Activations are uint8 with a per-tensor scale. Weights are int8 with a per-output-channel scale. A
runtime fuses each layer and its QDQ nodes into one integer kernel.
"""

from collections.abc import Iterable, Set
from typing import cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from peakbox.imaging.resize import PreprocessedImage
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import clean_up_graph
from peakbox.onnx_utils.values import get_sole_consumer
from peakbox.type_aliases import Float32Array
from peakbox_export.int8.calibrate import collect_statistics
from peakbox_export.int8.layers import (
    DATA_MOVEMENT_OPS,
    Layer,
    find_inner_layers,
    find_origin,
    is_float,
)
from peakbox_export.int8.prepare import (
    equalize_channels,
    prevent_gemm_fusion,
    replace_transposed_convolutions,
)

# Without VNNI, a CPU adds two products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
MAX_WEIGHT = 64
_MAX_DEPTHWISE_WEIGHT = 127  # those kernels add in 32 bits
_MAX_BIAS = 2**30
# Between int8 convolutions these are quantized too, which avoids a float round trip.
_CONNECTING_OPS = {"Add", "Concat", "LeakyRelu", "Resize", "Mul", "Sigmoid", "Split"}
_HARD_SWISH_MIN_INPUT = -3.0


class Quantizer:
    """Calibrates a model once, then builds copies with any subset of layers quantized."""

    def __init__(self, model: ir.Model, images: Iterable[PreprocessedImage]) -> None:
        self._model = model.clone()
        replace_transposed_convolutions(self._model)
        prevent_gemm_fusion(self._model)
        layers = find_inner_layers(self._model.graph)
        nodes = _find_quantized_nodes(self._model.graph, layers)
        values = [
            value
            for node in nodes
            for value in (*_get_activation_inputs(node), *_get_quantized_outputs(node))
        ]
        values += [find_origin(value) for value in values]
        values += [layer.node.outputs[0] for layer in layers]
        self._statistics = collect_statistics(self._model, values, images) if layers else {}
        equalize_channels(self._model, layers, self._statistics)
        # Multiply-accumulate operations (MACs) per image, by layer name, in execution order.
        self.macs_by_layer = {layer.node.name: self._count_macs(layer) for layer in layers}

    def _count_macs(self, layer: Layer) -> int:
        macs_per_output: int = layer.weights.size // layer.weights.shape[layer.output_axis]
        return self._statistics[layer.node.outputs[0].name].element_count * macs_per_output

    def quantize_layers(self, names: Set[str | None]) -> ir.Model:
        model = self._model.clone()
        layers = [Layer(node) for node in model.graph if node.name in names]
        nodes = _find_quantized_nodes(model.graph, layers)
        qdq_builder = QdqBuilder(model.graph)
        for layer in layers:
            scale, _ = self._compute_scale_and_zero_point(find_origin(layer.source))
            qdq_builder.quantize_weights(layer, scale, self._statistics[layer.source.name].mean)

        # All consumers of an int8 output read it quantized. Float consumers of a float do not.
        results = {value for node in nodes for value in _get_quantized_outputs(node)}
        uses_by_value = {
            value: list(value.uses()) for value in _sort_topologically(model.graph, results)
        }
        for node in nodes:
            for value in _get_activation_inputs(node):
                if find_origin(value) not in results:
                    uses = [use for use in value.uses() if use.node in nodes]
                    uses_by_value[value] = uses
        for value, uses in uses_by_value.items():
            rounded = qdq_builder.insert_qdq_pair(
                value, *self._compute_scale_and_zero_point(find_origin(value))
            )
            for consumer, index in uses:
                consumer.replace_input_with(index, rounded)
        clean_up_graph(model)
        return model

    def _compute_scale_and_zero_point(self, value: ir.Value) -> tuple[float, int]:
        low, high = self._statistics[value.name].compute_range()
        if get_sole_consumer(value, "HardSwish"):
            low = max(low, _HARD_SWISH_MIN_INPUT)
        low, high = min(low, 0), max(high, 0)
        scale = (high - low) / 255 or 1.0
        return scale, round(-low / scale)


def _sort_topologically(graph: ir.Graph, values: Set[ir.Value]) -> list[ir.Value]:
    return [value for node in graph for value in node.outputs if value in values]


def _find_quantized_nodes(graph: ir.Graph, layers: list[Layer]) -> dict[ir.Node, None]:
    """Return the layers' nodes, and the cheap ops that connect their convolutions."""
    layer_nodes = {layer.node for layer in layers}
    connecting_ops = _CONNECTING_OPS | DATA_MOVEMENT_OPS | {"Relu", "Clip"}
    values_feeding_conv: set[ir.Value | None] = set()
    for node in reversed(graph):
        feeds_conv = node.op_type in connecting_ops and values_feeding_conv.intersection(
            node.outputs
        )
        if feeds_conv or (node in layer_nodes and node.op_type == "Conv"):
            values_feeding_conv.update(node.inputs)

    nodes: dict[ir.Node, None] = {}
    quantized: set[ir.Value] = set()
    for node in graph:
        is_connecting = (
            node.op_type in _CONNECTING_OPS
            and values_feeding_conv.intersection(node.outputs)
            and all(
                is_float(value) and value.const_value is None
                for value in _get_activation_inputs(node)
            )
            and any(find_origin(value) in quantized for value in _get_activation_inputs(node))
        )
        if is_connecting or node in layer_nodes:
            nodes[node] = None
            quantized.update(_get_quantized_outputs(node))
    return nodes


def _get_activation_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are activations, not weights or sizes."""
    inputs = node.inputs if node.op_type in ("Add", "Mul", "Concat") else node.inputs[:1]
    return [value for value in inputs if value is not None]


def _get_quantized_outputs(node: ir.Node) -> list[ir.Value]:
    """Return the node's int8 outputs. A following ReLU is fused through the zero point."""
    if node.op_type in ("MatMul", "Gemm"):
        return []  # their kernels write floats
    if activation := get_sole_consumer(node.outputs[0], "Relu", "Clip"):
        return [*activation.outputs, *node.outputs[1:]]
    return list(node.outputs)


class QdqBuilder:
    def __init__(self, graph: ir.Graph) -> None:
        self._builder = GraphBuilder(graph, "int8")

    def insert_qdq_pair(self, value: ir.Value, scale: float, zero_point: int) -> ir.Value:
        parameters = (
            self._create_constant(scale, np.float32),
            self._create_constant(zero_point, np.uint8),
        )
        quantized = self._builder.add_node("QuantizeLinear", value, *parameters)
        result = self._builder.add_node("DequantizeLinear", quantized, *parameters)
        result.type, result.shape = value.type, value.shape
        return result

    def quantize_weights(self, layer: Layer, input_scale: float, input_mean: ArrayLike) -> None:
        weights, bias, axis = layer.weights, layer.bias, layer.output_axis
        reduced_axes = tuple(other for other in range(weights.ndim) if other != axis)
        max_weight = _MAX_DEPTHWISE_WEIGHT if layer.is_depthwise else MAX_WEIGHT
        scales = np.maximum(np.abs(weights).max(reduced_axes) / max_weight, 1e-12)
        if bias is not None:
            scales = np.maximum(scales, np.abs(bias) / (input_scale * _MAX_BIAS))
        broadcast_scales = np.expand_dims(scales, reduced_axes)
        integers = np.round(weights / broadcast_scales)
        layer_inputs = {1: self._add_dequantized_constant(integers, np.int8, scales, axis)}
        if bias is not None:
            # Bias correction: compensate for the mean shift that weight rounding causes.
            means = layer.broadcast_to_weights(np.asarray(input_mean))
            bias = cast(
                Float32Array,
                bias + ((weights - integers * broadcast_scales) * means).sum(reduced_axes),
            )
            bias_scales = scales * np.float32(input_scale)
            integer_bias = np.round(bias / bias_scales)
            layer_inputs[2] = self._add_dequantized_constant(integer_bias, np.int32, bias_scales, 0)
        for index, value in layer_inputs.items():
            layer.node.replace_input_with(index, value)

    def _add_dequantized_constant(
        self, integers: ArrayLike, dtype: DTypeLike, scales: ArrayLike, axis: int
    ) -> ir.Value:
        inputs = (integers, dtype), (scales, np.float32), (np.zeros_like(scales), dtype)
        constants = [self._create_constant(*arguments) for arguments in inputs]
        return self._builder.add_node("DequantizeLinear", *constants, axis=axis)

    def _create_constant(self, values: ArrayLike, dtype: DTypeLike) -> ir.Value:
        # For a unique name; it supports only float32 and int64.
        value = self._builder.add_constant(0)
        value.const_value = ir.tensor(np.asarray(values).astype(dtype, order="C"), name=value.name)
        return value
