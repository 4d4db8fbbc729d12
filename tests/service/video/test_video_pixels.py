"""The pixels of interlaced, HDR, untagged, YCgCo and anamorphic videos."""

import errno
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest

from peakbox import Detector
from peakbox.errors import BadImage
from peakbox.video.file import read_frames
from peakbox.video.writer import VideoWriter
from tests.support.jobs import run_detect
from tests.support.videos import make_frame, save_video, set_display_matrix

CASES = Path(__file__).parent / "cases"


def read_first_frame(path):
    return next(read_frames(str(path))).to_rgb()


def save_solid_video(path, yuv, size=(16, 16), pixel_format="yuv444p", **color_tags):
    """Save one lossless frame whose planes have the values `yuv`."""
    frame = av.VideoFrame(*size, pixel_format)
    dtype = np.dtype("<u2" if pixel_format.endswith("le") else "u1")
    for plane, value in zip(frame.planes, yuv, strict=True):
        plane.update(np.full(plane.buffer_size // dtype.itemsize, value, dtype))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "ffv1", 10, width=size[0], height=size[1], pix_fmt=pixel_format
        )
        for name, value in color_tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_interlaced_video_gives_the_boxes_of_the_progressive_one():
    with Detector("cells-centernet") as detector:
        actual, expected = (
            [sorted(result.boxes.tolist()) for result in detector.detect_video(CASES / name)]
            for name in ("interlaced.ts", "progressive.ts")
        )
    assert np.shape(actual) == (5, 2, 4)
    np.testing.assert_allclose(actual, expected, atol=3)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "mpeg2video"), ("a.mp4", "libx264")])
@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_frame_shows_its_first_field(tmp_path, name, codec, field_order):
    expected, later = make_frame(red=(32, 32, 96, 96)), make_frame(red=(128, 32, 192, 96))
    second_field = slice(int(field_order == "tff"), None, 2)
    woven = expected.copy()
    woven[second_field] = later[second_field]
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=256, height=192, format="rgb24", time_base=Fraction(1, 25)),
        graph.add("setfield", field_order),
        graph.add("scale", "interl=1"),
        graph.add("format", "yuv420p"),
        graph.add("buffersink"),
    ).configure()
    with av.open(str(tmp_path / name), "w") as container:
        options = {"flags": "+ildct+ilme", "b": "8M", "x264-params": f"{field_order}=1"}
        stream = container.add_stream(codec, 25, options=options, width=256, height=192)
        for index in range(3):
            frame = av.VideoFrame.from_ndarray(woven, "rgb24")
            frame.pts = index
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode())

    pixels = read_first_frame(tmp_path / name)

    for columns in (slice(40, 88), slice(136, 184)):
        np.testing.assert_allclose(pixels[40:88, columns], expected[40:88, columns], atol=12)


@pytest.mark.parametrize("name", ["hlg.mov", "pq.mp4"])
def test_hdr_video_gives_the_colors_of_the_sdr_one(name):
    points = ([185, 135], [5, 45])  # the background and a cell
    actual, expected = read_first_frame(CASES / name), read_first_frame(CASES / "sdr.mp4")
    np.testing.assert_allclose(actual[points], expected[points], atol=8)


# BT.2408 gives the signal levels of an 18% gray card and of reference white.
@pytest.mark.parametrize(("transfer", "gray", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_levels_map_to_sdr_without_clipping_highlights(tmp_path, transfer, gray, white):
    def convert_level(level):
        yuv = (round(64 + 876 * level), 512, 512)
        tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9, "color_range": 1}
        path = save_solid_video(tmp_path / "a.mkv", yuv, pixel_format="yuv420p10le", **tags)
        return int(read_first_frame(path)[8, 8, 1])

    assert convert_level(0) == 0
    assert convert_level(gray) == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert 235 < convert_level(white) < convert_level(white + 0.05) < convert_level(1)


@pytest.mark.parametrize(
    ("size", "yuv", "tags"),
    [
        ((1280, 720), (82, 112, 194), {}),  # BT.709
        ((720, 1280), (82, 112, 194), {}),
        ((720, 576), (94, 107, 194), {}),  # BT.601
        ((1280, 720), (94, 107, 194), {"colorspace": 6}),
        ((16, 16), (82, 90, 203), {"colorspace": 8, "color_range": 2}),  # YCgCo
        ((16, 16), (87, 96, 192), {"colorspace": 8, "color_range": 1}),
    ],
)
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p10le"])
def test_matrix_follows_tag_or_resolution(tmp_path, size, yuv, tags, pixel_format):
    """Check plane values that encode RGB (195, 45, 45)."""
    if pixel_format.endswith("10le"):
        yuv = [4 * value for value in yuv]
    path = save_solid_video(tmp_path / "a.mkv", yuv, size, pixel_format, **tags)
    np.testing.assert_allclose(read_first_frame(path)[8, 8], (195, 45, 45), atol=3)


def test_unsupported_matrix_is_named(tmp_path):
    path = save_solid_video(tmp_path / "a.mkv", (99, 128, 128), colorspace=14)  # ICtCp
    with pytest.raises(BadImage, match="matrix coefficients 14"):
        read_first_frame(path)


@pytest.mark.parametrize("options", [("--track",), ()])
@pytest.mark.parametrize("is_rotated", [False, True])
def test_cvat_boxes_of_anamorphic_video_are_in_stored_pixels(server, tmp_path, options, is_rotated):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    frames = [make_frame(red=(40, 20, 120, 80))] * 2
    path = save_video(tmp_path / "a.mp4", frames, prepare=set_aspect_ratio)
    if is_rotated:
        set_display_matrix(path, 0, 1, -1, 0)

    run_detect(server, tmp_path, path, *options, "-o", "out.xml")

    root = ElementTree.parse(tmp_path / "out.xml")
    width = root.findtext(".//width") if options else root.find("image").get("width")
    box = [float(root.find(".//box").get(name)) for name in ("xtl", "ytl", "xbr", "ybr")]
    assert width == ("192" if is_rotated else "256")
    expected = (112, 40, 172, 120) if is_rotated else (40, 20, 120, 80)
    np.testing.assert_allclose(box, expected, atol=6)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("frame_count", [1, 60])
def test_writer_reports_full_disk(suffix, live, frame_count):
    def write_video():
        with VideoWriter(Path("/dev/full"), suffix, live) as writer:
            for index in range(frame_count):
                writer.add_frame(make_frame(), index / 10)

    with pytest.raises(OSError, match="No space") as raised:
        write_video()
    assert raised.value.errno == errno.ENOSPC
