"""JPEG, through TurboJPEG, which reports truncation where Pillow and OpenCV pad with gray."""

import math
import re
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from peakbox.errors import BadImage
from peakbox.imaging.formats import pillow
from peakbox.imaging.formats.jpeg_header import MARKER, JpegImageFile
from peakbox.imaging.formats.raw import (
    MAX_HEADER_READS,
    TRANSPOSED_ORIENTATIONS,
    BoundedReader,
    DecodeLimits,
    MinSizeCallback,
    RawImage,
    build_segment_limit_error,
)
from peakbox.type_aliases import Size

MAX_SCANS = 100  # each is a pass over the full image. Encoders write about ten

_BYTES_PER_PIXEL = 12
_BYTES_PER_COEFFICIENT = 2.5
_END_MARKER = b"\xff\xd9"
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_LOSSLESS_FRAMES = (0xC3, 0xC7, 0xCB, 0xCF)
# libjpeg warnings that real cameras trigger, and that do not affect the pixels.
_HARMLESS_WARNINGS = re.compile(
    "extraneous bytes|unknown JFIF revision|Unknown Adobe color transform|"
    "Invalid SOS parameters for sequential|bad ICC marker|Inconsistent progression"
)


class _ScanInfo(NamedTuple):
    is_multiscan: bool
    is_complete: bool  # every coefficient is fully coded, or an end marker follows
    is_lossless: bool


def read_jpeg(data: bytes, limits: DecodeLimits) -> RawImage:
    with JpegImageFile(BoundedReader(data)) as image:
        size, bands = image.size, len(image.mode)
        orientation = pillow.get_exif_orientation(image)
        scans = _parse_scans(data, bands, progressive="progressive" in image.info)
        # libjpeg cannot downscale a lossless file, and would overflow the smaller buffer.
        factor = (
            1 if scans.is_lossless else _select_scale_factor(size, orientation, limits.get_min_size)
        )
        # A multi-scan file keeps all coefficients in memory, at any scale.
        coefficient_bytes = bands * _BYTES_PER_COEFFICIENT if scans.is_multiscan else 0
        limits.validate_and_reserve(size, _BYTES_PER_PIXEL / factor**2 + coefficient_bytes)
        if not scans.is_complete:
            raise ValueError("its last scans are missing")
        pixels = _decode_pixels(data, image, factor)
    if size[0] % factor or size[1] % factor:
        pixels = _remove_edge_padding(pixels, size, factor)
    return RawImage(pixels, size, orientation)


def _parse_scans(data: bytes, bands: int, progressive: bool) -> _ScanInfo:
    scan_count = finished_coefficients = position = 0
    is_lossless = False
    for _ in range(MAX_HEADER_READS):
        marker = MARKER.search(data, position)
        if marker is None:
            return _ScanInfo(
                scan_count > 1,
                is_complete=finished_coefficients >= 64 * bands,
                is_lossless=is_lossless,
            )
        marker_type, start = marker[0][1], marker.end()
        if marker_type == _END_OF_IMAGE:
            return _ScanInfo(
                scan_count > 1 or progressive, is_complete=True, is_lossless=is_lossless
            )
        position = start + int.from_bytes(data[start : start + 2])
        if marker_type in _LOSSLESS_FRAMES:
            is_lossless = True
        if marker_type != _START_OF_SCAN:
            continue

        scan_count += 1
        if scan_count > MAX_SCANS:
            raise BadImage(f"The JPEG has over {MAX_SCANS} scans, the limit. Re-encode it.")
        bands_in_scan = data[start + 2]
        if scan_count == 1 and bands_in_scan == bands and not progressive:
            # The decoder ignores any further scan.
            return _ScanInfo(is_multiscan=False, is_complete=True, is_lossless=is_lossless)
        first, last, bit_positions = data[position - 3 : position]
        if bit_positions & 0x0F == 0:
            finished_coefficients += bands_in_scan * (last - first + 1)
    raise build_segment_limit_error()


def _select_scale_factor(size: Size, orientation: int, get_min_size: MinSizeCallback | None) -> int:
    """Return the largest DCT downscaling factor (8, 4, 2 or 1) that keeps the minimum size."""
    if get_min_size is None:
        return 1
    width, height = size
    if orientation in TRANSPOSED_ORIENTATIONS:
        min_height, min_width = get_min_size((height, width))
    else:
        min_width, min_height = get_min_size((width, height))
    for factor in (8, 4, 2):
        if width // factor > min_width and height // factor > min_height:
            return factor
    return 1


def _decode_pixels(data: bytes, image: JpegImageFile, factor: int) -> NDArray[np.uint8]:
    if not data.endswith(_END_MARKER):
        data += _END_MARKER  # some cameras omit it. Missing pixel data is still detected
    try:
        return _decode_strict(data, image, factor)
    except ValueError as error:
        # TurboJPEG also rejects rare subsampling modes that libjpeg supports.
        if not _HARMLESS_WARNINGS.search(str(error)) and "subsampling" not in str(error):
            raise
    return _decode_lenient(data, image, factor)


def _decode_strict(data: bytes, image: JpegImageFile, factor: int) -> NDArray[np.uint8]:
    width, height = (math.ceil(side / factor) for side in image.size)
    is_cmyk = image.mode == "CMYK"
    pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
        data,
        "CMYK" if is_cmyk else "RGB",
        min_width=width if factor > 1 else 0,
        min_height=height if factor > 1 else 0,
    )
    if is_cmyk:  # Adobe stores CMYK inverted
        cmyk_image = Image.frombytes("CMYK", (width, height), pixels.data, "raw", "CMYK;I")
        return np.array(cmyk_image.convert("RGB"))
    return pixels


def _decode_lenient(data: bytes, image: JpegImageFile, factor: int) -> NDArray[np.uint8]:
    """Decode with Pillow. Only the first warning is reported, so detect gray padding rows."""
    with JpegImageFile(BoundedReader(data)) as reopened:
        reopened.draft(None, (image.width // factor, image.height // factor))
        pixels = np.array(reopened.convert("RGB"))
    if (pixels[-1] == 128).all() and not (pixels[0] == 128).all():
        raise ValueError("its last rows are missing")
    return pixels


def _remove_edge_padding(pixels: NDArray[np.uint8], size: Size, factor: int) -> NDArray[np.uint8]:
    """Resample a downscaled JPEG, whose partial last row and column would shift the boxes."""
    height, width = pixels.shape[:2]
    x_scale = size[0] / factor / width
    y_scale = size[1] / factor / height
    matrix = np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(
        pixels, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(warped, np.uint8)
