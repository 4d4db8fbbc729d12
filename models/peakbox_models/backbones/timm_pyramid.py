"""A narrow feature pyramid over any convolutional timm model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox_models.backbones.blocks import build_conv_bn

WIDTH = 64
_STRIDES = (4, 8, 16, 32)


class TimmPyramid(nn.Module):
    """Returns a map at each stride from `min_stride` to 32. The trunk is randomly initialized."""

    width = WIDTH

    def __init__(self, name: str, min_stride: int) -> None:
        super().__init__()
        import timm  # imported lazily, since it takes a second

        # With a prefix such as `hf-hub:`, a name in a checkpoint could start a download.
        if ":" in name or not timm.is_model(name):
            raise ValueError(f"timm has no model {name[:80]}")
        try:
            # Some models have constants that no checkpoint restores.
            with torch.device("cpu"):
                trunk: Any = timm.create_model(name.partition(".")[0], features_only=True)
        except RuntimeError as error:
            raise ValueError(f"{name} does not support features_only") from error
        stages = {stride: i for i, stride in enumerate(trunk.feature_info.reduction())}
        strides = [stride for stride in _STRIDES if stride >= min_stride]
        if not stages.keys() >= set(strides) or trunk.pretrained_cfg.get("fixed_input_size"):
            raise ValueError(f"{name} needs feature maps at strides {strides} for any input size")
        self.trunk: nn.Module = trunk
        self.stages = [stages[stride] for stride in strides]
        widths = trunk.feature_info.channels()
        self.lateral = nn.ModuleList(build_conv_bn(widths[i], WIDTH, 1) for i in self.stages)
        self.output = nn.ModuleList(build_conv_bn(WIDTH, WIDTH, 3) for _ in strides)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.trunk(x)
        levels: list[Tensor] = []
        for level in reversed(range(len(self.stages))):
            merged = self.lateral[level](features[self.stages[level]])
            if levels:
                merged = merged + F.interpolate(levels[0], scale_factor=2)
            levels.insert(0, self.output[level](merged))
        return levels


class Stride4Pyramid(TimmPyramid):
    """Returns only the stride-4 map, into which all coarser levels are merged."""

    def __init__(self, name: str) -> None:
        super().__init__(name, min_stride=4)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]
