"""Building blocks shared between backbones."""

from collections import OrderedDict

from torch import Tensor, nn


def append_batch_norm(conv: nn.Conv2d | nn.ConvTranspose2d, relu: bool = True) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=conv, bn=nn.BatchNorm2d(conv.out_channels)
    )
    if relu:
        layers["relu"] = nn.ReLU()
    return nn.Sequential(layers)


def build_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, relu: bool = True
) -> nn.Sequential:
    return append_batch_norm(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        relu,
    )


class Residual(nn.Module):
    """ResNet's basic block. `skip` replaces the default shortcut."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, skip: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.first = build_conv_bn(in_channels, out_channels, 3, stride)
        self.second = build_conv_bn(out_channels, out_channels, 3, relu=False)
        if skip is None and (stride != 1 or in_channels != out_channels):
            skip = build_conv_bn(in_channels, out_channels, 1, stride, relu=False)
        self.skip = nn.Identity() if skip is None else skip

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.second(self.first(x)) + self.skip(x)
        return total.relu()


def build_indexed_rules(parent: str) -> list[tuple[str, str]]:
    """Return rules that rename `conv` and `bn` under `parent` to the indices 0 and 1."""
    return [(rf"({parent})\.conv\.", r"\1.0."), (rf"({parent})\.bn\.", r"\1.1.")]


RESIDUAL_RULES = [(r"\.first\.(conv|bn)\.", r".\g<1>1."), (r"\.second\.(conv|bn)\.", r".\g<1>2.")]
