"""The base class of graph rewrites, and the cleanup that follows each."""

from abc import abstractmethod

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass, TopologicalSortPass


class RewritePass(ir.passes.InPlacePass):
    """A pass that may append nodes in any order, and leave the replaced ones in the graph."""

    @abstractmethod
    def rewrite(self, model: ir.Model) -> bool:
        """Rewrite `model` in place, and return whether it changed."""

    @property
    def name(self) -> str:
        """The prefix for the names of new nodes, which is unique to each class."""
        return type(self).__name__

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        is_modified = self.rewrite(model)
        clean_up_graph(model)
        return ir.passes.PassResult(model, is_modified)


def clean_up_graph(model: ir.Model) -> None:
    """Sort the nodes topologically, and remove the unused ones."""
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)


def infer_shapes(model: ir.Model) -> None:
    """Infer the type and shape of every value for which that is possible."""
    TopologicalSortPass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
