"""In-memory graph changes that the CUDA execution provider requires."""

import numpy as np
import onnx
from onnx.helper import make_node, tensor_dtype_to_np_dtype
from onnx.numpy_helper import from_array

_FLOATS = {onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE}


def clamp_top_k_inputs(model: onnx.ModelProto) -> None:
    """Clamp the input of each TopK to a finite minimum.

    CUDA's TopK pads its sort with the lowest finite number and uninitialized indices, which would
    outrank minus infinity. Earlier exports pad with minus infinity, and so may another toolkit's.
    """
    types = _infer_element_types(model)
    nodes = model.graph.node
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type != "TopK":
            continue
        element_type = types.get(node.input[0]) or onnx.TensorProto.FLOAT
        if element_type not in _FLOATS:
            continue
        lowest = np.finfo(tensor_dtype_to_np_dtype(element_type)).min
        floor_value = np.nextafter(lowest, -lowest)
        floor, finite = f"{node.output[0]}.floor", f"{node.output[0]}.finite"
        model.graph.initializer.append(from_array(np.asarray(floor_value), floor))
        nodes.insert(index, make_node("Max", [node.input[0], floor], [finite]))
        node.input[0] = finite


def _infer_element_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    return {value.name: value.type.tensor_type.elem_type for value in values}


def prevent_constant_classes(model: onnx.ModelProto) -> None:
    """Make the classes depend on the scores, without changing their values.

    With one class they may be constant-folded, and copying that to the output breaks a capture.
    """
    original, condition = "classes.original", "classes.condition"
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [original if name == "classes" else name for name in names]
    model.graph.node.append(make_node("Less", ["scores", "scores"], [condition]))
    model.graph.node.append(make_node("Where", [condition, original, original], ["classes"]))


def replace_equal(model: onnx.ModelProto) -> None:
    """Replace a == b with a >= b and a <= b.

    ONNX Runtime 1.26, the last series for CUDA 12, has no CUDA kernel for Equal at opset 19.
    """
    nodes = model.graph.node
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type == "Equal":
            comparisons = {
                op_type: f"{node.output[0]}.{op_type}"
                for op_type in ("GreaterOrEqual", "LessOrEqual")
            }
            for op_type, name in comparisons.items():
                nodes.insert(index, make_node(op_type, node.input, [name]))
            node.op_type = "And"
            node.input[:] = comparisons.values()
