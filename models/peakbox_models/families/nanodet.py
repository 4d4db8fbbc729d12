"""NanoDet: a lightweight FCOS that predicts each distance as a distribution over bins."""

import re
from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import shufflenet_v2_x1_0

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import (
    DENSE_TOP_K,
    IMAGENET,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
)
from peakbox_models.decoding.points import PointDecoder
from peakbox_models.decoding.priors import Grid
from peakbox_models.heads import HeadOutput, get_last_conv
from peakbox_models.losses.point_loss import PointLoss
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable

STRIDES = (8, 16, 32)
BIN_COUNT = 8
WIDTH = 96


class ShuffleNet(nn.Module):
    """torchvision's ShuffleNetV2 1.0x, with leaky activations."""

    widths = (116, 232, 464)

    def __init__(self) -> None:
        super().__init__()
        model = shufflenet_v2_x1_0()
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.ReLU):
                model.set_submodule(name, nn.LeakyReLU(0.1))
        self.conv1, self.maxpool = model.conv1, model.maxpool
        self.stage2, self.stage3, self.stage4 = model.stage2, model.stage3, model.stage4

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.stage2(self.maxpool(self.conv1(x)))
        c4 = self.stage3(c3)
        return [c3, c4, self.stage4(c4)]


def _build_separable_conv() -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            depthwise=nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH, bias=False),
            dwnorm=nn.BatchNorm2d(WIDTH),
            dwact=nn.LeakyReLU(0.1),
            pointwise=nn.Conv2d(WIDTH, WIDTH, 1, bias=False),
            pwnorm=nn.BatchNorm2d(WIDTH),
            pwact=nn.LeakyReLU(0.1),
        )
    )


class NanoDet(Trainable):
    """With `first_release`, points are shifted half a pixel up and left of the cell centers."""

    def __init__(self, get_channels: ChannelLookup, first_release: bool = True) -> None:
        super().__init__()
        self.decoder = PointDecoder(Grid(STRIDES, shift=-0.5 if first_release else 0), inset=None)
        self.num_classes = max(1, get_channels("out.0.weight", 80 + 4 * BIN_COUNT) - 4 * BIN_COUNT)
        self.backbone = ShuffleNet()
        self.lateral = nn.ModuleList(nn.Conv2d(width, WIDTH, 1) for width in ShuffleNet.widths)
        self.towers = nn.ModuleList(
            nn.Sequential(_build_separable_conv(), _build_separable_conv()) for _ in STRIDES
        )
        self.out = nn.ModuleList(
            nn.Conv2d(WIDTH, self.num_classes + 4 * BIN_COUNT, 1) for _ in STRIDES
        )

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        levels = [conv(stage) for conv, stage in zip(self.lateral, self.backbone(x), strict=True)]
        for i in (1, 0):
            levels[i] = levels[i] + F.interpolate(levels[i + 1], scale_factor=2, mode="bilinear")
        for i in (1, 2):  # equals bilinear downsampling by 2
            levels[i] = levels[i] + F.avg_pool2d(levels[i - 1], 2)
        maps = {}
        for i, stride in enumerate(STRIDES):
            output = self.out[i](self.towers[i](levels[i]))
            cls, bins = output.split([self.num_classes, 4 * BIN_COUNT], 1)
            probabilities = bins.unflatten(1, (4, BIN_COUNT)).softmax(2)  # over each side's bins
            bin_distances = torch.arange(BIN_COUNT, device=x.device).view(BIN_COUNT, 1, 1) * float(
                stride
            )
            maps[f"cls{i + 3}"] = HeadOutput(cls)
            maps[f"box{i + 3}"] = HeadOutput((probabilities * bin_distances).sum(2))
        return maps

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return self.decoder(maps, context)

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        return PointLoss(self.decoder.grid)(
            self.compute_heads(x), DecodeContext.from_batch(x), ground_truth
        )

    def get_class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(get_last_conv(conv)) for conv in self.out]


_DEFAULTS = InferenceDefaults(
    family="fcos",
    input=InputSpec(width=320, height=320, resize=Resize(mode="fit", filter="warp")),
    normalization=Normalization(channels="bgr", mean=IMAGENET.mean[::-1], std=IMAGENET.std[::-1]),
    nms=Nms(iou=0.6),
    top_k=DENSE_TOP_K,
    learning_rate=1e-3,
)


def _select_defaults(_: NanoDet, checkpoint_name: str) -> InferenceDefaults:
    """Select the input size by name, since `nanodet_m_416` has the same tensor shapes."""
    if re.search(r"nanodet[-_]m[-_]416", checkpoint_name):
        return replace(_DEFAULTS, input=_DEFAULTS.input.to_static(416, 416))
    return _DEFAULTS


ARCHITECTURES = [
    Architecture(
        "nanodet_m",
        NanoDet,
        _DEFAULTS,
        [
            (r"^lateral\.(\d)\.", r"fpn.lateral_convs.\1.conv."),
            (r"^towers\.", "head.cls_convs."),
            (r"^out\.", "head.gfl_cls."),
        ],
        marker_key="head.gfl_cls.0.weight",
        unused_key_pattern=r"head\.(gfl_reg|distribution_project)\.",
        default_settings={"first_release": True},
        select_defaults=_select_defaults,
    )
]
