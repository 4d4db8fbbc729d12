"""Classification and box towers over a feature pyramid, for RetinaNet, FCOS and FoveaBox."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from peakbox.card import InputSpec, Resize, ResizeFilter, Rounding
from peakbox_models.architecture import RenameRules
from peakbox_models.backbones.fpn import MMDET_FPN_RULES, TORCHVISION_FPN_RULES, FeaturePyramid
from peakbox_models.backbones.timm_pyramid import TimmPyramid
from peakbox_models.decoding.priors import PYRAMID_STRIDES
from peakbox_models.network import Network

DEPTH = 4
FIRST_LEVEL = 3


class TowerNetwork(Network):
    """Each cell predicts class scores and a box for each of `anchor_count` anchors."""

    def __init__(
        self,
        backbone: FeaturePyramid | TimmPyramid,
        class_count: int,
        anchor_count: int = 1,
        group_norm: bool = False,
        bias: bool = True,
        depth: int = DEPTH,
    ) -> None:
        super().__init__()
        width = backbone.width

        def build_block() -> nn.Module:
            conv = nn.Conv2d(width, width, 3, padding=1, bias=bias)
            norm = nn.GroupNorm(32, width) if group_norm else nn.Identity()
            return nn.Sequential(OrderedDict(conv=conv, gn=norm, relu=nn.ReLU()))

        self.num_classes = class_count
        self.backbone = backbone
        self.cls_tower = nn.Sequential(*(build_block() for _ in range(depth)))
        self.box_tower = nn.Sequential(*(build_block() for _ in range(depth)))
        self.cls = nn.Conv2d(width, anchor_count * class_count, 3, padding=1)
        self.box = nn.Conv2d(width, anchor_count * 4, 3, padding=1)


def build_short_side_input(filter: ResizeFilter, rounding: Rounding) -> InputSpec:
    """Return the standard COCO input: short side 800, long side at most 1333."""
    resize = Resize(mode="short-side", filter=filter, rounding=rounding, anchor="top-left", step=32)
    return InputSpec(width=1333, height=800, resize=resize)


def build_block_rules(format_key: Callable[[int, int], str]) -> RenameRules:
    """Return tower rules. `format_key` takes the block index and 0 (conv) or 1 (norm)."""
    return [
        (rf"_tower\.{block}\.{layer}\.", f"_tower.{format_key(block, position)}.")
        for block in range(DEPTH)
        for position, layer in enumerate(("conv", "gn"))
    ]


FLAT_BLOCK_RULES = build_block_rules(lambda block, position: str(3 * block + position))

TORCHVISION_RULES = [
    *TORCHVISION_FPN_RULES,
    (r"^cls_tower\.", "head.classification_head.conv."),
    (r"^box_tower\.", "head.regression_head.conv."),
    (r"^cls\.", "head.classification_head.cls_logits."),
    (r"^box\.", "head.regression_head.bbox_reg."),
    (r"^ctr\.", "head.regression_head.bbox_ctrness."),
]
MMDET_RULES = [
    *MMDET_FPN_RULES,
    (r"^cls_tower\.", "bbox_head.cls_convs."),
    (r"^box_tower\.", "bbox_head.reg_convs."),
    (r"^cls\.", "bbox_head.conv_cls."),
    (r"^box\.", "bbox_head.conv_reg."),
    (r"^ctr\.", "bbox_head.conv_centerness."),
    (r"^scales\.(\d)", r"bbox_head.scales.\1.scale"),
]
MMDET_LEGACY_RULES = [(r"\bbbox_head\.(?:fcos|fovea)_", "bbox_head.conv_")]
MMDET_REQUIRED_CONFIG = {
    "model.backbone.dilations": [1, 1, 1, 1],
    "model.backbone.strides": [1, 2, 2, 2],
    "model.neck.act_cfg": None,
    "model.neck.upsample_cfg.mode": "nearest",
    "model.bbox_head.strides": list(PYRAMID_STRIDES),
    "model.bbox_head.norm_cfg.num_groups": 32,
    "model.bbox_head.loss_cls.use_sigmoid": True,
}


def is_caffe(style: str) -> bool:
    """Parse MMDetection's `style`, which sets the strided convolution of a ResNet block."""
    if style not in ("caffe", "pytorch"):
        raise ValueError("style must be caffe or pytorch")
    return style == "caffe"
