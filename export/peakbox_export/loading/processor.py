"""Translation of a Hugging Face image processor into a card's input and normalization."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from peakbox.card import InputSpec, Normalization, Resize, ResizeFilter
from peakbox.errors import ModelError

# The models whose graphs are known to trace with any height and width.
_DYNAMIC_SHAPE_MODELS = (
    "conditional_detr",
    "dab-detr",
    "deformable_detr",
    "detr",
    "table-transformer",
    "yolos",
)
_YOLOS_SIZE_MULTIPLE = 16  # its processor scales each side down to a multiple of this
_DEFAULT_ASPECT_RATIO = 1333 / 800  # DETR's limits


@dataclass(frozen=True)
class RequestedSize:
    """The input size that the user requests. None keeps the processor's value."""

    width: int | None
    height: int | None
    is_fixed: bool  # the shape must not depend on the image
    allows_transposed: bool  # a fixed shape may have a second one with swapped sides

    @property
    def is_specified(self) -> bool:
        return bool(self.width or self.height)


@dataclass(frozen=True)
class Preprocessing:
    input: InputSpec
    is_padded: bool = False  # images are at the top left of a fixed canvas
    uses_processor_size: bool = True  # images get the size that the processor gives them
    keeps_aspect_ratio: bool = False  # true of the processor, even if not of `input`
    assumptions: tuple[str, ...] = ()

    def with_filter(self, name: ResizeFilter) -> InputSpec:
        resize = self.input.resize.model_copy(update={"filter": name})
        return self.input.model_copy(update={"resize": resize})


def infer_preprocessing(processor: Any, model_type: str, requested: RequestedSize) -> Preprocessing:
    size = processor.size if processor.do_resize else {}
    stretch_size = _get_pair(size, "width", "height")
    canvas = _get_pair(getattr(processor, "pad_size", None) or {}, "width", "height")
    if getattr(processor, "do_pad", False) and canvas and canvas != stretch_size:
        return _build_padded_preprocessing(size, canvas, requested)
    if stretch_size:
        spec = _build_input_spec(stretch_size, requested, Resize(mode="stretch"))
        return Preprocessing(spec, uses_processor_size=not requested.is_specified)
    preprocessing = _build_dynamic_preprocessing(
        size, model_type, requested
    ) or _build_stretch_preprocessing(size, model_type, requested)
    return replace(preprocessing, keeps_aspect_ratio=True)


def infer_normalization(processor: Any, is_padded: bool) -> Normalization:
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    return Normalization(
        mean=tuple(np.broadcast_to(mean, 3) / scale),
        std=tuple(np.broadcast_to(std, 3) / scale),
        zero_padding=is_padded,
    )


def _build_padded_preprocessing(
    size: Any, canvas: tuple[int, int], requested: RequestedSize
) -> Preprocessing:
    edges = _get_pair(size, "longest_edge", "shortest_edge")
    fills_square = edges == canvas and canvas[0] == canvas[1]
    fills = fills_square or _get_pair(size, "max_width", "max_height") == canvas
    if not fills and not requested.is_specified:
        raise ModelError(
            f"The processor pads to {canvas[0]}x{canvas[1]} without scaling images to fill that "
            "size, which Peakbox does not support. To scale them to fill a canvas, give its "
            "--width and --height."
        )
    resize = Resize(mode="fit", anchor="top-left", rounding="nearest" if fills_square else "floor")
    return Preprocessing(
        _build_input_spec(canvas, requested, resize),
        is_padded=True,
        uses_processor_size=not requested.is_specified,
    )


def _build_dynamic_preprocessing(
    size: Any, model_type: str, requested: RequestedSize
) -> Preprocessing | None:
    """Return preprocessing that keeps the aspect ratio, or None if it is unsupported."""
    if model_type not in _DYNAMIC_SHAPE_MODELS or requested.is_fixed:
        return None
    resize = Resize(mode="short-side", anchor="top-left", rounding="short-nearest")
    if model_type == "yolos":
        resize = resize.model_copy(
            update={"rounding": "short-trimmed", "step": _YOLOS_SIZE_MULTIPLE}
        )

    short, long = size.get("shortest_edge"), size.get("longest_edge")
    if short and long:
        # A short side cannot be longer than the long one.
        edges = (long, min(short, long))
        return Preprocessing(
            _build_input_spec(edges, requested, resize),
            uses_processor_size=not requested.is_specified,
        )
    if short or long:
        spec = _build_input_spec(
            (long or round(short * _DEFAULT_ASPECT_RATIO), short or long), requested, resize
        )
        assumption = (
            "The processor has only one of shortest_edge and longest_edge, which Transformers "
            f"cannot apply. Images keep their aspect ratio, up to {spec.width}x{spec.height}. For "
            "other limits, give --resize short-side with --width and --height."
        )
        return Preprocessing(spec, uses_processor_size=False, assumptions=(assumption,))

    limits = _get_pair(size, "max_width", "max_height")
    # Under this rule a side can be shorter than one of YOLOS's patches.
    if limits and limits[0] == limits[1] and model_type != "yolos":
        resize = resize.model_copy(update={"rounding": "floor"})
        return Preprocessing(
            _build_input_spec(limits, requested, resize),
            uses_processor_size=not requested.is_specified,
        )
    return None


def _build_stretch_preprocessing(
    size: Any, model_type: str, requested: RequestedSize
) -> Preprocessing:
    """Return preprocessing that stretches to one shape or, if traceable, its transpose."""
    default_size = _get_pair(size, "max_width", "max_height") or _estimate_typical_size(
        size, requested
    )
    spec = _build_input_spec(default_size, requested, Resize(mode="stretch"))
    shapes = f"{spec.width}x{spec.height}"
    if (
        requested.allows_transposed
        and model_type in _DYNAMIC_SHAPE_MODELS
        and spec.width != spec.height
    ):
        spec = spec.model_copy(update={"smaller": ((spec.height, spec.width),)})
        shapes += f" or {spec.height}x{spec.width}"
    hint = "For others, give --width and --height."
    if _build_dynamic_preprocessing(size, model_type, replace(requested, is_fixed=False)):
        hint = "To keep their aspect ratio within that size, add --resize short-side."
    assumption = (
        f"Your images have an aspect ratio like {shapes}. They are stretched to that, whereas "
        f"the model's processor keeps the aspect ratio. {hint}"
    )
    return Preprocessing(spec, uses_processor_size=False, assumptions=(assumption,))


def _estimate_typical_size(size: Any, requested: RequestedSize) -> tuple[int, int]:
    """Return the processor's size for a 4:3 image, with the long side a multiple of 32."""
    short, long = size.get("shortest_edge"), size.get("longest_edge")
    if short:
        return min(round(short * 4 / 3 / 32) * 32, long or 2 * short), short
    if long:
        return long, long
    if requested.width and requested.height:
        return requested.width, requested.height
    raise ModelError("The processor does not resize images. Give --width and --height.")


def _get_pair(size: Any, first: str, second: str) -> tuple[int, int] | None:
    return (size.get(first), size.get(second)) if size.get(first) and size.get(second) else None


def _build_input_spec(
    default_size: tuple[int, int], requested: RequestedSize, resize: Resize
) -> InputSpec:
    return InputSpec(
        width=requested.width or default_size[0],
        height=requested.height or default_size[1],
        resize=resize,
    )
