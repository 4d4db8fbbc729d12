"""Settings that an ONNX file does not record: reported as assumptions, or required."""

from peakbox.errors import BadParameter
from peakbox_export.onnx_import.onnx_input import ImageInput
from peakbox_export.onnx_import.onnx_nms import RemovedNms
from peakbox_export.options import ExportOptions
from peakbox_models.layouts.centers import has_possible_log_sizes
from peakbox_models.layouts.layout import Layout, OutputDecoder, SampleOutputs
from peakbox_models.layouts.output_spec import OutputSpec


def validate_size_encoding(
    decoder: OutputDecoder, sample: SampleOutputs, user_spec: OutputSpec | None
) -> None:
    """Require `sizes=` if sizes may be logarithms, which would silently give tiny boxes."""
    spec = decoder.spec
    if spec is None or not spec.heat or (user_spec and "sizes" in user_spec.model_fields_set):
        return
    if spec.units != "fraction" and has_possible_log_sizes(spec, sample):
        raise BadParameter(
            f"The values in {spec.size[0]} are so small that they may be logarithms. "
            'Add --outputs "sizes=log" if they are, or "sizes=plain" if the objects are only a '
            "few cells wide. If height comes before width, add order=yx: CenterFace needs "
            '"sizes=log order=yx point=0.5".'
        )


def validate_rfdetr_background(sample: SampleOutputs, user_spec: OutputSpec | None) -> None:
    """Require `background=` for a file without metadata, where a guess could shift every label."""
    has_background = sample.class_count == sample.outputs["labels"].shape[2] - 1
    if has_background and not (user_spec and "background" in user_spec.model_fields_set):
        raise BadParameter(
            "One channel is the background, and the file does not record which. Add --outputs "
            '"background=last" for RF-DETR 1.11, or "background=first" for an early release, '
            "which numbers the classes of a Roboflow COCO dataset from 1."
        )


def list_assumptions(
    layout: Layout,
    decoder: OutputDecoder,
    user_spec: OutputSpec | None,
    image: ImageInput,
    removed_nms: RemovedNms | None,
    options: ExportOptions,
    has_preprocessing: bool,
) -> tuple[str, ...]:
    assumptions = list(decoder.assumptions)
    if decoder.spec:
        assumptions.append(
            f'The outputs are read as "{decoder.spec}". --outputs changes any of these.'
        )
        if decoder.spec.heat and not (user_spec and "order" in user_spec.model_fields_set):
            assumptions.append(
                'Sizes and offsets are assumed to have x first. Otherwise add --outputs "order=yx".'
            )
    input_options = {
        "--resize": options.resize,
        "--channels": options.channels or image.is_grayscale,
        "--mean": options.mean or image.is_uint8,
        "--std": options.std or image.is_uint8,
    }
    missing = [name for name, value in input_options.items() if not value]
    if missing and not has_preprocessing:
        origin = f"those of {layout.toolkit_name}" if layout.toolkit_name else "only a guess"
        assumptions.append(
            "The file does not record its preprocessing, so the input settings "
            f"are {origin}. If yours differ, give {', '.join(missing)}."
        )
    if not layout.toolkit_name and options.iou is None:
        assumptions.append(
            "NMS runs at an IoU of 0.5. For a network that needs none, give --iou 1."
        )
    if image.is_grayscale:
        assumptions.append("The graph takes one channel, so images are converted to grayscale.")
    if removed_nms:
        assumptions.append(
            "The graph's own NMS is replaced by Peakbox's, at the same thresholds, so that images "
            "can be batched. --min-score and --iou change them."
        )
    return tuple(assumptions)
