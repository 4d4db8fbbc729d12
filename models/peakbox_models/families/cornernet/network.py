"""CornerNet's corner pooling, heads and corner pairing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from peakbox_models.architecture import ChannelLookup
from peakbox_models.backbones.blocks import build_conv_bn
from peakbox_models.backbones.hourglass import WIDTH
from peakbox_models.decoding.boxes import clip_boxes, merge_flipped, scale_cells_to_pixels
from peakbox_models.decoding.peaks import Peaks, find_peaks, gather_rows, select_top_k
from peakbox_models.families.cornernet.keypoints import (
    REPORTED_LIMIT,
    get_max_dropped_score,
    get_row_count,
    report_dropped_score,
    select_points,
)
from peakbox_models.families.cornernet.loss import compute_losses
from peakbox_models.families.cornernet.pairing import CornerPairs, PairingRule, score_all_pairs
from peakbox_models.families.heatmap_network import HeatmapNetwork
from peakbox_models.heads import Head, HeadOutput
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import corner_pool, divmod_indices
from peakbox_models.trainable import GroundTruthBatch, Losses

MAX_CORNERS = 500  # pairing is quadratic in this


class CornerPooling(nn.Module):
    """Max-pools along rows and columns, since a corner usually lies outside its object."""

    def __init__(self, step: int, width: int) -> None:
        super().__init__()
        self.step = step
        self.vertical = build_conv_bn(width, width // 2, 3)
        self.horizontal = build_conv_bn(width, width // 2, 3)
        self.pooled = build_conv_bn(width // 2, width, 3, relu=False)
        self.direct = build_conv_bn(width, width, 1, relu=False)
        self.merged = build_conv_bn(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        columns = corner_pool(self.vertical(x), 2, self.step)
        rows = corner_pool(self.horizontal(x), 3, self.step)
        result: Tensor = self.merged((self.pooled(columns + rows) + self.direct(x)).relu())
        return result


class CornerBranch(nn.Module):
    """The pooling module and the three heads of one corner type."""

    def __init__(
        self, name: str, step: int, kernel_size: int, width: int, get_channels: ChannelLookup
    ) -> None:
        super().__init__()

        def build_head(kind: str, out_channels: int) -> Head:
            return Head(
                width,
                get_channels(f"{name}.{kind}.hidden.weight", width),
                out_channels,
                kernel_size,
            )

        self.name = name
        self.pool = CornerPooling(step, width)
        self.heat = build_head("heat", get_channels("tl.heat.out.weight", 80))
        self.tag = build_head("tag", 1)
        self.off = build_head("off", 2)

    def apply_heads(self, features: Tensor) -> HeadOutputs:
        pooled = self.pool(features)
        heads = {"heat": self.heat, "tag": self.tag, "off": self.off}
        return {f"{self.name}_{kind}": HeadOutput(pooled, head) for kind, head in heads.items()}


class CornerNet(HeatmapNetwork):
    """`corner_count` is the number of peaks per corner type that the official code pairs."""

    candidate_limit = REPORTED_LIMIT

    def __init__(
        self,
        build_backbone: Callable[[], nn.Module],
        get_channels: ChannelLookup,
        *,
        kernel_size: int,
        corner_count: int,
        width: int = WIDTH,
        every_stack: bool = False,
        score_pairs: PairingRule = score_all_pairs,
    ) -> None:
        def build_heads() -> dict[str, nn.Module]:
            steps = {"tl": 1, "br": -1}
            return {
                name: CornerBranch(name, step, kernel_size, width, get_channels)
                for name, step in steps.items()
            }

        super().__init__(build_backbone(), build_heads, every_stack)
        self.corner_count, self.score_pairs = corner_count, score_pairs

    def apply_heads(self, heads: nn.Module, features: Tensor) -> HeadOutputs:
        tl, br = (corner for corner in heads.children() if isinstance(corner, CornerBranch))
        return tl.apply_heads(features) | br.apply_heads(features)

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return decode_heads(maps, context, self.corner_count, self.score_pairs)

    def compute_stack_losses(
        self, maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
    ) -> Losses:
        return compute_losses(maps, context, ground_truth)


class MmdetCornerNet(CornerNet):
    """MMDetection flips the image before padding it, and clips only at the left and top."""

    flips_image_region = True

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        pairs, max_dropped_score = pair_corners(
            maps, self.corner_count, get_row_count(context), self.score_pairs
        )
        pairs = scale_cells_to_pixels(pairs, maps["tl_heat"].source, context)
        starts = context.regions[:, None, :2].float().repeat(1 + context.flip, 1, 2)
        pairs = pairs._replace(boxes=pairs.boxes.maximum(starts))
        return report_dropped_score(
            merge_flipped(pairs, context, within_image=True), max_dropped_score, context
        )


def decode_heads(
    maps: HeadOutputs,
    context: DecodeContext,
    corner_count: int,
    score_pairs: PairingRule = score_all_pairs,
) -> Candidates:
    pairs, max_dropped_score = pair_corners(maps, corner_count, get_row_count(context), score_pairs)
    pairs = scale_cells_to_pixels(pairs, maps["tl_heat"].source, context)
    return report_dropped_score(
        clip_boxes(merge_flipped(pairs, context), context), max_dropped_score, context
    )


def pair_corners(
    maps: HeadOutputs, corner_count: int, k: int, score_pairs: PairingRule
) -> tuple[Candidates, Tensor]:
    """Return the top `k` valid pairs (boxes in cells) and the highest dropped score [N]."""
    max_count = max(corner_count, min(k // 3, MAX_CORNERS))
    tl, tl_points, tl_tags = _find_corners(maps, "tl", max_count + 1)  # +1 for the dropped score
    br, br_points, br_tags = _find_corners(maps, "br", max_count + 1)
    tl_selected = select_points(tl.scores, corner_count, max_count)
    br_selected = select_points(br.scores, corner_count, max_count)
    widths, heights = (br_points[:, None, :, axis] - tl_points[:, :, None, axis] for axis in (0, 1))
    is_valid = (
        (tl_selected[:, :, None] & br_selected[:, None])
        & (tl.classes[:, :, None] == br.classes[:, None])
        & (widths >= 0)
        & (heights >= 0)
    )
    tag_distances = (tl_tags - br_tags.transpose(1, 2)).abs()
    pair_scores = score_pairs(
        CornerPairs(
            is_valid, tl.scores[:, :, None], br.scores[:, None], tag_distances, widths, heights
        )
    )
    scores, pairs = select_top_k(pair_scores.flatten(1), k)
    tl_indices, br_indices = divmod_indices(pairs, br.scores.shape[1])
    boxes = torch.cat([gather_rows(tl_points, tl_indices), gather_rows(br_points, br_indices)], 2)
    dropped_corner_score = get_max_dropped_score(tl.scores, tl_selected).maximum(
        get_max_dropped_score(br.scores, br_selected)
    )
    return Candidates(
        boxes, scores, tl.classes.gather(1, tl_indices)
    ), dropped_corner_score.maximum(scores[:, -1])


def _find_corners(maps: HeadOutputs, name: str, count: int) -> tuple[Peaks, Tensor, Tensor]:
    """Return the top `count` peaks, their points [N, K, 2] and their tags [N, K, 1]."""
    peaks = find_peaks(maps[f"{name}_heat"].compute_dense(), count)
    points = torch.stack([peaks.x, peaks.y], 2).float() + maps[f"{name}_off"].compute_at(
        peaks.x, peaks.y
    )
    return peaks, points, maps[f"{name}_tag"].compute_at(peaks.x, peaks.y)
