"""Box scaling, flip merging and clipping, shared between decoders."""

import torch
from torch import Tensor

from peakbox_models.decoding.peaks import merge_candidates
from peakbox_models.network import Candidates, DecodeContext
from peakbox_models.ops import stack_sizes


def scale_cells_to_pixels(
    candidates: Candidates, heatmap: Tensor, context: DecodeContext
) -> Candidates:
    """Scale boxes by input size / `heatmap` size, as CornerNet does (511 / 128, not 4)."""
    input_size = stack_sizes(candidates.boxes, context.width, context.height)
    map_size = stack_sizes(candidates.boxes, heatmap.shape[3], heatmap.shape[2])
    return candidates._replace(boxes=candidates.boxes * (input_size / map_size).repeat(2))


def merge_flipped(
    candidates: Candidates, context: DecodeContext, within_image: bool = False, inset: int = 0
) -> Candidates:
    """If `context.flip` is set, merge each image's candidates with its flipped copy's."""
    if not context.flip:
        return candidates
    passes = [tensor.unflatten(0, (2, -1)) for tensor in candidates]
    original = Candidates(*(tensor[0] for tensor in passes))
    flipped = Candidates(*(tensor[1] for tensor in passes))
    left, _, right, _ = context.regions.float()[:, None].split(1, 2)
    span = left + right - inset if within_image else stack_sizes(candidates.boxes, context.width)
    x1, y1, x2, y2 = flipped.boxes.split(1, 2)
    flipped = flipped._replace(boxes=torch.cat([span - x2, y1, span - x1, y2], 2))
    return merge_candidates([original, flipped], 2 * candidates.scores.shape[1])


def clip_boxes(candidates: Candidates, context: DecodeContext, inset: float = 0) -> Candidates:
    """Clip boxes to the image region. An `inset` of 1 clips to the last pixel index."""
    start, end = context.regions.float()[:, None].split(2, 2)
    boxes = candidates.boxes.maximum(start.repeat(1, 1, 2)).minimum((end - inset).repeat(1, 1, 2))
    return candidates._replace(boxes=boxes)
