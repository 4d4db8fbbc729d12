"""Loading of a third-party ONNX file. The original file is the reference for the checks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from peakbox.card import MAX_SIDE, METADATA_KEY, Nms
from peakbox.datasets.label_files import read_class_names
from peakbox.errors import BadParameter, ModelError
from peakbox.files import compute_sha256
from peakbox.label_sets import COCO_IDS
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.onnx_import import faster_rcnn, onnx_quantization
from peakbox_export.onnx_import.assumptions import (
    list_assumptions,
    validate_rfdetr_background,
    validate_size_encoding,
)
from peakbox_export.onnx_import.layout_choice import (
    build_defaults,
    compute_sample_outputs,
    read_output_spec,
    select_layout,
)
from peakbox_export.onnx_import.onnx_classes import (
    infer_class_count,
    parse_class_names,
    parse_literal,
)
from peakbox_export.onnx_import.onnx_conversion import GraphConverter, wrap_errors
from peakbox_export.onnx_import.onnx_input import ImageInput, bind_sizes_input, parse_image_input
from peakbox_export.onnx_import.onnx_nms import RemovedNms, remove_nms
from peakbox_export.onnx_import.onnx_runner import ImportedModule, OnnxFunction
from peakbox_export.options import RESIZE_RULES, ExportOptions
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.layouts.layout import WrappedNetwork
from peakbox_models.layouts.registry import FILE_LAYOUTS
from peakbox_models.layouts.rfdetr_metadata import parse_rfdetr_metadata

_UNSUPPORTED_TASK_HINT = "Peakbox serves axis-aligned boxes only. Export a detection model."


def load_onnx(path: Path, arch: str | None, options: ExportOptions) -> LoadedCheckpoint:
    with wrap_errors(f"{path.name} is truncated, or is not an ONNX file"):
        model = ir.from_proto(onnx.inliner.inline_local_functions(onnx.load(path)))
    if METADATA_KEY in model.metadata_props:
        raise ModelError(f"{path.name} is a Peakbox model already. Serve it as it is.")
    RemoveInitializersFromInputsPass()(model)  # old exporters list each weight as an input
    with _append_signature_to_errors(path, model.graph):
        return _import_model(model, compute_sha256(path), arch, options)


def _import_model(
    model: ir.Model, sha256: str, arch: str | None, options: ExportOptions
) -> LoadedCheckpoint:
    metadata = dict(model.metadata_props)
    rfdetr = parse_rfdetr_metadata(metadata)
    if (task := rfdetr.task if rfdetr else metadata.get("task", "detect")) != "detect":
        raise ModelError(f"The file is for the task {task!r}. {_UNSUPPORTED_TASK_HINT}")
    output_spec = read_output_spec(options.outputs)
    rcnn_class_count = faster_rcnn.adapt_faster_rcnn(model.graph)
    image = parse_image_input(model.graph)
    width, height = _resolve_input_size(image, metadata, options)
    bind_sizes_input(model.graph, image, width, height)
    # If --outputs names the file's own outputs, keep the graph's NMS.
    output_names = {output.name for output in model.graph.outputs}
    keeps_nms = output_spec and any(part.name in output_names for part in output_spec.boxes)
    removed_nms = None if keeps_nms or rcnn_class_count else remove_nms(model)
    if is_quantized := onnx_quantization.is_quantized(model.graph):
        if options.precision != "fp32":
            raise BadParameter("The graph is quantized already. Omit --precision.")
        onnx_quantization.remove_output_quantization(model)

    proto = ir.to_proto(model)
    with wrap_errors("ONNX Runtime cannot load the graph"):
        original = OnnxFunction(proto)
    with wrap_errors(f"The graph cannot run on an input of {width}x{height}"):
        sample = compute_sample_outputs(lambda x: original(image.convert_noise(x)), width, height)
    if not sample.outputs:
        raise ModelError(
            "No output has the batch as its first axis, and the same shape for every image. "
            "Export the network again without its postprocessing."
        )
    if options.labels:
        names: tuple[str, ...] | None = read_class_names(options.labels)
    else:
        names = rfdetr.list_labels() if rfdetr else parse_class_names(metadata)
    # --outputs may omit a background class, and the division may have another purpose.
    graph_class_count = None if output_spec and options.labels else infer_class_count(model.graph)
    class_count = rcnn_class_count or graph_class_count or (len(names) if names else None)
    sample = replace(sample, metadata=metadata, class_count=class_count)
    layouts = {faster_rcnn.LAYOUT.name: faster_rcnn.LAYOUT} if rcnn_class_count else FILE_LAYOUTS
    layout, decoder = select_layout(sample, layouts, arch, output_spec)
    onnx_quantization.validate_score_scale(model.graph, decoder.spec)
    validate_size_encoding(decoder, sample, output_spec)
    if layout.name == "rfdetr" and rfdetr is None and not (output_spec and output_spec.boxes):
        validate_rfdetr_background(sample, output_spec)
    labels = None if options.labels else names
    has_unused_channels = rfdetr and rfdetr.has_coco_ids and decoder.class_count > COCO_IDS[-1]
    if labels and len(labels) != decoder.class_count and not has_unused_channels:
        raise ModelError(
            f"The outputs have {decoder.class_count} classes, and the file has {len(labels)} "
            "`names`. Check --arch, or give --labels."
        )
    if any(node.op_type == "TopK" for node in model.graph):
        decoder = replace(decoder, selects_top_queries=True)

    defaults = _apply_graph_settings(build_defaults(layout, decoder, sample), image, removed_nms)
    has_preprocessing = rfdetr is not None and decoder.defaults is not None
    conversion = GraphConverter(proto, image, sample, decoder)
    may_batch = not (rcnn_class_count or onnx_quantization.is_dynamically_quantized(model.graph))
    batched_graph = conversion.convert_to_dynamic_batch() if may_batch else None
    graph, dynamic_graph = batched_graph or conversion.convert_to_single_image(), None
    if batched_graph is None:
        defaults = replace(defaults, supports_flip=False)  # a flip doubles the batch
    resize = RESIZE_RULES.get(options.resize or "", defaults.input.resize)
    if (
        batched_graph
        and options.aspect
        and resize.mode == "fit"
        and (dynamic_graph := conversion.convert_to_dynamic_shape())
    ):
        defaults = replace(
            defaults, fixed_size=False, size_multiple=dynamic_graph.size_multiple, size_offset=0
        )
    convert_input = partial(
        image.convert_images, channels=options.channels or defaults.normalization.channels
    )
    module = ImportedModule(
        original, sample, convert_input, graph, dynamic_graph, options.precision == "fp16"
    )
    network = WrappedNetwork(module, decoder)
    network.is_batchable, network.is_quantized = batched_graph is not None, is_quantized
    return LoadedCheckpoint(
        network,
        layout.name,
        defaults,
        "published" if layout.toolkit_name else "assumed",
        sha256,
        labels,
        recorded=("size", "resize", "channels", "mean", "std") if has_preprocessing else ("size",),
        assumptions=list_assumptions(
            layout, decoder, output_spec, image, removed_nms, options, has_preprocessing
        ),
    )


@contextmanager
def _append_signature_to_errors(path: Path, graph: ir.Graph) -> Iterator[None]:
    """Append the graph's inputs and outputs to any validation error."""

    def format_values(values: Iterable[ir.Value]) -> str:
        return "".join(f"\n  {value.name}: {_format_type(value)}" for value in values)

    signature = (
        f"{path.name} takes:{format_values(graph.inputs)}\nand gives:{format_values(graph.outputs)}"
    )
    try:
        yield
    except (ModelError, BadParameter) as error:
        raise type(error)(f"{error}\n{signature}") from error


