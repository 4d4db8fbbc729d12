"""Conversion of a graph's network to float16. Peak picking and box decoding stay float32."""

import onnx
import onnx_ir as ir

from peakbox.onnx_utils.network import find_network_nodes
from peakbox.onnx_utils.passes import clean_up_graph
from peakbox.onnx_utils.values import cast_saturating, get_constant

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16


def find_fp16_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the network's nodes except GridSample, which has no float16 kernel on CUDA."""
    return {node for node in find_network_nodes(graph) if node.op_type != "GridSample"}


def convert_to_fp16(model: ir.Model) -> None:
    graph = model.graph
    network = find_fp16_nodes(graph)
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def convert(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in converted:
            converted[value, dtype] = _convert_value(graph, value, dtype)
        return converted[value, dtype]

    fp16_values = set()
    for node in list(graph):
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            if node in network and value.dtype == FLOAT and accepts_fp16(node, index, model):
                node.replace_input_with(index, convert(value, FLOAT16))
            elif node not in network and value in fp16_values:
                node.replace_input_with(index, convert(value, FLOAT))
        for output in node.outputs if node in network else ():
            if output.dtype == FLOAT:
                output.dtype = FLOAT16
                fp16_values.add(output)
    clean_up_graph(model)


def accepts_fp16(node: ir.Node, index: int, model: ir.Model) -> bool:
    """Check the input's schema. Some, such as Resize's scales, are always float32."""
    if node.domain:
        return True
    inputs = onnx.defs.get_schema(node.op_type, model.opset_imports[""]).inputs
    return "tensor(float16)" in inputs[min(index, len(inputs) - 1)].types


def _convert_value(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    name = f"{value.name}_{dtype.short_name()}"
    result = ir.val(name, dtype, value.shape)
    if (constant := get_constant(value)) is None:
        graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[result], name=f"to_{name}"))
    else:
        weights = cast_saturating(constant, dtype)
        result.const_value = ir.tensor(weights, name=name)
        graph.register_initializer(result)
    return result
