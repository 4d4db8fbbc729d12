"""Camera frame dropping, reconnection and credential redaction."""

import threading
import traceback
from contextlib import closing

import av
import numpy as np
import pytest

from benchmarks.ports import find_free_port
from peakbox.errors import BadParameter, NotReady
from peakbox.video import camera as camera_module
from peakbox.video.camera import Camera
from peakbox.video.file import read_frames
from peakbox.video.frames import DecodeFailure, Frame
from peakbox.video.urls import redact_url
from tests.deploy.tools import run_program
from tests.support.blobs import draw_scene, encode_image
from tests.support.cameras import PASSWORD, MjpegCamera, serve_rtsp_camera
from tests.support.server import wait_until
from tests.support.videos import find_red_box, get_expected_box


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MjpegCamera() as source:
        yield source


def open_frames(camera, every=1):
    return closing(camera.iter_frames(every, threading.Event()))


def test_slow_consumer_gets_latest_frame_and_dropped_count(source):
    camera = Camera(source.url)
    with open_frames(camera) as frames:
        first = next(frames)
        source.box = get_expected_box(20)
        source.max_frames = source.sent_count + 12
        wait_until(lambda: camera._received_count == source.max_frames, 120)
        second = next(frames)

    assert second.frame.index == source.max_frames - 1
    assert second.dropped_count == second.frame.index - first.frame.index - 1 >= 9
    np.testing.assert_allclose(find_red_box(second.frame.to_rgb()), get_expected_box(20), atol=1)
    assert second.received_at > first.received_at


def test_every_sets_minimum_frame_stride(source):
    with open_frames(Camera(source.url), every=4) as frames:
        indices = [next(frames).frame.index for _ in range(3)]
    assert min(np.diff(indices)) >= 4


@pytest.mark.parametrize("failure", ["drop", pytest.param("silence", marks=pytest.mark.slow)])
def test_camera_reconnects(source, failure):
    messages = []
    with open_frames(Camera(source.url, messages.append)) as frames:
        next(frames)
        if failure == "drop":
            source.disconnect.set()
        else:
            source.max_frames = 0
        wait_until(lambda: messages, 12 * camera_module.READ_TIMEOUT_SECONDS)
        source.max_frames, source.box = 100_000, get_expected_box(20)
        assert any(find_red_box(live_frame.frame.to_rgb())[0] > 80 for live_frame in frames)

    assert messages[0].startswith(f"Camera {source.name} disconnected: ")
    assert messages[1] == f"Camera {source.name} reconnected."


def test_wrong_password_fails_immediately_and_is_redacted(source):
    url = source.url.replace(PASSWORD, "hunter" + "2")
    with pytest.raises(NotReady, match="401") as caught, open_frames(Camera(url)) as frames:
        next(frames)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("has_initial_boundary", [True, False])
@pytest.mark.parametrize("suffix", [b"", b"\xff\xd9"])
def test_truncated_mjpeg_frames_are_dropped(source, has_initial_boundary, suffix):
    source.has_initial_boundary = has_initial_boundary
    source.edit_jpeg = lambda jpeg: jpeg[:-500] + suffix if source.sent_count % 2 else jpeg
    with open_frames(Camera(source.url)) as frames:
        received = [next(frames).frame for _ in range(4)]

    assert [frame.index % 2 for frame in received] == [0] * 4
    for frame in received:
        np.testing.assert_array_equal(frame.to_rgb(), received[0].to_rgb())
    np.testing.assert_allclose(find_red_box(received[0].to_rgb()), source.box, atol=1)


