"""torchvision's ResNets as trunks, and CenterNet's neck, which upsamples to stride 4."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torchvision.models import get_model

from peakbox_models.architecture import ChannelLookup
from peakbox_models.backbones.blocks import append_batch_norm

DEPTHS = (18, 34, 50, 101, 152)
NO_EPSILON = 1e-20  # for frozen BatchNorm layers that have no epsilon
_STAGE = "backbone.trunk.layer3"


class ResNet(nn.Module):
    """Returns maps at strides 8, 16 and 32. With `caffe`, the 1x1 convolution has the stride."""

    def __init__(self, depth: int, caffe: bool = False, epsilon: float = 1e-5) -> None:
        super().__init__()
        model = get_model(f"resnet{depth}", norm_layer=partial(nn.BatchNorm2d, eps=epsilon))
        self.depth = depth
        self.widths = [model.fc.in_features // divisor for divisor in (4, 2, 1)]
        self.conv1, self.bn1, self.maxpool = model.conv1, model.bn1, model.maxpool
        self.layer1, self.layer2 = model.layer1, model.layer2
        self.layer3, self.layer4 = model.layer3, model.layer4
        if caffe and depth >= 50:
            for block in (self.layer2[0], self.layer3[0], self.layer4[0]):
                block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.layer2(self.layer1(self.maxpool(self.bn1(self.conv1(x)).relu())))
        c4 = self.layer3(c3)
        return [c3, c4, self.layer4(c4)]


def infer_depth(get_channels: ChannelLookup, default: int) -> int:
    """Infer the depth of `backbone.trunk` from the block count of its third stage."""
    matching_depths = (
        depth
        for depth in DEPTHS[::-1]
        if any(get_channels(key, 0) for key in get_depth_marker(depth))
    )
    return next(matching_depths, default)


def get_depth_marker(depth: int) -> dict[str, int]:
    """Return the key and channel count by which `infer_depth` recognizes `depth`."""
    last_blocks = {152: "35.conv3", 101: "22.conv3", 50: "5.conv3", 34: "5.conv2", 18: "1.conv2"}
    return {f"{_STAGE}.{last_blocks[depth]}.weight": 1024 if depth >= 50 else 256}


class UpsampledResNet(nn.Module):
    """Each upsampling step is an optional `build_conv` layer and a transposed convolution."""

    def __init__(
        self, depth: int, widths: Sequence[int], build_conv: Callable[[int, int], nn.Conv2d] | None
    ) -> None:
        super().__init__()
        self.trunk = ResNet(depth)
        self.neck = nn.Sequential()
        in_channels = self.trunk.widths[-1]
        for width in widths:
            if build_conv:
                self.neck.append(append_batch_norm(build_conv(in_channels, width)))
                in_channels = width
            self.neck.append(
                append_batch_norm(nn.ConvTranspose2d(in_channels, width, 4, 2, 1, bias=False))
            )
            in_channels = width

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.neck(self.trunk(x)[-1])
        return result
