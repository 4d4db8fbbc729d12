"""Input normalization in NHWC, for a backend whose convolutions use that layout.

The exported graph transposes to NCHW before it normalizes, and the backend would transpose back.
"""

import numpy as np
import onnx_ir as ir

from peakbox.engine.rewrite.nodes import get_per_channel_constant, is_channel_reversal
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import RewritePass
from peakbox.onnx_utils.values import get_constant, get_sole_consumer, get_static_shape


class NormalizeInNhwcPass(RewritePass):
    """Rewrites the preprocessing, if it is export's pattern and the input shape is static."""

    def rewrite(self, model: ir.Model) -> bool:
        builder, images = GraphBuilder(model.graph, self.name), model.graph.inputs[0]
        transpose = get_sole_consumer(images, "Transpose")
        cast = get_sole_consumer(transpose.outputs[0], "Cast") if transpose else None
        if not (transpose and cast and get_static_shape(images)):
            return False
        if list(transpose.attributes.get_ints("perm", [])) != [0, 3, 1, 2]:
            return False
        old = cast.outputs[0]
        flip = get_sole_consumer(old, "Slice")
        is_flipped = flip is not None and is_channel_reversal(flip)
        if flip and is_flipped:
            old = flip.outputs[0]

        # Operate on whole image rows, since three channels would not fill a SIMD register.
        _, height, width, _ = get_static_shape(images)
        image_rows = builder.add_node(
            "Cast", builder.add_reshape(images, height, width * 3), to=ir.DataType.FLOAT
        )
        for op_type in ("Sub", "Mul"):
            node = get_sole_consumer(old, op_type)
            if node and (constants := get_per_channel_constant(node.inputs[1], 3)) is not None:
                image_rows = builder.add_node(
                    op_type,
                    image_rows,
                    np.tile(constants[::-1] if is_flipped else constants, width),
                )
                old = node.outputs[0]
        new = builder.add_node(
            "Transpose", builder.add_reshape(image_rows, 1, height, width, 3), perm=[0, 3, 1, 2]
        )
        if is_flipped and not _flip_weights(builder, get_sole_consumer(old, "Conv")):
            new = builder.add_node("Gather", new, [2, 1, 0], axis=1)
        old.replace_all_uses_with(new)
        return True


def _flip_weights(builder: GraphBuilder, conv: ir.Node | None) -> bool:
    """Reverse the input channels of an ungrouped convolution, and return whether it did."""
    weights = get_constant(conv.inputs[1]) if conv else None
    if conv is None or weights is None or conv.attributes.get_int("group", 1) != 1:
        return False
    conv.replace_input_with(1, builder.add_constant(weights[:, ::-1]))
    return True
