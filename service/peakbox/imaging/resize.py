"""Preprocessing: resizing and padding to the network's input, and mapping boxes back."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from peakbox.card import InputSpec, Resize
from peakbox.imaging.decode import DecodedImage, Pixels
from peakbox.type_aliases import Size


@dataclass(frozen=True)
class ResizeTransform:
    """Maps an image of `image_size` to `width` x `height` input pixels at (`left`, `top`)."""

    image_size: Size
    left: float
    top: float
    width: float
    height: float

    @property
    def region(self) -> tuple[int, int, int, int]:
        """x1, y1, x2, y2 in integer input pixels: a row of the graph's `regions` input."""
        right, bottom = self.left + self.width, self.top + self.height
        return round(self.left), round(self.top), round(right), round(bottom)

    @property
    def resolution(self) -> Size:
        return max(1, round(self.width)), max(1, round(self.height))

    @property
    def is_large_downscale(self) -> bool:
        """Whether the factor exceeds 4. Up to that, resizing matches the reference exactly."""
        return max(self.image_size[0] / self.width, self.image_size[1] / self.height) > 4

    def map_boxes_to_image(self, boxes: NDArray[np.floating]) -> NDArray[np.float64]:
        """Map x1, y1, x2, y2 rows from input coordinates to image coordinates."""
        offset = np.array((self.left, self.top) * 2, np.float64)
        scale = np.array((self.image_size[0] / self.width, self.image_size[1] / self.height) * 2)
        return np.asarray((boxes - offset) * scale)


@dataclass(frozen=True)
class PreprocessedImage:
    pixels: Pixels
    transform: ResizeTransform
    is_pinned: bool = False  # `pixels` are in page-locked memory, which a GPU reads directly
    min_score: float = 0  # the engine may omit candidates with a lower score

    @property
    def shape(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]


def compute_transform(size: Size, spec: InputSpec, scale: float = 1) -> ResizeTransform:
    """Return the transform for an image of `size`. `scale` is one of `spec.scales`."""
    resize = spec.resize
    if resize.mode == "stretch":
        return ResizeTransform(size, 0, 0, spec.width, spec.height)
    if spec.is_dynamic:
        scaled_size = _compute_scaled_size(size, spec, scale)
        if resize.anchor == "top-left":
            return ResizeTransform(size, 0, 0, *scaled_size)
        padded_size = _compute_padded_size(scaled_size, resize)
        return ResizeTransform(
            size,
            padded_size[0] // 2 - scaled_size[0] // 2,
            padded_size[1] // 2 - scaled_size[1] // 2,
            *scaled_size,
        )
    width: float
    height: float
    if spec.width * size[1] <= spec.height * size[0]:
        width, height = spec.width, spec.width * size[1] / size[0]
    else:
        width, height = spec.height * size[0] / size[1], spec.height
    if resize.filter != "warp":
        rounding_offset = 0.5 if resize.rounding == "nearest" else 0
        width, height = max(1, int(width + rounding_offset)), max(1, int(height + rounding_offset))
    if resize.anchor == "top-left":
        return ResizeTransform(size, 0, 0, width, height)
    left, top = (spec.width - width) / 2, (spec.height - height) / 2
    if resize.filter != "warp":
        left, top = int(left), int(top)
    return ResizeTransform(size, left, top, width, height)


