"""ExtremeNet: an object is four extreme points whose center scores high in the center map."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox_models.architecture import Architecture, ChannelLookup
from peakbox_models.backbones.hourglass import (
    STACKED_HEAD_RULES,
    WIDTH,
    build_hourglass_104,
    build_hourglass_rules,
)
from peakbox_models.decoding.boxes import clip_boxes, merge_flipped, scale_cells_to_pixels
from peakbox_models.decoding.peaks import find_peaks, gather_rows, select_top_k
from peakbox_models.families import cornernet
from peakbox_models.families.cornernet.keypoints import (
    REPORTED_LIMIT,
    get_max_dropped_score,
    get_row_count,
    report_dropped_score,
    select_points,
)
from peakbox_models.heads import Head, HeadOutput
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs, Network
from peakbox_models.ops import corner_pool, divmod_indices

BASE_POINT_COUNT = 40  # per side, as in the official code
# Grouping is quadratic in the number of opposite-point pairs. 40 points make 1,600 pairs.
MAX_PAIRS = 3000
MIN_POINT_SCORE = 0.1
EDGE_WEIGHT = 0.1


class ExtremeNet(Network):
    candidate_limit = REPORTED_LIMIT

    def __init__(
        self, build_backbone: Callable[[], nn.Module], get_channels: ChannelLookup
    ) -> None:
        super().__init__()
        self.num_classes = get_channels("parts.ct_heat.out.weight", 80)
        self.backbone = build_backbone()
        channel_counts = {f"{side}_heat": self.num_classes for side in ("t", "l", "b", "r", "ct")}
        channel_counts |= {f"{side}_off": 2 for side in "tlbr"}
        self.parts = nn.ModuleDict(
            {name: Head(WIDTH, WIDTH, count) for name, count in channel_counts.items()}
        )

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        features = self.backbone(x)
        heads = {name: head for name, head in self.parts.items() if isinstance(head, Head)}
        return {name: HeadOutput(features, head) for name, head in heads.items()}

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return decode_heads(maps, context)


def decode_heads(maps: HeadOutputs, context: DecodeContext) -> Candidates:
    candidates, max_dropped_score = group_points(maps, get_row_count(context))
    candidates = scale_cells_to_pixels(candidates, maps["ct_heat"].source, context)
    return report_dropped_score(
        clip_boxes(merge_flipped(candidates, context), context), max_dropped_score, context
    )


def aggregate_edges(heatmap: Tensor) -> Tensor:
    """Add to each cell a fraction of the monotonically decreasing scores above and below it.

    A straight edge spreads its score over many cells. The sum of a monotonic run is the cumulative
    sum at the cell minus that at the run's local minimum. Cumulative sums never decrease, so a
    cumulative maximum propagates the value at the nearest local minimum.
    """
    gradient = heatmap[:, :, 1:] - heatmap[:, :, :-1]
    cumulative = heatmap.cumsum(2)
    above, below = cumulative - heatmap, cumulative[:, :, -1:] - cumulative
    valleys_above = F.pad(torch.where(gradient < 0, above[:, :, 1:], 0), (0, 0, 1, 0))
    valleys_below = F.pad(torch.where(gradient > 0, below[:, :, :-1], 0), (0, 0, 0, 1))
    slope_sums = (above - corner_pool(valleys_above, 2, -1)) + (
        below - corner_pool(valleys_below, 2, 1)
    )
    return heatmap + EDGE_WEIGHT * slope_sums


class _Points(NamedTuple):
    """The extreme points of one side. Each field is [N, P], by descending score."""

    scores: Tensor  # after edge aggregation, so they can exceed 1
    classes: Tensor
    along: Tensor  # cell index on the axis toward the opposite side
    across: Tensor
    edges: Tensor  # `along` plus its offset
    is_selected: Tensor


def _find_points(maps: HeadOutputs, side: str, max_count: int) -> _Points:
    """Return `max_count` + 1 points. The extra one has the highest dropped score."""
    is_vertical = side in "lr"  # left and right edges are vertical
    heatmap = maps[f"{side}_heat"].compute_dense().sigmoid()
    peaks = find_peaks(
        aggregate_edges(heatmap if is_vertical else heatmap.mT), max_count + 1, logits=False
    )
    along, across = peaks.x, peaks.y
    x, y = (along, across) if is_vertical else (across, along)
    edges = along + maps[f"{side}_off"].compute_at(x, y)[..., 0 if is_vertical else 1]
    scores = torch.where(peaks.scores >= MIN_POINT_SCORE, peaks.scores, 0)
    is_selected = select_points(scores, BASE_POINT_COUNT, max_count) & (scores > 0)
    return _Points(scores, peaks.classes, along.float(), across.float(), edges, is_selected)


class _Pairs(NamedTuple):
    """Pairs of points from opposite sides. Each field is [N, P]."""

    scores: Tensor  # sum of both scores, or -10 for an incompatible pair
    classes: Tensor
    start: Tensor  # along the axis between the two sides
    end: Tensor
    across_min: Tensor  # on the perpendicular axis
    across_max: Tensor
    edges: Tensor  # [N, P, 2]: `start` and `end` with their offsets


def _find_pairs(maps: HeadOutputs, sides: str, k: int) -> tuple[_Pairs, Tensor]:
    """Return the top compatible pairs and the highest dropped score [N].

    Most pairs differ in class or are in the wrong order. Dropping them allows more points in
    crowded scenes at the same grouping cost.
    """
    first, second = (_find_points(maps, side, max(BASE_POINT_COUNT, k // 8)) for side in sides)
    is_compatible = (
        (first.is_selected[:, :, None] & second.is_selected[:, None])
        & (first.classes[:, :, None] == second.classes[:, None])
        & (first.along[:, :, None] <= second.along[:, None])
    )
    means = torch.where(is_compatible, (first.scores[:, :, None] + second.scores[:, None]) / 2, 0)
    means, pair_indices = select_top_k(
        means.flatten(1), max(BASE_POINT_COUNT**2, min(k, MAX_PAIRS))
    )
    max_dropped_score = get_max_dropped_score(first.scores, first.is_selected)
    max_dropped_score = max_dropped_score.maximum(
        get_max_dropped_score(second.scores, second.is_selected)
    ).maximum(means[:, -1])

    first_indices, second_indices = divmod_indices(pair_indices, second.scores.shape[1])
    start_points = _Points(*(field.gather(1, first_indices) for field in first))
    end_points = _Points(*(field.gather(1, second_indices) for field in second))
    pairs = _Pairs(
        scores=torch.where(
            means > 0, start_points.scores.clamp(max=1) + end_points.scores.clamp(max=1), -10
        ),
        classes=start_points.classes.float(),
        start=start_points.along,
        end=end_points.along,
        across_min=start_points.across.minimum(end_points.across),
        across_max=start_points.across.maximum(end_points.across),
        edges=torch.stack([start_points.edges, end_points.edges], 2),
    )
    return pairs, max_dropped_score.clamp(max=1)


def group_points(maps: HeadOutputs, k: int) -> tuple[Candidates, Tensor]:
    """Return the top `k` valid groups (boxes in cells) and the highest dropped score [N]."""
    rows, row_dropped_score = _find_pairs(maps, "tb", k)
    columns, column_dropped_score = _find_pairs(maps, "lr", k)
    heatmap = maps["ct_heat"].compute_dense()
    # A top-bottom pair selects a row of the center map, and a left-right pair a column.
    y = ((rows.start + rows.end) / 2).long()
    x = ((columns.start + columns.end) / 2).long()
    center_rows = gather_rows(
        heatmap.flatten(1, 2), rows.classes.long() * heatmap.shape[2] + y
    ).sigmoid()
    center_scores = center_rows.gather(2, x[:, None].expand(-1, y.shape[1], -1))
    # Broadcast top-bottom pairs against left-right pairs, to [N, P, P].
    tb = _Pairs(*(field[:, :, None] for field in rows))
    lr = _Pairs(*(field[:, None] for field in columns))
    valid = (
        (tb.classes == lr.classes)
        & (center_scores >= MIN_POINT_SCORE)
        & ((tb.start <= lr.across_min) & (lr.across_max <= tb.end))
        & ((lr.start <= tb.across_min) & (tb.across_max <= lr.end))
    )
    totals = torch.where(valid, tb.scores + lr.scores + 2 * center_scores, 0)
    top_totals, groups = select_top_k(totals.flatten(1), k)
    row_indices, column_indices = divmod_indices(groups, x.shape[1])
    boxes = torch.stack(
        [gather_rows(columns.edges, column_indices), gather_rows(rows.edges, row_indices)], 3
    ).flatten(2)
    scores = top_totals.relu() / 6
    max_dropped_score = row_dropped_score.maximum(column_dropped_score).maximum(scores[:, -1])
    return Candidates(boxes, scores, rows.classes.gather(1, row_indices).long()), max_dropped_score


ARCHITECTURES = [
    Architecture(
        "extremenet",
        partial(ExtremeNet, build_hourglass_104),
        replace(
            cornernet.DEFAULTS,
            family="extremenet",
            nms=cornernet.DEFAULTS.nms.model_copy(update={"ghosts": True}),
            multi_scale_nms=cornernet.DEFAULTS.nms,  # officially without ghost suppression
        ),
        [
            *STACKED_HEAD_RULES,
            (r"^parts\.(\w+)_heat\.", r"\1_heats."),
            (r"^parts\.(\w)_off\.", r"\1_regrs."),
            *build_hourglass_rules("", "kps"),
        ],
        marker_key="ct_heats.1.1.weight",
        unused_key_pattern=r"\w+_(heats|regrs)\.0\.",
    )
]
