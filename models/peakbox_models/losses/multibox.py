"""SSD's targets and its multibox loss."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from peakbox_models.trainable import GroundTruthBatch, Losses

CENTER_VARIANCE, SIZE_VARIANCE = 0.1, 0.2  # scale factors of the `loc` deltas
MIN_MATCH_IOU = 0.5
NEGATIVES_PER_POSITIVE = 3


def match_priors(priors: Tensor, ground_truth: GroundTruthBatch) -> tuple[Tensor, Tensor]:
    """Match `priors` [R, 4] to boxes. Return labels [N, R] (0 is background) and box deltas."""
    centers, sizes = priors.split(2, 1)
    corners = torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
    labels, deltas = [], []
    for boxes, classes in ground_truth.iter_images():
        ious = box_iou(boxes, corners)
        best_ious, matches = ious.max(0)
        matches = torch.where(best_ious >= MIN_MATCH_IOU, matches, -1)
        # Each box is also matched to its best prior, whatever the IoU. On a tie, the later box
        # wins.
        box_indices = torch.where(classes >= 0, torch.arange(len(boxes), device=boxes.device), -1)
        forced_matches = torch.full_like(matches, -1).scatter_reduce(
            0, ious.argmax(1), box_indices, "amax"
        )
        matches = torch.where(forced_matches >= 0, forced_matches, matches)

        starts, ends = boxes[matches].split(2, 1)
        center_deltas = ((starts + ends) / 2 - centers) / sizes
        size_deltas = ((ends - starts) / sizes).log()
        labels.append(torch.where(matches >= 0, classes[matches] + 1, 0))
        deltas.append(
            torch.where(matches[:, None] >= 0, torch.cat([center_deltas, size_deltas], 1), 0)
        )
    return torch.stack(labels), torch.stack(deltas)


def compute_multibox_loss(
    loc: Tensor, conf: Tensor, priors: Tensor, ground_truth: GroundTruthBatch
) -> Losses:
    """Return the losses for `loc` [N, R, 4] and `conf` [N, R, 1 + C], background first."""
    labels, target_deltas = match_priors(priors, ground_truth)
    target_deltas = target_deltas / target_deltas.new_tensor(
        [CENTER_VARIANCE] * 2 + [SIZE_VARIANCE] * 2
    )
    positive = labels > 0
    errors = F.cross_entropy(conf.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    # Hard negative mining, per image: nearly all priors are easy background.
    hardest_first = errors.detach().masked_fill(positive, -1).argsort(1, descending=True)
    ranks = hardest_first.argsort(1)
    hard_negative = ranks < NEGATIVES_PER_POSITIVE * positive.sum(1, keepdim=True).clamp(min=1)
    positive_count = positive.sum().clamp(min=1)
    return {
        "class": (errors * (positive | hard_negative)).sum() / positive_count,
        "box": F.smooth_l1_loss(loc[positive], target_deltas[positive], reduction="sum")
        / positive_count,
    }
