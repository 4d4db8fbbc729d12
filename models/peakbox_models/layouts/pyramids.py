"""Layouts for FCOS and RetinaNet heads: lists of maps whose stride doubles at each level."""

import math
from dataclasses import replace

from peakbox_models.decoding.priors import PYRAMID_STRIDES, Grid
from peakbox_models.families import fcos, retinanet
from peakbox_models.layouts.layout import (
    Layout,
    OutputDecoder,
    SampleOutputs,
    are_probabilities,
    create_head_extractor,
)
from peakbox_models.registry import ARCHITECTURES


def _match_fcos(sample: SampleOutputs) -> OutputDecoder | None:
    """Match FCOS heads or, without centerness, FoveaBox heads."""
    if not (strides := _infer_strides(sample)):
        return None
    class_count, has_centerness = sample.outputs["cls.0"].shape[1], "ctr.0" in sample.outputs
    names = _map_output_names(
        sample, strides, {"cls": class_count, "box": 4} | ({"ctr": 1} if has_centerness else {})
    )
    decoder = replace(fcos.DECODER, grid=Grid(strides), square_root=has_centerness)
    return OutputDecoder(class_count, create_head_extractor(names), decoder) if names else None


def _match_retinanet(sample: SampleOutputs) -> OutputDecoder | None:
    if _infer_strides(sample) != PYRAMID_STRIDES:
        return None
    class_count = sample.outputs["cls.0"].shape[1] // retinanet.ANCHOR_COUNT
    channels = {"cls": class_count * retinanet.ANCHOR_COUNT, "box": 4 * retinanet.ANCHOR_COUNT}
    names = _map_output_names(sample, PYRAMID_STRIDES, channels)
    return (
        OutputDecoder(class_count, create_head_extractor(names), retinanet.decode_heads)
        if names
        else None
    )


def _infer_strides(sample: SampleOutputs) -> tuple[int, ...]:
    first = sample.outputs.get("cls.0")
    if first is None or first.dim() != 4 or are_probabilities(first):
        return ()
    min_stride = 2 ** round(math.log2(sample.width / first.shape[3]))
    level_count = sum(name.startswith("cls.") for name in sample.outputs)
    return tuple(min_stride * 2**level for level in range(level_count))


def _map_output_names(
    sample: SampleOutputs, strides: tuple[int, ...], channels: dict[str, int]
) -> dict[str, str]:
    """Map head names to output names. Return {} unless all outputs and shapes match exactly."""
    names = {}
    for level, stride in enumerate(strides):
        for head, count in channels.items():
            output = sample.outputs.get(f"{head}.{level}")
            if output is None or output.dim() != 4 or output.shape[1] != count:
                return {}
            if abs(output.shape[3] - sample.width / stride) >= 1:
                return {}
            names[f"{head}{stride.bit_length() - 1}"] = f"{head}.{level}"
    return names if len(names) == len(sample.outputs) else {}


LAYOUTS = [
    Layout(
        "fcos",
        "lists, finest level first: cls [N, classes, h, w] and optionally ctr [N, 1, h, w] as "
        "logits, and box [N, 4, h, w] in pixels",
        replace(ARCHITECTURES["fcos_r50"].defaults, supports_flip=False),
        _match_fcos,
    ),
    Layout(
        "retinanet",
        "lists for strides 8 to 128: cls [N, 9 * classes, h, w] as logits, and box [N, 36, h, w]",
        replace(ARCHITECTURES["tv_retinanet_r50"].defaults, first_category_id=None),
        _match_retinanet,
    ),
]
