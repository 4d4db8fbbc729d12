"""A feature pyramid network (FPN) over a ResNet: five maps at strides 8 to 128."""

from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

from peakbox_models.backbones.resnet import ResNet


class FeaturePyramid(nn.Module):
    """An FPN. Toolkits differ in the input of P6, and in whether a ReLU precedes P7."""

    def __init__(
        self, trunk: ResNet, width: int = 256, p6_reads_trunk: bool = False, relu: bool = True
    ) -> None:
        super().__init__()
        self.width, self.p6_reads_trunk, self.relu = width, p6_reads_trunk, relu
        self.trunk = trunk
        self.lateral = nn.ModuleList(
            nn.Conv2d(in_channels, width, 1) for in_channels in trunk.widths
        )
        self.output = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in trunk.widths)
        self.p6 = nn.Conv2d(trunk.widths[-1] if p6_reads_trunk else width, width, 3, 2, 1)
        self.p7 = nn.Conv2d(width, width, 3, 2, 1)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the trunk's BatchNorm frozen.

        Every toolkit freezes it, and some checkpoints have no valid running statistics.
        """
        super().train(mode)
        self.trunk.eval()
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        stages = self.trunk(x)
        merged = [conv(stage) for conv, stage in zip(self.lateral, stages, strict=True)]
        for level in (1, 0):
            merged[level] = merged[level] + F.interpolate(merged[level + 1], scale_factor=2)
        levels = [conv(features) for conv, features in zip(self.output, merged, strict=True)]
        p6 = self.p6(stages[-1] if self.p6_reads_trunk else levels[-1])
        return [*levels, p6, self.p7(p6.relu() if self.relu else p6)]


TORCHVISION_FPN_RULES = [
    (r"^backbone\.trunk\.", "backbone.body."),
    (r"^backbone\.lateral\.(\d)\.", r"backbone.fpn.inner_blocks.\1.0."),
    (r"^backbone\.output\.(\d)\.", r"backbone.fpn.layer_blocks.\1.0."),
    (r"^backbone\.(p[67])\.", r"backbone.fpn.extra_blocks.\1."),
]
TORCHVISION_FPN_LEGACY_RULES = [(r"(_blocks\.\d)\.(weight|bias)$", r"\1.0.\2")]

MMDET_FPN_RULES = [
    (r"^backbone\.p6\.", "backbone.output.3."),
    (r"^backbone\.p7\.", "backbone.output.4."),
    (r"^backbone\.lateral\.(\d)\.", r"neck.lateral_convs.\1.conv."),
    (r"^backbone\.output\.(\d)\.", r"neck.fpn_convs.\1.conv."),
    (r"^backbone\.trunk\.", "backbone."),
]

# maskrcnn-benchmark, the base of the official FCOS code.
MASKRCNN_FPN_RULES = [
    (r"^backbone\.trunk\.(conv1|bn1)\.", r"backbone.body.stem.\1."),
    (r"^backbone\.trunk\.", "backbone.body."),
    *((rf"^backbone\.lateral\.{i}\.", f"backbone.fpn.fpn_inner{i + 2}.") for i in range(3)),
    *((rf"^backbone\.output\.{i}\.", f"backbone.fpn.fpn_layer{i + 2}.") for i in range(3)),
    (r"^backbone\.(p[67])\.", r"backbone.fpn.top_blocks.\1."),
]
