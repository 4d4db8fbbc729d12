"""Graph conversions, each verified against the original graph's outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import onnx
import torch

from peakbox.errors import ModelError
from peakbox_export.graph.trace import OPSET
from peakbox_export.onnx_import import onnx_graph
from peakbox_export.onnx_import.layout_choice import generate_noise_images
from peakbox_export.onnx_import.onnx_input import ImageInput
from peakbox_export.onnx_import.onnx_runner import OnnxFunction
from peakbox_export.onnx_import.onnx_shapes import evaluate_symbolic_size
from peakbox_export.verify.check import HEAD_TOLERANCE
from peakbox_models.layouts.layout import OutputDecoder, Outputs, SampleOutputs


@contextmanager
def wrap_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of ONNX and ONNX Runtime share no narrower base
        raise ModelError(f"{cause}.\n  {str(error).strip()[:600]}") from error


class GraphConverter:
    def __init__(
        self,
        original: onnx.ModelProto,
        image: ImageInput,
        sample: SampleOutputs,
        decoder: OutputDecoder,
    ) -> None:
        self.image, self.sample, self.decoder = image, sample, decoder
        with wrap_errors(
            f"The graph cannot be converted to opset {OPSET}. Export it at that opset"
        ):
            self.graph = onnx_graph.convert_opset(original, list(sample.outputs))

    def convert_to_dynamic_batch(self) -> onnx.ModelProto | None:
        """Return the graph with a dynamic batch axis, or None if that changes its outputs.

        An already dynamic batch is also folded and made dynamic again, which leaves fewer nodes.
        """
        with suppress(Exception):  # a heuristic, which can fail in any library
            graph = onnx_graph.make_batch_dynamic(self._folded_graph)
            self._validate_outputs(OnnxFunction(graph).run_batch)
            return graph
        if self.image.batch_size is None:
            with suppress(Exception):
                size = self.sample.width, self.sample.height
                graph = onnx_graph.optimize_with_dynamic_batch(self.graph, self.image, *size)
                self._validate_outputs(OnnxFunction(graph).run_batch)
                return graph
        return None

    def convert_to_single_image(self) -> onnx.ModelProto:
        """Return the graph with a fixed batch size of 1."""
        if self.image.batch_size not in (None, 1):
            raise ModelError(
                f"The graph works at batch size {self.image.batch_size} only. Export it with a "
                "dynamic batch, or at batch size 1."
            )
        with wrap_errors(f"The graph does not work at opset {OPSET}. Export it at that opset"):
            size = self.sample.width, self.sample.height
            graph = onnx_graph.fix_input_shape(self.graph, self.image.build_shape(1, *size))
            self._validate_outputs(OnnxFunction(graph))
        return graph

    def convert_to_dynamic_shape(self) -> onnx_graph.DynamicShapeGraph | None:
        """Return the graph with dynamic height and width, or None if that fails."""
        with suppress(ModelError), wrap_errors("The graph takes one shape only"):
            dynamic_graph = onnx_graph.make_shape_dynamic(self._folded_graph, self.image)
            function = OnnxFunction(dynamic_graph.graph)
            self._validate_outputs(function.run_batch)
            rows, columns = (
                self.sample.height // dynamic_graph.size_multiple,
                self.sample.width // dynamic_graph.size_multiple,
            )
            for cells in ((rows // 2 + 1, columns), (rows, columns // 2 + 1)):
                images = generate_noise_images(
                    cells[1] * dynamic_graph.size_multiple, cells[0] * dynamic_graph.size_multiple
                )
                shapes = [
                    list(item.shape) for item in function(self.image.convert_noise(images)).values()
                ]
                if shapes != [
                    [2, *(evaluate_symbolic_size(n, *cells) for n in item[1:])]
                    for item in dynamic_graph.output_shapes
                ]:
                    return None
            return dynamic_graph
        return None

    @cached_property
    def _folded_graph(self) -> onnx.ModelProto:
        return onnx_graph.fold_constants(
            self.graph, self.image, self.sample.width, self.sample.height
        )

    def _validate_outputs(self, run: Callable[[torch.Tensor], Outputs]) -> None:
        images = self.image.convert_noise(
            generate_noise_images(self.sample.width, self.sample.height)
        )
        batched_heads = self.decoder.extract_heads(run(images))
        for name, expected in self.decoder.extract_heads(self.sample.outputs).items():
            head, tolerance = batched_heads[name], HEAD_TOLERANCE * float(expected.abs().max())
            # Rounding can reorder the rows and change the last ones.
            if self.decoder.selects_top_queries:
                nearest = torch.cdist(expected.flatten(2), head.flatten(2), torch.inf).amin(2)
                is_close = bool((nearest <= tolerance).float().mean(1).min() > 0.75)
            else:
                is_close = torch.allclose(head, expected, rtol=0, atol=tolerance)
            if head.shape != expected.shape or not is_close:
                raise ModelError(f"The output {name} differs from the original graph's.")
