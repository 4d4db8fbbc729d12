"""The ONNX files that autotuning runs: the baseline and rewritten graphs, for each backend."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from peakbox.card import InputSpec
from peakbox.engine.cpu.backends import BACKENDS
from peakbox.engine.cpu.config import ExecutionConfig
from peakbox.engine.cpu.onnxruntime_backend import simplify_graph
from peakbox.engine.rewrite.channel_padding import PadChannelsPass
from peakbox.engine.rewrite.fold import FoldIntoConvolutionsPass
from peakbox.engine.rewrite.layout import ConvertToNhwcPass
from peakbox.engine.rewrite.operators import DecomposeSoftmaxPass, ReplaceInnerGatherElementsPass
from peakbox.engine.rewrite.top_k import MaskLowScoresPass
from peakbox.engine.session import OUTPUTS
from peakbox.onnx_utils.network import find_last_dense_layers
from peakbox.onnx_utils.passes import infer_shapes

MIN_REWRITE_SPEEDUP = 1.01
# NHWC matrices use more of the shared memory bandwidth, so a smaller speedup on one core is a
# slowdown on all cores.
MIN_NHWC_SPEEDUP = 1.1

_REWRITE_PASSES = (
    (FoldIntoConvolutionsPass(), MIN_REWRITE_SPEEDUP),
    (ConvertToNhwcPass(), MIN_NHWC_SPEEDUP),
    (PadChannelsPass(), MIN_REWRITE_SPEEDUP),
    (ReplaceInnerGatherElementsPass(), MIN_REWRITE_SPEEDUP),
    (DecomposeSoftmaxPass(), MIN_REWRITE_SPEEDUP),
)


@dataclass(frozen=True)
class GraphFiles:
    path: Path
    probed_path: Path  # the same graph, with the network's last feature maps as extra outputs
    weights_path: Path  # shared by both
    min_speedup: float = 1  # below which the graph is not worth using


class GraphVariants:
    """One model's graph for each configuration, written to `directory` on first use."""

    def __init__(self, model: Path, spec: InputSpec, directory: Path) -> None:
        self._spec = spec
        self._directory = directory
        simplify_graph(model, directory / "simplified.onnx", spec)
        baseline = ir.load(directory / "simplified.onnx")
        infer_shapes(baseline)
        MaskLowScoresPass()(baseline)
        _add_probes(baseline.graph)
        self.baseline = self._save_graph(baseline, "baseline")

    def prepare_graph(self, config: ExecutionConfig) -> GraphFiles | None:
        """Return None if `config` is rewritten and no pass applies to the model."""
        graph = self.rewritten if config.rewritten else self.baseline
        passes = BACKENDS[config.backend].list_graph_passes()
        if graph is None or not passes:
            return graph
        model = ir.load(graph.probed_path)
        infer_shapes(model)
        for graph_pass in passes:
            graph_pass(model)
        infer_shapes(model)
        name = f"{graph.path.stem}-{config.backend}"
        return self._save_graph(model, name, graph.min_speedup, graph.weights_path)

    @cached_property
    def rewritten(self) -> GraphFiles | None:
        if self._spec.is_dynamic:  # the rewritten graph holds pixel index tables for one shape
            return None
        model = ir.load(self.baseline.probed_path)
        # Every pass runs, and each one that changes the graph contributes its minimum speedup.
        min_speedups = [speedup for rewrite, speedup in _REWRITE_PASSES if rewrite(model).modified]
        return self._save_graph(model, "rewritten", max(min_speedups)) if min_speedups else None

    def _save_graph(
        self, model: ir.Model, name: str, min_speedup: float = 1, weights_path: Path | None = None
    ) -> GraphFiles:
        """Save `model`. Pass `weights_path` if its weights are already in that file."""
        path = self._directory / f"{name}.onnx"
        probed_path = self._directory / f"{name}-probed.onnx"
        ir.save(model, probed_path, external_data=None if weights_path else f"{name}.data")
        # Timing uses the graph with no probes, since they keep nodes from being fused.
        model = ir.load(probed_path)
        while len(model.graph.outputs) > len(OUTPUTS):
            model.graph.outputs.pop()
        RemoveUnusedNodesPass()(model)
        ir.save(model, path)
        return GraphFiles(
            path, probed_path, weights_path or self._directory / f"{name}.data", min_speedup
        )


def _add_probes(graph: ir.Graph) -> None:
    """Add the last feature maps as outputs: the sample's few, low-score boxes can hide errors."""
    for index, layer in enumerate(find_last_dense_layers(graph)):
        source = layer.outputs[0]
        probe = ir.val(f"probe_{index}", ir.DataType.FLOAT, source.shape)
        graph.append(ir.node("Identity", [source], outputs=[probe], name=f"probe_{index}"))
        graph.outputs.append(probe)
