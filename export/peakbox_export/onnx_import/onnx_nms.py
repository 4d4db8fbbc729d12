"""Removal of in-graph NMS, which prevents batching and has fixed thresholds."""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from peakbox.onnx_utils.values import get_constant


@dataclass(frozen=True)
class RemovedNms:
    """The settings of a removed NMS. A threshold is None unless it was a constant."""

    iou: float | None
    min_score: float | None
    class_agnostic: bool


def remove_nms(model: ir.Model) -> RemovedNms | None:
    """Make the pre-NMS tensor the graph's only output. Return None if there is none."""
    graph = model.graph
    nms = next((node for node in graph if node.op_type == "NonMaxSuppression"), None)
    if nms is None or (candidates := _find_pre_nms_tensor(graph, nms)) is None:
        return None
    boxes, scores, _, iou, min_score = [*nms.inputs, None, None, None][:5]
    score_nodes = _find_nodes_between(candidates, scores)
    filters = [node for node in score_nodes if node.op_type == "Greater"]  # Ultralytics' threshold
    best_class_only = any(node.op_type == "ReduceMax" for node in score_nodes)
    removed_nms = RemovedNms(
        _get_constant_scalar(iou),
        _get_constant_scalar(filters[0].inputs[1] if filters else min_score),
        class_agnostic=best_class_only
        and not _has_class_offsets(_find_nodes_between(candidates, boxes)),
    )
    graph.outputs.clear()
    graph.outputs.append(candidates)
    candidates.name, candidates.type = "before_nms", ir.TensorType(ir.DataType.FLOAT)
    RemoveUnusedNodesPass()(model)
    return removed_nms


def _has_class_offsets(nodes: list[ir.Node]) -> bool:
    """Return whether boxes are offset by class ID. YOLOv7's `--max-wh 0` offsets by 0."""
    factors = [value for node in nodes if node.op_type == "Mul" for value in node.inputs if value]
    constants = [ir.convenience.get_const_tensor(value) for value in factors]
    times_zero = any(constant is not None and not constant.numpy().any() for constant in constants)
    return any(node.op_type == "ArgMax" for node in nodes) and not times_zero


def _find_pre_nms_tensor(graph: ir.Graph, nms: ir.Node) -> ir.Value | None:
    """Return the last Concat output before `nms` through which all image data flows."""
    candidates = None
    pending_consumers = {graph.inputs[0]: _get_data_consumers(graph.inputs[0])}
    for node in graph:
        if node is nms:
            break
        if not any(node in consumers for consumers in pending_consumers.values()):
            continue
        pending_consumers = {
            value: remaining
            for value, consumers in pending_consumers.items()
            if (remaining := consumers - {node})
        }
        pending_consumers |= {value: _get_data_consumers(value) for value in node.outputs}
        is_concat = node.op_type == "Concat" and node.attributes.get_int("axis") != 0
        if is_concat and len(pending_consumers) == 1:
            candidates = node.outputs[0]
        elif node.op_type == "Conv":
            candidates = None  # the earlier Concat joined feature maps
    return candidates


def _get_data_consumers(value: ir.Value) -> set[ir.Node]:
    return {node for node in value.consumers() if node.op_type != "Shape"}


def _find_nodes_between(start: ir.Value, end: ir.Value | None) -> list[ir.Node]:
    """Return the nodes that compute `end` from `start`."""
    nodes: list[ir.Node] = []
    values = [end]
    while values:
        value = values.pop()
        node = None if value is None or value is start else value.producer()
        if node is not None and node.op_type != "Shape" and node not in nodes:
            nodes.append(node)
            values += node.inputs
    return nodes


def _get_constant_scalar(value: ir.Value | None) -> float | None:
    constant = get_constant(value)
    return None if constant is None else round(float(constant.item()), 6)
