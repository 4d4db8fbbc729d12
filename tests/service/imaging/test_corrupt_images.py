"""Truncated files, valid files that look truncated, and files that would exhaust a decoder."""

import io
import struct
import subprocess
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from peakbox.errors import BadImage
from peakbox.imaging.decode import decode_image
from tests.support.blobs import encode_image
from tests.support.shared import get_test_data_path

MAX_PIXELS = 210_000_000
NOISE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
IMAGE = Image.fromarray(NOISE).resize((128, 96), Image.BICUBIC)
END_MARKER = b"\xff\xd9"
SCAN_MARKER = b"\xff\xda"

JPEGS = {
    "baseline": encode_image(IMAGE, "JPEG"),
    "gray": encode_image(IMAGE.convert("L"), "JPEG"),
    "cmyk": encode_image(IMAGE.convert("CMYK"), "JPEG"),
    "progressive": encode_image(IMAGE, "JPEG", progressive=True),
    "restarts": encode_image(IMAGE, "JPEG", restart_marker_rows=1),
    "stray bytes": encode_image(IMAGE, "JPEG").replace(SCAN_MARKER, b"\0\0" + SCAN_MARKER),
    "odd revision": encode_image(IMAGE, "JPEG").replace(b"JFIF\0\1", b"JFIF\0\3"),
}


def decode_reference(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


@pytest.mark.parametrize("kind", JPEGS)
def test_complete_jpeg_is_decoded_with_any_trailing_bytes(kind):
    complete = JPEGS[kind]
    suffixed = (complete + bytes(100), complete + JPEGS["gray"])
    for file in (complete, complete[:-2], complete[:-1], *suffixed):
        np.testing.assert_array_equal(
            decode_image(file, MAX_PIXELS).pixels, decode_reference(complete)
        )


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize(
    "suffix", [b"", END_MARKER, JPEGS["baseline"]], ids=["none", "marker", "frame"]
)
@pytest.mark.parametrize("get_min_size", [None, lambda _: (20, 20)], ids=["full", "reduced"])
def test_truncated_jpeg_is_rejected_with_any_trailing_bytes(kind, suffix, get_min_size):
    for fraction in (0.5, 0.8):
        truncated = JPEGS[kind][: int(len(JPEGS[kind]) * fraction)]
        with pytest.raises(BadImage, match="truncated"):
            decode_image(truncated + suffix, MAX_PIXELS, get_min_size)


def test_progressive_jpeg_truncated_between_scans_is_rejected():
    complete = JPEGS["progressive"]
    with pytest.raises(BadImage, match="truncated"):
        decode_image(complete[: complete.rindex(SCAN_MARKER)], MAX_PIXELS)


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_jpeg_subsampling_and_downscaling_match_opencv(sampling, factor):
    option = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    file = cv2.imencode(".jpg", np.asarray(IMAGE), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, option])[1]
    flag = getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}", cv2.IMREAD_COLOR)
    decoded = decode_image(
        file.tobytes(), MAX_PIXELS, lambda _: (128 // factor - 1, 96 // factor - 1)
    )
    np.testing.assert_array_equal(decoded.pixels, cv2.imdecode(file, flag)[..., ::-1])


def test_lossless_jpeg_is_decoded_at_full_size():
    pixels = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    file = imagecodecs.jpeg8_encode(pixels, lossless=True)
    assert np.array_equal(decode_image(file, 10**6, lambda _: (30, 20)).pixels, pixels)


def encode_heic(image):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=90, enc_params={"preset": "ultrafast"})
    return file.getvalue()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "HEIF"])
def test_other_formats_decode_and_reject_truncation(format):
    image = IMAGE.crop((0, 0, 125, 93))
    complete = encode_heic(image) if format == "HEIF" else encode_image(image, format)
    assert np.abs(decode_image(complete, MAX_PIXELS).pixels.astype(int) - image).mean() < 12
    for fraction in (0.5, 0.9):
        with pytest.raises(BadImage, match="truncated"):
            decode_image(complete[: int(len(complete) * fraction)], MAX_PIXELS)


