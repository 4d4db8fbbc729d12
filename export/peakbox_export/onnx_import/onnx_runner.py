"""An adapter that runs an ONNX graph as a PyTorch module."""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx
import torch
from torch import Tensor

from peakbox.engine.session import create_session_options, open_session
from peakbox.errors import ModelError
from peakbox.system.cores import count_usable_cores
from peakbox_export.graph.placeholder import OnnxModule
from peakbox_export.onnx_import.onnx_graph import DynamicShapeGraph
from peakbox_export.onnx_import.onnx_input import get_static_size
from peakbox_export.onnx_import.onnx_shapes import evaluate_symbolic_size
from peakbox_models.layouts.layout import SampleOutputs

# RT-DETR masks anchors with an infinite or huge constant, which still works in float16.
_MASK_MAGNITUDE = 1e38


class OnnxFunction:
    """A graph with one input, as a function of tensors."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = create_session_options(count_usable_cores())
        options.log_severity_level = 4  # its errors are raised too
        self.session = open_session(model.SerializeToString(), options)

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Run each image separately, repeated to fill a fixed batch.

        Outputs whose first axis is not the batch are omitted.
        """
        batch_size = get_static_size(self.session.get_inputs()[0].shape[0]) or 1
        runs = [self.run_batch(torch.stack([image] * batch_size)) for image in images]
        return {
            name: torch.cat([run[name][:1] for run in runs])
            for name in runs[0]
            if {run[name].shape for run in runs} == {(batch_size, *runs[0][name].shape[1:])}
        }

    def run_batch(self, images: Tensor) -> dict[str, Tensor]:
        (source,) = self.session.get_inputs()
        outputs = self.session.run(None, {source.name: np.ascontiguousarray(images.numpy())})
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))


class ImportedModule(OnnxModule):
    """A module that traces as `graph`, or as `dynamic_graph` if the input shape is dynamic.

    Calling it runs the original file, or `dynamic_graph` for sizes that the original does not
    accept. `convert_input` converts normalized images to the graphs' input format.
    """

    def __init__(
        self,
        original: OnnxFunction,
        sample: SampleOutputs,
        convert_input: Callable[[Tensor], Tensor],
        graph: onnx.ModelProto,
        dynamic_graph: DynamicShapeGraph | None,
        check_fp16_range: bool,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.original, self.sample, self.convert_input, self.dynamic_graph = (
            original,
            sample,
            convert_input,
            dynamic_graph,
        )
        # The float16 overflow check uses forward hooks, which cannot see inside this module.
        probed = dynamic_graph.graph if dynamic_graph else graph
        self.magnitude_probe = (
            OnnxFunction(_build_magnitude_probe(probed)) if check_fp16_range else None
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if torch.onnx.is_in_onnx_export():
            return self._emit_placeholder(x)
        for name, max_magnitude in (
            self.magnitude_probe(self.convert_input(x)).items() if self.magnitude_probe else ()
        ):
            if torch.finfo(torch.float16).max < max_magnitude.max() < _MASK_MAGNITUDE:
                raise ModelError(
                    f"The graph's {name} is {max_magnitude.max():.3g}, which overflows float16. "
                    "Use --precision fp32. Nothing was written."
                )
        is_full_size = x.shape[2:] == (self.sample.height, self.sample.width)
        return (self.original if is_full_size else self._dynamic_function)(self.convert_input(x))

    def get_graph(self, has_dynamic_shape: bool) -> onnx.ModelProto:
        return self.dynamic_graph.graph if self.dynamic_graph and has_dynamic_shape else self.graph

    @cached_property
    def _dynamic_function(self) -> OnnxFunction:
        return OnnxFunction(self.get_graph(has_dynamic_shape=True))

    def _emit_placeholder(self, x: Tensor) -> dict[str, Tensor]:
        outputs = self.sample.outputs
        shapes = [list(output.shape[1:]) for output in outputs.values()]
        if self.dynamic_graph:
            rows, columns = (side // self.dynamic_graph.size_multiple for side in x.shape[2:])
            symbolic_shapes = self.dynamic_graph.output_shapes
            shapes = [
                [evaluate_symbolic_size(size, rows, columns) for size in shape[1:]]
                for shape in symbolic_shapes
            ]
        dtypes = [output.dtype for output in outputs.values()]
        return dict(
            zip(outputs, self.emit_placeholder(self.convert_input(x), shapes, dtypes), strict=True)
        )


def _build_magnitude_probe(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a graph that outputs the maximum magnitude of each float tensor in `model`."""
    probed = copy.deepcopy(model)
    graph = probed.graph
    values = [*graph.value_info, *graph.output]
    floats = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    del graph.output[:]
    for name in [name for node in graph.node for name in node.output if name in floats]:
        graph.node.append(onnx.helper.make_node("Abs", [name], [f"|{name}|"]))
        graph.node.append(onnx.helper.make_node("ReduceMax", [f"|{name}|"], [f"largest {name}"]))
        graph.output.add(name=f"largest {name}")
    return probed
