"""Stacked hourglass backbones with 256 channels: Hourglass-104 and CornerNet-Squeeze's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from peakbox_models.architecture import RenameRules
from peakbox_models.backbones.blocks import (
    RESIDUAL_RULES,
    Residual,
    build_conv_bn,
    build_indexed_rules,
)

WIDTH = 256

Block = Callable[[int, int, int], nn.Module]  # in_channels, out_channels, stride


class Fire(nn.Module):
    """A fire module: squeezes to half the channels, then expands with 1x1 and depthwise 3x3."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.first = build_conv_bn(in_channels, half, 1, relu=False)
        self.conv_1x1 = nn.Conv2d(half, half, 1, stride, bias=False)
        self.conv_3x3 = nn.Conv2d(half, half, 3, stride, 1, groups=half, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.has_skip = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.first(x)
        y: Tensor = self.bn2(torch.cat([self.conv_1x1(squeezed), self.conv_3x3(squeezed)], 1))
        return (y + x if self.has_skip else y).relu()


class Hourglass(nn.Module):
    def __init__(
        self, widths: Sequence[int], block: Block, build_upsampler: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.up1 = nn.Sequential(block(outer, outer, 1), block(outer, outer, 1))
        self.low1 = nn.Sequential(block(outer, inner, 2), block(inner, inner, 1))
        self.low2 = (
            Hourglass(widths[1:], block, build_upsampler)
            if len(widths) > 2
            else nn.Sequential(*(block(inner, inner, 1) for _ in range(4)))
        )
        self.low3 = nn.Sequential(block(inner, inner, 1), block(inner, outer, 1))
        self.up2 = build_upsampler(outer)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.up1(x) + self.up2(self.low3(self.low2(self.low1(x))))
        return result


class StackedHourglass(nn.Module):
    def __init__(self, stem_blocks: int, hourglass: Callable[[], Hourglass]) -> None:
        super().__init__()
        blocks = [Residual(WIDTH if i else 128, WIDTH, 2) for i in range(stem_blocks)]
        self.stem = nn.Sequential(build_conv_bn(3, 128, 7, 2), *blocks)
        self.stacks = nn.ModuleList([hourglass(), hourglass()])
        self.ends = nn.ModuleList([build_conv_bn(WIDTH, WIDTH, 3), build_conv_bn(WIDTH, WIDTH, 3)])
        self.from_input = build_conv_bn(WIDTH, WIDTH, 1, relu=False)
        self.from_output = build_conv_bn(WIDTH, WIDTH, 1, relu=False)
        self.between = Residual(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_stacks(x)[-1]

    def forward_stacks(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(x)
        first = self.ends[0](self.stacks[0](x))
        x = self.between((self.from_input(x) + self.from_output(first)).relu())
        return first, self.ends[1](self.stacks[1](x))


def build_hourglass_104() -> StackedHourglass:
    def build_upsampler(_: int) -> nn.Module:
        return nn.Upsample(scale_factor=2)

    return StackedHourglass(
        1, lambda: Hourglass((256, 256, 384, 384, 384, 512), Residual, build_upsampler)
    )


def build_squeeze_hourglass() -> StackedHourglass:
    def build_upsampler(width: int) -> nn.Module:
        return nn.ConvTranspose2d(width, width, 4, 2, 1)

    return StackedHourglass(2, lambda: Hourglass((256, 256, 384, 384, 512), Fire, build_upsampler))


def build_hourglass_rules(prefix: str, stacks: str) -> list[tuple[str, str]]:
    return [
        *RESIDUAL_RULES,
        *build_indexed_rules("skip|from_input|from_output"),
        (r"^backbone\.stem\.", f"{prefix}pre."),
        (r"^backbone\.stacks\.", f"{prefix}{stacks}."),
        (r"^backbone\.ends\.", f"{prefix}cnvs."),
        (r"^backbone\.from_input\.", f"{prefix}inters_.0."),
        (r"^backbone\.from_output\.", f"{prefix}cnvs_.0."),
        (r"^backbone\.between\.", f"{prefix}inters.0."),
    ]


# Checkpoints have one head per stack. Inference uses the second.
STACKED_HEAD_RULES = [(r"\.hidden\.", ".1.0.conv."), (r"\.out\.", ".1.1.")]


def add_first_stack_rules(rules: RenameRules) -> RenameRules:
    """Extend `rules` so that the heads under `early` map to stack index 0."""
    # Move `early` to the end of the key, where `rules` ignore it, then use it to set the index.
    move_to_end = (r"^early\.(.*)", r"\1 early")
    renumber = (r"\.1\.(.*) early$", r".0.\1")
    return [move_to_end, *rules, renumber]
