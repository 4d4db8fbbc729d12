"""Heads that can be evaluated sparsely, since only the top-scoring cells' boxes are needed."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F


class Head(nn.Module):
    """Convolution, ReLU, 1x1 convolution."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, kernel_size: int = 3
    ) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(in_channels, hidden_channels, kernel_size, padding=kernel_size // 2)
        self.out = nn.Conv2d(hidden_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.out(self.hidden(features).relu())
        return result


def get_last_conv(module: nn.Module) -> nn.Conv2d:
    return [child for child in module.modules() if isinstance(child, nn.Conv2d)][-1]


@dataclass(frozen=True)
class HeadOutput:
    """The lazily computed output of `head` on `source`, or `source` itself without a head.

    `activation` is applied after the head and must be elementwise.
    """

    source: Tensor
    head: Head | nn.Conv2d | None = None
    activation: Callable[[Tensor], Tensor] = lambda values: values

    def compute_dense(self) -> Tensor:
        return self.activation(self.source if self.head is None else self.head(self.source))

    def compute_at(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the values [N, K, channels] at the cells `x`, `y` [N, K], by matrix products."""
        if isinstance(self.head, Head):
            hidden = _convolve_at(self.head.hidden, self.source, x, y).relu()
            return self.activation(
                F.linear(hidden, self.head.out.weight.flatten(1), self.head.out.bias)
            )
        if self.head is None:
            return self.activation(_gather_cells(self.source, x, y))
        return self.activation(_convolve_at(self.head, self.source, x, y))


def _gather_cells(source: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Gather [N, K, C] from `source` [N, C, H, W] at the cells `x`, `y` [N, K]."""
    cells = y * source.shape[3] + x
    values = source.flatten(2).gather(2, cells[:, None].expand(-1, source.shape[1], -1))
    return values.transpose(1, 2)


def _convolve_at(conv: nn.Conv2d, features: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Apply `conv` at the given cells. It must be square and preserve the spatial size."""
    weights = conv.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(_gather_patches(features, x, y, conv.kernel_size[0]), weights, conv.bias)


def _gather_patches(features: Tensor, x: Tensor, y: Tensor, kernel_size: int) -> Tensor:
    """Return each cell's zero-padded neighborhood, as [N, K, kernel_size**2 * C]."""
    if kernel_size == 1:
        return _gather_cells(features, x, y)
    offsets = range(-(kernel_size // 2), kernel_size // 2 + 1)
    xs = (x[..., None] + x.new_tensor([dx for _ in offsets for dx in offsets])).flatten(1)
    ys = (y[..., None] + y.new_tensor([dy for dy in offsets for _ in offsets])).flatten(1)
    # Clamping the indices and masking the values avoids a padded copy of the feature map.
    clamped_x, clamped_y = xs.clamp(0, features.shape[3] - 1), ys.clamp(0, features.shape[2] - 1)
    in_bounds = ((clamped_x == xs) & (clamped_y == ys)).to(features.dtype)
    values = _gather_cells(features, clamped_x, clamped_y) * in_bounds[..., None]
    return values.reshape(*x.shape, kernel_size * kernel_size * features.shape[1])
