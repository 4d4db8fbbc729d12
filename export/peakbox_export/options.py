"""Export options, merged with the checkpoint's defaults into a model card."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from peakbox.boxes.postprocess import parse_class_min_scores
from peakbox.card import Card, ChannelOrder, InputSpec, Normalization, Precision, Resize
from peakbox.errors import BadParameter, format_validation_error
from peakbox.imaging.resize import select_input_shape
from peakbox.label_sets import COCO, COCO_IDS, normalize_label
from peakbox.store.ap_drops import MEASURED_AP_DROPS, ApDrops
from peakbox.store.labels import read_labels
from peakbox.type_aliases import ChannelValues
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.verify.samples import ImageSource
from peakbox_export.verify.shape_buckets import (
    compute_shape_buckets,
    find_common_shapes,
    get_rejection_reason,
)
from peakbox_models.architecture import LETTERBOX, STRETCH, InferenceDefaults

RESIZE_RULES = {
    "stretch": STRETCH,
    "letterbox": LETTERBOX,
    "fit": Resize(mode="fit"),
    "fit-top-left": Resize(mode="fit", anchor="top-left"),
    "warp": Resize(mode="fit", filter="warp"),
}
NO_CHANNEL = -1  # in `class_channels`, for a label that the network never predicts
MAX_NATIVE_SIZE = (1920, 1280)  # in either orientation; larger images are downscaled


@dataclass(frozen=True)
class ExportOptions:
    """Export options. None keeps the default of the checkpoint or architecture."""

    labels: str | None = None
    width: int | None = None
    height: int | None = None
    native: bool = False
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    channels: ChannelOrder | None = None
    resize: str | None = None
    precision: Precision = "fp32"
    images: ImageSource | None = None
    flip: bool = False
    aspect: bool = True
    top_k: int | None = None
    min_score: float | None = None
    class_min_scores: str | None = None
    iou: float | None = None
    outputs: str | None = None  # output specification for a third-party ONNX file
    multi_scale: bool = False
    # --set values that the checkpoint does not record
    settings: Mapping[str, str] = field(default_factory=dict)
    reject_broken: bool = True  # fail if AP50 on the labeled `images` is near zero


def build_draft_card(loaded: LoadedCheckpoint, options: ExportOptions) -> Card:
    """Build the card, before export finalizes `top_k` and the shapes and runs its checks."""
    defaults = loaded.defaults
    if options.flip and not defaults.supports_flip:
        raise BadParameter(f"{loaded.architecture} has no flip augmentation. Omit --flip.")
    if options.precision != "fp32" and options.images is None:
        raise BadParameter(
            f"--precision {options.precision} needs --images, a directory of sample images, "
            "to compare its detections with float32's."
        )
    measured = _find_measured_ap_drops(loaded, options)
    buckets_are_verified = (
        measured is not None and get_rejection_reason(measured.shape_cost) is None
    )
    try:
        labels, class_channels = _resolve_classes(loaded, options)
        return Card(
            family=defaults.family,
            architecture=loaded.architecture,
            labels=labels,
            class_channels=class_channels,
            input=_build_input_spec(defaults, options, buckets_are_verified),
            normalisation=_build_normalization(defaults.normalization, options),
            nms=defaults.nms.with_iou(options.iou),
            min_score=defaults.min_score if options.min_score is None else options.min_score,
            class_min_scores=parse_class_min_scores(options.class_min_scores, labels),
            top_k=options.top_k or defaults.top_k,
            flip=options.flip,
            cap=loaded.network.candidate_limit,
            batchable=loaded.network.is_batchable,
            precision="int8" if loaded.network.is_quantized else options.precision,
            bf16_cost=measured.bf16_cost if measured and options.precision == "fp32" else None,
            fp16_cost=measured.fp16_cost if measured and options.precision == "fp32" else None,
            checkpoint_sha256=loaded.sha256,
            assumptions=loaded.assumptions,
        )
    except ValidationError as error:
        raise BadParameter(format_validation_error(error)) from error


def _find_measured_ap_drops(loaded: LoadedCheckpoint, options: ExportOptions) -> ApDrops | None:
    """Return a published checkpoint's measurements, if its settings are unchanged."""
    measured = MEASURED_AP_DROPS.get(loaded.sha256)
    default_input = loaded.defaults.input
    size = (options.width or default_input.width, options.height or default_input.height)
    changes = (options.native, options.mean, options.std, options.channels, options.resize)
    more_changes = (options.flip, options.outputs, options.multi_scale, options.settings)
    if measured is None or any(changes) or any(more_changes):
        return None
    return (
        measured if (size, default_input.resize.mode) == (measured.size, measured.resize) else None
    )


def get_setting_sources(loaded: LoadedCheckpoint, options: ExportOptions) -> dict[str, str]:
    """Return the source of each setting, keyed by its name in the export summary."""
    user_values = {
        "size": options.width or options.height or options.native,
        "resize": options.resize or options.native,
        "channels": options.channels,
        "mean": options.mean,
        "std": options.std,
    }
    sources = dict.fromkeys(user_values, loaded.defaults_source)
    sources |= dict.fromkeys(loaded.recorded, "checkpoint")
    sources |= {name: "option" for name, value in user_values.items() if value}
    labels_source = loaded.labels_source if loaded.labels else "numbers; name them with --labels"
    return sources | {"labels": "option" if options.labels else labels_source}


