"""SSD300 on VGG-16, in the variants of ssd.pytorch, MMDetection and torchvision."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from peakbox.card import InputSpec, Nms, Resize
from peakbox.label_sets import VOC
from peakbox_models.architecture import (
    TORCHVISION_ANCHOR_ASSUMPTION,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
    Settings,
    create_caffe_normalization,
)
from peakbox_models.decoding.priors import Grid, Priors, compute_ssd_sizes
from peakbox_models.families.ssd.network import Ssd, SsdDecoder, infer_class_count

_WIDTHS = (512, 1024, 512, 256, 256, 256)
_POOL3, _POOL4 = 16, 23


class Vgg(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = make_layers(cfgs["D"])
        self.features[_POOL3].ceil_mode = True
        self.features[-1] = nn.MaxPool2d(3, 1, 1)
        self.features.extend([nn.Conv2d(512, 1024, 3, padding=6, dilation=6), nn.ReLU()])
        self.features.extend([nn.Conv2d(1024, 1024, 1), nn.ReLU()])
        self.scale = nn.Parameter(torch.full((512,), 20.0))
        self.extras = nn.ModuleList()
        for in_channels, out_channels, stride in zip(
            _WIDTHS[1:-1], _WIDTHS[2:], (2, 2, 1, 1), strict=True
        ):
            self.extras.append(nn.Conv2d(in_channels, out_channels // 2, 1))
            self.extras.append(nn.Conv2d(out_channels // 2, out_channels, 3, stride, stride - 1))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for index, layer in enumerate(self.features):
            if index == _POOL4:
                norms = x.norm(dim=1, keepdim=True) + 1e-10
                maps.append(x / norms * self.scale.view(-1, 1, 1))
            x = layer(x)
        maps.append(x)
        for index, conv in enumerate(self.extras):
            x = conv(x).relu()
            if index % 2:
                maps.append(x)
        return maps


_GRID = Grid((8, 16, 32, 64, 100, 300))
_RATIOS = [(2,), (2, 3), (2, 3), (2, 3), (2,), (2,)]
# The size of each level's first prior in pixels, plus one for the last level's second prior.
_VOC_SIDES = (30, 60, 111, 162, 213, 264, 315)
_COCO_SIDES = (21, 45, 99, 153, 207, 261, 315)
_MMDET_VOC_SPAN, _MMDET_COCO_SPAN = (0.2, 0.9), (0.15, 0.9)
_SSD_PYTORCH_COCO_CLASS_COUNT = 200  # 201 with the background


def _build_ssd_pytorch_decoder(sides: Sequence[float]) -> SsdDecoder:
    return SsdDecoder(Priors(_GRID, compute_ssd_sizes(sides, _RATIOS), clamp="both"))


def _select_prior_sizes(class_count: int) -> Sequence[float]:
    return _VOC_SIDES if class_count == len(VOC) else _COCO_SIDES


def build_decoder(class_count: int) -> SsdDecoder:
    """Return ssd.pytorch's decoder for `class_count` classes, excluding the background."""
    return _build_ssd_pytorch_decoder(_select_prior_sizes(class_count))


DECODER = _build_ssd_pytorch_decoder(_VOC_SIDES)
_TORCHVISION_DECODER = SsdDecoder(
    Priors(_GRID, compute_ssd_sizes(_COCO_SIDES, _RATIOS), clamp="size"), clips_boxes=True
)


def _build_ssd300(decoder: SsdDecoder, class_count: int, get_channels: ChannelLookup) -> Ssd:
    def build_head(_: int, in_channels: int, out_channels: int) -> nn.Module:
        return nn.Conv2d(in_channels, out_channels, 3, padding=1)

    return Ssd(
        Vgg(),
        _WIDTHS,
        build_head,
        infer_class_count(get_channels, "weight", decoder, class_count),
        decoder,
    )


def _build_ssd_pytorch(
    get_channels: ChannelLookup, prior_sizes: Sequence[float] = _VOC_SIDES
) -> Ssd:
    """Build ssd.pytorch's SSD300. Checkpoints without `prior_sizes` rely on this default."""
    return _build_ssd300(_build_ssd_pytorch_decoder(prior_sizes), 20, get_channels)


def _build_mmdet(
    get_channels: ChannelLookup, span: Sequence[float] = _MMDET_COCO_SPAN, version: str = "3"
) -> Ssd:
    if version.startswith(("0.", "1.")):
        raise ValueError(f"the SSD of MMDetection {version[:20]} has other priors than 2.0's")
    sides = {_MMDET_COCO_SPAN: _COCO_SIDES, _MMDET_VOC_SPAN: _VOC_SIDES}.get((span[0], span[1]))
    if sides is None:
        raise ValueError("basesize_ratio_range must be (0.15, 0.9) or (0.2, 0.9)")
    priors = Priors(_GRID, compute_ssd_sizes(sides, _RATIOS))
    return _build_ssd300(
        SsdDecoder(priors, background_last=True, clips_boxes=True), 80, get_channels
    )


