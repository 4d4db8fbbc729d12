"""A workaround for Slice nodes that OpenVINO fails to compile."""

import numpy as np
import onnx_ir as ir

_MIN_START = -(2**31)  # ONNX clamps a start to the axis, so this also means 0


def keep_slices_before_gathers(model: ir.Model) -> None:
    """Rewrite each Slice from 0 that feeds a GatherElements.

    OpenVINO removes such a Slice, and then rejects the resulting graph.
    """
    gathered = [node.inputs[0] for node in model.graph if node.op_type == "GatherElements"]
    for value in gathered:
        node = None if value is None else value.producer()
        if node is None or node.op_type != "Slice" or node.inputs[1] is None:
            continue
        starts = ir.convenience.get_const_tensor(node.inputs[1])
        if starts is not None and not starts.numpy().any():
            name = f"{node.outputs[0].name}/starts"
            equivalent_starts = ir.tensor(np.full_like(starts.numpy(), _MIN_START), name=name)
            constant = ir.val(name, const_value=equivalent_starts)
            model.graph.register_initializer(constant)
            node.replace_input_with(1, constant)
