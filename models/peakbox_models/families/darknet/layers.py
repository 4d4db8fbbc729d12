"""Darknet's layers as PyTorch modules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox_models.families.darknet.cfg import Section

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": lambda: nn.LeakyReLU(0.1),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "logistic": nn.Sigmoid,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
}

# Options of Darknet forks that change the computation. Ignoring one would give wrong boxes.
_UNSUPPORTED_OPTIONS = (
    *("antialiasing", "binary", "xnor", "flipped", "share_index", "coordconv"),
    *("sway", "rotate", "stretch", "stretch_sway", "dontload", "dontloadscales", "reverse"),
    *("maxpool_depth", "weights_type", "scale_wh", "tree", "background", "flatten", "extra"),
)


def _reject_unsupported_options(section: Section) -> None:
    for key in _UNSUPPORTED_OPTIONS:
        disabled_values = () if key == "share_index" else ("0", "none")
        if key in section.options and section.options[key] not in disabled_values:
            raise section.create_error(f"{key} is unsupported")


def _build_activation(section: Section, default: str) -> nn.Module:
    name = section.get_string("activation", default)
    if name not in _ACTIVATIONS:
        raise section.create_error(
            f"activation={name[:40]} is not one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]()


def _parse_strides(section: Section) -> tuple[int, int]:
    stride = section.get_int("stride", 1, minimum=1)
    stride_y = section.get_int("stride_y", stride, minimum=1)
    stride_x = section.get_int("stride_x", stride, minimum=1)
    return stride_y, stride_x


class WeightedLayer(nn.Module, ABC):
    @abstractmethod
    def get_serialized_tensors(self) -> list[Tensor]:
        """Return the layer's tensors in the order of the weights file."""


class Convolution(WeightedLayer):
    def __init__(self, section: Section, in_channels: int) -> None:
        super().__init__()
        filters, size = (
            section.get_int("filters", 1, minimum=1),
            section.get_int("size", 1, minimum=1),
        )
        groups = section.get_int("groups", 1, minimum=1)
        if in_channels % groups or filters % groups:
            raise section.create_error(
                f"groups={groups} must divide {in_channels} inputs and {filters} filters"
            )
        dilation = section.get_int("dilation", 1, minimum=1) if size > 1 else 1
        padding = size // 2 if section.get_int("pad", 0) else section.get_int("padding", 0)
        # `cbn` (cross-iteration BatchNorm) differs from BatchNorm only in training.
        has_batch_norm = bool(section.get_int("batch_normalize", 0) or section.get_int("cbn", 0))
        self.conv = nn.Conv2d(
            in_channels,
            filters,
            size,
            _parse_strides(section),
            padding * dilation,
            dilation,
            groups,
            not has_batch_norm,
        )
        self.bn = nn.BatchNorm2d(filters) if has_batch_norm else None
        self.activation = _build_activation(section, "logistic")

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        result: Tensor = self.activation(x if self.bn is None else self.bn(x))
        return result

    def get_serialized_tensors(self) -> list[Tensor]:
        bn = self.bn
        leading_tensors = (
            [bn.bias, bn.weight, bn.running_mean, bn.running_var] if bn else [self.conv.bias]
        )
        return [tensor for tensor in (*leading_tensors, self.conv.weight) if tensor is not None]


