"""The image types that the Python API accepts.

NumPy and the decoders are imported lazily, as a client may be installed without them.
"""

import os
from typing import TYPE_CHECKING, Any

from PIL import Image

from peakbox.errors import BadImage, BadParameter
from peakbox.files import read_image_file
from peakbox.imaging.formats.pillow import to_raw_image
from peakbox.imaging.formats.raw import RawImage, validate_page_index
from peakbox.imaging.pillow_only import encode_png, has_decoders, is_array

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from peakbox.imaging.decode import DecodedImage, MinSizeCallback, ReserveCallback

type ImageSource = (
    bytes | bytearray | memoryview | str | os.PathLike[str] | Image.Image | NDArray[Any]
)


def load_image(
    source: ImageSource,
    max_pixels: int,
    get_min_size: "MinSizeCallback | None" = None,
    reserve: "ReserveCallback | None" = None,
    page: int = 0,
) -> "DecodedImage":
    from peakbox.imaging.decode import convert_raw_image, decode_image

    if isinstance(source, Image.Image) or is_array(source):
        validate_page_index(page, 1)
        return convert_raw_image(_to_raw_image(source))
    if isinstance(source, str | os.PathLike):
        source = read_image_file(source, max_pixels)
    return decode_image(to_file_bytes(source), max_pixels, get_min_size, reserve, page)


def to_file_bytes(source: ImageSource) -> bytes:
    """Return the bytes of an image file for `source`. Pixels are encoded losslessly."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return read_image_file(source)
    if isinstance(source, Image.Image) or is_array(source):
        if has_decoders():
            return _encode_raw_png(_to_raw_image(source))
        _validate_pixels(source)
        return encode_png(source)
    raise BadParameter(
        "An image must be a path, file bytes, a Pillow image or a NumPy array, "
        f"not {type(source).__name__}."
    )


def _encode_raw_png(raw: RawImage) -> bytes:
    """Encode with the original bit depth and alpha, so that a server matches a `Detector`."""
    import cv2

    from peakbox.imaging.decode import apply_exif_orientation

    bgr_order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}
    values = raw.values.take(bgr_order[raw.values.shape[2]], axis=2)
    return cv2.imencode(".png", apply_exif_orientation(values, raw.orientation))[1].tobytes()


def _to_raw_image(source: "Image.Image | NDArray[Any]") -> RawImage:
    _validate_pixels(source)
    if isinstance(source, Image.Image):
        return to_raw_image(source)
    return RawImage(
        source if source.ndim == 3 else source[..., None], (source.shape[1], source.shape[0])
    )


def _validate_pixels(source: "Image.Image | NDArray[Any]") -> None:
    if not isinstance(source, Image.Image):
        _validate_array(source)
        return
    if 0 in source.size:
        raise BadImage("The image is empty: it has no pixels.")
    try:
        source.load()  # Pillow decodes lazily
    except (OSError, ValueError, AssertionError) as error:
        raise BadImage(f"The Pillow image is corrupt, or its file is closed: {error}") from error


def _validate_array(array: "NDArray[Any]") -> None:
    has_valid_shape = (
        array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,), (4,)) and array.size > 0
    )
    if array.dtype != "uint8" or not has_valid_shape:
        raise BadImage(
            "An array must be uint8 and [height, width], [height, width, 3] (RGB) or "
            f"[height, width, 4] (RGBA), not {array.dtype} {list(array.shape)}."
        )
