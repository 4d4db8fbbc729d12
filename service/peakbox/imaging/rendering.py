"""Output images: annotated or redacted pixels, crops, and their JPEG encoding."""

import math
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from peakbox.config import DrawStyle
from peakbox.errors import TooLarge
from peakbox.imaging.decode import Pixels
from peakbox.imaging.drawing import JPEG_QUALITY, LabeledBox, draw_boxes, load_pixels
from peakbox.imaging.inputs import ImageSource

_MAX_JPEG_SIDE = 65_500
# A blurred box is rebuilt from the mean colors of a grid. A Gaussian blur could be inverted.
_MAX_GRID_CELLS = 4  # per side
_MIN_CELL_SIZE = 8  # px
_MAX_SAMPLES = 32  # per side
_MAX_OVERDRAW = 50  # the total area of the boxes over the image's; it bounds the cost


class DrawableResult(Protocol):
    width: int
    height: int
    page: int | None

    @property
    def detections(self) -> Sequence[LabeledBox]: ...

    @property
    def is_truncated(self) -> bool: ...


def load_result_pixels(image: ImageSource, result: DrawableResult) -> Pixels:
    return load_pixels(image, (result.width, result.height), result.page or 0)


def render_copy(image: ImageSource, result: DrawableResult, style: DrawStyle) -> Image.Image:
    return Image.fromarray(render_result(load_result_pixels(image, result).copy(), result, style))


def render_result(pixels: Pixels, result: DrawableResult, style: DrawStyle) -> Pixels:
    """Return the rendered pixels. `pixels` is modified in place if it is writable."""
    pixels = np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if style == "boxes":
        draw_boxes(pixels, result.detections)
        return pixels
    regions = [crop_detection(pixels, detection) for detection in result.detections]
    # If boxes may be missing, any pixel may belong to an object.
    if result.is_truncated or sum(region.size for region in regions) > _MAX_OVERDRAW * pixels.size:
        regions = [pixels]
    for region in regions:
        if region.size:
            _blur_region(region)
    return pixels


def crop_detection(pixels: Pixels, detection: LabeledBox) -> Pixels:
    """Return a view of every pixel that the box touches."""
    x1, y1, x2, y2 = (max(0, edge) for edge in detection.box)
    return pixels[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]


def encode_pixels(pixels: Pixels) -> bytes:
    """Encode a JPEG. It is made from the pixels alone, so it has no EXIF data or thumbnail."""
    height, width = pixels.shape[:2]
    if max(width, height) > _MAX_JPEG_SIDE:
        raise TooLarge(
            f"The image is {width}x{height}, and a JPEG's side is at most {_MAX_JPEG_SIDE:,} px."
        )
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, "RGB", "420"))


def _blur_region(region: Pixels) -> None:
    size = region.shape[1::-1]
    grid_size = [min(_MAX_GRID_CELLS, max(1, side // _MIN_CELL_SIZE)) for side in size]
    # Averaging every pixel of a large box would cost more than the rest of the blur.
    sample_size = [min(side, _MAX_SAMPLES) for side in size]
    samples = cv2.resize(region, sample_size, interpolation=cv2.INTER_NEAREST)
    grid = cv2.resize(samples, grid_size, interpolation=cv2.INTER_AREA)
    region[:] = cv2.resize(grid, size)
