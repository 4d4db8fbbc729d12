"""RetinaNet: each pyramid cell predicts class scores and box deltas for nine anchors."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from peakbox.card import Nms
from peakbox_models.architecture import (
    IMAGENET,
    PYRAMID_TOP_K,
    TORCHVISION_ANCHOR_ASSUMPTION,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
    enable_zero_padding,
)
from peakbox_models.backbones.fpn import TORCHVISION_FPN_LEGACY_RULES, FeaturePyramid
from peakbox_models.backbones.resnet import NO_EPSILON, ResNet, infer_depth
from peakbox_models.decoding.boxes import clip_boxes
from peakbox_models.decoding.peaks import merge_candidates, select_top_cells
from peakbox_models.decoding.priors import PYRAMID_STRIDES, Grid, Priors, apply_deltas
from peakbox_models.families import towers
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.multibox import match_priors
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import divmod_indices
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable

ANCHOR_COUNT = 9


def _compute_anchor_sizes(stride: int) -> list[tuple[float, float]]:
    """Return anchor sizes as torchvision does: truncated scales and rounded corners."""
    sides = [int(4 * stride * 2 ** (octave_step / 3)) for octave_step in range(3)]
    sizes: list[tuple[float, float]] = []
    for ratio in (0.5, 1, 2):
        for side in sides:
            width, height = side / math.sqrt(ratio), side * math.sqrt(ratio)
            sizes.append((2 * round(width / 2), 2 * round(height / 2)))
    return sizes


PRIORS = Priors(
    Grid(PYRAMID_STRIDES, offset=0, step="floor"),
    [_compute_anchor_sizes(s) for s in PYRAMID_STRIDES],
)


class RetinaNet(towers.TowerNetwork, Trainable):
    def compute_heads(self, x: Tensor) -> HeadOutputs:
        maps = {}
        for pyramid_level, features in enumerate(self.backbone(x), towers.FIRST_LEVEL):
            maps[f"cls{pyramid_level}"] = HeadOutput(self.cls_tower(features), self.cls)
            maps[f"box{pyramid_level}"] = HeadOutput(self.box_tower(features), self.box)
        return maps

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return decode_heads(maps, context)

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        """Match anchors as SSD does, with a focal loss instead of hard negative mining."""
        maps, first_level = self.compute_heads(x), towers.FIRST_LEVEL
        logits, deltas = (
            [
                maps[f"{name}{first_level + level}"].compute_dense().float()
                for level in range(len(PRIORS.sizes))
            ]
            for name in ("cls", "box")
        )
        labels, target_deltas = match_priors(
            PRIORS.compute_boxes(logits, DecodeContext.from_batch(x)), ground_truth
        )
        positive, one_hot = labels > 0, F.one_hot(labels, self.num_classes + 1)[..., 1:].float()
        positive_count = positive.sum().clamp(min=1)
        return {
            "class": sigmoid_focal_loss(PRIORS.flatten_maps(logits), one_hot, reduction="sum")
            / positive_count,
            "box": (PRIORS.flatten_maps(deltas) - target_deltas)[positive].abs().sum()
            / positive_count,
        }

    def get_class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.cls, ANCHOR_COUNT)]


def decode_heads(maps: HeadOutputs, context: DecodeContext, priors: Priors = PRIORS) -> Candidates:
    """Decode the heads `clsL` and `boxL`, whose channels are anchor-major."""
    levels = []
    for level, sizes in enumerate(priors.sizes):
        pyramid_level = towers.FIRST_LEVEL + level
        logits = maps[f"cls{pyramid_level}"].compute_dense()
        top_logits, channels, x, y = select_top_cells(logits, context.top_k)
        anchors, classes = divmod_indices(channels, logits.shape[1] // len(sizes))
        delta_channels = 4 * anchors[..., None] + anchors.new_tensor(range(4))
        center_deltas, size_deltas = (
            maps[f"box{pyramid_level}"].compute_at(x, y).gather(2, delta_channels).split(2, 2)
        )
        centers = priors.grid.compute_points(level, x, y, logits, context)
        sides = centers.new_tensor(sizes).index_select(0, anchors.flatten()).view_as(centers)
        boxes = apply_deltas(torch.cat([centers, sides], 2), center_deltas, size_deltas)
        levels.append(Candidates(boxes, top_logits.sigmoid(), classes))
    return clip_boxes(merge_candidates(levels, context.top_k), context)


def _infer_class_count(get_channels: ChannelLookup) -> int:
    return max(1, get_channels("cls.weight", 91 * ANCHOR_COUNT) // ANCHOR_COUNT)


def _build_v1(get_channels: ChannelLookup, sha256: str = "") -> RetinaNet:
    # torchvision sets the BatchNorm epsilon to 0 for its own COCO checkpoint only.
    epsilon = NO_EPSILON if sha256.startswith("eeacb38b") else 1e-5
    trunk = ResNet(infer_depth(get_channels, 50), epsilon=epsilon)
    return RetinaNet(FeaturePyramid(trunk), _infer_class_count(get_channels), ANCHOR_COUNT)


def _build_v2(get_channels: ChannelLookup) -> RetinaNet:
    backbone = FeaturePyramid(ResNet(infer_depth(get_channels, 50)), p6_reads_trunk=True)
    return RetinaNet(
        backbone, _infer_class_count(get_channels), ANCHOR_COUNT, group_norm=True, bias=False
    )


_DEFAULTS = InferenceDefaults(
    family="retinanet",
    input=towers.build_short_side_input("linear", "floor"),
    normalization=enable_zero_padding(IMAGENET),
    nms=Nms(iou=0.5),
    top_k=PYRAMID_TOP_K,
    first_category_id=0,
    learning_rate=1e-4,
    assumptions=(TORCHVISION_ANCHOR_ASSUMPTION,),
)
_RULES = [*towers.build_block_rules("{}.{}".format), *towers.TORCHVISION_RULES]
_LEGACY_RULES = [
    *TORCHVISION_FPN_LEGACY_RULES,
    *((rf"_head\.conv\.{2 * i}\.(?=\w+$)", f"_head.conv.{i}.0.") for i in range(towers.DEPTH)),
]

ARCHITECTURES = [
    Architecture(
        "tv_retinanet_r50",
        _build_v1,
        _DEFAULTS,
        _RULES,
        marker_key="head.regression_head.conv.3.0.bias",
        legacy_rename_rules=_LEGACY_RULES,
        depth=50,
        settings={"sha256": "sha256"},
    ),
    Architecture(
        "tv_retinanet_r50_v2",
        _build_v2,
        _DEFAULTS,
        _RULES,
        marker_key="head.regression_head.conv.3.1.weight",
        depth=50,
    ),
]
