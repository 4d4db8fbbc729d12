"""torchvision's own export of Faster R-CNN: one image in, and a variable number of boxes out."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.layouts.layout import Layout, OutputDecoder, SampleOutputs
from peakbox_models.layouts.tables import match_table

_DEFAULT_ROW_COUNT = 1000  # if the graph's `box_detections_per_img` cannot be read
_MEAN_COLOR = (124, 116, 104)  # 0 after the graph's normalization, like torchvision's padding
_OUTPUT_NAMES = {
    (ir.DataType.FLOAT, 2): "boxes",
    (ir.DataType.INT64, 1): "labels",
    (ir.DataType.FLOAT, 1): "scores",
}


def adapt_faster_rcnn(graph: ir.Graph) -> int | None:
    """Give a Faster R-CNN a batch axis and fixed-size outputs, and return its class count.

    The count includes the background. For any other graph, change nothing and return None.
    """
    outputs = {
        _OUTPUT_NAMES.get((value.dtype or ir.DataType.UNDEFINED, len(value.shape or ()))): value
        for value in graph.outputs
    }
    if len(graph.inputs) != 1 or len(graph.outputs) != 3 or {*outputs} != {*_OUTPUT_NAMES.values()}:
        return None
    if (class_count := _find_class_count(graph)) is None:
        return None
    builder, row_count = GraphBuilder(graph, "padded"), _find_row_count(outputs["scores"])
    graph.outputs.clear()
    for value in outputs.values():
        value.name = f"unpadded_{value.name}"
    for name, value in outputs.items():
        assert value.dtype is not None
        shape = (row_count, 4) if name == "boxes" else (row_count,)
        padded = builder.add_node("Concat", value, np.zeros(shape, value.dtype.numpy()), axis=0)
        result = builder.add_reshape(builder.add_node("Slice", padded, [0], [row_count]), 1, *shape)
        result.name, result.type, result.shape = name, value.type, ir.Shape([1, *shape])
        graph.outputs.append(result)

    (image,) = graph.inputs
    if image.shape is not None and len(image.shape) == 3:  # exported from a list of one image
        batch = ir.Value(name="padded_batch", type=image.type, shape=ir.Shape([1, *image.shape]))
        image.replace_all_uses_with(builder.add_node("Gather", batch, np.array(0)))
        graph.inputs[0] = batch
        graph.sort()
    return class_count


def _find_class_count(graph: ir.Graph) -> int | None:
    """Return the width of the linear layer before the class softmax."""
    for node in graph:
        logits = node.inputs[0] if node.op_type == "Softmax" else None
        layer = logits and logits.producer()
        if layer and layer.op_type == "Gemm" and (bias := layer.inputs[-1]):
            tensor = ir.convenience.get_const_tensor(bias)
            return None if tensor is None else tensor.size
    return None


def _find_row_count(scores: ir.Value) -> int:
    """Return the end of the slice in `scores[keep[:box_detections_per_img]]`."""
    gather = scores.producer()
    indices = gather.inputs[1] if gather and gather.op_type == "Gather" else None
    node = indices.producer() if indices else None
    end = node.inputs[2] if node and node.op_type == "Slice" else None
    tensor = ir.convenience.get_const_tensor(end) if end else None
    return _DEFAULT_ROW_COUNT if tensor is None else int(tensor.numpy().item())


def _match_outputs(sample: SampleOutputs) -> OutputDecoder | None:
    decoder = match_table(
        sample, "boxes=boxes scores=scores classes=labels form=corners units=pixels"
    )
    assumption = (
        "The graph keeps its own NMS, box_score_thresh and box_detections_per_img. To change "
        "them, export it from torchvision again."
    )
    return decoder and replace(decoder, assumptions=(assumption,))


LAYOUT = Layout(
    "faster_rcnn",
    "boxes [rows, 4] as corners in pixels, labels [rows] and scores [rows]",
    InferenceDefaults(
        family="faster_rcnn",
        input=InputSpec(
            width=1333, height=800, resize=Resize(mode="fit", anchor="top-left", fill=_MEAN_COLOR)
        ),
        normalization=Normalization(),
        nms=Nms(iou=1),
        top_k=_DEFAULT_ROW_COUNT,
        first_category_id=0,
    ),
    _match_outputs,
    "torchvision",
)
