"""DLA-34 with CenterNet's deformable neck: 64 channels at stride 4."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox_models.backbones.blocks import (
    RESIDUAL_RULES,
    Residual,
    append_batch_norm,
    build_conv_bn,
    build_indexed_rules,
)
from peakbox_models.ops import DeformConv


class Tree(nn.Module):
    """Two residual blocks, and a root that concatenates their outputs and `extra_channels` more."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, extra_channels: int = 0
    ) -> None:
        super().__init__()
        skip = None
        if stride > 1:
            project = build_conv_bn(in_channels, out_channels, 1, relu=False)
            skip = nn.Sequential(OrderedDict(pool=nn.MaxPool2d(stride), project=project))
        self.tree1 = Residual(in_channels, out_channels, stride, skip)
        self.tree2 = Residual(out_channels, out_channels)
        self.root = build_conv_bn(2 * out_channels + extra_channels, out_channels, 1)

    def forward(self, x: Tensor, *extras: Tensor) -> Tensor:
        first = self.tree1(x)
        result: Tensor = self.root(torch.cat([self.tree2(first), first, *extras], 1))
        return result


class DeepTree(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.tree1 = Tree(in_channels, out_channels, 2)
        self.tree2 = Tree(out_channels, out_channels, 1, extra_channels=in_channels + out_channels)

    def forward(self, x: Tensor) -> Tensor:
        first = self.tree1(x)
        result: Tensor = self.tree2(first, F.max_pool2d(x, 2), first)
        return result


class Merge(nn.Module):
    """Projects and upsamples a deep feature map, then adds it to a shallow one."""

    def __init__(self, in_channels: int, out_channels: int, factor: int = 2) -> None:
        super().__init__()
        self.proj = append_batch_norm(DeformConv(in_channels, out_channels))
        self.up = nn.ConvTranspose2d(
            out_channels,
            out_channels,
            2 * factor,
            factor,
            factor // 2,
            groups=out_channels,
            bias=False,
        )
        self.node = append_batch_norm(DeformConv(out_channels, out_channels))

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        result: Tensor = self.node(self.up(self.proj(deep)) + shallow)
        return result


def _build_merge_dict(*merges: Merge) -> nn.ModuleDict:
    return nn.ModuleDict({str(step): merge for step, merge in enumerate(merges, 1)})


class Dla34(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base_layer = build_conv_bn(3, 16, 7)
        self.level0 = build_conv_bn(16, 16, 3)
        self.level1 = build_conv_bn(16, 32, 3, 2)
        self.level2 = Tree(32, 64, 2)
        self.level3 = DeepTree(64, 128)
        self.level4 = DeepTree(128, 256)
        self.level5 = Tree(256, 512, 2, extra_channels=256)
        self.ida_0 = _build_merge_dict(Merge(512, 256))
        self.ida_1 = _build_merge_dict(Merge(256, 128), Merge(256, 128))
        self.ida_2 = _build_merge_dict(Merge(128, 64), Merge(128, 64), Merge(128, 64))
        self.ida_up = _build_merge_dict(Merge(128, 64), Merge(256, 64, factor=4))

    def forward(self, x: Tensor) -> Tensor:
        c2 = self.level2(self.level1(self.level0(self.base_layer(x))))
        c3 = self.level3(c2)
        c4 = self.level4(c3)
        c5 = self.level5(c4, F.max_pool2d(c4, 2))
        # Each line aggregates into the next shallower map: strides 16, 8 and 4.
        (c5_at_16,) = _aggregate_maps(self.ida_0, c4, [c5])
        c4_at_8, c5_at_8 = _aggregate_maps(self.ida_1, c3, [c4, c5_at_16])
        *_, c5_at_4 = _aggregate_maps(self.ida_2, c2, [c3, c4_at_8, c5_at_8])
        return _aggregate_maps(self.ida_up, c5_at_4, [c5_at_8, c5_at_16])[-1]


def _aggregate_maps(merges: nn.ModuleDict, shallow: Tensor, deeper: list[Tensor]) -> list[Tensor]:
    """Merge each map in `deeper` into the previous result, starting with `shallow`."""
    results = [shallow]
    for merge, deep in zip(merges.values(), deeper, strict=True):
        results.append(merge(deep, results[-1]))
    return results[1:]


DLA_RULES = [
    *RESIDUAL_RULES,
    (r"\.tree1\.skip\.project\.", ".project."),
    *build_indexed_rules("project|base_layer|level0|level1"),
    (r"^backbone\.(base_layer|level)", r"base.\1"),
    (r"\.(proj|node)\.bn\.", r".\1.actf.0."),
    (r"\.(\d)\.(proj|up|node)\.", r".\2_\1."),
    (r"^backbone\.(ida_\d)", r"dla_up.\1"),
    (r"^backbone\.", ""),
]
DLA_UNUSED_KEYS = r"base\.(fc|level[34]\.project)\."
