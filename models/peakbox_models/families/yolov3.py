"""MMDetection's YOLOv3, with the layers and box encoding of Darknet's yolov3.cfg."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import DENSE_TOP_K, Architecture, ChannelLookup, InferenceDefaults
from peakbox_models.backbones.blocks import build_conv_bn
from peakbox_models.decoding.peaks import select_top_pairs
from peakbox_models.decoding.priors import AnchorSizes
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.families.darknet.yolo import Yolo
from peakbox_models.heads import HeadOutput
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer

ANCHORS = [
    [(116, 90), (156, 198), (373, 326)],
    [(30, 61), (62, 45), (59, 119)],
    [(10, 13), (16, 30), (33, 23)],
]
MIN_OBJECTNESS, MIN_PROBABILITY = 0.005, 0.05
_HEAD_NAMES = ("pred5", "pred4", "pred3")


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Module:
    return build_conv_bn(in_channels, out_channels, kernel_size, stride, relu=False).append(
        nn.LeakyReLU(0.1)
    )


def _build_detection_block(in_channels: int, width: int) -> nn.Module:
    """Alternate 1x1 convolutions to `width` channels with 3x3 convolutions to twice that."""
    layers = OrderedDict(conv1=_build_conv(in_channels, width, 1))
    for i in range(2, 6):
        layers[f"conv{i}"] = (
            _build_conv(2 * width, width, 1) if i % 2 else _build_conv(width, 2 * width, 3)
        )
    return nn.Sequential(layers)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (
            _build_conv(width, width // 2, 1),
            _build_conv(width // 2, width, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv2(self.conv1(x)) + x
        return result


def _build_stage(in_channels: int, block_count: int) -> nn.Module:
    residuals = {f"res{i}": Residual(2 * in_channels) for i in range(block_count)}
    return nn.Sequential(
        OrderedDict(conv=_build_conv(in_channels, 2 * in_channels, 3, 2), **residuals)
    )


class YoloV3(Yolo):
    def __init__(self, get_channels: ChannelLookup, anchors: AnchorSizes = ANCHORS) -> None:
        super().__init__()
        if len(anchors) != len(_HEAD_NAMES):
            raise ValueError("base_sizes must have three levels")
        self.num_classes = max(1, get_channels("pred.0.weight", 255) // len(anchors[0]) - 5)
        self.decoders = {
            name: AnchorHead.from_anchors(sizes, self.num_classes)
            for name, sizes in zip(_HEAD_NAMES, anchors, strict=True)
        }
        self.stem = _build_conv(3, 32, 3)
        self.stages = nn.ModuleList(
            _build_stage(in_channels, block_count)
            for in_channels, block_count in ((32, 1), (64, 2), (128, 8), (256, 8), (512, 4))
        )
        widths = (512, 256, 128)
        self.narrow = nn.ModuleList(_build_conv(width, width // 2, 1) for width in widths[:2])
        self.detect = nn.ModuleList(
            _build_detection_block(in_channels, width)
            for in_channels, width in zip((1024, 768, 384), widths, strict=True)
        )
        self.bridge = nn.ModuleList(_build_conv(width, 2 * width, 3) for width in widths)
        self.pred = nn.ModuleList(
            nn.Conv2d(2 * width, len(sizes) * (self.num_classes + 5), 1)
            for width, sizes in zip(widths, anchors, strict=True)
        )

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        stages = [self.stem(x)]
        for stage in self.stages:
            stages.append(stage(stages[-1]))
        maps, x = {}, stages[-1]
        for level, name in enumerate(_HEAD_NAMES):
            if level:
                upsampled = F.interpolate(self.narrow[level - 1](x), scale_factor=2)
                x = torch.cat([upsampled, stages[-1 - level]], 1)
            x = self.detect[level](x)
            maps[name] = HeadOutput(self.pred[level](self.bridge[level](x)))
        return maps

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        decoders = list(self.anchor_heads.values())
        return decode_heads([maps[name].compute_dense() for name in _HEAD_NAMES], decoders, context)

    def get_class_layers(self) -> list[ClassLayer]:
        return self.build_class_layers(self.pred)


def decode_heads(
    heads: Sequence[Tensor], decoders: Sequence[AnchorHead], context: DecodeContext
) -> Candidates:
    """Decode with MMDetection's separate thresholds for class probability and objectness."""
    levels = [
        decoder.decode_components(raw, context.width, context.height)
        for raw, decoder in zip(heads, decoders, strict=True)
    ]
    boxes = torch.cat([level[0] for level in levels], 1)
    objectness = torch.cat([level[1] for level in levels], 2)
    probabilities = torch.cat([level[2] for level in levels], 2)
    passes_thresholds = (probabilities > MIN_PROBABILITY) & (objectness >= MIN_OBJECTNESS)
    return select_top_pairs(
        boxes, torch.where(passes_thresholds, probabilities * objectness, 0), context.top_k
    )


ARCHITECTURES = [
    Architecture(
        "mmdet_yolov3_d53",
        YoloV3,
        InferenceDefaults(
            family="yolo",
            input=InputSpec(
                width=608, height=608, resize=Resize(mode="short-side", anchor="top-left", step=32)
            ),
            normalization=Normalization(),
            nms=Nms(iou=0.45),
            top_k=DENSE_TOP_K,
        ),
        [
            (r"^stem\.", "backbone.conv1."),
            *((rf"^stages\.{i}\.", f"backbone.conv_res_block{i + 1}.") for i in range(5)),
            *((rf"^narrow\.{i}\.", f"neck.conv{i + 1}.") for i in range(2)),
            *((rf"^detect\.{i}\.", f"neck.detect{i + 1}.") for i in range(3)),
            (r"^(bridge|pred)\.", r"bbox_head.convs_\1."),
        ],
        marker_key="bbox_head.convs_pred.0.weight",
        settings={"anchors": "model.bbox_head.anchor_generator.base_sizes"},
        default_settings={"anchors": ANCHORS},
        required_config={
            "model.backbone.act_cfg.type": "LeakyReLU",
            "model.backbone.act_cfg.negative_slope": 0.1,
            "model.neck.act_cfg.type": "LeakyReLU",
            "model.neck.act_cfg.negative_slope": 0.1,
            "model.bbox_head.act_cfg.type": "LeakyReLU",
            "model.bbox_head.act_cfg.negative_slope": 0.1,
            "model.bbox_head.anchor_generator.strides": [32, 16, 8],
        },
    )
]
