"""FCOS: each pyramid point predicts class scores, distances to the box sides and centerness."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from peakbox.card import Nms
from peakbox_models.architecture import (
    IMAGENET,
    PYRAMID_TOP_K,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
    Settings,
    create_caffe_normalization,
    enable_zero_padding,
)
from peakbox_models.backbones.fpn import (
    MASKRCNN_FPN_RULES,
    TORCHVISION_FPN_LEGACY_RULES,
    FeaturePyramid,
)
from peakbox_models.backbones.resnet import NO_EPSILON, ResNet, infer_depth
from peakbox_models.backbones.timm_pyramid import TimmPyramid
from peakbox_models.decoding.points import PointDecoder
from peakbox_models.decoding.priors import PYRAMID_STRIDES, Grid
from peakbox_models.families import towers
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.point_loss import PointLoss
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable

DECODER = PointDecoder(Grid(PYRAMID_STRIDES), min_probability=0.05, square_root=True, inset=1)


@dataclass(frozen=True)
class Variant:
    decoder: PointDecoder = DECODER
    in_strides: bool = False  # distance = relu(x) * stride if true, else exp(x) pixels
    centerness_on_box: bool = False  # centerness uses the box tower
    bias: bool = True  # in the towers
    scale_shape: tuple[int, ...] | None = (1,)  # of each level's learned scale, if any
    depth: int = towers.DEPTH


class Fcos(towers.TowerNetwork, Trainable):
    flips_image_region = True

    def __init__(
        self, backbone: FeaturePyramid | TimmPyramid, class_count: int, variant: Variant
    ) -> None:
        super().__init__(
            backbone, class_count, group_norm=True, bias=variant.bias, depth=variant.depth
        )
        self.variant = variant
        self.grid = variant.decoder.grid
        self.ctr = nn.Conv2d(backbone.width, 1, 3, padding=1)
        shape = variant.scale_shape
        self.scales = nn.ParameterList(
            [] if shape is None else [torch.ones(shape) for _ in self.grid.strides]
        )
        # The ReLU has no gradient below 0.
        nn.init.constant_(self.box.get_parameter("bias"), 3)

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        maps = {}
        for level, features in enumerate(self.backbone(x)):
            pyramid_level = towers.FIRST_LEVEL + level
            cls, box = self.cls_tower(features), self.box_tower(features)
            maps[f"cls{pyramid_level}"] = HeadOutput(cls, self.cls)
            maps[f"box{pyramid_level}"] = HeadOutput(
                box, self.box, partial(self._decode_distances, level)
            )
            maps[f"ctr{pyramid_level}"] = HeadOutput(
                box if self.variant.centerness_on_box else cls, self.ctr
            )
        return maps

    def _decode_distances(self, level: int, raw: Tensor) -> Tensor:
        if self.scales:
            raw = raw * self.scales[level]
        return raw.relu() * self.grid.strides[level] if self.variant.in_strides else raw.exp()

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return self.variant.decoder(maps, context)

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        loss = PointLoss(self.grid, improved=self.variant.in_strides)
        return loss(self.compute_heads(x), DecodeContext.from_batch(x), ground_truth)

    def get_class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.cls)]


def _build_fcos(
    variant: Variant, get_channels: ChannelLookup, caffe: bool, epsilon: float = 1e-5
) -> Fcos:
    trunk = ResNet(infer_depth(get_channels, 50), caffe, epsilon)
    return Fcos(FeaturePyramid(trunk), get_channels("cls.weight", 80), variant)


def _build_official(
    get_channels: ChannelLookup, style: str, in_strides: bool, centre_from_box: bool
) -> Fcos:
    variant = Variant(in_strides=in_strides, centerness_on_box=centre_from_box)
    return _build_fcos(variant, get_channels, towers.is_caffe(style), NO_EPSILON)


def _build_mmdet(
    get_channels: ChannelLookup,
    style: str = "caffe",
    in_strides: bool = False,
    centre_from_box: bool = False,
    bias: bool | str = "auto",
    p6_reads: bool | str = "on_output",
) -> Fcos:
    """Build MMDetection's FCOS.

    The tower bias is inferred from the tensors. `bias` is accepted because older `peakbox train`
    checkpoints record it.
    """
    if p6_reads == "on_lateral":
        raise ValueError("add_extra_convs must be on_output")
    has_bias = bias is True or get_channels("cls_tower.0.conv.bias", 0) > 0
    decoder = replace(DECODER, square_root=False, inset=0)
    variant = Variant(decoder, in_strides, centre_from_box, has_bias, scale_shape=())
    return _build_fcos(variant, get_channels, caffe=towers.is_caffe(style))


def _build_settings(improved: bool) -> Settings:
    return {"style": "caffe", "in_strides": improved, "centre_from_box": improved}


_TORCHVISION_VARIANT = Variant(
    PointDecoder(Grid(PYRAMID_STRIDES, offset=0, step="floor"), square_root=True),
    in_strides=True,
    centerness_on_box=True,
    scale_shape=None,
)

_DEFAULTS = InferenceDefaults(
    family="fcos",
    input=towers.build_short_side_input("antialias", "short-first"),
    normalization=enable_zero_padding(
        create_caffe_normalization("bgr", (102.9801, 115.9465, 122.7717))
    ),
    nms=Nms(iou=0.6, plus_one=True, in_input=True),
    top_k=PYRAMID_TOP_K,
    supports_flip=True,
    learning_rate=1e-4,
)

_MMDET_DEFAULTS = replace(
    _DEFAULTS, input=towers.build_short_side_input("linear", "nearest"), nms=Nms(iou=0.5)
)
_MMDET_IMPROVED_DEFAULTS = replace(
    _MMDET_DEFAULTS,
    normalization=enable_zero_padding(create_caffe_normalization("bgr", (103.53, 116.28, 123.675))),
    nms=Nms(iou=0.6),
)


def _is_improved(network: Fcos) -> bool:
    """Return whether the towers have biases, as only MMDetection's improved configs do."""
    return network.variant.bias


