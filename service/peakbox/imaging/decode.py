"""Decoding of image files to RGB pixels, with the EXIF orientation applied."""

import re
from dataclasses import dataclass
from typing import Any

import cv2
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.WebPImagePlugin import WebPImageFile

from peakbox.errors import BadImage, PeakboxError, TooLarge
from peakbox.imaging.color import Pixels, to_rgb
from peakbox.imaging.formats import heif, jpeg, pillow, png
from peakbox.imaging.formats.raw import (
    TRANSPOSED_ORIENTATIONS,
    DecodeLimits,
    MinSizeCallback,
    RawImage,
    ReserveCallback,
    validate_page_index,
)
from peakbox.notes import Note
from peakbox.type_aliases import Size

__all__ = [
    "FORMATS",
    "DecodedImage",
    "MinSizeCallback",
    "Pixels",
    "ReserveCallback",
    "decode_image",
]

# The magic bytes of each format.
_SIGNATURES = {
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "PNG": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "WEBP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "AVIF": re.compile(rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])", re.DOTALL),
    "HEIF": re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL),
    "TIFF": re.compile(rb"II[*+]\x00|MM\x00[*+]"),
    "BMP": re.compile(rb"BM.{13}\x00\x00\x00", re.DOTALL),
    "GIF": re.compile(rb"GIF8[79]a"),
}
FORMATS = tuple(_SIGNATURES)
_PILLOW_PLUGINS: dict[str, type[ImageFile.ImageFile]] = {
    "WEBP": WebPImageFile,
    "AVIF": AvifImageFile,
    "BMP": BmpImageFile,
    "GIF": GifImageFile,
}

# The `cv2.flip` code for each EXIF orientation, applied after any transposition.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


@dataclass(frozen=True)
class DecodedImage:
    """RGB `pixels` of an EXIF-oriented image of `size`, possibly at a reduced resolution."""

    pixels: Pixels
    size: Size
    notes: tuple[Note, ...] = ()  # assumptions made in decoding
    page_count: int = 1  # of the file

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> "DecodedImage":
        return cls(pixels, (pixels.shape[1], pixels.shape[0]))


def decode_image(
    data: bytes,
    max_pixels: int,
    get_min_size: MinSizeCallback | None = None,
    reserve: ReserveCallback | None = None,
    page: int = 0,
) -> DecodedImage:
    if not data:
        raise BadImage("The image is empty: it has no bytes.")
    format = detect_format(data)
    if format is None:
        raise BadImage(f"The data is not an image in a supported format: {', '.join(FORMATS)}.")
    try:
        return convert_raw_image(
            _read_raw_image(format, data, DecodeLimits(max_pixels, get_min_size, reserve), page)
        )
    except (PeakboxError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise TooLarge("The image exceeds its decoder's pixel limit. Downscale it.") from error
    except Exception as error:  # each decoder raises its own exception types
        raise BadImage(f"The {format} image is truncated or corrupt: {error}") from error


def detect_format(data: bytes) -> str | None:
    """Return the entry of `FORMATS` whose signature `data` starts with."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


def convert_raw_image(raw: RawImage) -> DecodedImage:
    pixels, notes = to_rgb(raw)
    width, height = raw.size
    if raw.orientation in TRANSPOSED_ORIENTATIONS:
        width, height = height, width
    return DecodedImage(
        apply_exif_orientation(pixels, raw.orientation),
        (width, height),
        tuple(notes),
        raw.page_count,
    )


def apply_exif_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate and flip `values`. The array may be modified in place, to avoid a copy."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        values = cv2.transpose(values)
    if orientation in _FLIP_CODES:
        cv2.flip(values, _FLIP_CODES[orientation], values)
    return values


def _read_raw_image(format: str, data: bytes, limits: DecodeLimits, page: int) -> RawImage:
    if format == "TIFF":
        from peakbox.imaging.formats import tiff  # tifffile is slow to import

        return tiff.read_tiff(data, limits, page)
    validate_page_index(page, 1)
    if format == "JPEG":
        return jpeg.read_jpeg(data, limits)
    if format == "PNG":
        return png.read_png(data, limits)
    if format == "HEIF":
        return heif.read_heif(data, limits)
    return pillow.read_with_plugin(_PILLOW_PLUGINS[format], data, limits)