def _select_mmdet_settings(network: Ssd) -> Settings:
    return {"span": _MMDET_VOC_SPAN if network.num_classes == len(VOC) else _MMDET_COCO_SPAN}


_DEFAULTS = InferenceDefaults(
    family="ssd",
    input=InputSpec(width=300, height=300, resize=Resize(mode="stretch")),
    normalization=create_caffe_normalization("rgb", (123, 117, 104)),
    nms=Nms(iou=0.45),
    top_k=4000,
    fixed_size=True,
    learning_rate=1e-4,
)


def _select_ssd_pytorch_defaults(network: Ssd, _: str) -> InferenceDefaults:
    if network.num_classes != _SSD_PYTORCH_COCO_CLASS_COUNT:
        return _DEFAULTS
    assumption = (
        "It may be from ssd.pytorch's COCO configuration, which trains only the first 80 of its "
        "200 classes. If so, --labels coco names those and leaves the rest out."
    )
    return replace(_DEFAULTS, has_leading_coco_classes=True, assumptions=(assumption,))


TORCHVISION_HEAD_RULES = [
    (r"^loc\.", "head.regression_head.module_list."),
    (r"^conf\.", "head.classification_head.module_list."),
]
_TORCHVISION_RULES = [
    *TORCHVISION_HEAD_RULES,
    (r"^backbone\.scale", "backbone.scale_weight"),
    *((rf"\.features\.{i}\.", f".extra.0.{i - _POOL4}.") for i in (24, 26, 28)),
    *((rf"\.features\.{i}\.", f".extra.0.7.{i - 30}.") for i in (31, 33)),
    *((rf"\.extras\.{i}\.", f".extra.{i // 2 + 1}.{i % 2 * 2}.") for i in range(8)),
]


def _build_mmdet_extra_rules(name: str) -> list[tuple[str, str]]:
    return [
        (rf"\bbackbone\.{name}\.{i}\.", f"neck.extra_layers.{i // 2}.{i % 2}.conv.")
        for i in range(8)
    ]


ARCHITECTURES = [
    Architecture(
        "ssd300",
        _build_ssd_pytorch,
        _DEFAULTS,
        [
            (r"^backbone\.features", "vgg"),
            (r"^backbone\.scale", "L2Norm.weight"),
            (r"^backbone\.", ""),
        ],
        marker_key="L2Norm.weight",
        default_settings={"prior_sizes": _COCO_SIDES},
        select_settings=lambda network: {"prior_sizes": _select_prior_sizes(network.num_classes)},
        select_defaults=_select_ssd_pytorch_defaults,
    ),
    Architecture(
        "mmdet_ssd300",
        _build_mmdet,
        replace(
            _DEFAULTS, normalization=create_caffe_normalization("rgb", (123.675, 116.28, 103.53))
        ),
        [
            *_build_mmdet_extra_rules("extras"),
            (r"^backbone\.scale", "neck.l2_norm.weight"),
            (r"^loc\.(\d)\.", r"bbox_head.reg_convs.\1.0."),
            (r"^conf\.(\d)\.", r"bbox_head.cls_convs.\1.0."),
        ],
        marker_key="neck.l2_norm.weight",
        legacy_rename_rules=[
            *_build_mmdet_extra_rules("extra"),
            (r"\bbackbone\.l2_norm\.", "neck.l2_norm."),
            (r"(_convs\.\d)\.(weight|bias)$", r"\1.0.\2"),
        ],
        settings={
            "span": "model.bbox_head.anchor_generator.basesize_ratio_range",
            "version": "mmdet_version",
        },
        default_settings={"span": _MMDET_COCO_SPAN},
        select_settings=_select_mmdet_settings,
        required_config={
            "model.bbox_head.anchor_generator.min_sizes": None,
            "model.bbox_head.anchor_generator.input_size": 300,
            "model.bbox_head.anchor_generator.strides": list(_GRID.strides),
            "model.bbox_head.anchor_generator.ratios": [list(ratios) for ratios in _RATIOS],
            "model.bbox_head.anchor_generator.scale_major": False,
            "model.bbox_head.bbox_coder.target_means": [0, 0, 0, 0],
            "model.bbox_head.bbox_coder.target_stds": [0.1, 0.1, 0.2, 0.2],
        },
    ),
    Architecture(
        "tv_ssd300",
        partial(_build_ssd300, _TORCHVISION_DECODER, 90),
        replace(_DEFAULTS, first_category_id=1, assumptions=(TORCHVISION_ANCHOR_ASSUMPTION,)),
        _TORCHVISION_RULES,
        marker_key="backbone.scale_weight",
    ),
]
