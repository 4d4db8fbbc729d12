"""Conversion of raw box values to xyxy input pixels, according to an `OutputSpec`."""

import torch
from torch import Tensor

from peakbox_models.decoding.priors import apply_deltas
from peakbox_models.layouts.output_spec import OutputSpec
from peakbox_models.losses.multibox import CENTER_VARIANCE, SIZE_VARIANCE
from peakbox_models.network import DecodeContext
from peakbox_models.ops import divmod_indices, stack_sizes

_MAX_LOG_SIZE = 20  # larger than any image, but exp() does not overflow


def decode_log_sizes(values: Tensor) -> Tensor:
    return values.clamp(max=_MAX_LOG_SIZE).exp()


def count_axis_cells(side: int, stride: int) -> int:
    return (side + stride - 1) // stride


def count_cells(width: int, height: int, strides: tuple[int, ...]) -> int:
    return sum(
        count_axis_cells(width, stride) * count_axis_cells(height, stride) for stride in strides
    )


def build_row_geometry(spec: OutputSpec, rows_per_cell: int, context: DecodeContext) -> Tensor:
    """Return [rows, 5]: each row's cell x, cell y, stride, anchor width and anchor height."""
    levels = []
    for level, stride in enumerate(spec.strides):
        anchors = spec.anchors[level] if spec.anchors else [(1, 1)] * rows_per_cell
        columns = count_axis_cells(context.width, stride)
        cell_total = columns * count_axis_cells(context.height, stride)
        rows = torch.arange(cell_total * len(anchors))
        if spec.coding in ("yolov3", "yolov5"):  # anchor-major order
            anchor, cell = divmod_indices(rows, cell_total)
        else:
            cell, anchor = divmod_indices(rows, len(anchors))
        y, x = divmod_indices(cell, columns)
        anchor_table = torch.tensor([(stride, *anchor) for anchor in anchors], dtype=torch.float32)
        cells = torch.stack([x, y], 1).float()
        levels.append(torch.cat([cells, anchor_table.index_select(0, anchor)], 1))
    return torch.cat(levels)


def decode_boxes(
    spec: OutputSpec, values: Tensor, geometry: Tensor | None, context: DecodeContext
) -> Tensor:
    """Decode `values` [N, K, 4] to xyxy. `geometry` has their rows of `build_row_geometry`."""
    if spec.sizes == "bins":
        probabilities = values.unflatten(2, (4, -1)).softmax(3)
        values = (
            probabilities * torch.arange(probabilities.shape[3], dtype=probabilities.dtype)
        ).sum(3)
    if spec.order == "yx":
        values = values.index_select(2, torch.tensor([1, 0, 3, 2]))
    first, second = values.split(2, 2)
    if spec.coding:
        assert geometry is not None
        return _decode_anchor_boxes(spec, first, second, geometry)

    if spec.sizes == "log":
        second = decode_log_sizes(second)
        if spec.form == "distances":
            first = decode_log_sizes(first)
    if spec.units == "fraction":
        input_size = stack_sizes(values, context.width, context.height)
        first, second = first * input_size, second * input_size
    if geometry is not None:
        cell, stride, _ = geometry.split([2, 1, 2], 2)
        default_point = 0.5 if spec.form == "distances" else 0
        point = (cell + (default_point if spec.point is None else spec.point)) * stride
        if spec.units == "cells":
            first, second = first * stride, second * stride
        if spec.form == "distances":
            return torch.cat([point - first, point + second], 2)
        first = point + first
        if spec.form == "corners":
            second = point + second

    if spec.form == "center":
        return torch.cat([first - second / 2, first + second / 2], 2)
    return torch.cat([first, first + second if spec.form == "top-left" else second], 2)


def _decode_anchor_boxes(
    spec: OutputSpec, center_deltas: Tensor, size_deltas: Tensor, geometry: Tensor
) -> Tensor:
    cell, stride, anchor = geometry.split([2, 1, 2], 2)
    if spec.coding == "ssd":
        center = (cell + (0.5 if spec.point is None else spec.point)) * stride
        priors = torch.cat([center, anchor], 2)
        return apply_deltas(priors, center_deltas * CENTER_VARIANCE, size_deltas * SIZE_VARIANCE)
    if spec.coding == "yolov5":
        center = (cell + 2 * center_deltas.sigmoid() - 0.5) * stride
        size = (2 * size_deltas.sigmoid()) ** 2 * anchor
    else:
        center = (cell + center_deltas.sigmoid()) * stride
        size = decode_log_sizes(size_deltas) * anchor
    return torch.cat([center - size / 2, center + size / 2], 2)
