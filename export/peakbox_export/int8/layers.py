"""Selection of quantizable layers, and uniform access to their weights."""

from dataclasses import dataclass

import onnx_ir as ir

from peakbox.onnx_utils.network import WEIGHT_LAYERS, find_network_nodes
from peakbox.onnx_utils.values import get_constant
from peakbox.type_aliases import Float32Array

# These only move or select values, so their output has the input's scale and zero point.
DATA_MOVEMENT_OPS = {"Reshape", "Transpose", "Slice", "MaxPool"}


@dataclass(frozen=True)
class Layer:
    """A Conv, Gemm or MatMul with constant weights."""

    node: ir.Node

    @property
    def source(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def weights(self) -> Float32Array:
        return self._get_constant_input(1)

    @property
    def bias(self) -> Float32Array | None:
        has_bias = len(self.node.inputs) > 2 and self.node.inputs[2] is not None
        return self._get_constant_input(2) if has_bias else None

    @property
    def output_axis(self) -> int:
        """The axis of `weights` that has an entry for each output channel."""
        transposed = self.node.attributes.get_int("transB", 0)
        return 0 if self.node.op_type == "Conv" or transposed else 1

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == len(self.weights) and self.weights.shape[1] == 1

    def broadcast_to_weights(self, per_input: Float32Array) -> Float32Array:
        """Reshape a per-input-channel vector so that it broadcasts against `weights`."""
        weights = self.weights
        if self.output_axis == 1:
            return per_input[:, None]
        rows = per_input.reshape(self.groups, -1).repeat(len(weights) // self.groups, 0)
        return rows.reshape(rows.shape + (1,) * (weights.ndim - 2))

    def _get_constant_input(self, index: int) -> Float32Array:
        constant = get_constant(self.node.inputs[index])
        assert constant is not None
        return constant


def to_layer(node: ir.Node) -> Layer | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    if any(value is not None and value.const_value is None for value in node.inputs[1:]):
        return None
    layer, attributes = Layer(node), node.attributes
    if node.op_type == "Conv":
        return layer
    scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    if layer.weights.ndim != 2 or scaled or attributes.get_int("transA") == 1:
        return None
    outputs = layer.weights.shape[layer.output_axis]
    return layer if layer.bias is None or layer.bias.shape == (outputs,) else None


def find_inner_layers(graph: ir.Graph) -> list[Layer]:
    """Return all layers but the first and last on each path, which need full precision."""
    network = find_network_nodes(graph)
    nodes = [node for node in graph if node in network]
    weighted = {
        node for node in nodes if node.op_type in WEIGHT_LAYERS and not _is_bin_expectation(node)
    }

    after_first: set[ir.Value | None] = set()
    for node in nodes:
        if node in weighted or after_first.intersection(node.inputs):
            after_first.update(node.outputs)
    before_last: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if node in weighted or before_last.intersection(node.outputs):
            before_last.update(value for value in node.inputs if is_float(value))
    return [
        layer
        for node in nodes
        if node in weighted and node.inputs[0] in after_first and node.outputs[0] in before_last
        if (layer := to_layer(node))
    ]


def _is_bin_expectation(node: ir.Node) -> bool:
    """Return whether `node` turns softmax bins into a distance, which is box decoding."""
    if not (layer := to_layer(node)):
        return False
    producer = find_origin(layer.source).producer()
    return producer is not None and producer.op_type == "Softmax"


def find_origin(value: ir.Value) -> ir.Value:
    """Return the tensor that `value` comes from, skipping data movement ops."""
    while (
        (producer := value.producer())
        and producer.op_type in DATA_MOVEMENT_OPS
        and producer.inputs[0]
    ):
        value = producer.inputs[0]
    return value


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT
