"""UltraFace: a 1 MB SSD for faces, in slim and receptive field block (RFB) variants."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import DENSE_TOP_K, Architecture, ChannelLookup, InferenceDefaults
from peakbox_models.backbones.blocks import append_batch_norm, build_conv_bn
from peakbox_models.decoding.priors import Grid, Priors
from peakbox_models.families.ssd.network import Ssd, SsdDecoder, infer_class_count

_BLOCK_WIDTHS = (16, 32, 32, 32, 64, 64, 64, 64, 128, 128, 128, 256, 256)
_STRIDED_BLOCKS, _OUTPUT_BLOCKS, _RFB_BLOCK = (2, 4, 8, 11), (7, 10, 12), 7
# The official `min_boxes`, flattened.
_PRIOR_SIZES = (10, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def _build_decoder(prior_sizes: Sequence[float]) -> SsdDecoder:
    squares = [(side, side) for side in prior_sizes]
    levels = [squares[:3], squares[3:5], squares[5:7], squares[7:]]
    return SsdDecoder(Priors(Grid((8, 16, 32, 64), step="exact"), levels, clamp="both"))


DECODER = _build_decoder(_PRIOR_SIZES)


def _build_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    depthwise = append_batch_norm(
        nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels, bias=False)
    )
    return nn.Sequential(*depthwise, *build_conv_bn(in_channels, out_channels, 1))


def _build_separable_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    depthwise = nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels)
    return nn.Sequential(depthwise, nn.ReLU(), nn.Conv2d(in_channels, out_channels, 1))


class ReceptiveFieldBlock(nn.Module):
    """Three branches with different dilations, plus a shortcut."""

    def __init__(self) -> None:
        super().__init__()

        def build_branch(widths: tuple[int, ...], dilation: int) -> nn.Module:
            return nn.Sequential(
                build_conv_bn(64, widths[0], 1, relu=False),
                *(
                    build_conv_bn(in_channels, out_channels, 3)
                    for in_channels, out_channels in pairwise(widths)
                ),
                append_batch_norm(
                    nn.Conv2d(16, 16, 3, 1, dilation, dilation, bias=False), relu=False
                ),
            )

        self.branches = nn.ModuleList(
            [build_branch((8, 16), 2), build_branch((8, 16), 3), build_branch((8, 12, 16), 5)]
        )
        self.merge = build_conv_bn(48, 64, 1, relu=False)
        self.shortcut = build_conv_bn(64, 64, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([branch(x) for branch in self.branches], 1))
        return torch.relu(merged + self.shortcut(x))


class Backbone(nn.Module):
    def __init__(self, rfb: bool) -> None:
        super().__init__()
        self.base_net = nn.ModuleList([nn.Sequential(*build_conv_bn(3, 16, 3, 2))])
        for index, (in_channels, out_channels) in enumerate(pairwise(_BLOCK_WIDTHS), 1):
            stride = 2 if index in _STRIDED_BLOCKS else 1
            block = (
                ReceptiveFieldBlock()
                if rfb and index == _RFB_BLOCK
                else _build_block(in_channels, out_channels, stride)
            )
            self.base_net.append(block)
        self.extra = nn.Sequential(
            nn.Conv2d(256, 64, 1), nn.ReLU(), _build_separable_conv(64, 256, 2), nn.ReLU()
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for index, block in enumerate(self.base_net):
            x = block(x)
            if index in _OUTPUT_BLOCKS:
                maps.append(x)
        return [*maps, self.extra(x)]


def _build_ultraface(
    rfb: bool, get_channels: ChannelLookup, prior_sizes: Sequence[float] = _PRIOR_SIZES
) -> Ssd:
    def build_head(level: int, in_channels: int, out_channels: int) -> nn.Module:
        return (
            _build_separable_conv(in_channels, out_channels)
            if level < 3
            else nn.Conv2d(in_channels, out_channels, 3, padding=1)
        )

    decoder = _build_decoder(prior_sizes)
    class_count = infer_class_count(get_channels, "2.weight", decoder, 1)
    return Ssd(Backbone(rfb), (64, 128, 256, 256), build_head, class_count, decoder)


_DEFAULTS = InferenceDefaults(
    family="ssd",
    input=InputSpec(width=320, height=240, resize=Resize(mode="stretch")),
    normalization=Normalization(mean=(127 / 255,) * 3, std=(128 / 255,) * 3),
    nms=Nms(iou=0.3),
    top_k=DENSE_TOP_K,
    size_multiple=8,
    learning_rate=1e-3,
)


def _select_defaults(_: Ssd, checkpoint_name: str) -> InferenceDefaults:
    """Select the input size by name, since the 640 variants have the same tensor shapes."""
    if re.search(r"(rfb|slim)-640", checkpoint_name):
        return replace(_DEFAULTS, input=_DEFAULTS.input.to_static(640, 480))
    return _DEFAULTS


_RULES = [
    (r"^backbone\.extra\.", "extras.0."),
    (r"^backbone\.", ""),
    (r"\.branches\.", ".branch"),
    (r"\.merge\.", ".ConvLinear."),
    (r"^loc\.", "regression_headers."),
    (r"^conf\.", "classification_headers."),
]

ARCHITECTURES = [
    Architecture(
        name,
        partial(_build_ultraface, rfb),
        _DEFAULTS,
        _RULES,
        marker_key="regression_headers.3.weight",
        default_settings={"prior_sizes": _PRIOR_SIZES},
        select_defaults=_select_defaults,
    )
    for name, rfb in (("ultraface_slim", False), ("ultraface_rfb", True))
]