@pytest.mark.slow
def test_rtsps_camera_is_accepted_only_with_its_pinned_certificate(tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=192.0.2.64 -keyout server.key"
    run_program("openssl", *request.split(), "-out", "server.crt", cwd=tmp_path)
    fingerprint = run_program(
        "openssl", "x509", "-in", "server.crt", "-noout", "-fingerprint", "-sha256", cwd=tmp_path
    )
    port, box = find_free_port(), get_expected_box(0)
    settings = {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{port}"}
    url = f"rtsps://admin:{PASSWORD}@127.0.0.1:{port}/camera"
    with serve_rtsp_camera(tmp_path, find_free_port(), box, **settings):
        with open_frames(Camera(url, certificate=fingerprint)) as frames:
            images = [next(frames).frame.to_rgb() for _ in range(3)]
        for certificate, cause in ((None, "see --certificate"), ("0" * 64, "not the pinned one")):
            camera = Camera(url, certificate=certificate)
            with pytest.raises(NotReady, match=cause), open_frames(camera) as frames:
                next(frames)

    np.testing.assert_allclose(find_red_box(images[-1]), box, atol=2)


def test_webcam_is_opened_as_a_video4linux_device(monkeypatch):
    device = "/dev/v4l/by-id/peakbox-test-absent"
    with pytest.raises(NotReady, match="No such file"), open_frames(Camera(device)) as frames:
        next(frames)

    def open_test_source(source, format, **_):
        assert (source, format) == (device, "v4l2")
        return av.open("color=red:size=64x48,format=yuyv422,realtime", format="lavfi")

    monkeypatch.setattr(camera_module, "open_container", open_test_source)
    with open_frames(Camera(device)) as frames:
        assert find_red_box(next(frames).frame.to_rgb()) == pytest.approx([0, 0, 64, 48], abs=1)


def test_static_file_url_is_rejected(source):
    url = source.url.replace("/video", "/snapshot.jpg")
    with pytest.raises(BadParameter, match="is a file"), open_frames(Camera(url)) as frames:
        next(frames)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:se@c/r#et@cam/live", "rtsp://cam/live"),
        ("rtsp://cam/video?channel=1&subtype=0", "rtsp://cam/video?channel=1&subtype=0"),
        ("http://cam/video.cgi?user=a&pwd=secret", "http://cam/video.cgi?user=***&pwd=***"),
        ("http://cam/video.cgi?pwd=se@cret", "http://***"),
        ("rtsp://cam:554?user=a&pwd=se@cret", "rtsp://***"),
        ("rtsp://cam/user=admin_password=secret_channel=1", "rtsp://cam/user=***"),
        ("rtsp://cam/channel=1_password=secret", "rtsp://cam/channel=***"),
        ("rtsps://nvr:7441/Xk3vQ9pLm2ZtR8aB?enableSrtp", "rtsps://nvr:7441/***?***"),
        ("rtsp://nvr/live/secret/stream1", "rtsp://nvr/live/***/stream1"),
        ("rtsp://nvr/40718265", "rtsp://nvr/***"),
        ("rtsp://nvr/c2VjcmV0cw==", "rtsp://nvr/***=***"),
        ("http://nvr/video?c2VjcmV0cw==&stream=secret#secret", "http://nvr/video?***&stream=***"),
        ("rtsp://cam/Streaming/Channels/101", "rtsp://cam/Streaming/Channels/101"),
        ("rtsp://cam/h264Preview_01_main", "rtsp://cam/h264Preview_01_main"),
        ("http://cam/video?resolution=1280x720", "http://cam/video?resolution=1280x720"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == redact_url(expected) == expected


@pytest.mark.parametrize(
    ("template", "is_same_camera"),
    [
        ("http://127.0.0.1/video?src={}", False),
        ("rtsps://127.0.0.1/{}", False),
        ("http://127.0.0.1/video?pwd=a&token={}", False),
        ("http://127.0.0.1/{}?pwd=se@cret", False),
        ("rtsp://127.0.0.1/user=admin_password=a_channel={}", False),
        ("rtsp://admin:{}@127.0.0.1/live", True),
        ("http://127.0.0.1/video?src=door&Password={}", True),
        ("http://127.0.0.1/video?pwd=my_{}&src=door", True),
        ("rtsp://127.0.0.1/user=admin_password=my_{}_channel=1", True),
    ],
)
def test_fingerprint_covers_redacted_values_except_passwords(template, is_same_camera):
    first, second = (Camera(template.format(value)) for value in ("north", "south"))
    fingerprint = first.create_fingerprint()
    assert first.name == second.name
    assert second.matches_fingerprint(fingerprint) == is_same_camera


@pytest.mark.parametrize(
    "url", ["ftp://a:secret@127.0.0.1/a", "rtsp://a:secret/x@127.0.0.1/", "rtsp://a:1#secret@[::1]"]
)
def test_invalid_camera_url_is_rejected_before_connecting(url):
    with pytest.raises(BadParameter) as caught:
        Camera(url)
    assert "secret" not in str(caught.value)


def test_truncated_mjpeg_frame_in_a_file_is_a_decode_failure(tmp_path):
    jpeg = encode_image(draw_scene(red=get_expected_box(0)), "JPEG", quality=95)
    with av.open(str(tmp_path / "clip.avi"), "w") as container:
        stream = container.add_stream("mjpeg", 10, width=256, height=192, pix_fmt="yuvj420p")
        for index, data in enumerate([jpeg, jpeg[:-500], jpeg]):
            packet = av.Packet(data)
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, index, index, True
            container.mux(packet)

    items = read_frames(str(tmp_path / "clip.avi"), 1)
    assert [type(item) for item in items] == [Frame, DecodeFailure, Frame]
