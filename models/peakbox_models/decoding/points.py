"""Decoding of anchor-free heads: class scores and distances to the box sides, per cell."""

from dataclasses import dataclass

import torch
from torch import Tensor

from peakbox_models.decoding.boxes import clip_boxes, merge_flipped
from peakbox_models.decoding.peaks import merge_candidates, select_top_cells
from peakbox_models.decoding.priors import Grid
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs


@dataclass(frozen=True)
class PointDecoder:
    """Decodes `clsL` (logits) and `boxL` (left, top, right, bottom in pixels) at stride 2**L.

    The optional centerness logit `ctrL` weights the scores.
    """

    grid: Grid
    min_probability: float = 0  # class probability, before centerness
    square_root: bool = False
    inset: int | None = 0  # see `clip_boxes`; None disables clipping

    def __call__(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        levels = [
            self._decode_level(level, maps, context) for level in range(len(self.grid.strides))
        ]
        candidates = merge_candidates(levels, context.top_k)
        candidates = merge_flipped(candidates, context, within_image=True, inset=self.inset or 0)
        return candidates if self.inset is None else clip_boxes(candidates, context, self.inset)

    def _decode_level(self, level: int, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        pyramid_level = self.grid.strides[level].bit_length() - 1
        scores: Tensor = maps[f"cls{pyramid_level}"].compute_dense().sigmoid()
        if self.min_probability:
            scores = torch.where(scores > self.min_probability, scores, 0)
        if f"ctr{pyramid_level}" in maps:
            scores = scores * maps[f"ctr{pyramid_level}"].compute_dense().sigmoid()
        top_scores, classes, x, y = select_top_cells(scores, context.top_k)
        points = self.grid.compute_points(level, x, y, scores, context)
        left_top, right_bottom = maps[f"box{pyramid_level}"].compute_at(x, y).split(2, 2)
        boxes = torch.cat([points - left_top, points + right_bottom], 2)
        return Candidates(
            boxes, top_scores.relu().sqrt() if self.square_root else top_scores.relu(), classes
        )
