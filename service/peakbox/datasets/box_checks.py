"""Detection of annotations whose box format or units differ from the file format's."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from peakbox.datasets.dataset import Dataset
from peakbox.errors import BadParameter
from peakbox.type_aliases import Float64Array

XYWH = "x, y, width and height"
CXCYWH = "center x, center y, width and height"
XYXY = "x1, y1, x2 and y2"

# For each box format, converts the first and second coordinate pairs to corners.
_TO_CORNERS: dict[
    str, Callable[[Float64Array, Float64Array], tuple[Float64Array, Float64Array]]
] = {
    XYXY: lambda first, second: (first, second),
    XYWH: lambda first, second: (first, first + second),
    CXCYWH: lambda first, second: (first - second / 2, first + second / 2),
}

# Distances outside the image, as fractions of its width or height.
_ROUNDING_MARGIN, _OUTLIER_MARGIN = 0.01, 0.05
# Valid annotations may have a few boxes that extend far outside their images.
_MIN_OUTLIER_COUNT, _MIN_OUTLIER_FRACTION = 3, 0.1


def validate_box_format(normalized_boxes: ArrayLike, expected_format: str, source: Path) -> None:
    """Reject boxes that fit their images in another format but not `expected_format`.

    `normalized_boxes` has each box's four values, divided by the image's width or height.
    """
    first, second = np.hsplit(np.asarray(normalized_boxes, np.float64).reshape(-1, 4), 2)
    outlier_count = int(
        _is_out_of_bounds(*_TO_CORNERS[expected_format](first, second), _OUTLIER_MARGIN).sum()
    )
    if outlier_count < max(_MIN_OUTLIER_COUNT, _MIN_OUTLIER_FRACTION * len(first)):
        return
    for box_format, to_corners in _TO_CORNERS.items():
        low, high = to_corners(first, second)
        if (high >= low).all() and not _is_out_of_bounds(low, high, _ROUNDING_MARGIN).any():
            raise BadParameter(
                f"In {source}, {outlier_count:,} of {len(first):,} boxes extend far outside "
                f"their images, but all fit if read as {box_format}. Convert them to "
                f"{expected_format}."
            )


def validate_pixel_units(dataset: Dataset, source: Path) -> None:
    """Reject a dataset whose pixel coordinates all appear to be normalized."""
    boxes = [box for sample in dataset.samples if not sample.is_normalized for box in sample.boxes]
    if boxes and all(box.x1 < 1 and box.y1 < 1 and max(box.x2, box.y2) <= 2 for box in boxes):
        raise BadParameter(
            f"In {source}, all coordinates are at most 2, so they appear to be normalized. This "
            f"format expects pixels. Multiply them by the image width and height."
        )


def _is_out_of_bounds(low: Float64Array, high: Float64Array, margin: float) -> NDArray[np.bool_]:
    return np.asarray(((low < -margin) | (high > 1 + margin)).any(axis=1))
