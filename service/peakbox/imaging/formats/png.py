"""PNG, through Pillow, or through OpenCV for 16-bit color, which Pillow reduces to 8 bits."""

import struct

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import MAX_TEXT_CHUNK, PngImageFile

from peakbox.imaging.formats import pillow
from peakbox.imaging.formats.raw import (
    BoundedReader,
    DecodeLimits,
    RawImage,
    build_segment_limit_error,
)

MAX_CHUNKS = 200_000

_SIGNATURE_BYTES = 8
_BIT_DEPTH_OFFSET = 24  # in the file, since IHDR is always the first chunk
_EXIF_TEXT_KEYWORD = b"Raw profile type exif"  # where ImageMagick stores the orientation
_XMP_TEXT_PREFIX = b"XML:com.adobe.xmp\0\0"


def read_png(data: bytes, limits: DecodeLimits) -> RawImage:
    data = _strip_unused_metadata(data)
    file = BoundedReader(data)
    with PngImageFile(file) as image:
        limits.validate_and_reserve(image.size)
        file.start_pixel_data()
        if data[_BIT_DEPTH_OFFSET] != 16 or image.mode == "I;16":
            return pillow.to_raw_image(image)
        # PngImageFile would decode every pixel to look for EXIF after them.
        tags = Image.Image()
        tags.info = image.info
        orientation = pillow.get_exif_orientation(tags)

    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("OpenCV cannot decode the PNG data")
    conversion = cv2.COLOR_BGRA2RGBA if values.shape[2] == 4 else cv2.COLOR_BGR2RGB
    return RawImage(cv2.cvtColor(values, conversion), image.size, orientation)


def _strip_unused_metadata(data: bytes) -> bytes:
    """Remove text and ICC chunks: Pillow inflates them all, and rejects large ones."""
    view = memoryview(data)
    kept = []
    keep_start, position = 0, _SIGNATURE_BYTES
    for _ in range(MAX_CHUNKS):
        if position + 8 > len(data):
            break
        length, chunk_type = struct.unpack_from(">I4s", data, position)
        if chunk_type == b"IEND":
            break
        end = position + 12 + length
        if chunk_type in (b"iCCP", b"tEXt", b"zTXt", b"iTXt"):
            may_have_orientation = data.startswith(
                (_EXIF_TEXT_KEYWORD, _XMP_TEXT_PREFIX), position + 8
            )
            if not may_have_orientation or length > MAX_TEXT_CHUNK:
                kept.append(view[keep_start:position])
                keep_start = end
        position = end
    else:
        raise build_segment_limit_error()
    return b"".join([*kept, view[keep_start:]]) if kept else data
