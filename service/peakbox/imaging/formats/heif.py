"""HEIC, through pillow-heif. It is the `heic` extra, since its wheels contain GPL code."""

import struct

import numpy as np

from peakbox.errors import BadImage
from peakbox.imaging.formats.raw import (
    MAX_HEADER_READS,
    DecodeLimits,
    RawImage,
    build_segment_limit_error,
)


def read_heif(data: bytes, limits: DecodeLimits) -> RawImage:
    try:
        import pillow_heif
    except ImportError:
        raise BadImage(
            "This is a HEIC image. To read those, install Peakbox with its `heic` extra."
        ) from None

    _validate_complete(data)
    image = pillow_heif.open_heif(data)
    limits.validate_and_reserve(image.size)
    values = np.atleast_3d(np.asarray(image))
    width, height = image.size
    # libheif has applied the container's rotation, which the EXIF tag only duplicates.
    return RawImage(
        values[:, :width].copy(),
        (width, height),
        bits=16,
        premultiplied=image.premultiplied_alpha,
    )


def _validate_complete(data: bytes) -> None:
    """Check the ISOBMFF box lengths, since libheif leaves missing tiles blank."""
    position = 0
    for _ in range(MAX_HEADER_READS):
        if position + 16 > len(data):
            return
        length, box_type = struct.unpack_from(">I4s", data, position)
        if length == 1:  # a 64-bit length follows
            (length,) = struct.unpack_from(">Q", data, position + 8)
        if length == 0:  # the box extends to the end of the file
            return
        position += length
        if position > len(data) and box_type in (b"meta", b"mdat"):
            raise ValueError(f"its last {position - len(data):,} bytes are missing")
    raise build_segment_limit_error()
