"""The definition of `ai.peakbox::CornerPool`, stored as a model-local function.

ONNX has no cumulative maximum, so it is a log-step scan: the maximum with the cells at distances 1,
2, 4 and so on. That uses only standard kernels, and needs no custom op library.
"""

import onnx
import onnx_ir as ir

from peakbox_models.ops import DOMAIN


def define_corner_pool(model: ir.Model, max_side: int) -> None:
    """Add the function if the graph calls it, with enough steps for its longest axis."""
    lengths = [
        node.outputs[0].shape[node.attributes["axis"].as_int()]  # type: ignore[index]
        for node in model.graph
        if node.op_identifier() == (DOMAIN, "CornerPool", "")
    ]
    if lengths:
        max_length = max(length if isinstance(length, int) else max_side for length in lengths)
        function = ir.serde.deserialize_function(
            build_corner_pool_function(max_length, model.opset_imports[""])
        )
        model.functions[function.identifier()] = function


def build_corner_pool_function(max_length: int, opset: int) -> onnx.FunctionProto:
    steps = max(1, (max_length - 1).bit_length())
    # An out-of-range index is clipped to the last cell, which is in the pooled range anyway.
    body = "".join(
        f"""
        distance{i} = Constant<value_int = {2**i}>()
        offset{i} = Mul(distance{i}, direction)
        moved{i} = Add(cells, offset{i})
        clipped{i} = Clip(moved{i}, zero, last)
        further{i} = Gather<axis: int = @axis>(x{i}, clipped{i})
        x{i + 1} = Max(x{i}, further{i})
        """
        for i in range(steps)
    )
    return onnx.parser.parse_function(
        f"""
        <domain: "{DOMAIN}", opset_import: ["": {opset}]>
        CornerPool<axis, step>(x0) => (x{steps}) {{
            zero = Constant<value_int = 0>()
            one = Constant<value_int = 1>()
            direction = Constant<value_int: int = @step>()
            dimension = Constant<value_int: int = @axis>()
            shape = Shape(x0)
            length = Gather(shape, dimension)
            last = Sub(length, one)
            cells = Range(zero, length, one)
            {body}
        }}
        """
    )
