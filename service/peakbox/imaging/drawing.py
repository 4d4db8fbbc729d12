"""Annotation of images with labeled boxes."""

import colorsys
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Protocol

from PIL import Image, ImageOps

from peakbox.config import EngineConfig
from peakbox.errors import BadParameter
from peakbox.imaging import fonts
from peakbox.imaging.inputs import ImageSource, load_image, to_file_bytes
from peakbox.imaging.pillow_only import decode_with_pillow, has_decoders

if TYPE_CHECKING:
    from peakbox.imaging.decode import Pixels

Color = tuple[int, ...]
Rectangle = tuple[int, int, int, int]  # left, top, right, bottom

JPEG_QUALITY = 90
_MAX_LABEL_LENGTH = 80


class LabeledBox(Protocol):
    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]
    track_id: int | None


@dataclass
class _Tag:
    """One rendered word of a label."""

    image: Image.Image

    @cached_property
    def pixels(self) -> "Pixels":
        import numpy as np

        return np.asarray(self.image)


def draw_on_copy(
    image: ImageSource, size: tuple[int, int], boxes: Sequence[LabeledBox], page: int = 0
) -> Image.Image:
    """Return an annotated, EXIF-oriented copy of `image`, whose size must equal `size`."""
    if has_decoders():
        # A copy, as Pillow pads RGB to four bytes.
        canvas = Image.fromarray(load_pixels(image, size, page))
    else:
        canvas = decode_with_pillow(to_file_bytes(image), page)
        _validate_size(canvas.size, size)
    for fill, rectangle in _lay_out_boxes(size, boxes):
        canvas.paste(fill.image if isinstance(fill, _Tag) else fill, rectangle)
    return canvas


def load_pixels(image: ImageSource, size: tuple[int, int], page: int) -> "Pixels":
    """Decode the image of a result, whose size must equal `size`. An array is not copied."""
    decoded = load_image(image, max(size[0] * size[1], EngineConfig.max_pixels), page=page)
    _validate_size(decoded.size, size)
    return decoded.pixels


def _validate_size(size: tuple[int, int], expected: tuple[int, int]) -> None:
    if size != expected:
        raise BadParameter(
            f"The result is for an image of {expected[0]}x{expected[1]}, "
            f"and this one is {size[0]}x{size[1]}."
        )


def draw_boxes(pixels: "Pixels", boxes: Sequence[LabeledBox]) -> None:
    """Draw on contiguous RGB pixels in place, which saves two copies of a video's frame."""
    import cv2

    size = (pixels.shape[1], pixels.shape[0])
    for fill, (left, top, right, bottom) in _lay_out_boxes(size, boxes):
        if isinstance(fill, _Tag):
            region = pixels[top:bottom, left:right]
            region[:] = fill.pixels[: region.shape[0], : region.shape[1]]
        else:  # NumPy is slow to broadcast a color
            cv2.rectangle(pixels, (left, top), (right - 1, bottom - 1), fill, cv2.FILLED)


def _lay_out_boxes(
    size: tuple[int, int], boxes: Sequence[LabeledBox]
) -> Iterator[tuple[Color | _Tag, Rectangle]]:
    """Yield (fill, rectangle) in paint order, so that the first box is on top."""
    width, height = size
    thickness = max(2, round(max(size) / 400))
    for detection in reversed(boxes):
        x1, y1, x2, y2 = (max(0, round(edge)) for edge in detection.box)
        x2, y2 = min(x2, width), min(y2, height)
        color = _get_class_color(detection.class_id)
        if x1 < x2 and y1 < y2:
            yield color, (x1, y1, x2, min(y1 + thickness, y2))
            yield color, (x1, max(y2 - thickness, y1), x2, y2)
            yield color, (x1, y1, min(x1 + thickness, x2), y2)
            yield color, (max(x2 - thickness, x1), y1, x2, y2)

        words = [" ".join(detection.label[:_MAX_LABEL_LENGTH].split()), f"{detection.score:.2f}"]
        if detection.track_id is not None:
            words.insert(0, f"#{detection.track_id}")
        tags = [_render_tag(word, color, thickness) for word in words]
        # A label that would cross the image's edge is moved inside.
        left = max(0, min(x1, width - sum(tag.image.width for tag in tags)))
        for tag in tags:
            tag_width, tag_height = tag.image.size
            top = max(0, y1 - tag_height)
            yield tag, (left, top, left + tag_width, top + tag_height)
            left += tag_width


@lru_cache(2048)
def _render_tag(text: str, color: Color, thickness: int) -> _Tag:
    """Render black `text` on a `color` background."""
    mask = _render_mask(text, thickness)
    tag = Image.new("RGB", mask.size, color)
    tag.paste((0, 0, 0), mask=mask)
    return _Tag(tag)


@lru_cache(2048)
def _render_mask(text: str, thickness: int) -> Image.Image:
    """Render `text` as a mask. It is cached apart from the color, as it dominates the cost."""
    return ImageOps.expand(fonts.render_text(text, 8 * thickness), (thickness // 2, 0))


@lru_cache(2048)
def _get_class_color(class_id: int) -> Color:
    # Golden-ratio steps keep any number of hues distinct.
    channels = colorsys.hsv_to_rgb((0.15 + class_id * 0.618) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in channels)


def encode_jpeg(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=JPEG_QUALITY)
    return encoded.getvalue()
