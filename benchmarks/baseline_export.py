"""The baseline export for peers: float32 input, dense heads, and box decoding in the graph."""

from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn

from peakbox.card import Card
from peakbox.onnx_utils.builder import GraphBuilder
from peakbox.onnx_utils.values import get_constant
from peakbox_export.graph.trace import get_example_shape, to_onnx
from peakbox_models.heads import HeadOutput
from peakbox_models.network import Candidates, DecodeContext, Network


class BaselinePipeline(nn.Module):
    def __init__(self, network: Network, card: Card) -> None:
        super().__init__()
        self.network = network
        self.card = card

    def forward(self, x: Tensor, regions: Tensor) -> Candidates:
        maps = {name: HeadOutput(head) for name, head in self.network(x).items()}
        context = DecodeContext(x.shape[3], x.shape[2], regions, self.card.top_k)
        return self.network.decode(maps, context)


def export_baseline(network: Network, card: Card, output: Path) -> None:
    spec = card.input if card.input.is_dynamic else card.input.list_variants()[0]
    width, height = get_example_shape(spec)
    example = {
        "x": torch.zeros(2, 3, height, width),
        "regions": torch.zeros(2, 4, dtype=torch.int32),
    }
    model = to_onnx(BaselinePipeline(network, card).eval(), example, spec)
    InlinePass()(model)  # OpenVINO does not support ONNX functions, such as corner pooling
    _replace_leading_slices(model.graph)
    ir.save(model, output)


def _replace_leading_slices(graph: ir.Graph) -> None:
    """Replace by Gather each leading Slice before a GatherElements, which OpenVINO miscompiles."""
    builder = GraphBuilder(graph, "columns")
    for node in [node for node in graph if node.op_type == "Slice" and len(node.inputs) > 3]:
        rows, *bounds = node.inputs
        values = [array for array in map(get_constant, bounds) if array is not None]
        consumer_types = {consumer.op_type for consumer in node.outputs[0].consumers()}
        if (
            rows
            and consumer_types == {"GatherElements"}
            and len(values) == len(bounds)
            and values[0] == 0
        ):
            start, end, axis, *step = (int(value.item()) for value in values)
            columns = builder.add_node("Gather", rows, range(start, end, *step), axis=axis)
            node.outputs[0].replace_all_uses_with(columns)
    graph.sort()
