"""Heatmap targets and focal loss, shared by CenterNet and CornerNet."""

import torch
from torch import Tensor
from torch.nn import functional as F

from peakbox_models.trainable import GroundTruthBatch

HEATMAP_BIAS = -2.19  # the logit of 0.1
_MAX_LOGIT = 9.21024  # the logit of 0.9999


def render_heatmap(
    logits: Tensor, cells: Tensor, radii: Tensor, ground_truth: GroundTruthBatch
) -> Tensor:
    """Return a target shaped like `logits`, with a Gaussian at each object's cell [N, K, 2]."""
    heatmap = torch.zeros_like(logits, dtype=torch.float, memory_format=torch.contiguous_format)
    radii = radii.floor().clamp(min=0).float()[..., None]

    def compute_gaussian(axis: int, length: int) -> Tensor:
        distances = torch.arange(length, device=logits.device) - cells[..., axis, None]
        sigma = (2 * radii + 1) / 6
        return (-(distances**2) / (2 * sigma**2)).exp() * (distances.abs() <= radii)

    x_gaussians = compute_gaussian(0, logits.shape[3]) * ground_truth.is_valid[..., None]
    y_gaussians = compute_gaussian(1, logits.shape[2])
    for maps, xs, ys, classes in zip(
        heatmap, x_gaussians, y_gaussians, ground_truth.classes.clamp(min=0), strict=True
    ):
        gaussians = ys[:, :, None] * xs[:, None]
        maps.scatter_reduce_(0, classes[:, None, None].expand_as(gaussians), gaussians, "amax")
    return heatmap


def compute_heatmap_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """Return the penalty-reduced focal loss, which down-weights negatives near a peak."""
    logits, is_peak = logits.float(), heatmap == 1
    # Straight-through clamp: the reference loss value, but saturated logits keep their gradient.
    logits = logits + (logits.clamp(-_MAX_LOGIT, _MAX_LOGIT) - logits).detach()
    probabilities = logits.sigmoid()
    positive_loss = (1 - probabilities) ** 2 * F.logsigmoid(logits)
    negative_loss = (1 - heatmap) ** 4 * probabilities**2 * F.logsigmoid(-logits)
    return -torch.where(is_peak, positive_loss, negative_loss).sum() / is_peak.sum().clamp(min=1)


def average_over_objects(errors: Tensor, ground_truth: GroundTruthBatch) -> Tensor:
    """Sum `errors` [N, K, C] over C and average over the batch's valid objects."""
    return (errors.sum(2) * ground_truth.is_valid).sum() / ground_truth.is_valid.sum().clamp(min=1)