def test_heic_with_missing_tiles_is_rejected():
    complete = get_test_data_path("data/images/formats/heic/arrow.heic").read_bytes()
    with pytest.raises(BadImage, match="truncated"):
        decode_image(complete[: len(complete) * 9 // 10], MAX_PIXELS)


def test_heic_error_names_missing_extra(monkeypatch):
    file = encode_heic(IMAGE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadImage, match="`heic` extra"):
        decode_image(file, MAX_PIXELS)


def test_png_with_large_metadata_is_decoded_and_oriented():
    text, exif = PngInfo(), Image.Exif()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    exif[0x0112] = 3
    file = encode_image(IMAGE, pnginfo=text, icc_profile=bytes(3_000_000), exif=exif)
    np.testing.assert_array_equal(decode_image(file, MAX_PIXELS).pixels, IMAGE.rotate(180))


def build_jpeg_with_many_scans():
    complete = encode_image(Image.new("L", (6000, 6000)), "JPEG", progressive=True)
    return complete[:-2] + complete[complete.rindex(SCAN_MARKER) : -2] * 5000 + END_MARKER


def build_png_with_many_chunks():
    complete = encode_image(IMAGE)
    empty = struct.pack(">I4sI", 0, b"prVt", zlib.crc32(b"prVt"))
    return complete[:33] + empty * 3_000_000 + complete[33:]


def build_gif_with_long_comment():
    return encode_image(IMAGE, "GIF", comment=b"x").replace(b"!\xfe\1x", b"!\xfe" + b"\1x" * 10**7)


def build_bmp_with_many_runs():
    header = encode_image(Image.new("L", (100, 100)), "BMP")[:1078]
    return header[:30] + struct.pack("<I", 1) + header[34:] + b"\0\2\0\0" * 10**7


def build_tiff_with_tags(tags, shape, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros(shape, np.uint8), compression="zlib", **options)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for name, value in tags.items():
            tiff.pages[0].tags[name].overwrite(value)
    return file.getvalue()


MALICIOUS_FILES = {
    "over 100 scans": build_jpeg_with_many_scans,
    "too many segments: jpeg": lambda: b"\xff\xd8" + b"\xff\xfe\0\2" * 10**7 + JPEGS["gray"][2:],
    "too many segments: png": build_png_with_many_chunks,
    "too many segments: gif": build_gif_with_long_comment,
    "too many segments: bmp": build_bmp_with_many_runs,
    "too many segments: tiff": lambda: build_tiff_with_tags(
        {"ImageLength": 10**8}, (2, 1), rowsperstrip=1
    ),
    "tiles are far larger": lambda: build_tiff_with_tags(
        {"TileWidth": 2**16, "TileLength": 2**16}, (16, 16), tile=(16, 16)
    ),
}
RLIMITED_DECODE_SCRIPT = """
import resource, sys
from peakbox.errors import BadImage
from peakbox.imaging.decode import decode_image

resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_DATA, (1500 * 2**20,) * 2)
try:
    decode_image(sys.stdin.buffer.read(), 210_000_000)
except BadImage as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cause", MALICIOUS_FILES)
def test_malicious_file_is_rejected_within_rlimits(cause):
    stdout = subprocess.check_output(
        [sys.executable, "-c", RLIMITED_DECODE_SCRIPT], input=MALICIOUS_FILES[cause]()
    )
    assert cause.partition(":")[0] in stdout.decode()


def test_decoding_ignores_pillow_global_pixel_limit(monkeypatch):
    files = [encode_image(IMAGE, format) for format in ("JPEG", "PNG", "BMP", "TIFF")]
    files.append(encode_image(IMAGE.convert("CMYK"), "TIFF"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    monkeypatch.setattr("peakbox.imaging.formats.pillow._STRIP_PIXELS", 1000)
    for file in files:
        assert decode_image(file, MAX_PIXELS).size == IMAGE.size
    assert Image.MAX_IMAGE_PIXELS == 2000
