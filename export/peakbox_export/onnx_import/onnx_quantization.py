"""Handling of third-party graphs that are already quantized."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from peakbox.errors import ModelError
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.values import get_constant
from peakbox_models.layouts.output_spec import OutputSpec

_DATA_MOVEMENT_OPS = {"Concat", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"}
_MAX_SCORE_SCALE = 0.1  # a coarser quantization step cannot represent probabilities


def is_quantized(graph: ir.Graph) -> bool:
    return any("Quantize" in node.op_type for node in graph.all_nodes())


def is_dynamically_quantized(graph: ir.Graph) -> bool:
    """Return whether activation scales are computed at run time, and so from the whole batch."""
    return any(node.op_type.startswith("DynamicQuantize") for node in graph.all_nodes())


def remove_output_quantization(model: ir.Model) -> None:
    """Concatenate the outputs in float32.

    Quantizers give a concatenation of pixel coordinates and scores one scale, which rounds every
    score to 0.
    """
    graph = model.graph
    builder = GraphBuilder(graph, "dequantized")
    for index, output in enumerate(graph.outputs):
        result = _bypass_quantization(output, builder)
        if result is not output:
            result.name, output.name = output.name, f"quantized_{output.name}"
            result.type, result.shape = output.type, output.shape
            graph.outputs[index] = result
    graph.sort()
    RemoveUnusedNodesPass()(model)


def _bypass_quantization(value: ir.Value, builder: GraphBuilder) -> ir.Value:
    """Return `value` without the quantization that follows data movement ops before it."""
    node = value.producer()
    if node and node.op_type == "DequantizeLinear" and (source := _get_producer(node)):
        inputs = [item for item in source.inputs if item]
        attributes = {name: attribute.value for name, attribute in source.attributes.items()}
        if source.op_type == "QLinearConcat":  # the output's scale and zero point come first
            starts = range(2, len(inputs), 3)
            parts = [_dequantize(inputs[start : start + 3], builder) for start in starts]
            return builder.add_node("Concat", *parts, **attributes)
        if source.op_type in _DATA_MOVEMENT_OPS - {"Concat"}:  # it runs on the integers
            data = _dequantize([inputs[0], *filter(None, node.inputs[1:])], builder)
            return builder.add_node(source.op_type, data, *inputs[1:], **attributes)
        node = _get_producer(source) if source.op_type == "QuantizeLinear" else None
    if node is None or node.op_type not in _DATA_MOVEMENT_OPS:
        return value
    for index, item in enumerate(node.inputs if node.op_type == "Concat" else node.inputs[:1]):
        node.replace_input_with(index, item and _bypass_quantization(item, builder))
    return node.outputs[0]


def _dequantize(inputs: list[ir.Value], builder: GraphBuilder) -> ir.Value:
    return _bypass_quantization(builder.add_node("DequantizeLinear", *inputs), builder)


def _get_producer(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs[0] else None


def validate_score_scale(graph: ir.Graph, spec: OutputSpec | None) -> None:
    """Reject an output that is still quantized too coarsely for its scores."""
    if spec is None or spec.activation != "none":
        return
    names = {part.name for part in (*spec.scores, *spec.objectness, *spec.heat)}
    for output in graph.outputs:
        node = output.producer()
        if output.name in names and node and node.op_type == "DequantizeLinear":
            scale = get_constant(node.inputs[1])
            if scale is not None and scale.min() > _MAX_SCORE_SCALE:
                raise ModelError(
                    f"The output {output.name} is quantized with a scale of {scale.min():.3g}, "
                    "which cannot hold scores. Export the float32 file with --precision int8."
                )
