"""Grid points in input coordinates, and the prior boxes (anchors) centered on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from peakbox_models.network import DecodeContext
from peakbox_models.ops import divmod_indices, stack_sizes

AnchorSizes = Sequence[Sequence[tuple[float, float]]]  # (width, height) per prior, per level

PYRAMID_STRIDES = (8, 16, 32, 64, 128)
MAX_LOG_SCALE = math.log(1000 / 16)  # the toolkits' clamp against overflow in exp()


@dataclass(frozen=True)
class Grid:
    """A cell's point is `(index + offset) * step + shift`.

    The step is the level's stride (`stride`), or the input size divided by the map size, either
    exactly (`exact`) or rounded down (`floor`). These differ if the stride does not divide the
    input size.
    """

    strides: Sequence[int]
    offset: float = 0.5
    shift: float = 0
    step: Literal["stride", "exact", "floor"] = "stride"

    def compute_points(
        self, level: int, x: Tensor, y: Tensor, feature_map: Tensor, context: DecodeContext
    ) -> Tensor:
        """Return the points [..., 2], in input pixels, of the cells `x`, `y` of `feature_map`."""
        cells = torch.stack([x, y], -1).float()
        rows, columns = feature_map.shape[2:]
        step: Tensor | int = self.strides[level]
        if self.step == "floor":
            step = stack_sizes(cells, context.width // columns, context.height // rows)
        elif self.step == "exact":
            step = stack_sizes(cells, context.width, context.height) / stack_sizes(
                cells, columns, rows
            )
        return (cells + self.offset) * step + self.shift

    def compute_all_points(self, level: int, feature_map: Tensor, context: DecodeContext) -> Tensor:
        """Return the points [H * W, 2] of all cells, in row-major order."""
        cells = torch.arange(feature_map.shape[2] * feature_map.shape[3], device=feature_map.device)
        y, x = divmod_indices(cells, feature_map.shape[3])
        return self.compute_points(level, x, y, feature_map, context)


@dataclass(frozen=True)
class Priors:
    """Prior boxes. `clamp` limits their size, or their size and center, to the input size."""

    grid: Grid
    sizes: AnchorSizes
    clamp: Literal["nothing", "size", "both"] = "nothing"

    def compute_boxes(self, maps: Sequence[Tensor], context: DecodeContext) -> Tensor:
        """Return (cx, cy, w, h) [R, 4] in pixels, ordered by level, row, column and size."""
        limit = stack_sizes(maps[0].float(), context.width, context.height)
        levels = []
        for level, feature_map in enumerate(maps):
            centers = self.grid.compute_all_points(level, feature_map, context)[:, None]
            sizes = centers.new_tensor(self.sizes[level])[None]
            if self.clamp != "nothing":
                sizes = sizes.minimum(limit)
            if self.clamp == "both":
                centers = centers.minimum(limit)
            levels.append(torch.cat(torch.broadcast_tensors(centers, sizes), 2).flatten(0, 1))
        return torch.cat(levels)

    def flatten_maps(self, maps: Sequence[Tensor]) -> Tensor:
        """Flatten prior-major `maps` to [N, R, channels], in the order of `compute_boxes`."""
        levels = [
            level.permute(0, 2, 3, 1).unflatten(3, (len(sizes), -1)).flatten(1, 3)
            for level, sizes in zip(maps, self.sizes, strict=True)
        ]
        return torch.cat(levels, 1)


def compute_ssd_sizes(sides: Sequence[float], ratios: Sequence[Sequence[float]]) -> AnchorSizes:
    """Return each level's sizes: two squares, then a wide and a tall box per aspect ratio."""
    levels = []
    for side, next_side, level_ratios in zip(sides[:-1], sides[1:], ratios, strict=True):
        intermediate_side = math.sqrt(side * next_side)
        sizes = [(side, side), (intermediate_side, intermediate_side)]
        for ratio in level_ratios:
            long, short = side * math.sqrt(ratio), side / math.sqrt(ratio)
            sizes += [(long, short), (short, long)]
        levels.append(sizes)
    return levels


def apply_deltas(priors: Tensor, center_deltas: Tensor, size_deltas: Tensor) -> Tensor:
    """Decode `priors` [..., 4] to xyxy, from size-relative center and log-scale size deltas."""
    center, size = priors.split(2, -1)
    center, half_size = (
        center + center_deltas * size,
        size * size_deltas.clamp(max=MAX_LOG_SCALE).exp() / 2,
    )
    return torch.cat([center - half_size, center + half_size], -1)
