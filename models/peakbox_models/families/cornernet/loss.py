"""CornerNet's targets and losses, for one stack."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from peakbox_models.families.cornernet.pairing import TAG_MARGIN
from peakbox_models.losses.heatmap import average_over_objects, compute_heatmap_loss, render_heatmap
from peakbox_models.network import DecodeContext, HeadOutputs
from peakbox_models.trainable import GroundTruthBatch, Losses

TAG_WEIGHT = 0.1


class Targets(NamedTuple):
    """Targets for one corner type. `cells` and `offsets` are [N, K, 2]: x and y per object."""

    heatmap: Tensor
    cells: Tensor
    offsets: Tensor


def compute_gaussian_radius(sizes: Tensor, min_iou: float = 0.3) -> Tensor:
    """Return how far both corners can move inward while the IoU stays at least `min_iou`."""
    total, area = sizes.double().sum(-1), sizes.double().prod(-1)
    return (total - (total**2 - 4 * (1 - min_iou) * area).sqrt()) / 4


def build_targets(
    logits: Tensor, context: DecodeContext, ground_truth: GroundTruthBatch
) -> dict[str, Targets]:
    input_size = ground_truth.boxes.new_tensor([context.width, context.height] * 2)
    map_size = ground_truth.boxes.new_tensor([logits.shape[3], logits.shape[2]] * 2)
    clipped = ground_truth.boxes.clamp(min=0).minimum(input_size - 1)
    starts, ends = (clipped * (map_size / input_size)).split(2, 2)
    radii = compute_gaussian_radius((ends - starts).ceil())
    return {
        name: Targets(
            render_heatmap(logits, points.long(), radii, ground_truth), points.long(), points.frac()
        )
        for name, points in {"tl": starts, "br": ends}.items()
    }


def compute_losses(
    maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
) -> Losses:
    logits = {name: maps[f"{name}_heat"].compute_dense() for name in ("tl", "br")}
    heatmap_losses, offset_losses, tags = [], [], []
    for name, target in build_targets(logits["tl"], context, ground_truth).items():
        x, y = target.cells.unbind(2)
        predicted = maps[f"{name}_off"].compute_at(x, y).float()
        errors = F.smooth_l1_loss(predicted, target.offsets, reduction="none")
        heatmap_losses.append(compute_heatmap_loss(logits[name], target.heatmap))
        offset_losses.append(average_over_objects(errors, ground_truth))
        tags.append(maps[f"{name}_tag"].compute_at(x, y).float())
    pull, push = compute_pull_push_losses(torch.cat(tags, 2), ground_truth.is_valid)
    return {
        "heat": heatmap_losses[0] + heatmap_losses[1],
        "pull": TAG_WEIGHT * pull,
        "push": TAG_WEIGHT * push,
        "offset": offset_losses[0] + offset_losses[1],
    }


def compute_pull_push_losses(tags: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the associative embedding losses for `tags` [N, K, 2], summed over images.

    Pull brings an object's two tags together. Push keeps different objects' tags 1 apart.
    """
    count, means = is_valid.sum(1), tags.mean(2, keepdim=True)
    squared_deviations = ((tags - means) ** 2).sum(2)
    pull = (squared_deviations * is_valid).sum(1) / count.clamp(min=1)
    pairs = is_valid[:, :, None] & is_valid[:, None]
    pairs &= ~torch.eye(is_valid.shape[1], dtype=torch.bool, device=is_valid.device)
    margin_violations = (TAG_MARGIN - (means - means.mT).abs()).relu()  # pairwise, [N, K, K]
    push = (margin_violations * pairs).sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1)
    return pull.sum(), push.sum()
