import math
import re

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from peakbox.errors import BadImage, TooLarge
from peakbox.files import find_images
from peakbox.imaging.decode import decode_image
from tests.support.blobs import draw_scene, encode_image
from tests.support.shared import get_test_data_path

MAX_PIXELS = 100_000_000
SCENE = draw_scene((64, 48), red=(8, 8, 32, 24))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_all_formats_decode_to_same_pixels(format):
    decoded = decode_image(
        encode_image(SCENE, format, quality=95)
        if format == "JPEG"
        else encode_image(SCENE, format),
        MAX_PIXELS,
    )
    assert decoded.size == (64, 48)
    assert np.abs(decoded.pixels.astype(int) - np.asarray(SCENE)).mean() < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_in_each_container(format, orientation):
    tagged = SCENE.copy()
    tagged.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(tagged)

    decoded = decode_image(encode_image(SCENE, format, exif=tagged.getexif()), MAX_PIXELS)

    assert decoded.size == expected.size
    assert np.abs(decoded.pixels.astype(int) - np.asarray(expected)).mean() < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(format):
    file = encode_image(SCENE, format, exif=b"Exif\0\0" + bytes(8), dpi=(72, 72))
    assert decode_image(file, MAX_PIXELS).size == (64, 48)


def test_transparency_is_composited_on_white():
    transparent = Image.new("RGBA", (2, 1))
    transparent.putpixel((1, 0), (255, 0, 0, 255))
    assert decode_image(encode_image(transparent), MAX_PIXELS).pixels.tolist() == [
        [[255, 255, 255], [255, 0, 0]]
    ]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    gray16 = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))
    assert decode_image(encode_image(gray16, format), MAX_PIXELS).pixels[0, :, 0].tolist() == [
        0,
        128,
        255,
    ]


@pytest.mark.slow
def test_every_sample_file_decodes_to_rgb():
    files = find_images([get_test_data_path("data/images")])
    assert len(files) > 200
    for file in files:
        decoded = decode_image(file.read_bytes(), MAX_PIXELS)
        assert decoded.pixels.shape == (decoded.size[1], decoded.size[0], 3), file
        assert decoded.pixels.dtype == np.uint8, file


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encode_image(SCENE, "PPM"), "not an image"),
        (encode_image(SCENE.convert("F"), "TIFF"), "32-bit"),
        (encode_image(SCENE.convert("I"), "TIFF"), "32-bit"),
        (encode_image(SCENE, "JPEG")[:-60], "truncated"),
        (encode_image(SCENE, "JPEG", progressive=True)[:-60], "truncated"),
        (encode_image(SCENE, "PNG")[:-60], "truncated"),
    ],
    ids=[
        "empty",
        "text",
        "unlisted format",
        "floats",
        "wide integers",
        "short jpeg",
        "short progressive jpeg",
        "short png",
    ],
)
def test_invalid_file_error_names_cause(data, cause):
    with pytest.raises(BadImage, match=cause):
        decode_image(data, MAX_PIXELS)


def test_pixel_limit_is_checked_from_header():
    header_only = encode_image(Image.new("1", (4000, 3000)))[:100]
    with pytest.raises(TooLarge, match="4000x3000"):
        decode_image(header_only, 1_000_000)


@pytest.mark.parametrize("size", [(2400, 1600), (2401, 1601)])
def test_downscaled_jpeg_decode_preserves_positions(size):
    image = Image.new("L", size)
    image.paste(255, (2200, 1400, 2300, 1500))

    decoded = decode_image(
        encode_image(image, "JPEG", quality=95), MAX_PIXELS, lambda _: (256, 192)
    )

    height, width = decoded.pixels.shape[:2]
    assert (decoded.size, width) == (size, math.ceil(size[0] / 8))
    center = [
        np.average(np.arange(cells) + 0.5, weights=decoded.pixels.sum(others)) * side / cells
        for cells, side, others in ((width, size[0], (0, 2)), (height, size[1], (1, 2)))
    ]
    assert center == pytest.approx([2250, 1450], abs=0.5)


