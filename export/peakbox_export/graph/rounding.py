"""Float32 graphs that simulate 16-bit rounding, so that any CPU can measure its effect."""

import onnx_ir as ir

from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.fp16 import accepts_fp16, find_fp16_nodes
from peakbox.onnx_utils.network import WEIGHT_LAYERS, find_network_nodes
from peakbox.onnx_utils.passes import clean_up_graph
from peakbox.onnx_utils.values import cast_saturating, get_constant

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# These only move or select values that are already rounded.
_EXACT_OPS = {
    "Relu",
    "MaxPool",
    "Concat",
    "Split",
    "Slice",
    "Reshape",
    "Transpose",
    "GatherElements",
}


def simulate_bfloat16(model: ir.Model) -> None:
    """Round the network's weights and activations. Biases stay float32, as they do on the CPU."""
    nodes = find_network_nodes(model.graph)
    inputs = [
        (node, index)
        for node in model.graph
        if node in nodes
        for index, value in enumerate(node.inputs)
        if (index < 2 if node.op_type in WEIGHT_LAYERS else value and value.const_value is None)
    ]
    _insert_rounding(model, nodes, inputs, BFLOAT16)


def simulate_float16(model: ir.Model) -> None:
    """Round every tensor that `convert_to_fp16` converts. An overflow becomes infinite.

    Running the converted graph would not show this: a CPU computes most of it in float32.
    """
    nodes = find_fp16_nodes(model.graph)
    inputs = [
        (node, index)
        for node in model.graph
        if node in nodes
        for index in range(len(node.inputs))
        if accepts_fp16(node, index, model)
    ]
    _insert_rounding(model, nodes, inputs, FLOAT16)


def add_magnitude_outputs(model: ir.Model) -> list[str]:
    """Output the largest magnitude of each activation that `convert_to_fp16` converts.

    Return the activations' names, in the order of the new outputs.
    """
    graph, names = model.graph, []
    builder = GraphBuilder(graph, "magnitude")
    for value in _list_inexact_outputs(graph, find_fp16_nodes(graph)):
        magnitude = builder.add_node("ReduceMax", builder.add_node("Abs", value), keepdims=0)
        magnitude.dtype = FLOAT
        graph.outputs.append(magnitude)
        names.append(str(value.name))
    return names


def _insert_rounding(
    model: ir.Model, nodes: set[ir.Node], inputs: list[tuple[ir.Node, int]], dtype: ir.DataType
) -> None:
    """Round `inputs`, and each value that `nodes` compute, to `dtype`.

    Sums within a node stay float32, as they do in hardware. A runtime fuses some nodes, and so
    rounds less often than this.
    """
    builder = GraphBuilder(model.graph, dtype.short_name())

    def round_value(value: ir.Value) -> ir.Value:
        if (constant := get_constant(value)) is None:
            return builder.add_node("Cast", builder.add_node("Cast", value, to=dtype), to=FLOAT)
        rounded = cast_saturating(constant, dtype)
        return builder.add_constant(rounded.astype(FLOAT.numpy()))

    for node, index in inputs:
        value = node.inputs[index]
        if value is not None and value.dtype == FLOAT and value.producer() not in nodes:
            node.replace_input_with(index, round_value(value))
    for output in _list_inexact_outputs(model.graph, nodes):
        uses, result = output.uses(), round_value(output)
        for consumer, index in uses:
            consumer.replace_input_with(index, result)
    clean_up_graph(model)


def _list_inexact_outputs(graph: ir.Graph, nodes: set[ir.Node]) -> list[ir.Value]:
    inexact_nodes = [node for node in graph if node in nodes and node.op_type not in _EXACT_OPS]
    return [value for node in inexact_nodes for value in node.outputs if value.dtype == FLOAT]
