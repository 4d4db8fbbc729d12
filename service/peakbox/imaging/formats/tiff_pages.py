"""The pages of a TIFF file.

This follows the chain of image file directories (IFDs) and reads one tag of each. tifffile and
Pillow parse every tag, which would cost more than decoding a page of a long stack.
"""

import io
import struct
from typing import BinaryIO

from peakbox.errors import TooLarge

MAX_IFDS = 100_000

_NEW_SUBFILE_TYPE = 254  # the lowest tag number, so it is an IFD's first entry
_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_SHORT_TYPE = 3


def find_page_ifds(file: BinaryIO) -> list[int]:
    """Return the offset of each page's IFD. Thumbnails, overviews and masks are not pages.

    A truncated IFD counts as a page, so that reading it reports the error.
    """
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    byte_order, is_bigtiff = _parse_magic(file.read(4))
    count_code, offset_code, entry_size = ("Q", "Q", 20) if is_bigtiff else ("H", "I", 12)

    def read_integer(code: str, position: int) -> int:
        file.seek(min(position, file_size))
        return int(struct.unpack(byte_order + code, file.read(struct.calcsize(code)))[0])

    is_page: dict[int, bool] = {}
    link_position = 8 if is_bigtiff else 4
    try:
        while (offset := read_integer(offset_code, link_position)) and offset not in is_page:
            if len(is_page) == MAX_IFDS:
                raise TooLarge(f"The TIFF file has more than {MAX_IFDS:,} pages. Split it.")
            is_page[offset] = True
            entry = offset + struct.calcsize(count_code)
            link_position = entry + entry_size * read_integer(count_code, offset)
            if read_integer("H", entry) == _NEW_SUBFILE_TYPE:
                value_code = "H" if read_integer("H", entry + 2) == _SHORT_TYPE else "I"
                flags = read_integer(value_code, entry + 4 + struct.calcsize(offset_code))
                is_page[offset] = not flags & _THUMBNAIL_OR_MASK
    except struct.error:
        pass
    return [offset for offset in is_page if is_page[offset]] or [next(iter(is_page), 0)]


def set_first_ifd(data: bytes, offset: int) -> bytes:
    """Return the file with a header that points to the IFD at `offset`."""
    byte_order, is_bigtiff = _parse_magic(data[:4])
    link = struct.pack(byte_order + ("Q" if is_bigtiff else "I"), offset)
    start = len(link)  # 8 in a BigTIFF, and otherwise 4
    if data.startswith(link, start):
        return data
    return b"".join([data[:start], link, memoryview(data)[start + len(link) :]])


def _parse_magic(magic: bytes) -> tuple[str, bool]:
    """Return the `struct` byte order, and whether the file is a BigTIFF."""
    return "<" if magic.startswith(b"II") else ">", b"+" in magic