def test_real_jpegs_match_pillow_and_reject_truncation():
    for file in sorted(get_test_data_path("data/images/formats").glob("*/*.jpg")):
        data = file.read_bytes()
        expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        assert np.abs(decode_image(data, MAX_PIXELS).pixels.astype(int) - expected).mean() < 0.5, (
            file
        )
        with pytest.raises(BadImage):
            decode_image(data[: len(data) // 2], MAX_PIXELS)


def composite_on_white(bgra, use_alpha):
    """Convert libpng's samples, as OpenCV returns them, to 8-bit RGB on white."""
    values = np.atleast_3d(bgra / np.iinfo(bgra.dtype).max)
    color = values[..., 2::-1] if values.shape[2] > 2 else values[..., :1]
    alpha = values[..., 3:] if values.shape[2] == 4 and use_alpha else 1
    return 255 * (color * alpha + 1 - alpha)


def test_pngsuite_matches_libpng():
    files = sorted(get_test_data_path("data/images/pngsuite").glob("*.png"))
    # OpenCV ignores a grayscale image's tRNS chunk, and the orientation.
    for file in (file for file in files if not re.match("t...0g|exif", file.name)):
        decoded = decode_image(file.read_bytes(), MAX_PIXELS)
        # In these files, alpha is a gradient over the full image.
        assert bool(decoded.notes) == bool(re.search("[46]a(08|16)", file.name)), file.name
        expected = composite_on_white(cv2.imread(file, cv2.IMREAD_UNCHANGED), not decoded.notes)
        assert np.abs(decoded.pixels - expected).max() < 2.5, file.name


@pytest.mark.parametrize("name", ["tbbn0g04", "tbwn0g16", "tbrn2c08", "tbbn2c16", "tbbn3p08"])
def test_color_key_transparency_is_composited_on_white(name):
    pixels = decode_image(
        get_test_data_path(f"data/images/pngsuite/{name}.png").read_bytes(), MAX_PIXELS
    ).pixels
    assert pixels[0, 0].tolist() == [255, 255, 255]


def load_thumbnail(name):
    pixels = decode_image(get_test_data_path(f"data/images/{name}").read_bytes(), MAX_PIXELS).pixels
    return cv2.resize(pixels, (32, 32), interpolation=cv2.INTER_AREA).astype(int)


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("avif/kimono.rotate90.avif", "avif/kimono.avif"),
        ("avif/hato.profile0.10bpc.yuv420.avif", "avif/hato.profile0.8bpc.yuv420.avif"),
        ("avif/hopper.avif", "reference/hopper.png"),
        ("webp/hopper.webp", "reference/hopper.png"),
        ("webp/hopper_orientation_6.webp", "reference/hopper.png"),
        ("gif/hopper.gif", "reference/hopper.png"),
        ("cmyk/african_elephants_cmyk.jpg", "reference/african_elephants.jpg"),
        ("bit16/16bit.MM.cropped.tif", "bit16/16bit.cropped.tif"),
    ],
)
def test_third_party_conversions_match_original(name, original):
    assert (
        np.abs(load_thumbnail(f"formats/{name}") - load_thumbnail(f"formats/{original}")).mean() < 5
    )


@pytest.mark.parametrize("name", ["Landscape", "Portrait"])
def test_real_files_in_all_exif_orientations_match(name):
    expected, *others = (load_thumbnail(f"exif-orientation/{name}_{n}.jpg") for n in range(1, 9))
    assert max(np.abs(other - expected).mean() for other in others) < 3


@pytest.mark.slow
def test_heic_rotation_is_applied_once():
    # Both the container and EXIF specify the rotation, and the stored width is 4032.
    assert decode_image(
        get_test_data_path("data/images/formats/heic/arrow.heic").read_bytes(), MAX_PIXELS
    ).size == (
        3024,
        4032,
    )


def test_animation_decodes_first_frame():
    for format in ("GIF", "WEBP", "PNG", "TIFF", "MPO"):
        file = encode_image(
            SCENE, format, save_all=True, append_images=[draw_scene((64, 48))], quality=95
        )
        assert np.abs(decode_image(file, MAX_PIXELS).pixels.astype(int) - SCENE).mean() < 4, format
