"""Small architectures of five families, light enough to train on a CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from peakbox.card import InputSpec, Nms, Resize
from peakbox_models.architecture import (
    DENSE_TOP_K,
    IMAGENET,
    PEAK_TOP_K,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
)
from peakbox_models.backbones.blocks import build_conv_bn
from peakbox_models.backbones.timm_pyramid import WIDTH, Stride4Pyramid, TimmPyramid
from peakbox_models.decoding.priors import AnchorSizes, Grid, Priors
from peakbox_models.families import centernet, cornernet, fcos
from peakbox_models.families.centernet import CenterNet
from peakbox_models.families.cornernet import CornerNet
from peakbox_models.families.cornernet.pairing import score_matched_pairs
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.families.darknet.yolo import Yolo
from peakbox_models.families.ssd.network import Ssd, SsdDecoder, infer_class_count
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.kmeans import fit_level_anchors
from peakbox_models.network import HeadOutputs, Network
from peakbox_models.trainable import PRIOR_LOGIT, ClassLayer

BACKBONE = "resnet18.a1_in1k"
STRIDES = (8, 16, 32)
# Training replaces these with anchors fitted to the dataset.
ANCHORS = [[(4 * s, 4 * s), (6 * s, 3 * s), (3 * s, 6 * s)] for s in STRIDES]


def _build_centernet(get_channels: ChannelLookup, backbone: str = BACKBONE) -> CenterNet:
    return CenterNet(partial(Stride4Pyramid, backbone), WIDTH, get_channels)


def _build_cornernet(get_channels: ChannelLookup, backbone: str = BACKBONE) -> CornerNet:
    return CornerNet(
        partial(Stride4Pyramid, backbone),
        get_channels,
        kernel_size=1,
        corner_count=100,
        width=WIDTH,
        score_pairs=score_matched_pairs,
    )


def _build_fcos(get_channels: ChannelLookup, backbone: str = BACKBONE) -> fcos.Fcos:
    decoder = replace(fcos.DECODER, grid=Grid(STRIDES), min_probability=0.01, inset=0)
    variant = fcos.Variant(decoder, in_strides=True, centerness_on_box=True, depth=2)
    return fcos.Fcos(TimmPyramid(backbone, STRIDES[0]), get_channels("cls.weight", 80), variant)


def _build_head(_: int, in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(build_conv_bn(in_channels, WIDTH, 3), nn.Conv2d(WIDTH, out_channels, 1))


class SmallSsd(Ssd):
    def __init__(
        self, get_channels: ChannelLookup, backbone: str = BACKBONE, anchors: AnchorSizes = ANCHORS
    ) -> None:
        decoder = SsdDecoder(Priors(Grid(STRIDES), anchors), clips_boxes=True)
        class_count = infer_class_count(get_channels, "1.weight", decoder, 80)
        widths = [WIDTH] * len(STRIDES)
        super().__init__(
            TimmPyramid(backbone, STRIDES[0]), widths, _build_head, class_count, decoder
        )

    def fit_settings(self, class_count: int, box_sizes: Tensor) -> dict[str, Any]:
        return {"anchors": fit_level_anchors(box_sizes, self.decoder.priors.sizes)}


class SmallYolo(Yolo):
    def __init__(
        self, get_channels: ChannelLookup, backbone: str = BACKBONE, anchors: AnchorSizes = ANCHORS
    ) -> None:
        super().__init__()
        self.num_classes = max(1, get_channels("pred.0.1.weight", 255) // len(anchors[0]) - 5)
        self.backbone = TimmPyramid(backbone, STRIDES[0])
        self.pred = nn.ModuleList()
        self.decoders = {}
        for level, sizes in enumerate(anchors):
            head = _build_head(level, WIDTH, len(sizes) * (self.num_classes + 5))
            head.get_parameter("1.bias").data.view(len(sizes), -1)[:, 4] = PRIOR_LOGIT
            self.pred.append(head)
            self.decoders[f"pred{level}"] = AnchorHead.from_anchors(sizes, self.num_classes)

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        levels = zip(self.decoders, self.pred, self.backbone(x), strict=True)
        return {name: HeadOutput(head(features)) for name, head, features in levels}

    def get_class_layers(self) -> list[ClassLayer]:
        return self.build_class_layers(self.pred)


def _define_architecture(
    family: str,
    build: Callable[..., Network],
    nms: Nms,
    top_k: int,
    multi_scale_nms: Nms | None = None,
) -> Architecture:
    spec = InputSpec(width=320, height=320, resize=Resize(mode="fit"))
    defaults = InferenceDefaults(
        family, spec, IMAGENET, nms, top_k, multi_scale_nms=multi_scale_nms, learning_rate=2e-3
    )
    return Architecture(
        f"{family}_small", build, defaults, rename_rules=[], marker_key="", is_peakbox_only=True
    )


ARCHITECTURES = [
    _define_architecture(
        "centernet", _build_centernet, Nms(iou=0.5), PEAK_TOP_K, centernet.MULTI_SCALE_NMS
    ),
    _define_architecture(
        "cornernet",
        _build_cornernet,
        Nms(kind="gaussian", iou=0),
        PEAK_TOP_K,
        cornernet.DEFAULTS.multi_scale_nms,
    ),
    _define_architecture("fcos", _build_fcos, Nms(iou=0.6), DENSE_TOP_K),
    _define_architecture("ssd", SmallSsd, Nms(iou=0.45), DENSE_TOP_K),
    _define_architecture("yolo", SmallYolo, Nms(iou=0.45), DENSE_TOP_K),
]
