"""Video decoding across containers, codecs and kinds of corruption, and video encoding."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from peakbox.config import EngineConfig
from peakbox.errors import BadImage
from peakbox.video.file import read_frames
from peakbox.video.frames import DecodeFailure, Frame
from peakbox.video.writer import VideoWriter
from tests.support.videos import (
    corrupt_packet,
    find_packet_ranges,
    find_red_box,
    get_expected_box,
    make_frame,
    save_video,
    set_display_matrix,
)

B_FRAMES = {"bf": "2", "b_strategy": "0"}


def read_video(path, every=1):
    return list(read_frames(str(path), every))


def assert_frames(frames, indices):
    assert [(item.index, round(item.time, 2)) for item in frames] == [(n, n / 10) for n in indices]
    boxes = [find_red_box(item.to_rgb()) for item in frames]
    np.testing.assert_allclose(boxes, list(map(get_expected_box, indices)), atol=1)


@pytest.mark.parametrize(
    ("name", "codec", "format"),
    [
        ("a.mp4", "libx264", None),
        ("a.mov", "mpeg4", None),
        ("a.mkv", "libx264", None),
        ("a.webm", "libvpx", None),
        ("a.avi", "libx264", None),
        ("a.avi", "mpeg4", None),
        ("a.flv", "libx264", None),
        ("a.asf", "wmv2", None),
        ("a.ts", "libx264", None),
        ("a.264", "libx264", "h264"),
    ],
)
def test_valid_video_yields_all_frames_with_timestamps(tmp_path, name, codec, format):
    encoder = B_FRAMES if codec in ("libx264", "mpeg4") else None
    frames = read_video(save_video(tmp_path / name, codec=codec, format=format, encoder=encoder))
    assert_frames(frames, range(20))
    assert [item.is_last for item in frames] == [False] * 19 + [True]
    assert not any(item.notes for item in frames)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
@pytest.mark.parametrize("mid_packet", [False, True])
@pytest.mark.parametrize("kept_count", [10, 17])
def test_truncated_video_ends_with_decode_failure(tmp_path, name, mid_packet, kept_count):
    path = save_video(tmp_path / name, codec="libx264", encoder={"bf": "0"})
    packets = find_packet_ranges(path)
    end = sum(packets[kept_count]) // 2 if mid_packet else packets[kept_count - 1][1]
    path.write_bytes(path.read_bytes()[:end])

    *frames, failure = read_video(path)

    assert_frames(frames, range(kept_count))
    assert (failure.index, failure.is_truncated) == (kept_count, True)
    assert not any(item.is_last for item in [*frames, failure])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("corrupt_index", [3, 18])
def test_corrupt_packet_loses_one_frame(tmp_path, name, corrupt_index):
    path = save_video(tmp_path / name, codec="libx264", encoder={"bf": "0"})
    corrupt_packet(path, corrupt_index)

    items = read_video(path)

    assert [item.index for item in items if isinstance(item, DecodeFailure)] == [corrupt_index]
    assert [item.index for item in items if isinstance(item, Frame) and item.notes] == [
        corrupt_index + 1
    ]
    assert_frames(
        items[:corrupt_index] + items[corrupt_index + 2 :],
        [n for n in range(20) if not corrupt_index <= n < corrupt_index + 2],
    )
    assert [item.index for item in read_video(path, every=5)] == sorted(
        [0, 5, 10, 15, corrupt_index]
    )


def test_lost_b_frame_has_presentation_order_index(tmp_path):
    path = save_video(tmp_path / "a.mp4", codec="libx264", encoder=B_FRAMES)
    corrupt_packet(path, 3)  # decoding order is 0, 3, 1, 2
    items = read_video(path)
    assert [item.index for item in items if isinstance(item, DecodeFailure)] == [2]
    assert_frames(items[5:], range(5, 20))


def test_longer_audio_stream_is_not_truncation(tmp_path):
    def add_audio(stream):
        audio = stream.container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        stream.container.mux(audio.encode(silence))

    assert_frames(read_video(save_video(tmp_path / "a.mkv", prepare=add_audio)), range(20))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_variable_frame_rate_timestamps_are_preserved(tmp_path, name):
    frames = read_video(save_video(tmp_path / name, 4, times=[0, 1, 9, 30]))
    assert [(item.index, round(item.time, 2)) for item in frames] == list(
        enumerate([0, 0.1, 0.9, 3])
    )


def test_time_is_monotonic_across_concatenated_recordings(tmp_path):
    path = save_video(tmp_path / "a.ts", 16, "libx264", encoder=B_FRAMES)
    path.write_bytes(path.read_bytes() * 2)
    frames = read_video(path)
    assert [round(item.time, 2) for item in frames] == [n / 10 for n in range(32)]


def test_mpegts_truncated_mid_frame_ends_with_decode_failure(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 192, 256, 3), np.uint8)
    path = save_video(tmp_path / "a.ts", list(noise), "libx264", encoder={"bf": "0"})
    path.write_bytes(path.read_bytes()[: -188 * 20])
    assert [type(item) for item in read_video(path)] == [Frame] * 5 + [DecodeFailure]


def test_frames_trimmed_by_edit_list_are_not_errors(tmp_path):
    frames = read_video(save_video(tmp_path / "a.mp4", times=range(-7, 13)))
    assert [item.index for item in frames] == list(range(13))
    np.testing.assert_allclose(find_red_box(frames[0].to_rgb()), get_expected_box(7), atol=1)


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, quarter_turns, mirrored):
    path = save_video(tmp_path / "a.mp4", 1)
    matrix = np.diag([-1 if mirrored else 1, 1]) @ np.linalg.matrix_power(
        [[0, 1], [-1, 0]], quarter_turns
    )
    set_display_matrix(path, *matrix.flat)

    (frame,) = read_video(path)

    stored = make_frame(red=get_expected_box(0))
    # clockwise
    expected = np.rot90(np.fliplr(stored) if mirrored else stored, -quarter_turns)
    assert frame.to_rgb().shape == expected.shape
    np.testing.assert_allclose(find_red_box(frame.to_rgb()), find_red_box(expected), atol=1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_sample_aspect_ratio_is_applied(tmp_path, name):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frame, *_ = read_video(save_video(tmp_path / name, 3, "libx264", set_aspect_ratio))
    assert frame.to_rgb().shape == (192, 512, 3)
    np.testing.assert_allclose(find_red_box(frame.to_rgb()), (20, 20, 180, 80), atol=2)


@pytest.mark.parametrize(
    ("colorspace", "is_full_range", "yuv"),
    [(1, False, (82, 112, 194)), (1, True, (77, 110, 203)), (6, False, (94, 107, 194))],
)
def test_rgb_conversion_uses_stream_colorspace_and_range(tmp_path, colorspace, is_full_range, yuv):
    """Check YUV values that encode RGB (195, 45, 45) in BT.709 or BT.601."""
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=16, pix_fmt="yuv444p")
        stream.codec_context.colorspace = colorspace
        stream.codec_context.color_range = 1 + is_full_range
        planes = np.tile(np.uint8(yuv)[:, None, None], (1, 16, 16))
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")))
        container.mux(stream.encode())
    (frame,) = read_video(tmp_path / "a.mkv")
    np.testing.assert_allclose(frame.to_rgb()[8, 8], (195, 45, 45), atol=3)


def test_non_utf8_metadata_is_ignored(tmp_path):
    path = save_video(
        tmp_path / "a.avi", 2, prepare=lambda s: s.container.metadata.update(title="cafe")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert_frames(read_video(path), range(2))


def test_frame_over_max_pixels_is_rejected_before_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(EngineConfig, "max_pixels", 256 * 192 - 1)
    (frame,) = read_video(save_video(tmp_path / "a.mp4", 1))
    with pytest.raises(BadImage, match="are 256x192, and the limit"):
        frame.to_rgb()


def test_modifying_pixels_does_not_affect_next_frame(tmp_path):
    def set_rgb_format(stream):
        stream.codec_context.pix_fmt = "rgb24"

    for frame in read_frames(str(save_video(tmp_path / "a.mov", 5, "qtrle", set_rgb_format))):
        frame.to_rgb()[150:] = 0
        assert frame.to_rgb()[150:].min() == 120


def test_live_video_is_playable_before_close(tmp_path):
    with VideoWriter(tmp_path / "a.mp4", ".mp4", live=True) as writer:
        for index in range(400):
            writer.add_frame(make_frame((32, 32)), index / 25)
        (tmp_path / "so-far.mp4").write_bytes((tmp_path / "a.mp4").read_bytes())
    assert len(read_video(tmp_path / "so-far.mp4")) >= 200


def test_video_without_decodable_frames_is_rejected(tmp_path):
    path = save_video(tmp_path / "a.mp4", 1, "libx264")
    corrupt_packet(path, 0)
    with pytest.raises(BadImage, match="damaged"):
        read_video(path)


@pytest.mark.parametrize(("suffix", "live"), [(".mp4", False), (".mp4", True), (".mkv", False)])
def test_encoded_video_preserves_timestamps_and_colors(tmp_path, suffix, live):
    # FFmpeg finds no start time in a Matroska file of under eight frames.
    path, times = tmp_path / f"a{suffix}", [0, 0.04, 0.08, 0.12, 0.16, 0.2, 0.5, 1.0]
    with VideoWriter(path, suffix, live) as writer:
        for index, time in enumerate(times):
            writer.add_frame(make_frame((255, 191), red=get_expected_box(index)), time)

    capture = cv2.VideoCapture(str(path))  # another build of FFmpeg
    for index, time in enumerate(times):
        pixels = capture.read()[1][..., ::-1]
        assert capture.get(cv2.CAP_PROP_POS_MSEC) == pytest.approx(1000 * time)
        np.testing.assert_allclose(find_red_box(pixels), get_expected_box(index), atol=1)
        np.testing.assert_allclose(pixels[50, 60], (255, 0, 0), atol=6)
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            256,
            192,
        )
        assert container.duration == 1_500_000


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(("rate", "count"), [(60, 12), (0.125, 12), (25, 1)])
def test_encoded_video_declares_frame_rate(tmp_path, suffix, rate, count):
    path = tmp_path / f"a{suffix}"
    with VideoWriter(path, suffix) as writer:
        for index in range(count):
            writer.add_frame(make_frame(), index / rate)

    with av.open(str(path)) as container:
        assert container.streams.video[0].average_rate == rate
        assert len(list(container.decode(video=0))) == count
