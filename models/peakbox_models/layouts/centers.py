"""Decoding of a heatmap with size and offset maps, according to an `OutputSpec`."""

import math
from functools import partial

import torch

from peakbox.errors import BadParameter
from peakbox_models.families import centernet
from peakbox_models.heads import HeadOutput
from peakbox_models.layouts.box_decoding import decode_log_sizes
from peakbox_models.layouts.layout import OutputDecoder, Outputs, SampleOutputs, are_probabilities
from peakbox_models.layouts.output_spec import OutputSpec
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import stack_sizes

_SUPPORTED_KEYS = {
    "heat",
    "size",
    "offset",
    "axes",
    "units",
    "order",
    "sizes",
    "point",
    "activation",
}


def build_heatmap_decoder(spec: OutputSpec, sample: SampleOutputs) -> OutputDecoder:
    """Return a decoder for `spec`, or raise BadParameter (a sentence fragment) on a mismatch."""
    if unsupported_keys := spec.model_fields_set - _SUPPORTED_KEYS:
        raise BadParameter(f"a heatmap does not support {', '.join(sorted(unsupported_keys))}")
    if spec.sizes == "bins" or spec.activation == "softmax":
        raise BadParameter("a heatmap does not support sizes=bins or activation=softmax")
    if len(spec.heat) != 1 or len(spec.size) != 1 or len(spec.offset) > 1:
        raise BadParameter("heat and size must each name one output, and offset at most one")
    slices = (*spec.heat, *spec.size, *spec.offset)
    sample.validate_slices(slices)
    if any(sample.outputs[output_slice.name].dim() != 4 for output_slice in slices):
        raise BadParameter("heat, size and offset must be maps, with four axes")

    heatmap, *vector_maps = _extract_heads(spec, sample.outputs).values()
    if not heatmap.shape[1] or any(
        vector_map.shape[1:] != (2, *heatmap.shape[2:]) for vector_map in vector_maps
    ):
        raise BadParameter("size and offset must have two channels and the heatmap's resolution")
    if spec.activation == "none" and not are_probabilities(heatmap):
        raise BadParameter("the heatmap is not between 0 and 1. Add activation=sigmoid")
    heads, decode = partial(_extract_heads, spec), partial(_decode_heads, spec)
    return OutputDecoder(heatmap.shape[1], heads, decode, spec=spec)


def has_possible_log_sizes(spec: OutputSpec, sample: SampleOutputs) -> bool:
    """Return whether 99% of the sizes are below log(2 * the longer input side)."""
    sizes = _extract_heads(spec, sample.outputs)["wh"]
    return bool(sizes.quantile(0.99) < math.log(2 * max(sample.width, sample.height)))


def _extract_heads(spec: OutputSpec, outputs: Outputs) -> Outputs:
    heads = {}
    for head, slices in {
        "hm": spec.heat,
        "wh": spec.size,
        "reg": spec.offset,
    }.items():
        for name, start, stop in slices:
            channels_last = spec.axes == "channels-last"
            output = outputs[name].permute(0, 3, 1, 2) if channels_last else outputs[name]
            heads[head] = output[:, start:stop]
    return heads


def _decode_heads(spec: OutputSpec, maps: HeadOutputs, context: DecodeContext) -> Candidates:
    """Convert the maps to CenterNet's conventions and apply its decoder."""
    heatmap, size = maps["hm"].compute_dense(), maps["wh"].compute_dense()
    map_size = stack_sizes(heatmap, heatmap.shape[3], heatmap.shape[2])
    stride = stack_sizes(heatmap, context.width, context.height) / map_size
    if spec.activation == "none":
        heatmap = heatmap.clamp(1e-6, 1 - 1e-6)
        heatmap = (heatmap / (1 - heatmap)).log()

    offset = maps["reg"].compute_dense() if spec.offset else torch.zeros_like(size)
    if spec.order == "yx":
        size, offset = size.flip(1), offset.flip(1)
    if spec.point is not None:
        offset = offset + spec.point
    elif not spec.offset:
        offset = offset + 0.5
    if spec.sizes == "log":
        size = decode_log_sizes(size)
    if spec.units == "pixels":
        size = size / stride[:, None, None]
    elif spec.units == "fraction":
        size = size * map_size[:, None, None]

    candidates = centernet.decode_heads(
        {"hm": HeadOutput(heatmap), "wh": HeadOutput(size), "reg": HeadOutput(offset)}, context
    )
    return candidates._replace(boxes=candidates.boxes * (stride / centernet.STRIDE).repeat(2))
