"""Encoding and decoding with only Pillow, for a client installed without extras.

With the `tools` extra, OpenCV encodes faster, and `decode_image` reads all server formats.
"""

import io
import sys
import zlib
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image, ImageOps

from peakbox.errors import BadImage
from peakbox.imaging.formats.pillow import get_exif_orientation
from peakbox.imaging.formats.raw import build_pixel_type_error

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import TypeIs


@cache
def has_decoders() -> bool:
    return all(find_spec(package) for package in ("numpy", "cv2", "simplejpeg"))


def is_array(value: object) -> "TypeIs[NDArray[Any]]":
    """Test for an ndarray without importing NumPy, which its owner has already imported."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def encode_png(source: "Image.Image | NDArray[Any]") -> bytes:
    """Encode with the source's bit depth, alpha and orientation, for the server to apply."""
    if not isinstance(source, Image.Image):
        source = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if source.mode in ("I", "F"):
        raise build_pixel_type_error()
    exif = Image.Exif()
    if (orientation := get_exif_orientation(source)) in range(2, 9):
        exif[ExifTags.Base.Orientation] = orientation
    options: dict[str, Any] = {}
    if source.mode.startswith("I;16"):
        byte_order = "I;16B" if source.mode == "I;16B" else "I;16"
        image = Image.frombytes(byte_order, source.size, source.tobytes())
        options["transparency"] = source.info.get("transparency")
    else:
        image = source.convert("RGBA" if source.has_transparency_data else "RGB")
        image.info = {}
    file = io.BytesIO()
    image.save(file, "PNG", exif=exif, compress_level=1, compress_type=zlib.Z_RLE, **options)
    return file.getvalue()


def decode_with_pillow(data: bytes, page: int = 0) -> Image.Image:
    """Decode to EXIF-oriented 8-bit RGB, with any transparency composited on white."""
    try:
        with Image.open(io.BytesIO(data)) as opened:
            opened.seek(page)
            image = ImageOps.exif_transpose(opened)
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadImage(
            f"Pillow cannot read the image ({error}). Peakbox's `tools` extra reads more formats."
        ) from error
    if image.mode.startswith("I;16"):  # `convert` would clip these values to white
        image = image.convert("I")
        scale = 255 / max(255, int(image.getextrema()[1]))  # type: ignore[arg-type]
        image = image.point(lambda value: value * scale).convert("L")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