class Local(WeightedLayer):
    """A locally connected layer: a convolution with a separate kernel and bias per position."""

    def __init__(self, section: Section, shape: Sequence[int]) -> None:
        super().__init__()
        filters, size = (
            section.get_int("filters", 1, minimum=1),
            section.get_int("size", 1, minimum=1),
        )
        stride, pad = section.get_int("stride", 1, minimum=1), section.get_int("pad", 0)
        if pad and (pad, size) != (1, 3):
            raise section.create_error("padding is supported only as pad=1 with size=3")
        height, width = (max(1, (side + 2 * pad - size) // stride + 1) for side in shape[2:])
        self.windows = nn.Unfold(size, padding=pad, stride=stride)
        self.bias = nn.Parameter(torch.zeros(filters, height, width))
        self.weight = nn.Parameter(torch.zeros(height * width, filters, shape[1] * size * size))
        self.activation = _build_activation(section, "logistic")

    def forward(self, x: Tensor) -> Tensor:
        sums = (self.weight @ self.windows(x).permute(2, 1, 0)).permute(2, 1, 0)
        result: Tensor = self.activation(sums.unflatten(2, self.bias.shape[1:]) + self.bias)
        return result

    def get_serialized_tensors(self) -> list[Tensor]:
        return [self.bias, self.weight]


class Connected(WeightedLayer):
    def __init__(self, section: Section, shape: Sequence[int]) -> None:
        super().__init__()
        out_features = section.get_int("output", 1, minimum=1)
        has_batch_norm = bool(section.get_int("batch_normalize", 0))
        self.linear = nn.Linear(math.prod(shape[1:]), out_features, not has_batch_norm)
        self.bn = nn.BatchNorm2d(out_features) if has_batch_norm else None
        self.activation = _build_activation(section, "logistic")

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x.flatten(1))[..., None, None]
        result: Tensor = self.activation(x if self.bn is None else self.bn(x))
        return result

    def get_serialized_tensors(self) -> list[Tensor]:
        if (bn := self.bn) is None:
            return [self.linear.bias, self.linear.weight]
        tensors = (bn.bias, self.linear.weight, bn.weight, bn.running_mean, bn.running_var)
        return [tensor for tensor in tensors if tensor is not None]


class MaxPool(nn.Module):
    def __init__(self, section: Section) -> None:
        super().__init__()
        self.stride = _parse_strides(section)
        self.size = section.get_int("size", self.stride[0], minimum=1)
        total_padding = section.get_int("padding", self.size - 1)
        self.padding_before, self.padding_after = (
            total_padding // 2,
            total_padding - total_padding // 2,
        )

    def forward(self, x: Tensor) -> Tensor:
        # Asymmetric padding matters only if the last window covers the extra cell.
        uses_extra_padding = any(
            (side + self.padding_before + self.padding_after - self.size) % stride == 0
            for side, stride in zip(x.shape[2:], self.stride, strict=True)
        )
        if self.padding_after > self.padding_before and uses_extra_padding:
            x = F.pad(x, (0, 1, 0, 1), value=-torch.inf)
        return F.max_pool2d(x, self.size, self.stride, self.padding_before)


class Route(nn.Module):
    def __init__(self, section: Section) -> None:
        super().__init__()
        self.groups = section.get_int("groups", 1, minimum=1)
        self.group = section.get_int("group_id", 0)
        if self.group >= self.groups:
            raise section.create_error(
                f"group_id={self.group} must be less than groups={self.groups}"
            )

    def forward(self, *sources: Tensor) -> Tensor:
        parts = []
        for source in sources:
            width = source.shape[1] // self.groups
            parts.append(
                source if self.groups == 1 else source.narrow(1, self.group * width, width)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Shortcut(nn.Module):
    def __init__(self, section: Section) -> None:
        super().__init__()
        if (section.get_float("alpha", 1), section.get_float("beta", 1)) != (1, 1):
            raise section.create_error("alpha and beta are unsupported")
        self.activation = _build_activation(section, "linear")

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            if other.shape[2:] != x.shape[2:]:
                raise ValueError(
                    f"cannot add sizes {list(x.shape[2:])} and {list(other.shape[2:])}"
                )
            # If the channel counts differ, Darknet adds only the common channels.
            if other.shape[1] > x.shape[1]:
                other = other[:, : x.shape[1]]
            elif other.shape[1] < x.shape[1]:
                other = F.pad(other, (0, 0, 0, 0, 0, x.shape[1] - other.shape[1]))
            x = x + other
        result: Tensor = self.activation(x)
        return result


class Multiply(nn.Module):
    """[sam] and [scale_channels]."""

    def __init__(self, section: Section) -> None:
        super().__init__()
        self.activation = _build_activation(section, "linear")

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        result: Tensor = self.activation(x * other)
        return result


class Reorg(nn.Module):
    """YOLOv2's reorg layer. Like space-to-depth, but it views the buffer with another shape."""

    def __init__(self, section: Section) -> None:
        super().__init__()
        self.stride = section.get_int("stride", 1, minimum=1)

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        stride = self.stride
        x = x.reshape(-1, channels // (stride * stride), height, stride, width, stride).permute(
            0, 3, 5, 1, 2, 4
        )
        return x.reshape(-1, channels * stride * stride, height // stride, width // stride)


def _build_upsample(section: Section) -> nn.Module:
    if section.get_float("scale", 1) != 1:
        raise section.create_error("scale is unsupported")
    return nn.Upsample(scale_factor=section.get_int("stride", 2, minimum=1))


_WEIGHTED_BUILDERS: dict[str, Callable[[Section, Sequence[int]], nn.Module]] = {
    "convolutional": lambda section, shape: Convolution(section, shape[1]),
    "local": Local,
    "connected": Connected,
}
_BUILDERS: dict[str, Callable[[Section], nn.Module]] = {
    "maxpool": MaxPool,
    "avgpool": lambda _: nn.AdaptiveAvgPool2d(1),
    "route": Route,
    "shortcut": Shortcut,
    "sam": Multiply,
    "scale_channels": Multiply,
    "reorg": Reorg,
    "upsample": _build_upsample,
    "dropout": lambda _: nn.Identity(),
    "yolo": lambda _: nn.Identity(),
    "region": lambda _: nn.Identity(),
    "detection": lambda _: nn.Identity(),
}


class Layer(NamedTuple):
    module: nn.Module
    sources: list[int]  # indices of input layers; -1 is the image


def build_layer(section: Section, index: int, input_shape: Sequence[int]) -> Layer:
    """Build the layer for `section`. `input_shape` is the previous layer's output shape."""
    _reject_unsupported_options(section)
    if section.kind in _WEIGHTED_BUILDERS:
        return Layer(_WEIGHTED_BUILDERS[section.kind](section, input_shape), [index - 1])
    if section.kind not in _BUILDERS:
        supported_kinds = ", ".join([*_WEIGHTED_BUILDERS, *_BUILDERS])
        raise section.create_error(f"unsupported layer type. Supported types: {supported_kinds}")
    module = _BUILDERS[section.kind](section)
    if isinstance(module, Route):
        return Layer(module, _parse_source_indices(section, "layers", index))
    if isinstance(module, Shortcut | Multiply):
        return Layer(module, [index - 1, *_parse_source_indices(section, "from", index)])
    return Layer(module, [index - 1])


def _parse_source_indices(section: Section, key: str, index: int) -> list[int]:
    sources = [index + n if n < 0 else n for n in section.get_numbers(key, int)]
    if not all(0 <= source < index for source in sources):
        raise section.create_error(
            f"{key}={section.options[key][:60]} must name layers before {index}"
        )
    return sources