def _compute_scaled_size(size: Size, spec: InputSpec, scale: float) -> Size:
    """Return the resized image's size, before padding, for a dynamic input shape."""
    width, height = _fit_to_limits(size, spec)
    if spec.resize.rounding == "short-trimmed":
        step = spec.resize.step
        width, height = (max(step, side - side % step) for side in (width, height))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _fit_to_limits(size: Size, spec: InputSpec) -> Size:
    short, long = sorted(size)
    max_short, max_long = sorted((spec.width, spec.height))
    scale = min(max_short / short, max_long / long)
    if spec.resize.mode == "native" and scale >= 1:
        return size
    if spec.resize.rounding == "short-first":
        new_short = max(1, round(short * scale))
        # At extreme aspect ratios the short side rounds up, so bound the long side.
        new_long = min(new_short * long // short, max_long + spec.resize.step)
        return (new_short, new_long) if size[0] < size[1] else (new_long, new_short)
    if spec.resize.rounding in ("short-nearest", "short-trimmed"):
        exact_short = min(max_short, max_long * short / long)
        new_short, new_long = max(1, round(exact_short)), int(exact_short * long / short)
        if new_short == short:
            return size
        return (new_short, new_long) if size[0] < size[1] else (new_long, new_short)
    rounding_offset = 0.5 if spec.resize.rounding == "nearest" else 0
    return max(1, int(size[0] * scale + rounding_offset)), max(
        1, int(size[1] * scale + rounding_offset)
    )


def _compute_padded_size(size: Size, resize: Resize) -> Size:
    # The reference code of `native` models also pads a side that is already a multiple.
    min_padding = 1 if resize.mode == "native" else resize.slack
    width, height = (math.ceil((side + min_padding) / resize.step) * resize.step for side in size)
    return width - resize.slack, height - resize.slack


def select_input_shape(size: Size, spec: InputSpec, scale: float = 1) -> Size:
    """Return the input's width and height for an image of `size`."""
    if spec.is_dynamic:
        return _compute_padded_size(_compute_scaled_size(size, spec, scale), spec.resize)

    def rank_shape(shape: Size) -> tuple[float, int]:
        """Prefer the largest image scale, and then the smallest area."""
        return -min(shape[0] / size[0], shape[1] / size[1]), shape[0] * shape[1]

    return min([(spec.width, spec.height), *spec.smaller], key=rank_shape)


def compute_min_decode_size(size: Size, spec: InputSpec) -> Size:
    """Return the minimum resolution at which to decode an image of `size`."""
    transform = compute_transform(size, spec, max(spec.scales, default=1))
    return transform.resolution if transform.is_large_downscale else size


def preprocess_scales(image: DecodedImage, spec: InputSpec) -> list[PreprocessedImage]:
    """Preprocess `image` at each of `spec.scales`. Most models have one scale."""
    return [preprocess_image(image, spec, scale) for scale in spec.scales or (1,)]


def preprocess_image(image: DecodedImage, spec: InputSpec, scale: float = 1) -> PreprocessedImage:
    width, height = select_input_shape(image.size, spec, scale)
    if spec.smaller:
        spec = spec.to_static(width, height)
    transform = compute_transform(image.size, spec, scale)
    target = transform.resolution
    resize = spec.resize
    pixels = image.pixels
    if resize.filter not in ("antialias", "bicubic") and transform.is_large_downscale:
        pixels = _downsample_by_halving(pixels, target)
    if resize.filter == "warp":
        return PreprocessedImage(
            _warp_to_input(pixels, transform, (width, height), resize), transform
        )
    pixels = _FILTERS[resize.filter](pixels, target)
    x1, y1, x2, y2 = transform.region
    if target != (width, height):
        borders = (y1, height - y2, x1, width - x2)
        pixels = np.asarray(
            cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=resize.fill)
        )
    return PreprocessedImage(pixels, transform)


def create_dummy_input(spec: InputSpec, pixel_value: int = 0) -> PreprocessedImage:
    """Create a uniform image that fills the input, or a small one for a dynamic shape."""
    height, width = (64, 64) if spec.is_dynamic else (spec.height, spec.width)
    return preprocess_image(
        DecodedImage.from_pixels(np.full((height, width, 3), pixel_value, np.uint8)), spec
    )


def _downsample_by_halving(pixels: Pixels, target: Size) -> Pixels:
    """Halve until at most twice `target`, beyond which bilinear resizing would alias."""
    while True:
        height, width = pixels.shape[:2]
        halved_size = (
            (width + 1) // 2 if width > 2 * target[0] else width,
            (height + 1) // 2 if height > 2 * target[1] else height,
        )
        if halved_size == (width, height):
            return pixels
        pixels = _resize_linear(pixels, halved_size)


def _resize_linear(pixels: Pixels, size: Size) -> Pixels:
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))


def _resize_antialias(pixels: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def _resize_bicubic(pixels: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def _resize_align_corners(pixels: Pixels, size: Size) -> Pixels:
    step_x = (pixels.shape[1] - 1) / max(1, size[0] - 1)
    step_y = (pixels.shape[0] - 1) / max(1, size[1] - 1)
    matrix = np.array([[step_x, 0, 0], [0, step_y, 0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return _warp_affine(pixels, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _warp_to_input(
    pixels: Pixels, transform: ResizeTransform, shape: Size, resize: Resize
) -> Pixels:
    scale_x, scale_y = transform.width / pixels.shape[1], transform.height / pixels.shape[0]
    matrix = np.array([[scale_x, 0, transform.left], [0, scale_y, transform.top]])
    return _warp_affine(pixels, matrix, shape, borderValue=resize.fill)


def _warp_affine(pixels: Pixels, matrix: NDArray[np.float64], size: Size, **options: Any) -> Pixels:
    """Warp in RGBA: OpenCV is much faster on four channels, even with the conversions."""
    warped = cv2.warpAffine(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), matrix, size, **options)
    return np.asarray(cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB))


_FILTERS = {
    "linear": _resize_linear,
    "antialias": _resize_antialias,
    "bicubic": _resize_bicubic,
    "corners": _resize_align_corners,
}
