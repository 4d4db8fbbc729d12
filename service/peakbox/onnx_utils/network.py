"""The boundary between a graph's network and its decoding.

Only the network may run in 16 bits. Peak picking and box decoding always stay float32.
"""

import onnx_ir as ir

WEIGHT_LAYERS = {"Conv", "ConvTranspose", "DeformConv", "MatMul", "Gemm"}


def find_network_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the layers with weights, and the nodes on a float path from the image to one.

    Peak picking reaches the sparse heads only through integer indices, so it is excluded. Every
    value's type must be known.
    """
    from_image = {graph.inputs[0]}
    for node in graph:
        if node.op_type != "Shape" and from_image.intersection(node.inputs):
            from_image.update(node.outputs)
    nodes = set()
    feeds_weights: set[ir.Value] = set()
    for node in reversed(graph):
        float_inputs = [
            value
            for value in node.inputs
            if value in from_image and value.dtype == ir.DataType.FLOAT
        ]
        reaches_layer = node.op_type in WEIGHT_LAYERS or feeds_weights.intersection(node.outputs)
        if float_inputs and reaches_layer and node.op_type != "Cast":
            nodes.add(node)
            feeds_weights.update(float_inputs)
    return nodes


def find_last_dense_layers(graph: ir.Graph) -> list[ir.Node]:
    """Return the last layers with weights that run on full feature maps, before peak picking."""
    from_image = {graph.inputs[0]}
    from_peaks: set[ir.Value] = set()
    for node in graph:
        if node.op_type != "Shape" and from_image.intersection(node.inputs):
            from_image.update(node.outputs)
        if node.op_type == "TopK" or from_peaks.intersection(node.inputs):
            from_peaks.update(node.outputs)
    dense_values = from_image - from_peaks
    last_layers = []
    feeds_layer: set[ir.Value | None] = set()
    for node in reversed(graph):
        is_layer = node.op_type in WEIGHT_LAYERS and node.outputs[0] in dense_values
        feeds_later_layer = node.op_type != "Shape" and bool(feeds_layer.intersection(node.outputs))
        if is_layer and not feeds_later_layer:
            last_layers.append(node)
        if is_layer or feeds_later_layer:
            feeds_layer.update(node.inputs)
    return last_layers
