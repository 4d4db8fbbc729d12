"""Tracing of a PyTorch pipeline to an ONNX graph with a dynamic batch axis."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from torch import Tensor, nn

from peakbox.card import InputSpec
from peakbox.engine.session import BATCH, HEIGHT, INPUTS, OUTPUTS, WIDTH
from peakbox_export.graph.corner_pool import define_corner_pool
from peakbox_export.graph.placeholder import replace_placeholder
from peakbox_export.graph.slices import keep_slices_before_gathers
from peakbox_models.pipeline import Pipeline

# DeformConv needs 19. From 22, the CUDA provider has no MaxPool.
OPSET = 19
IR_VERSION = 10


def trace_pipeline(pipeline: Pipeline, spec: InputSpec) -> ir.Model:
    """Trace `pipeline`. Its heads are extra outputs until `drop_heads` removes them."""
    # With one image, the tracer would fix the batch at 1.
    width, height = get_example_shape(spec)
    images = torch.zeros(2, height, width, 3, dtype=torch.uint8)
    regions = torch.tensor([[0, 0, width, height]] * 2, dtype=torch.int32)
    inputs = dict(zip(INPUTS, (images, regions), strict=True))
    with pipeline.network.enable_tracing():
        return to_onnx(pipeline, inputs, spec, (1, 2))


def get_example_shape(spec: InputSpec) -> tuple[int, int]:
    """Return the tracing shape. A dynamic one avoids 1-cell maps, which become static."""
    size_offset = spec.resize.slack
    return (640 - size_offset, 512 - size_offset) if spec.is_dynamic else (spec.width, spec.height)


def to_onnx(
    module: nn.Module,
    example: dict[str, Tensor],
    spec: InputSpec | None = None,
    axes: tuple[int, int] = (2, 3),
) -> ir.Model:
    """Export `module`. If `spec` has several shapes, `axes` of the first input are dynamic."""
    dynamic_shapes: list[dict[int, Any]] = [{0: BATCH} for _ in example]
    sides = dict(zip(axes, (HEIGHT, WIDTH), strict=True))
    size_multiple, size_offset = _get_size_constraint(spec) if spec else (1, 0)
    is_dynamic = spec is not None and (spec.is_dynamic or bool(spec.smaller))
    for axis, side in sides.items() if is_dynamic else ():
        # Declaring the multiple lets the tracer prove that feature map sizes match.
        steps = torch.export.Dim(f"{side}_steps", min=1)
        dynamic_shapes[0][axis] = size_multiple * steps - size_offset if size_multiple > 1 else side
    with _suppress_exporter_warnings(), torch.no_grad():
        program = torch.onnx.export(
            module,
            tuple(example.values()),
            input_names=list(example),
            output_names=OUTPUTS,
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model
    model.ir_version = IR_VERSION
    model.producer_name = "peakbox"
    _restore_constants(model.graph)
    replace_placeholder(model, module)
    keep_slices_before_gathers(model)
    max_side = max(next(iter(example.values())).shape)
    if spec and spec.is_dynamic:
        max_image_side = max(spec.width, spec.height) * max(spec.scales, default=1)
        max_side = math.ceil(max_image_side) + spec.resize.step
    if is_dynamic:
        shape = model.graph.inputs[0].shape or ()
        model.graph.inputs[0].shape = ir.Shape([sides.get(a, n) for a, n in enumerate(shape)])
    define_corner_pool(model, max_side)
    # Each node carries a stack trace, with the paths of the machine that exported it.
    ClearMetadataAndDocStringPass()(model)
    return model


def _restore_constants(graph: ir.Graph) -> None:
    """Register orphaned constants as initializers.

    onnxscript loses the first clamp's bounds if a tensor is clamped twice, as in Deformable DETR's
    box refinement.
    """
    for node in graph:
        for value in node.inputs:
            if value is None or value.const_value is None:
                continue
            if value.producer() is None and not value.is_initializer():
                graph.register_initializer(value)


def _get_size_constraint(spec: InputSpec) -> tuple[int, int]:
    """Return (multiple, offset), such that each input side is `n * multiple - offset`."""
    if spec.is_dynamic:
        return spec.resize.step, spec.resize.slack
    if spec.resize.mode == "stretch":
        return 1, 0
    sides = [side for shape in ((spec.width, spec.height), *spec.smaller) for side in shape]
    size_offset = spec.width % 2
    return math.gcd(*(side + size_offset for side in sides)), size_offset


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress warnings about exporter internals. The checks verify the result."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def drop_heads(model: ir.Model) -> None:
    while len(model.graph.outputs) > len(OUTPUTS):
        model.graph.outputs.pop()
    RemoveUnusedNodesPass()(model)


def fix_batch_size(model: ir.Model) -> None:
    """Declare a batch size of 1, so that every runtime rejects a larger batch."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([1, *value.shape[1:]])
