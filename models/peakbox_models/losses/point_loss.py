"""FCOS targets and losses, for the heads that `PointDecoder` decodes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from peakbox_models.decoding.priors import Grid
from peakbox_models.network import DecodeContext, HeadOutputs
from peakbox_models.trainable import GroundTruthBatch, Losses

MAX_REGRESSION_RANGE = 8  # in strides: the largest point-to-side distance on a level
CENTER_SAMPLING_RADIUS = 1.5  # in strides


class PointTargets(NamedTuple):
    """Targets for all P points, ordered by level, row and column."""

    classes: Tensor  # [N, P], with -1 for the background
    distances: Tensor  # [N, P, 4] in pixels: left, top, right and bottom
    strides: Tensor  # [P]


@dataclass(frozen=True)
class PointLoss:
    """The FCOS loss. `improved` enables center sampling and GIoU on stride-normalized distances."""

    grid: Grid
    improved: bool = True

    def __call__(
        self, maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
    ) -> Losses:
        classes, target, strides = self.build_targets(maps, context, ground_truth)
        positive = classes >= 0
        positive_count = positive.sum().clamp(min=1)
        logits = self._flatten_head(maps, "cls")
        one_hot = classes[..., None] == torch.arange(logits.shape[2], device=logits.device)
        losses = {
            "class": sigmoid_focal_loss(logits, one_hot.float(), reduction="sum") / positive_count
        }

        unit = strides[:, None] if self.improved else 1
        predicted = (self._flatten_head(maps, "box") / unit)[positive]
        target = (target / unit)[positive]
        weights = compute_centerness(target)
        errors = self._compute_iou_loss(predicted, target)
        losses["box"] = (errors * weights).sum() / weights.sum().clamp(min=1e-6)
        if any(name.startswith("ctr") for name in maps):
            logits = self._flatten_head(maps, "ctr")[positive][:, 0]
            total = F.binary_cross_entropy_with_logits(logits, weights, reduction="sum")
            losses["centre-ness"] = total / positive_count
        return losses

    def build_targets(
        self, maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
    ) -> PointTargets:
        feature_maps = [
            maps[f"cls{pyramid_level}"].source for pyramid_level in self._pyramid_levels
        ]
        levels = [
            self.grid.compute_all_points(level, feature_map, context)
            for level, feature_map in enumerate(feature_maps)
        ]
        points = torch.cat(levels)[:, None]
        pairs = zip(levels, self.grid.strides, strict=True)
        strides = torch.cat([torch.full_like(level[:, :1], stride) for level, stride in pairs])
        range_min = torch.where(
            strides == self.grid.strides[0], 0, MAX_REGRESSION_RANGE * strides / 2
        )
        range_max = torch.where(
            strides == self.grid.strides[-1], torch.inf, MAX_REGRESSION_RANGE * strides
        )

        all_classes, all_distances = [], []
        for boxes, classes in ground_truth.iter_images():
            starts, ends = boxes.split(2, 1)
            distances = torch.cat([points - starts, ends - points], 2)  # P, K, 4
            min_distance, max_distance = distances.aminmax(dim=2)
            is_eligible = (
                (min_distance > 0) & (max_distance >= range_min) & (max_distance <= range_max)
            )
            if self.improved:
                is_eligible &= (points - (starts + ends) / 2).abs().amax(
                    2
                ) < CENTER_SAMPLING_RADIUS * strides
            areas = (ends - starts + 1).prod(1)
            area, matches = torch.where(is_eligible, areas, torch.inf).min(
                1
            )  # the smallest box wins
            all_classes.append(torch.where(area.isfinite(), classes[matches], -1))
            all_distances.append(distances[torch.arange(len(matches)), matches])
        return PointTargets(torch.stack(all_classes), torch.stack(all_distances), strides[:, 0])

    @property
    def _pyramid_levels(self) -> list[int]:
        return [stride.bit_length() - 1 for stride in self.grid.strides]

    def _flatten_head(self, maps: HeadOutputs, name: str) -> Tensor:
        """Concatenate all levels of the head `name` into [N, P, channels]."""
        levels = [
            maps[f"{name}{pyramid_level}"].compute_dense().flatten(2)
            for pyramid_level in self._pyramid_levels
        ]
        return torch.cat(levels, 2).mT.float()

    def _compute_iou_loss(self, predicted: Tensor, target: Tensor) -> Tensor:
        intersection = _compute_area(predicted.minimum(target))
        union = _compute_area(predicted) + _compute_area(target) - intersection
        iou = (intersection + 1) / (union + 1)
        if not self.improved:
            return -iou.log()
        enclosing_area = _compute_area(predicted.maximum(target))
        return 1 - iou + (enclosing_area - union) / enclosing_area


def compute_centerness(distances: Tensor) -> Tensor:
    """Return the centerness: 1 at the center of a box and 0 on its sides."""
    left_top, right_bottom = distances.chunk(2, -1)
    return (left_top.minimum(right_bottom) / left_top.maximum(right_bottom)).prod(-1).sqrt()


def _compute_area(distances: Tensor) -> Tensor:
    return (distances[:, :2] + distances[:, 2:]).prod(1)
