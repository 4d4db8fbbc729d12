"""Formats that Pillow decodes, and caller-supplied Pillow images.

`Image.open` is not used: its pixel limit is global, and belongs to the host program.
"""

import struct

from PIL import ExifTags, Image, ImageFile

from peakbox.imaging.formats.raw import (
    BoundedReader,
    DecodeLimits,
    RawImage,
    build_pixel_type_error,
)

_STRIP_PIXELS = 1 << 20  # pixels converted at a time, since each step allocates a copy


def read_with_plugin(
    plugin: type[ImageFile.ImageFile], data: bytes, limits: DecodeLimits
) -> RawImage:
    file = BoundedReader(data)
    with plugin(file) as image:
        limits.validate_and_reserve(image.size)
        file.start_pixel_data()
        return to_raw_image(image)


def to_raw_image(image: Image.Image) -> RawImage:
    import numpy as np  # a client with no extra imports this module without it

    image.load()
    if image.mode in ("I", "F"):
        raise build_pixel_type_error()
    # Read after loading: the TIFF decoder applies the tag itself, and removes it.
    orientation = get_exif_orientation(image)
    if image.mode.startswith("I;16"):
        return _read_gray16(image, orientation)

    mode = "RGBA" if image.has_transparency_data else "RGB"
    width, height = image.size
    values = np.empty((height, width, len(mode)), np.uint8)
    strip_height = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height)))
        values[top : top + strip_height] = np.asarray(
            strip if strip.mode == mode else strip.convert(mode)
        )
    return RawImage(values, image.size, orientation)


def get_exif_orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore corrupt EXIF too
        return 1
    return value if isinstance(value, int) else 1


def _read_gray16(image: Image.Image, orientation: int) -> RawImage:
    """Read 16-bit grayscale, which Pillow's `convert` would clip to white."""
    import numpy as np

    values = np.asarray(image).astype(np.uint16, copy=False)
    bands = [values]
    if "transparency" in image.info:
        is_opaque = values != image.info["transparency"]
        bands.append(is_opaque * np.uint16(0xFFFF))
    return RawImage(np.dstack(bands), image.size, orientation)
