"""Sensor bit depths, TIFF layouts, and fourth bands that are not transparency."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from peakbox.errors import BadImage
from peakbox.imaging.decode import decode_image
from peakbox.imaging.inputs import load_image, to_file_bytes
from tests.support.blobs import encode_image

MAX_PIXELS = 100_000_000
RGB = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
GRAY = RGB[..., :1]
INFRARED = np.random.default_rng(1).integers(20, 200, (40, 48, 1), np.uint8)


def scale_to_bit_depth(values, bits):
    return values if bits == 8 else values.astype(np.uint16) << (bits - 8)


def encode_tiff(values, planar=False, **options):
    options.setdefault("photometric", "rgb" if values.shape[2] > 2 else "minisblack")
    if values.shape[2] == 1:
        values = values[..., 0]
    elif planar:
        values, options["planarconfig"] = np.moveaxis(values, 2, 0), "separate"
    else:
        options["planarconfig"] = "contig"
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def build_opencv_encoder(suffix):
    def write(values):
        order = [2, 1, 0, 3][: values.shape[2]] if values.shape[2] > 1 else [0]
        return cv2.imencode(suffix, values[..., order])[1].tobytes()

    return write


def assert_decodes_to(file, expected, note=None):
    decoded = decode_image(file, MAX_PIXELS)
    np.testing.assert_array_equal(decoded.pixels, np.broadcast_to(expected, decoded.pixels.shape))
    assert decoded.size == (48, 40)
    assert [note in text for _, text in decoded.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    "write", [build_opencv_encoder(".png"), build_opencv_encoder(".tif"), encode_tiff]
)
@pytest.mark.parametrize("values", [GRAY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_sensor_bit_depth_is_inferred_and_noted(write, values, bits):
    file = write(scale_to_bit_depth(values, bits).astype(np.uint16))
    assert_decodes_to(file, values, f"as {bits}-bit" if bits < 16 else None)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("values", [GRAY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_packed_tiff_uses_declared_bit_depth(planar, values, bits):
    dark = values // 8
    assert_decodes_to(encode_tiff(scale_to_bit_depth(dark, bits), planar, bitspersample=bits), dark)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"tile": (32, 32)},
        {"byteorder": ">"},
        {"bigtiff": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("extra_bands", [0, 1, 2])
@pytest.mark.parametrize("bits", [8, 16])
def test_tiff_layouts_decode_first_three_bands(options, planar, extra_bands, bits):
    values = scale_to_bit_depth(np.dstack([RGB, *[INFRARED] * extra_bands]), bits)
    file = encode_tiff(values, planar, extrasamples=["unspecified"] * extra_bands, **options)
    assert_decodes_to(file, RGB, f"has {3 + extra_bands} bands" if extra_bands else None)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_miniswhite_tiff_is_inverted(bits):
    inverted = 2**bits - 1 - scale_to_bit_depth(GRAY, bits)
    assert_decodes_to(encode_tiff(inverted, photometric="miniswhite", bitspersample=bits), GRAY)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("1", None), ("P", None), ("CMYK", "tiff_lzw"), ("YCbCr", "jpeg")],
)
def test_other_tiff_color_models_match_pillow(mode, compression):
    file = encode_image(Image.fromarray(RGB).convert(mode), "TIFF", compression=compression)
    assert_decodes_to(file, np.asarray(Image.open(io.BytesIO(file)).convert("RGB")))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "uint32"])
def test_unsupported_tiff_pixel_type_is_rejected(dtype):
    with pytest.raises(BadImage, match="Unsupported pixel type"):
        decode_image(encode_tiff(RGB.astype(dtype)), MAX_PIXELS)


ALPHA_ENCODERS = {
    "png": build_opencv_encoder(".png"),
    "deep png": lambda values: build_opencv_encoder(".png")(values * np.uint16(257)),
    "webp": lambda values: encode_image(Image.fromarray(values), "WEBP", lossless=True, exact=True),
    "tiff": lambda values: encode_tiff(values, extrasamples=["unassalpha"]),
    "planar tiff": lambda values: encode_tiff(
        values * np.uint16(257), True, extrasamples=["unassalpha"]
    ),
}


@pytest.mark.parametrize("kind", ALPHA_ENCODERS)
def test_alpha_is_ignored_unless_it_resembles_transparency(kind):
    write = ALPHA_ENCODERS[kind]
    assert_decodes_to(write(np.dstack([RGB, 0 * INFRARED])), RGB, "would hide every pixel")
    assert_decodes_to(write(np.dstack([RGB, INFRARED])), RGB, "like an infrared band")

    mask = np.zeros_like(INFRARED)
    mask[10:20, 10:20] = 255
    assert_decodes_to(write(np.dstack([RGB, mask])), np.where(mask, RGB, 255))
    in_margins = np.dstack([RGB, INFRARED]) * (mask > 0)
    assert_decodes_to(write(in_margins), in_margins[..., :3], "like an infrared band")
    alpha_only = np.dstack([0 * RGB, INFRARED])
    assert_decodes_to(write(alpha_only), 255 - INFRARED)


def test_premultiplied_alpha_is_not_applied_twice():
    values = np.full((40, 48, 4), 255, np.uint8)
    values[0] = (128, 0, 0, 128)
    decoded = decode_image(encode_tiff(values, extrasamples=["assocalpha"]), MAX_PIXELS)
    assert decoded.pixels[0, 0].tolist() == [255, 127, 127]


@pytest.mark.parametrize(
    "source",
    [np.dstack([RGB, INFRARED]), Image.fromarray(scale_to_bit_depth(GRAY, 12)[..., 0])],
    ids=["array", "pillow"],
)
def test_client_encoding_preserves_pixels_and_notes(source):
    local, remote = load_image(source, MAX_PIXELS), decode_image(to_file_bytes(source), MAX_PIXELS)
    np.testing.assert_array_equal(local.pixels, remote.pixels)
    assert local.notes == remote.notes != ()