def _format_type(value: ir.Value) -> str:
    dtype = value.dtype.numpy() if value.dtype else "?"
    sizes = ", ".join(str(size) for size in value.shape or ())
    return f"{dtype} [{sizes}]"


def _resolve_input_size(
    image: ImageInput, metadata: Mapping[str, str], options: ExportOptions
) -> tuple[int, int]:
    """Return the input size from the graph, else the options, else Ultralytics metadata."""
    width, height = image.width or options.width, image.height or options.height
    match parse_literal(metadata.get("imgsz", "")):
        case [int(metadata_height), int(metadata_width)]:
            width, height = width or metadata_width, height or metadata_height
    if width is None or height is None:
        raise BadParameter("The graph takes inputs of any size. Choose one with --size.")
    if options.native or (options.width or width, options.height or height) != (width, height):
        raise BadParameter(
            f"This network takes only {width}x{height}. Omit --size, --width and --height."
        )
    if max(width, height) > MAX_SIDE:
        raise ModelError(f"The graph's input is {width}x{height}; the maximum side is {MAX_SIDE}.")
    return width, height


def _apply_graph_settings(
    defaults: InferenceDefaults, image: ImageInput, removed_nms: RemovedNms | None
) -> InferenceDefaults:
    """Return `defaults` with the normalization and NMS thresholds found in the graph."""
    if image.is_uint8:
        identity = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
        defaults = replace(
            defaults, normalization=defaults.normalization.model_copy(update=identity)
        )
    if removed_nms and removed_nms.iou is not None:
        defaults = replace(
            defaults, nms=Nms(iou=removed_nms.iou, across_classes=removed_nms.class_agnostic)
        )
    if removed_nms and removed_nms.min_score is not None:
        defaults = replace(defaults, min_score=removed_nms.min_score)
    return defaults
