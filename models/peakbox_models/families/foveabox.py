"""FoveaBox: like FCOS without centerness, since only an object's central area is positive."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from peakbox.card import Nms
from peakbox_models.architecture import (
    IMAGENET,
    PYRAMID_TOP_K,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
    enable_zero_padding,
)
from peakbox_models.backbones.fpn import FeaturePyramid
from peakbox_models.backbones.resnet import ResNet, infer_depth
from peakbox_models.decoding.points import PointDecoder
from peakbox_models.decoding.priors import PYRAMID_STRIDES, Grid
from peakbox_models.families import towers
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.point_loss import PointLoss
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable

BASES = (16, 32, 64, 128, 256)
DECODER = PointDecoder(Grid(PYRAMID_STRIDES), inset=1)


def decode_distances(raw: Tensor, base: float) -> Tensor:
    return raw.exp() * base


class FoveaBox(towers.TowerNetwork, Trainable):
    def __init__(
        self, backbone: FeaturePyramid, class_count: int, bases: Sequence[float] = BASES
    ) -> None:
        super().__init__(backbone, class_count)
        self.bases = bases

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        maps = {}
        levels = zip(self.backbone(x), self.bases, strict=True)
        for pyramid_level, (features, base) in enumerate(levels, towers.FIRST_LEVEL):
            to_pixels = partial(decode_distances, base=base)
            maps[f"cls{pyramid_level}"] = HeadOutput(self.cls_tower(features), self.cls)
            maps[f"box{pyramid_level}"] = HeadOutput(self.box_tower(features), self.box, to_pixels)
        return maps

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return DECODER(maps, context)

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        return PointLoss(DECODER.grid)(
            self.compute_heads(x), DecodeContext.from_batch(x), ground_truth
        )

    def get_class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.cls)]


def _build_mmdet(
    get_channels: ChannelLookup, style: str = "pytorch", bases: Sequence[float] = BASES
) -> FoveaBox:
    trunk = ResNet(infer_depth(get_channels, 50), caffe=towers.is_caffe(style))
    backbone = FeaturePyramid(trunk, p6_reads_trunk=True, relu=False)
    return FoveaBox(backbone, get_channels("cls.weight", 80), bases)


ARCHITECTURES = [
    Architecture(
        "mmdet_fovea_r50",
        _build_mmdet,
        InferenceDefaults(
            family="foveabox",
            input=towers.build_short_side_input("linear", "nearest"),
            normalization=enable_zero_padding(IMAGENET),
            nms=Nms(iou=0.5),
            top_k=PYRAMID_TOP_K,
            learning_rate=1e-4,
        ),
        towers.MMDET_RULES,
        marker_key="bbox_head.reg_convs.3.conv.bias",
        legacy_rename_rules=towers.MMDET_LEGACY_RULES,
        depth=50,
        settings={"style": "model.backbone.style", "bases": "model.bbox_head.base_edge_list"},
        default_settings={"style": "pytorch", "bases": BASES},
        required_config={
            **towers.MMDET_REQUIRED_CONFIG,
            "model.neck.relu_before_extra_convs": False,
        },
    )
]
