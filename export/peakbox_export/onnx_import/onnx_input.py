"""The image input of an ONNX file."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from peakbox.card import ChannelOrder
from peakbox.errors import ModelError

SIZES_INPUT = "orig_target_sizes"  # RT-DETR and D-FINE scale their boxes by this input
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # red, green and blue, as in OpenCV and Pillow


@dataclass(frozen=True)
class ImageInput:
    """The format of a graph's image input. A size is None if it is dynamic."""

    batch_size: int | None
    width: int | None
    height: int | None
    is_grayscale: bool
    channels_last: bool
    is_uint8: bool

    @property
    def spatial_axes(self) -> tuple[int, int]:
        """The height and width axes."""
        return (1, 2) if self.channels_last else (2, 3)

    def build_shape(self, batch: int | str, width: int | str, height: int | str) -> list[int | str]:
        channels = 1 if self.is_grayscale else 3
        if self.channels_last:
            return [batch, height, width, channels]
        return [batch, channels, height, width]

    def convert_images(self, x: Tensor, channels: ChannelOrder) -> Tensor:
        """Convert normalized [N, 3, H, W] images in `channels` order to this input's format."""
        if self.is_grayscale:
            weights = x.new_tensor(_LUMA_WEIGHTS if channels == "rgb" else _LUMA_WEIGHTS[::-1])
            x = (x * weights.view(3, 1, 1)).sum(1, keepdim=True)
        if self.channels_last:
            x = x.permute(0, 2, 3, 1)
        return x.round().to(torch.uint8) if self.is_uint8 else x

    def convert_noise(self, noise: Tensor) -> Tensor:
        """Convert noise in the range 0 to 1 to this input's format."""
        return self.convert_images(noise * 255 if self.is_uint8 else noise, "rgb")


def parse_image_input(graph: ir.Graph) -> ImageInput:
    images = [value for value in graph.inputs if value.name != SIZES_INPUT]
    if len(images) != 1 or images[0].shape is None or len(images[0].shape) != 4:
        raise ModelError(
            "The graph must take one batch of images, [N, channels, height, width] or "
            f"[N, height, width, channels], and nothing else but {SIZES_INPUT}."
        )
    dtype, (batch, *sizes) = images[0].dtype, map(get_static_size, images[0].shape)
    if dtype not in (ir.DataType.FLOAT, ir.DataType.UINT8):
        raise ModelError(
            "The graph's input must be float32 or uint8. Export it again in float32, and let "
            "--precision reduce it afterwards."
        )
    channels_last = sizes[0] not in (1, 3) and sizes[2] in (1, 3)
    channels = sizes.pop(2 if channels_last else 0)
    if channels not in (1, 3, None):
        raise ModelError(f"The graph takes {channels} channels: expected 3, or 1 for grayscale.")
    height, width = sizes
    return ImageInput(
        batch, width, height, channels == 1, channels_last, dtype == ir.DataType.UINT8
    )


def bind_sizes_input(graph: ir.Graph, image: ImageInput, width: int, height: int) -> None:
    """Replace `SIZES_INPUT` with the constant input size, so boxes are in input pixels."""
    for value in [value for value in graph.inputs if value.name == SIZES_INPUT]:
        assert value.dtype is not None
        sizes = np.array([[width, height]] * (image.batch_size or 1), value.dtype.numpy())
        graph.inputs.remove(value)
        value.shape, value.const_value = ir.Shape(sizes.shape), ir.tensor(sizes, name=value.name)
        graph.register_initializer(value)


def get_static_size(dimension: object) -> int | None:
    """Return the size of `dimension`, or None if it is dynamic (a name, or -1)."""
    return dimension if isinstance(dimension, int) and dimension > 0 else None
