"""Pillow's JPEG parser, without its process-wide pixel limit, which is below a phone's 200 MP."""

import re
import struct
from typing import cast

from PIL import Image, JpegImagePlugin

from peakbox.imaging.formats.raw import MAX_HEADER_READS, BoundedReader

# Any marker, except those inside scan data and those without a length.
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_FRAME_SIZE = struct.Struct(">HH")  # height, width


class JpegImageFile(JpegImagePlugin.JpegImageFile):
    """Reads a `BoundedReader`. The caller must validate `size` before decoding."""

    def _open(self) -> None:
        file = cast(BoundedReader, self.fp)
        data = file.getvalue()
        if (offset := _find_frame_size_offset(data)) is not None:
            height, width = _FRAME_SIZE.unpack_from(data, offset)
            if Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS:
                # Pillow parses a copy that declares one pixel, and decodes the original.
                suffix = data[offset + _FRAME_SIZE.size :]
                self.fp = BoundedReader(b"".join([data[:offset], _FRAME_SIZE.pack(1, 1), suffix]))
                super()._open()
                self.fp, self._size = file, (width, height)
                return
        super()._open()


def _find_frame_size_offset(data: bytes) -> int | None:
    position = 0
    for _ in range(MAX_HEADER_READS):
        if (marker := MARKER.search(data, position)) is None:
            break
        start = marker.end()
        if marker[0][1] in _START_OF_FRAME:
            offset = start + 3  # after the segment's length and the sample precision
            return offset if offset + _FRAME_SIZE.size <= len(data) else None
        position = start + int.from_bytes(data[start : start + 2])
    return None