def _resolve_classes(
    loaded: LoadedCheckpoint, options: ExportOptions
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the labels and, if they omit some network classes, each label's channel."""
    class_count, first_id = loaded.network.num_classes, loaded.defaults.first_category_id
    # If classes are dataset IDs, 0 is usually the background, and COCO's have gaps.
    channels_by_label_count: dict[int, tuple[int, ...]] = {class_count: ()}
    if first_id == 0 and class_count > 1:
        channels_by_label_count[class_count - 1] = tuple(range(1, class_count))
    if first_id is not None and first_id + class_count == COCO_IDS[-1] + 1:
        channels_by_label_count[len(COCO)] = tuple(id - first_id for id in COCO_IDS)
    if loaded.defaults.has_leading_coco_classes:
        channels_by_label_count[len(COCO)] = tuple(range(len(COCO)))
    if first_id == 1 and options.labels is None and not loaded.labels:
        # Class IDs stay the toolkit's, so ID 0 is a background class that has no channel.
        return tuple(map(str, range(class_count + 1))), (NO_CHANNEL, *range(class_count))
    labels = loaded.labels or tuple(str(index) for index in range(class_count))
    if options.labels is not None:
        labels = _read_labels_with_any_count(options.labels, list(channels_by_label_count))
    has_id_gaps = len(labels) < class_count - 1
    if has_id_gaps and list(map(normalize_label, labels)) != list(map(normalize_label, COCO)):
        raise BadParameter(
            f"The checkpoint has {class_count} classes, and the labels are not COCO's."
        )
    return labels, channels_by_label_count[len(labels)]


def _read_labels_with_any_count(source: str, counts: list[int]) -> tuple[str, ...]:
    for count in counts[1:]:
        with suppress(BadParameter):
            return read_labels(source, count)
    return read_labels(source, counts[0])


def _build_input_spec(
    defaults: InferenceDefaults, options: ExportOptions, buckets_are_verified: bool
) -> InputSpec:
    if defaults.input.scales:  # loading has already applied the size options
        return defaults.input
    if options.resize not in (None, "short-side", *RESIZE_RULES):
        raise BadParameter(f"--resize must be one of {', '.join(RESIZE_RULES)}, short-side.")
    default_input, has_size = defaults.input, bool(options.width or options.height)
    is_dynamic = options.native or options.resize == "short-side"
    size_changed = (
        options.width or default_input.width,
        options.height or default_input.height,
    ) != (default_input.width, default_input.height)
    if defaults.fixed_size and (is_dynamic or size_changed):
        size = f"{default_input.width}x{default_input.height}"
        raise BadParameter(f"This network takes only {size}. Omit --size, --width and --height.")
    if defaults.fixed_size and not options.resize and not default_input.is_dynamic:
        return default_input
    if is_dynamic or (default_input.is_dynamic and not has_size and not options.resize):
        return _build_dynamic_input_spec(defaults, options)

    width, height = select_input_shape((4, 3), default_input)
    spec = default_input.to_static(options.width or width, options.height or height)
    size_multiple, size_offset = defaults.size_multiple, defaults.size_offset
    for side in (options.width, options.height):
        if side and -side % size_multiple > size_offset and not defaults.fixed_size:
            next_valid_side = side + -side % size_multiple - size_offset
            valid_sides = " or ".join(
                str(n) for n in (next_valid_side - size_multiple, next_valid_side) if n > 0
            )
            hint = ", or add --resize short-side" * default_input.is_dynamic
            raise BadParameter(
                f"This network cannot take a side of {side} pixels. Try {valid_sides}{hint}."
            )
    if options.resize:
        spec = spec.model_copy(update={"resize": RESIZE_RULES[options.resize]})
    # Shape buckets need images, or published measurements, to bound their AP drop.
    if options.aspect and (options.images or buckets_are_verified) and not defaults.fixed_size:
        return spec.model_copy(update={"smaller": compute_shape_buckets(spec, size_multiple)})
    return spec


def _build_dynamic_input_spec(defaults: InferenceDefaults, options: ExportOptions) -> InputSpec:
    """Build an input whose shape depends on the image."""
    default_input = defaults.input
    width, height, resize = default_input.width, default_input.height, default_input.resize
    if options.native:
        if not defaults.supports_native:
            raise BadParameter(f"The {defaults.family} family does not support --size native.")
        if options.resize:
            raise BadParameter("--size native does not resize images. Omit --resize.")
        width, height = MAX_NATIVE_SIZE
        resize = Resize(mode="native", step=defaults.size_multiple, slack=defaults.size_offset)
    elif not default_input.is_dynamic:
        raise BadParameter("--resize short-side is for networks that were trained with it.")
    spec = InputSpec(width=options.width or width, height=options.height or height, resize=resize)
    if options.aspect and not options.native:
        return spec.model_copy(update={"common": find_common_shapes(spec, options.images)})
    return spec


def _build_normalization(default: Normalization, options: ExportOptions) -> Normalization:
    mean, std = options.mean or default.mean, options.std or default.std
    if min(std) <= 0:
        raise BadParameter("--std must be above 0.")
    if max(*mean, *std) > 1:  # the values are for a pixel range of 0 to 255
        if options.mean is None or options.std is None or min(std) < 1 or 0 < max(mean) < 1:
            raise BadParameter(
                "Give both --mean and --std for pixels from 0 to 255, or give them for 0 to 1."
            )
        mean, std = _scale_to_unit_range(mean), _scale_to_unit_range(std)
    channels = options.channels or default.channels
    return Normalization(channels=channels, mean=mean, std=std, zero_padding=default.zero_padding)


def _scale_to_unit_range(values: ChannelValues) -> ChannelValues:
    return values[0] / 255, values[1] / 255, values[2] / 255
