"""Layouts for SSD heads: class scores and a box per prior, with the background as class 0."""

import math
from functools import partial

import torch
from torch import Tensor

from peakbox_models.decoding.peaks import select_top_pairs
from peakbox_models.decoding.priors import apply_deltas
from peakbox_models.families.ssd import ultraface
from peakbox_models.layouts.layout import Layout, OutputDecoder, SampleOutputs, are_probabilities
from peakbox_models.layouts.tables import match_table
from peakbox_models.losses.multibox import CENTER_VARIANCE, SIZE_VARIANCE
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.registry import ARCHITECTURES


def _match_ssd(sample: SampleOutputs) -> OutputDecoder | None:
    if sample.outputs.keys() != {"conf", "loc", "priors"}:
        return None
    conf, loc, priors = (sample.outputs[name] for name in ("conf", "loc", "priors"))
    if not _has_per_prior_shapes(conf, loc) or are_probabilities(conf):
        return None
    if priors.shape != loc.shape[1:] or priors.median() > 1:
        return None
    return OutputDecoder(conf.shape[2] - 1, dict, _decode_ssd)


def _match_ultraface(sample: SampleOutputs) -> OutputDecoder | None:
    if sample.outputs.keys() != {"scores", "boxes"}:
        return None
    scores, boxes = sample.outputs["scores"], sample.outputs["boxes"]
    if not _has_per_prior_shapes(scores, boxes):
        return None
    if not are_probabilities(scores) or (scores.sum(2) - 1).abs().max() > 1e-3:
        return None
    if (boxes[..., 2:] >= boxes[..., :2]).all():
        spec_text = "boxes=boxes scores=scores form=corners units=fraction"
        spec_text += " background=first report=every-class"
        return match_table(sample, spec_text) if boxes.median() <= 1 else None
    # Some official files output the raw deltas, before they are applied to the priors.
    priors = _compute_ultraface_priors(sample.width, sample.height)
    if len(priors) != boxes.shape[1] or boxes.min() >= 0:
        return None
    assumption = (
        "`boxes` is taken to hold offsets from UltraFace's own priors. For other priors, describe "
        "the outputs with --outputs, and `coding=ssd`."
    )
    decode = partial(_decode_ultraface_offsets, priors=priors)
    return OutputDecoder(scores.shape[2] - 1, dict, decode, assumptions=(assumption,))


def _compute_ultraface_priors(width: int, height: int) -> Tensor:
    """Return the priors as normalized (cx, cy, w, h)."""
    priors = ultraface.DECODER.priors
    maps = [
        torch.empty(0, 0, math.ceil(height / stride), math.ceil(width / stride))
        for stride in priors.grid.strides
    ]
    context = DecodeContext.from_batch(torch.empty(1, 0, height, width))
    return priors.compute_boxes(maps, context) / torch.tensor([width, height] * 2)


def _has_per_prior_shapes(scores: Tensor, boxes: Tensor) -> bool:
    return scores.dim() == 3 and scores.shape[2] > 1 and boxes.shape == (*scores.shape[:2], 4)


def _decode_ssd(maps: HeadOutputs, context: DecodeContext) -> Candidates:
    scores = maps["conf"].compute_dense().softmax(2)
    return _decode_priors(
        maps["priors"].compute_dense(), maps["loc"].compute_dense(), scores, context
    )


def _decode_ultraface_offsets(
    maps: HeadOutputs, context: DecodeContext, priors: Tensor
) -> Candidates:
    return _decode_priors(
        priors, maps["boxes"].compute_dense(), maps["scores"].compute_dense(), context
    )


def _decode_priors(
    priors: Tensor, offsets: Tensor, scores: Tensor, context: DecodeContext
) -> Candidates:
    center_deltas, size_deltas = offsets.split(2, 2)
    boxes = apply_deltas(priors, center_deltas * CENTER_VARIANCE, size_deltas * SIZE_VARIANCE)
    pixel_boxes = boxes * boxes.new_tensor([context.width, context.height] * 2)
    return select_top_pairs(pixel_boxes, scores[..., 1:].transpose(1, 2), context.top_k)


SSD = Layout(
    "ssd",
    "conf [N, priors, 1 + classes] as logits, loc [N, priors, 4], and priors [priors, 4] as "
    "center and size from 0 to 1",
    ARCHITECTURES["ssd300"].defaults,
    _match_ssd,
)
ULTRAFACE = Layout(
    "ultraface",
    "scores [N, priors, 1 + classes] after a softmax, and boxes [N, priors, 4] as corners "
    "from 0 to 1 or as offsets from UltraFace's priors",
    ARCHITECTURES["ultraface_rfb"].defaults,
    _match_ultraface,
    "UltraFace",
)
