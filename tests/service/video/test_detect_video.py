"""The Python API: `detect_video` and `to_dataframe`."""

import asyncio
import io
import threading
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from peakbox import AsyncClient, Client, Detector, PeakboxError, to_dataframe
from peakbox.errors import BadImage, BadParameter
from tests.support.blobs import draw_scene
from tests.support.cameras import MjpegCamera
from tests.support.server import wait_until
from tests.support.videos import corrupt_packet, find_red_box, get_expected_box, save_video


@pytest.fixture(scope="module", params=["Detector", "Client"])
def target(request, server, blobs_model):
    if request.param == "Client":
        target = Client(server.url)
    else:
        target = Detector(blobs_model, device="cpu", rewrite=False)
    with target:
        yield target


def test_tracked_video_converts_to_dataframe(target, tmp_path):
    clip = save_video(tmp_path / "clip.mp4")

    table = to_dataframe(target.detect_video(clip, every=5, track=True))

    assert table[["frame", "time", "track_id"]].values.tolist() == [
        [n, n / 10, 1] for n in (0, 5, 10, 15)
    ]
    assert set(table["file"]) == {str(clip)}
    boxes = table[["x1", "y1", "x2", "y2"]]
    np.testing.assert_allclose(boxes, [get_expected_box(n) for n in (0, 5, 10, 15)], atol=1)


def test_dataframe_has_rows_for_empty_and_invalid_images(target):
    two_box_image = draw_scene(red=(5, 6, 50, 60), blue=(100, 100, 120, 130))

    table = to_dataframe(target.detect_many([two_box_image, draw_scene(), b"text"]))

    assert table["image"].tolist() == [0, 0, 1, 2]
    assert table["label"].fillna("").tolist() == ["red", "blue", "", ""]
    assert table["error"].notna().tolist() == [False, False, False, True]
    assert list(to_dataframe(target.detect(two_box_image))) == list(to_dataframe([])) == list(table)


def test_keep_images_retains_frame_for_notebook_display(target, tmp_path):
    clip = save_video(tmp_path / "clip.mp4", 2)
    _, with_image = target.detect_video(clip, keep_images=True)
    _, without_image = target.detect_video(clip)

    np.testing.assert_allclose(find_red_box(with_image.image), get_expected_box(1), atol=1)
    assert Image.open(io.BytesIO(with_image._repr_jpeg_())).getpixel((50, 79))[1] > 150
    assert with_image.model_dump_json() == without_image.model_dump_json()
    assert without_image.image is without_image._repr_jpeg_() is None
    with pytest.raises(BadParameter, match="keep_images"):
        without_image.draw()


def test_corrupt_frame_yields_error_and_missing_file_raises(target, tmp_path):
    corrupt_packet(save_video(tmp_path / "clip.mp4", 6, "libx264", encoder={"bf": "0"}), 3)
    outcomes = list(target.detect_video(tmp_path / "clip.mp4"))
    assert [n for n, item in enumerate(outcomes) if isinstance(item, PeakboxError)] == [3]
    assert outcomes[5].frame == 5
    with pytest.raises(BadImage, match="No such file"):
        next(target.detect_video(tmp_path / "absent.mp4"))
    with pytest.raises(BadParameter, match="every"):
        target.detect_video(tmp_path / "clip.mp4", every=0)


def wait_for_camera_thread_exit():
    wait_until(lambda: "peakbox-camera" not in [item.name for item in threading.enumerate()], 120)


def test_closing_iterator_disconnects_camera(target, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MjpegCamera() as camera:
        with closing(target.detect_video(camera.url, track=True)) as results:
            table = to_dataframe([next(results), next(results)])
        wait_for_camera_thread_exit()
    assert table[["file", "track_id"]].values.tolist() == [[camera.name, 1]] * 2
    assert table["timestamp"].is_monotonic_increasing


def test_async_client_matches_sync_client(server, tmp_path):
    clip, options = save_video(tmp_path / "clip.mp4"), {"every": 5, "track": True}

    async def main():
        async with AsyncClient(server.url) as client:
            with pytest.raises(BadImage, match="No such file"):
                await anext(client.detect_video(tmp_path / "absent.mp4"))
            return [result async for result in client.detect_video(clip, **options)]

    results = asyncio.run(main())

    assert [result.frame for result in results] == [0, 5, 10, 15]
    with Client(server.url) as client:
        assert results == list(client.detect_video(clip, **options))


def test_cancellation_disconnects_idle_camera(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def main(url):
        async with AsyncClient(server.url) as client:
            results = client.detect_video(url, every=10**9)
            await anext(results)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.1)

    with MjpegCamera() as camera:
        asyncio.run(main(camera.url))
        wait_for_camera_thread_exit()
