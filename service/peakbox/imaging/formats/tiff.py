"""TIFF. tifffile reads gray and RGB samples exactly, at any bit depth and in any layout.

Pillow misreads some of those, but converts the other types: palette, CMYK, fax and JPEG.
"""

import io
import math
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile, TiffPage

from peakbox.imaging.formats import pillow
from peakbox.imaging.formats.raw import (
    PEAK_BYTES_PER_PIXEL,
    BoundedReader,
    DecodeLimits,
    RawImage,
    build_pixel_type_error,
    build_segment_limit_error,
    validate_page_index,
)
from peakbox.imaging.formats.tiff_pages import find_page_ifds, set_first_ifd

MAX_SEGMENTS = 200_000  # strips or tiles

_DIRECT_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_LOSSLESS_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.ZSTD,
)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MAX_OVERSIZED_TILE_PIXELS = 4096 * 4096  # for a tile that is larger than the image
_MAX_SAMPLE_COPIES = 3  # in memory while the samples are unpacked and reordered


def read_tiff(data: bytes, limits: DecodeLimits, page_index: int = 0) -> RawImage:
    offsets = find_page_ifds(io.BytesIO(data))
    validate_page_index(page_index, len(offsets))
    image = _read_first_page(set_first_ifd(data, offsets[page_index]), limits)
    return replace(image, page_count=len(offsets))


def _read_first_page(data: bytes, limits: DecodeLimits) -> RawImage:
    file = BoundedReader(data)
    # For these microscopy variants, tifffile would read every page eagerly.
    with TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False) as tiff:
        page = tiff.pages.first
        _validate_page(page, len(data))
        is_direct = (
            page.photometric in _DIRECT_PHOTOMETRICS and page.compression in _LOSSLESS_COMPRESSIONS
        )
        if not is_direct or page.bitspersample < 8:
            return _read_with_pillow(data, page, limits)
        sample_bytes = page.samplesperpixel * math.ceil(page.bitspersample / 8)
        limits.validate_and_reserve(
            _get_padded_size(page), max(PEAK_BYTES_PER_PIXEL, _MAX_SAMPLE_COPIES * sample_bytes + 6)
        )
        file.start_pixel_data()
        return _read_samples(page)


def _validate_page(page: TiffPage, file_size: int) -> None:
    if page.sampleformat != SAMPLEFORMAT.UINT or page.bitspersample > 16:
        raise build_pixel_type_error()
    segment_count = math.prod(page.chunked)
    if max(segment_count, len(page.dataoffsets)) > MAX_SEGMENTS:
        raise build_segment_limit_error()
    if page.tilewidth * page.tilelength > max(_MAX_OVERSIZED_TILE_PIXELS, 4 * page.size):
        raise ValueError("its tiles are far larger than the image")
    if page.imagedepth > 1 or page.tiledepth > 1 or page.samplesperpixel > 256:
        raise ValueError("it is a volume, not a 2D image")
    ends = [sum(part) for part in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if len(ends) < segment_count or max(ends) > file_size:
        raise ValueError("some of its strips or tiles are missing")


def _get_padded_size(page: TiffPage) -> tuple[int, int]:
    """Return the size rounded up to full tiles, since edge tiles are decoded in full."""
    if not page.is_tiled:
        return page.imagewidth, page.imagelength
    column_count = math.ceil(page.imagewidth / page.tilewidth)
    row_count = math.ceil(page.imagelength / page.tilelength)
    return column_count * page.tilewidth, row_count * page.tilelength


def _read_samples(page: TiffPage) -> RawImage:
    # [planes, depth, height, width, samples], of which either planes or samples is 1
    samples = page.asarray(squeeze=False, maxworkers=1)
    values = np.moveaxis(samples[:, 0, :, :, 0], 0, 2) if len(samples) > 1 else samples[0, 0]

    color_bands = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    if values.shape[2] < color_bands:
        raise ValueError("it is marked as RGB, and has fewer than three bands")
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values[..., 0] = 2**page.bitspersample - 1 - values[..., 0]
    extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
    bands = color_bands + 1 if extra in _ALPHA_SAMPLES else color_bands
    return RawImage(
        values[..., :bands],
        (page.imagewidth, page.imagelength),
        orientation=int(page.tags.valueof(ExifTags.Base.Orientation, 1)),
        bits=page.bitspersample if page.bitspersample < 16 else None,
        premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
        unused_bands=max(0, values.shape[2] - bands),
    )


class _UnlimitedTiffImageFile(TiffImageFile):
    """Hides `_tile_size` from `_setup`, which compares it with Pillow's global pixel limit."""

    _is_in_setup = False

    def _setup(self) -> None:
        self._is_in_setup = True
        super()._setup()
        self._is_in_setup = False

    @property
    def _tile_size(self) -> tuple[int, int] | None:
        return (1, 1) if self._is_in_setup else self._stored_size

    @_tile_size.setter
    def _tile_size(self, size: tuple[int, int] | None) -> None:
        self._stored_size = size


def _read_with_pillow(data: bytes, page: TiffPage, limits: DecodeLimits) -> RawImage:
    limits.validate_and_reserve(_get_padded_size(page))
    file = BoundedReader(data)
    with _UnlimitedTiffImageFile(file) as image:
        size = (page.imagewidth, page.imagelength)
        if sorted(image.size) != sorted(size):
            raise ValueError("its size tags are inconsistent")
        # Allocate here, since Pillow's allocation would check its global pixel limit.
        image.im = Image.new(image.mode, size, None).im
        file.start_pixel_data()
        return pillow.to_raw_image(image)
