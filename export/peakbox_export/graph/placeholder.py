"""An ONNX graph in a PyTorch module, traced as a placeholder op that the graph replaces."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedOpsetsPass
from torch import Tensor, nn

_DOMAIN, _OP = "ai.peakbox.traced", "Placeholder"


class OnnxModule(nn.Module, ABC):
    @abstractmethod
    def get_graph(self, has_dynamic_shape: bool) -> onnx.ModelProto:
        """Return the typed graph, at the model file's opset, with one dynamic-batch input."""

    def emit_placeholder(
        self, x: Tensor, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
    ) -> Sequence[Tensor]:
        """Emit the placeholder op. `shapes` are the output shapes without the batch axis."""
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{_OP}",
            (x,),
            dtypes=dtypes,
            shapes=[(x.shape[0], *shape) for shape in shapes],
            version=1,
        )


def replace_placeholder(model: ir.Model, traced: nn.Module) -> None:
    """Replace the placeholder op of each OnnxModule in `traced` with its graph."""
    has_dynamic_shape = not all(
        isinstance(size, int) for size in (model.graph.inputs[0].shape or ())[1:]
    )
    for module in traced.modules():
        if isinstance(module, OnnxModule):
            # Copy it, since renaming an initializer modifies the source proto.
            _splice_graph(model, ir.from_proto(copy.deepcopy(module.get_graph(has_dynamic_shape))))


def _splice_graph(model: ir.Model, inner: ir.Model) -> None:
    (placeholder,) = (node for node in model.graph if node.domain == _DOMAIN)
    graph = inner.graph
    nodes, weights, results = list(graph), list(graph.initializers.values()), list(graph.outputs)
    assert placeholder.inputs[0] is not None
    graph.inputs[0].replace_all_uses_with(placeholder.inputs[0])
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    # The inner graph's names may collide with the model file's, such as `boxes`.
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = value.name and f"imported/{value.name}"
    for value in weights:
        model.graph.register_initializer(value)
    ir.convenience.replace_nodes_and_values(
        model.graph, placeholder, [placeholder], nodes, placeholder.outputs, results
    )
    model.opset_imports.update(inner.opset_imports)
    RemoveUnusedOpsetsPass()(model)
    NameFixPass()(model)
