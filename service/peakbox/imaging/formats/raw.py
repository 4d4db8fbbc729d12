"""The types and limits that all format readers share."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from peakbox.errors import BadImage, NotInImage, TooLarge
from peakbox.type_aliases import Size

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from numpy.typing import NDArray

MinSizeCallback = Callable[[Size], Size]  # from the oriented image size to the minimum resolution
ReserveCallback = Callable[[int], object]  # called before decoding, with its peak memory in bytes

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
PEAK_BYTES_PER_PIXEL = 22  # over all intermediate copies, up to oriented RGB
MAX_HEADER_READS = 100_000
MAX_PIXEL_READS = 2_000_000


@dataclass(frozen=True)
class RawImage:
    """Decoded samples, before EXIF orientation and conversion to 8-bit RGB."""

    # uint8 or uint16 [height, width, bands]: gray or RGB, then any alpha
    values: "NDArray[Any]"
    size: Size  # full size. A JPEG's `values` may have a lower resolution
    orientation: int = 1
    bits: int | None = None  # significant bits of the 16, if the file declares them
    premultiplied: bool = False  # whether the colors are premultiplied by alpha
    unused_bands: int = 0  # additional bands in the file, such as infrared
    page_count: int = 1  # of the file


@dataclass(frozen=True)
class DecodeLimits:
    """The pixel limit, minimum resolution and memory reservation for one decode."""

    max_pixels: int
    get_min_size: MinSizeCallback | None
    reserve: ReserveCallback | None

    def validate_and_reserve(
        self, size: Size, bytes_per_pixel: float = PEAK_BYTES_PER_PIXEL
    ) -> None:
        """Enforce `max_pixels` and reserve memory. Readers call this before decoding."""
        width, height = size
        if width * height > self.max_pixels:
            raise TooLarge(
                f"The image is {width}x{height}, and the limit is {self.max_pixels:,} pixels. "
                "Downscale it, or raise --max-pixels."
            )
        if self.reserve is not None:
            # + 1 for the per-row overhead
            self.reserve(int((width + 1) * height * bytes_per_pixel))


class BoundedReader(io.BytesIO):
    """Limits a parser's reads and bytes, against files with very many or repeated segments."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._remaining_reads = MAX_HEADER_READS
        self._remaining_bytes = 4 * len(data) + 2**20

    def start_pixel_data(self) -> None:
        self._remaining_reads = MAX_PIXEL_READS

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._record_read(len(data))
        return data

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        size = super().readinto(buffer)
        self._record_read(size)
        return size

    def _record_read(self, size: int) -> None:
        self._remaining_reads -= 1
        self._remaining_bytes -= size
        if self._remaining_reads < 0 or self._remaining_bytes < 0:
            raise build_segment_limit_error()


def validate_page_index(page: int, page_count: int) -> None:
    if page >= page_count:
        raise NotInImage(
            f"page: the image has no page {page}. Its page count is {page_count}, "
            "and pages are counted from 0."
        )


def build_segment_limit_error() -> BadImage:
    return BadImage("The file has too many segments, chunks or strips. Re-encode the image.")


def build_pixel_type_error() -> BadImage:
    return BadImage(
        "Unsupported pixel type (32-bit, signed or floating-point): expected uint8 or uint16. "
        "Convert the image to 8 or 16 bits."
    )
