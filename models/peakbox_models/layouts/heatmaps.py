"""Layouts for the dense heads of CenterNet, CornerNet and ExtremeNet."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from peakbox.errors import BadParameter
from peakbox_models.families import centernet, cornernet, extremenet
from peakbox_models.layouts.centers import build_heatmap_decoder
from peakbox_models.layouts.layout import (
    DecodeFunction,
    Layout,
    OutputDecoder,
    SampleOutputs,
    are_probabilities,
)
from peakbox_models.layouts.output_spec import OutputSlice, OutputSpec
from peakbox_models.registry import ARCHITECTURES

_NAME_PATTERNS = {"heat": "hm|heat", "size": "wh|size|scale", "offset": "reg|off"}
_CENTERNET_DEFAULTS = ARCHITECTURES["centernet_res_18"].defaults
_PASCAL_ASSUMPTIONS = (
    "With 20 classes, the mean and std are those of the authors' Pascal VOC networks.",
)
_CORNER_MAPS = [f"{corner}_{kind}" for corner in ("tl", "br") for kind in ("heat", "tag", "off")]
_EXTREME_MAPS = ["ct_heat", *(f"{side}_{kind}" for side in "tlbr" for kind in ("heat", "off"))]


def _match_centernet(sample: SampleOutputs, order: tuple[str, ...]) -> OutputDecoder | None:
    """Assign outputs to heads by name if the names are unambiguous, otherwise by `order`."""
    names = list(sample.outputs)
    if len(names) == 2 and order == tuple(_NAME_PATTERNS):
        order = ("heat", "size")  # CenterNet can be trained without offsets
    names_by_head = [
        [name for name in names if re.search(_NAME_PATTERNS[head], name, re.I)] for head in order
    ]
    if all(len(matches) == 1 for matches in names_by_head):
        if order[1] != "size":
            return None  # named outputs match only the default order
        names = [matches[0] for matches in names_by_head]
    if not len(sample.outputs) == len(set(names)) == len(order):
        return None
    heads = dict(zip(order, names, strict=True))
    activation = "none" if are_probabilities(sample.outputs[heads["heat"]]) else "sigmoid"
    slices = {head: [OutputSlice(name)] for head, name in heads.items()}
    default_keys = {"units": "cells", "order": "xy", "sizes": "plain", "activation": activation}
    with suppress(BadParameter):
        decoder = build_heatmap_decoder(OutputSpec.model_validate(slices | default_keys), sample)
        defaults = centernet.select_dataset_defaults(_CENTERNET_DEFAULTS, decoder.class_count)
        return replace(
            decoder,
            defaults=defaults,
            assumptions=() if defaults is _CENTERNET_DEFAULTS else _PASCAL_ASSUMPTIONS,
        )
    return None


def _match_keypoints(
    sample: SampleOutputs, names: list[str], decode: DecodeFunction
) -> OutputDecoder | None:
    heatmap = sample.outputs.get(names[0])
    if heatmap is None or heatmap.dim() != 4 or are_probabilities(heatmap):
        return None
    channels = {"heat": heatmap.shape[1], "tag": 1, "off": 2}
    shapes = {
        name: (len(heatmap), channels[name.split("_")[1]], *heatmap.shape[2:]) for name in names
    }
    if shapes != {name: output.shape for name, output in sample.outputs.items()}:
        return None
    return OutputDecoder(heatmap.shape[1], dict, decode, candidate_limit=cornernet.REPORTED_LIMIT)


CENTER_LAYOUTS = [
    Layout(
        "centernet",
        "hm [N, classes, h, w], wh [N, 2, h, w] and perhaps reg [N, 2, h, w], by name or in "
        "that order",
        _CENTERNET_DEFAULTS,
        partial(_match_centernet, order=("heat", "size", "offset")),
        "CenterNet",
    ),
    Layout(
        "centernet_reg_first",
        "CenterNet's heads without their names, in the order hm, reg, wh",
        _CENTERNET_DEFAULTS,
        partial(_match_centernet, order=("heat", "offset", "size")),
        "CenterNet",
    ),
]
KEYPOINT_LAYOUTS = [
    Layout(
        "cornernet",
        "tl_heat [N, classes, h, w] as logits, tl_tag [N, 1, h, w], tl_off [N, 2, h, w], "
        "and the same three for br",
        ARCHITECTURES["cornernet"].defaults,
        partial(
            _match_keypoints,
            names=_CORNER_MAPS,
            decode=partial(cornernet.decode_heads, corner_count=100),
        ),
    ),
    Layout(
        "extremenet",
        "ct_heat and t_heat [N, classes, h, w] as logits, t_off [N, 2, h, w], "
        "and the same two for l, b and r",
        ARCHITECTURES["extremenet"].defaults,
        partial(_match_keypoints, names=_EXTREME_MAPS, decode=extremenet.decode_heads),
    ),
]