def _select_mmdet_defaults(network: Fcos, _: str) -> InferenceDefaults:
    return _MMDET_IMPROVED_DEFAULTS if _is_improved(network) else _MMDET_DEFAULTS


_RULES = [
    *MASKRCNN_FPN_RULES,
    *towers.FLAT_BLOCK_RULES,
    (r"^cls_tower\.", "rpn.head.cls_tower."),
    (r"^box_tower\.", "rpn.head.bbox_tower."),
    (r"^cls\.", "rpn.head.cls_logits."),
    (r"^box\.", "rpn.head.bbox_pred."),
    (r"^ctr\.", "rpn.head.centerness."),
    (r"^scales\.(\d)", r"rpn.head.scales.\1.scale"),
]

ARCHITECTURES = [
    *(
        Architecture(
            name,
            partial(_build_official, **_build_settings(improved)),
            _DEFAULTS,
            _RULES,
            marker_key="rpn.head.centerness.weight",
            depth=50,
            default_settings=_build_settings(improved),
        )
        for name, improved in (("fcos_r50", False), ("fcos_imprv_r50", True))
    ),
    Architecture(
        "mmdet_fcos_r50",
        _build_mmdet,
        _MMDET_DEFAULTS,
        towers.MMDET_RULES,
        marker_key="bbox_head.scales.0.scale",
        legacy_rename_rules=towers.MMDET_LEGACY_RULES,
        depth=50,
        settings={
            "style": "model.backbone.style",
            "in_strides": "model.bbox_head.norm_on_bbox",
            "centre_from_box": "model.bbox_head.centerness_on_reg",
            "p6_reads": "model.neck.add_extra_convs",
        },
        default_settings=_build_settings(improved=False),
        select_settings=lambda network: _build_settings(_is_improved(network)),
        select_defaults=_select_mmdet_defaults,
        required_config={
            **towers.MMDET_REQUIRED_CONFIG,
            "model.neck.relu_before_extra_convs": True,
        },
    ),
    Architecture(
        "tv_fcos_r50",
        partial(_build_fcos, _TORCHVISION_VARIANT, caffe=False),
        replace(
            _DEFAULTS,
            input=towers.build_short_side_input("linear", "floor"),
            normalization=enable_zero_padding(IMAGENET),
            nms=Nms(iou=0.6),
            supports_flip=False,
            first_category_id=0,
        ),
        [*towers.FLAT_BLOCK_RULES, *towers.TORCHVISION_RULES],
        marker_key="head.regression_head.bbox_ctrness.weight",
        legacy_rename_rules=TORCHVISION_FPN_LEGACY_RULES,
        depth=50,
    ),
]
