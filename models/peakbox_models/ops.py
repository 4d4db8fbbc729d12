"""Operators for which PyTorch's exporter has no exact ONNX translation."""

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

DOMAIN = "ai.peakbox"

LUMA = (0.299, 0.587, 0.114)  # RGB weights for grayscale conversion


def stack_sizes(like: Tensor, *sizes: int) -> Tensor:
    """Stack `sizes` into a vector, keeping them symbolic. `new_tensor` would make them constant."""
    return torch.stack([like.new_full((), size) for size in sizes])


def divmod_indices(indices: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return the quotient and remainder of non-negative `indices` and `divisor`."""
    if torch.onnx.is_in_onnx_export():
        # The exporter would divide in float32, which is inexact above 2**24.
        operands = (indices, indices.new_full((), divisor))
        quotient = torch.onnx.ops.symbolic("Div", operands, dtype=torch.int64, shape=indices.shape)
    else:
        quotient = indices // divisor
    return quotient, indices - quotient * divisor


def corner_pool(x: Tensor, axis: int, step: int) -> Tensor:
    """Return the cumulative maximum over later (`step` 1) or earlier (-1) cells along `axis`."""
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::CornerPool",
            (x,),
            {"axis": axis, "step": step},
            dtype=x.dtype,
            shape=x.shape,
            version=1,
        )
    if step == 1:
        return x.flip(axis).cummax(axis).values.flip(axis)
    return x.cummax(axis).values


def deform_conv(x: Tensor, offset_mask: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 3x3 DCNv2. `offset_mask` has nine (y, x) offsets, then nine mask logits."""
    offset, mask = offset_mask[:, :18], offset_mask[:, 18:].sigmoid()
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "DeformConv",
            (x, weight, offset, bias, mask),
            {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
            dtype=x.dtype,
            shape=(x.shape[0], weight.shape[0], *x.shape[2:]),
        )
    # Cast under autocast too, since the CPU kernel does not support bfloat16.
    x, offset, mask = x.float(), offset.float(), mask.float()
    result: Tensor = deform_conv2d(x, offset, weight, bias, padding=(1, 1), mask=mask)
    return result


class DeformConv(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=bias)
        self.conv_offset_mask = nn.Conv2d(in_channels, 27, 3, padding=1)
        for tensor in self.conv_offset_mask.parameters():  # start as a regular 3x3
            nn.init.zeros_(tensor)

    def forward(self, input: Tensor) -> Tensor:
        return deform_conv(input, self.conv_offset_mask(input), self.weight, self.bias)
