"""Input and NMS settings from the test pipeline of a recorded MMDetection config."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from peakbox.card import InputSpec, Nms, Normalization
from peakbox.errors import ModelError
from peakbox_export.loading.metadata import get_nested
from peakbox_models.architecture import STRETCH, InferenceDefaults


def apply_test_config(
    defaults: InferenceDefaults, config: Mapping[str, Any]
) -> tuple[InferenceDefaults, tuple[str, ...]]:
    """Return `defaults` updated from `config`, and the names of the input settings found."""
    pipeline = get_nested(config, "test_dataloader.dataset.pipeline")
    pipeline = pipeline or get_nested(config, "data.test.pipeline")
    steps = [
        *_iterate_steps(pipeline),
        *_iterate_steps([get_nested(config, "model.data_preprocessor")]),
    ]
    # In earlier versions, `test_cfg` is a top-level key.
    rule = get_nested(config, "model.test_cfg.nms") or get_nested(config, "test_cfg.nms")
    try:
        normalization = _parse_normalization(steps, defaults.normalization)
        spec = _parse_input_spec(steps, defaults)
        nms = _parse_nms(rule, defaults.nms) if isinstance(rule, Mapping) else defaults.nms
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(
            "The checkpoint's test config has a size, mean, std or NMS in an unsupported format. "
            "Save its state dict alone, and give these settings as options."
        ) from error
    if nms:
        defaults = replace(defaults, nms=nms)
    else:
        assumption = (
            f"The published NMS replaces the unsupported {str(rule.get('type'))[:40]!r} that the "
            "checkpoint records. --iou changes its threshold."
        )
        defaults = replace(defaults, assumptions=(*defaults.assumptions, assumption))
    names = []
    if normalization:
        defaults = replace(defaults, normalization=normalization)
        names += ["channels", "mean", "std"]
    if spec:
        names += ["size"] if spec.resize == defaults.input.resize else ["size", "resize"]
        defaults = replace(defaults, input=spec)
    return defaults, tuple(names)


def _parse_normalization(
    steps: list[dict[str, Any]], default: Normalization
) -> Normalization | None:
    """Return the first normalization: a pipeline step's, else the data preprocessor's."""
    for step in steps:
        # Crop steps also have a mean, as their fill value.
        if step.get("mean") and step.get("type") != "RandomCenterCropPad":
            # Images are loaded as BGR, and each of these keys reverses the channels.
            rgb = any(step.get(key) for key in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
            return Normalization(
                channels="rgb" if rgb else "bgr",
                mean=tuple(value / 255 for value in step["mean"]),
                std=tuple(value / 255 for value in step["std"]),
                zero_padding=default.zero_padding,
            )
    return None


def _parse_input_spec(steps: list[dict[str, Any]], defaults: InferenceDefaults) -> InputSpec | None:
    scales = [
        scale
        for size_multiple in steps
        if (scale := size_multiple.get("scale") or size_multiple.get("img_scale"))
    ]
    if not scales or not defaults.input.is_dynamic:
        return None
    width, height = scales[0][0] if isinstance(scales[0][0], list) else scales[0]
    if all(map(_keeps_ratio, steps)):
        short, long = sorted((width, height))
        return InputSpec(width=long, height=short, resize=defaults.input.resize)
    # MMDetection pads after stretching. Stretching to the padded size approximates that.
    size_multiple = defaults.size_multiple
    width, height = (
        math.ceil(width / size_multiple) * size_multiple,
        math.ceil(height / size_multiple) * size_multiple,
    )
    return InputSpec(width=width, height=height, resize=STRETCH)


def _keeps_ratio(step: Mapping[str, Any]) -> bool:
    """Return `keep_ratio`, which defaults to False in MMDetection 3's `Resize` only."""
    stretches_by_default = step.get("type") in ("Resize", "mmdet.Resize") and "scale" in step
    return bool(step.get("keep_ratio", not stretches_by_default))


def _parse_nms(recorded: Mapping[str, Any], default: Nms) -> Nms | None:
    """Return the NMS config, or None for a type that mmcv does not define."""
    iou = recorded.get("iou_thr", recorded.get("iou_threshold"))  # the first is the older name
    rule = {"iou": default.iou if iou is None else iou}
    rule["across_classes"] = recorded.get("class_agnostic", False)
    match recorded.get("type", "nms"), recorded.get("method"):
        case ("nms", _) | ("soft_nms", "naive"):
            rule["kind"] = "hard"
        case ("soft_nms", "linear"):
            rule |= {"kind": "linear", "floor": recorded["min_score"]}
        case ("soft_nms", "gaussian"):  # it acts on any overlap, whatever the threshold
            rule |= {"kind": "gaussian", "floor": recorded["min_score"]}
            rule |= {"iou": 0, "sigma": recorded["sigma"]}
        case _:
            return None
    return Nms.model_validate(default.model_dump() | rule)


def _iterate_steps(pipeline: object) -> Iterator[dict[str, Any]]:
    for step in pipeline if isinstance(pipeline, list) else ():
        if isinstance(step, dict):
            yield step
            yield from _iterate_steps(step.get("transforms"))
