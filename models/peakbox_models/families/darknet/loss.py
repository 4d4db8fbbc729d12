"""YOLO's targets and losses, for [yolo] and [region] layers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.losses.kmeans import compute_size_iou
from peakbox_models.trainable import GroundTruthBatch, Losses

MIN_ANCHOR_IOU = 0.5  # a box matches its best anchor and any other with this size IoU
IGNORE_IOU = 0.7  # unmatched predictions above this IoU get no objectness loss
BOX_WEIGHT = 2

HeadWithOutput = tuple[AnchorHead, Tensor]


def assign_anchors(
    heads: Sequence[HeadWithOutput], width: int, height: int, ground_truth: GroundTruthBatch
) -> Tensor:
    """Return [N, R]: the index of the ground truth box that each anchor matches, or -1.

    A box matches anchors in the cell that contains its center.
    """
    starts, ends = ground_truth.boxes.split(2, 2)
    centers = (starts + ends) / 2 / starts.new_tensor([width, height])
    anchor_sizes, anchor_indices, row_offset = [], [], 0
    for head, raw in heads:
        rows, columns = raw.shape[2:]
        anchor_sizes.append(head.get_anchor_sizes(raw, width, height))
        x = (centers[..., 0] * columns).long().clamp(0, columns - 1)
        y = (centers[..., 1] * rows).long().clamp(0, rows - 1)
        for _ in head.anchors:
            anchor_indices.append(row_offset + y * columns + x)
            row_offset += rows * columns
    size_ious = compute_size_iou((ends - starts).flatten(0, 1), torch.cat(anchor_sizes))
    size_ious = size_ious.unflatten(0, ground_truth.classes.shape)  # N, K, anchors
    is_best = size_ious == size_ious.amax(2, keepdim=True)
    is_match = (is_best | (size_ious >= MIN_ANCHOR_IOU)) & ground_truth.is_valid[..., None]

    # If two boxes match one anchor, a box whose best anchor it is wins. The priority is the box
    # index, plus `box_count` for its best anchor, and the maximum is kept.
    box_count = ground_truth.classes.shape[1]
    priorities = torch.arange(box_count, device=is_match.device)[:, None] + box_count * is_best
    priorities = torch.where(is_match, priorities, -1).flatten(1)
    unmatched = priorities.new_full((len(is_match), row_offset), -1)
    matches = unmatched.scatter_reduce(
        1, torch.stack(anchor_indices, 2).flatten(1), priorities, "amax"
    )
    return torch.where(matches >= 0, matches % box_count, -1)


def compute_yolo_loss(
    heads: Sequence[HeadWithOutput], width: int, height: int, ground_truth: GroundTruthBatch
) -> Losses:
    heads = [(head, raw.float()) for head, raw in heads]
    boxes = torch.cat([head.decode_components(raw, width, height)[0] for head, raw in heads], 1)
    logits = torch.cat([head.get_logits(raw) for head, raw in heads], 1)
    matches = assign_anchors(heads, width, height, ground_truth)
    positive = matches >= 0
    positive_count = positive.sum().clamp(min=1)
    target_indices = positive.nonzero()[:, 0], matches[positive]

    pairs = zip(boxes.detach(), ground_truth.boxes, strict=True)
    is_ignored = torch.stack(
        [box_iou(predicted, targets).amax(1) > IGNORE_IOU for predicted, targets in pairs]
    )
    objectness = F.binary_cross_entropy_with_logits(
        logits[..., 0], positive.float(), (positive | ~is_ignored).float(), reduction="sum"
    )
    predicted = logits[positive][:, 1:]
    one_hot = F.one_hot(ground_truth.classes[target_indices], predicted.shape[1]).float()
    class_criterion = (
        F.cross_entropy if heads[0][0].is_region else F.binary_cross_entropy_with_logits
    )
    # Computed on decoded boxes, so that it applies to every version's box encoding.
    box_loss = generalized_box_iou_loss(
        boxes[positive], ground_truth.boxes[target_indices], reduction="sum"
    )
    return {
        "objectness": objectness / positive_count,
        "class": class_criterion(predicted, one_hot, reduction="sum") / positive_count,
        "box": BOX_WEIGHT * box_loss / positive_count,
    }
