"""Conversion of a third-party graph to the model file's opset and to dynamic shapes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from onnxscript import optimizer

from peakbox.engine.session import BATCH, HEIGHT, WIDTH, create_session_options
from peakbox_export.graph.trace import IR_VERSION, OPSET
from peakbox_export.onnx_import.onnx_input import ImageInput, get_static_size
from peakbox_export.onnx_import.onnx_shapes import Grid, Shape, make_axes_dynamic


@dataclass(frozen=True)
class DynamicShapeGraph:
    """A graph that also accepts smaller images, with sides divisible by `size_multiple`."""

    graph: onnx.ModelProto
    size_multiple: int
    output_shapes: list[Shape]  # symbolic shapes, for `evaluate_symbolic_size`


def convert_opset(original: onnx.ModelProto, outputs: list[str]) -> onnx.ModelProto:
    """Convert `original` to `OPSET`, keeping only the named `outputs`."""
    model = ir.from_proto(original)
    model.ir_version = IR_VERSION
    for output in [output for output in model.graph.outputs if output.name not in outputs]:
        model.graph.outputs.remove(output)
    RemoveUnusedNodesPass()(model)
    return onnx.version_converter.convert_version(ir.to_proto(model), OPSET)


def fold_constants(
    graph: onnx.ModelProto, image: ImageInput, width: int, height: int
) -> onnx.ModelProto:
    """Constant-fold `graph` for one input shape, at its fixed batch size or else 1."""
    model = ir.from_proto(graph)
    _set_input_shape(model, image.build_shape(image.batch_size or 1, width, height))
    options = create_session_options(thread_count=1)
    # At this level ONNX Runtime writes standard ops only.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        ort.InferenceSession(
            ir.to_proto(model).SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            # These reorder axes, and treat a batch axis of size 1 as removable.
            disabled_optimizers=["MatMulAddFusion", "TransposeOptimizer"],
        )
        model = ir.from_proto(onnx.load(options.optimized_model_filepath))
    RemoveUnusedOpsetsPass()(model)
    return _infer_shapes(model)


def optimize_with_dynamic_batch(
    graph: onnx.ModelProto, image: ImageInput, width: int, height: int
) -> onnx.ModelProto:
    """Optimize a graph that was exported with a dynamic batch axis."""
    model = ir.from_proto(graph)
    _set_input_shape(model, image.build_shape(BATCH, width, height))
    optimizer.optimize(model)
    return _infer_shapes(model)


def fix_input_shape(graph: onnx.ModelProto, shape: list[int | str]) -> onnx.ModelProto:
    model = ir.from_proto(graph)
    _set_input_shape(model, shape)
    return _infer_shapes(model)


def make_batch_dynamic(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Make the batch axis of the constant-folded `graph` dynamic."""
    model = ir.from_proto(graph)
    make_axes_dynamic(model, None)
    _set_input_shape(model, [BATCH, *_get_input_shape(model)[1:]])
    return _infer_shapes(model)


def make_shape_dynamic(graph: onnx.ModelProto, image: ImageInput) -> DynamicShapeGraph:
    """Make the batch, height and width of the constant-folded `graph` dynamic."""
    model = ir.from_proto(graph)
    height, width = (_get_input_shape(model)[axis] for axis in image.spatial_axes)
    size_multiple = _find_max_stride(model.graph, width, height)
    outputs = make_axes_dynamic(
        model,
        Grid(size_multiple, height // size_multiple, width // size_multiple, image.spatial_axes),
    )
    _set_input_shape(model, image.build_shape(BATCH, WIDTH, HEIGHT))
    return DynamicShapeGraph(_infer_shapes(model), size_multiple, outputs)


def _find_max_stride(graph: ir.Graph, width: int, height: int) -> int:
    strides = []
    for node in graph:
        shape = node.outputs[0].shape
        if node.op_type == "Conv" and shape is not None and len(shape) == 4:
            rows, columns = get_static_size(shape[2]) or 1, get_static_size(shape[3]) or 1
            # A 1x1 feature map comes from global pooling.
            if rows > 1 and height % rows == 0 and columns * (height // rows) == width:
                strides.append(height // rows)
    return max(strides)


def _get_input_shape(model: ir.Model) -> list[int]:
    shape = model.graph.inputs[0].shape
    assert shape is not None
    return list(shape.numpy())


def _set_input_shape(model: ir.Model, shape: list[int | str]) -> None:
    """Set the input shape, and clear the now stale shapes of all other values."""
    model.graph.inputs[0].shape = ir.Shape(shape)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None


def _infer_shapes(model: ir.Model) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
