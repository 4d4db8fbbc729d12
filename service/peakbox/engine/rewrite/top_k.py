"""Top-k selection that skips the scores below the request's threshold."""

from collections.abc import Iterator

import onnx_ir as ir

from peakbox.engine.session import MIN_SCORE_INPUT
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.passes import RewritePass
from peakbox.onnx_utils.values import get_constant

_MIN_K = 500  # a shorter selection takes negligible time


class MaskLowScoresPass(RewritePass):
    """Adds a threshold input, and zeroes the scores below it before they are sorted.

    TopK is several times faster when most values are equal, and the shapes stay static. The rows
    that pass the threshold are unchanged, and the others get the score 0.
    """

    def rewrite(self, model: ir.Model) -> bool:
        graph = model.graph
        (scores,) = (output for output in graph.outputs if output.name == "scores")
        nodes = list(_find_score_selections(scores))
        if not nodes:
            return False
        builder = GraphBuilder(graph, self.name)
        min_score = ir.val(MIN_SCORE_INPUT, ir.DataType.FLOAT, ir.Shape([1]))
        graph.inputs.append(min_score)
        for node in nodes:
            source = node.inputs[0]
            assert source is not None
            # Padding is negative and has invalid indices, so it must stay below every score.
            masked = builder.add_node(
                "Where",
                builder.add_node("Less", source, min_score),
                builder.add_node("Min", source, 0.0),
                source,
            )
            masked.type, masked.shape = source.type, source.shape
            node.replace_input_with(0, masked)
        return True


def _find_score_selections(scores: ir.Value | None) -> Iterator[ir.Node]:
    """Yield the TopK nodes whose values reach `scores` unchanged, and have no other use."""
    node = scores.producer() if scores else None
    if scores is None or node is None or scores.index() != 0:
        return
    if len(scores.uses()) + scores.is_graph_output() != 1:
        return
    if node.op_type == "TopK":
        k = get_constant(node.inputs[1])
        if k is None or k.item() < _MIN_K or not node.attributes.get_int("largest", 1):
            return
        yield node
        if group_selection := _find_group_selection(node):
            yield group_selection
        else:
            yield from _find_score_selections(node.inputs[0])
    elif node.op_type in ("Relu", "Concat"):
        for value in node.inputs:
            yield from _find_score_selections(value)


def _find_group_selection(top_k: ir.Node) -> ir.Node | None:
    """Return the TopK over the maxima of the groups that `top_k` selects from, if there is one."""
    reshape = _get_sole_source(top_k, "Reshape")
    gather = _get_sole_source(reshape, "GatherElements") if reshape else None
    if gather is None or (groups := gather.inputs[0]) is None:
        return None
    reductions = [node for node in groups.consumers() if node.op_type == "ReduceMax"]
    selections = [node for reduction in reductions for node in reduction.successors()]
    return next((node for node in selections if node.op_type == "TopK"), None)


def _get_sole_source(node: ir.Node, op_type: str) -> ir.Node | None:
    """Return the producer of the first input, if it has `op_type` and no other consumer."""
    value = node.inputs[0]
    producer = value.producer() if value and len(value.uses()) == 1 else None
    return producer if producer and producer.op_type == op_type else None
