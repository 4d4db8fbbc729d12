"""Arithmetic on boxes. The last axis is x1, y1, x2, y2, and the other axes broadcast."""

import numpy as np

from peakbox.type_aliases import Float64Array


def box_area(boxes: Float64Array, plus_one: bool = False) -> Float64Array:
    """Return the area of each box. With `plus_one`, the width is x2 - x1 + 1."""
    return _compute_area(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1], plus_one)


def box_intersection(a: Float64Array, b: Float64Array, plus_one: bool = False) -> Float64Array:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return _compute_area(width, height, plus_one)


def _compute_area(width: Float64Array, height: Float64Array, plus_one: bool) -> Float64Array:
    if plus_one:
        width, height = width + 1, height + 1
    product: Float64Array = np.maximum(width, 0.0) * np.maximum(height, 0.0)
    return product


def box_iou(a: Float64Array, b: Float64Array, plus_one: bool = False) -> Float64Array:
    intersection = box_intersection(a, b, plus_one)
    union = box_area(a, plus_one) + box_area(b, plus_one) - intersection
    ratio: Float64Array = intersection / np.maximum(union, 1e-12)
    return ratio


def clip_boxes(boxes: Float64Array, bounds: Float64Array) -> Float64Array:
    starts = np.maximum(boxes[..., :2], bounds[..., :2])
    ends = np.minimum(boxes[..., 2:], bounds[..., 2:])
    return np.concatenate([starts, ends], axis=-1)
