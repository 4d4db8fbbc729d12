"""Jobs with several cameras, and their YAML file."""

import json
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.ports import find_free_port
from peakbox import Client
from peakbox.errors import BadParameter, NotReady
from peakbox.video import motion
from peakbox.video.camera import Camera
from peakbox.video.camera_config import configure_urls, read_camera_file
from peakbox.video.camera_group import CameraGroup
from peakbox.video.pipeline import DetectionPipeline
from tests.support.cameras import PASSWORD, MjpegCamera
from tests.support.jobs import (
    read_complete_records,
    read_csv_rows,
    read_records,
    run_detect,
    start_job,
    stop_job,
)
from tests.support.server import wait_until
from tests.support.videos import get_expected_box


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.slow
def test_failing_cameras_do_not_affect_the_others(server, tmp_path, monkeypatch):
    output = tmp_path / "out.jsonl"
    events = tmp_path / "out.jsonl.peakbox/events.jsonl"
    monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
    with (
        MjpegCamera() as door,
        MjpegCamera() as yard,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        door.boxes = cycle(map(get_expected_box, (*range(16), *range(16, 0, -1))))
        (tmp_path / "cameras.yaml").write_text(f"""
            cameras:
              silent: rtsp://127.0.0.1:{silent.getsockname()[1]}
              off: rtsp://127.0.0.1:{find_free_port()}
              denied: {yard.name}
              unset: {{url: "${{PEAKBOX_TEST_UNSET}}"}}
              outside: {{url: "{yard.url}", roi: [900, 900, 999, 999]}}
              door:
                url: {door.url.replace(PASSWORD, "${CAMERA_PASSWORD}")}
                lines:
                  entrance: [80, 0, 80, 192]
              yard:
                url: {yard.url}
                roi: 50,0,256,192
                zones:
                  lawn: [[0, 0], [200, 0], [0, 190]]
        """)
        job = ("--cameras", "cameras.yaml", "--skip-still", "-o", output, "--url", server.url)
        with start_job(tmp_path, *job) as process:
            expected = {("door", "entrance"), ("yard", "lawn")}
            wait_until(
                lambda: (
                    {(event["camera"], event["region"]) for event in read_complete_records(events)}
                    == expected
                    and any("reused" in record for record in read_complete_records(output))
                ),
                120,
            )
            stderr = stop_job(process, expected_status=1)

    for message in (
        "Camera off is unavailable: Connection refused",
        "Camera denied is unavailable: Server returned 401",
        "PEAKBOX_TEST_UNSET is unset",
        "Camera outside stopped: roi",
    ):
        assert message in stderr
    sources = json.loads((tmp_path / "out.jsonl.peakbox/totals.json").read_text())["sources"]
    assert (list(sources["door"]["lines"]), sources["door"]["zones"]) == (["entrance"], {})
    assert sources["yard"]["zones"]["lawn"]["objects"] == {"red": 1}
    detections = [(row["file"], item) for row in read_records(output) for item in row["detections"]]
    assert {round(item["box"][0]) for name, item in detections if name == "yard"} == {50}
    owners = {(item["track_id"], name) for name, item in detections}
    assert len(dict(owners)) == len(owners)


@pytest.mark.slow
def test_urls_with_keys_get_distinct_names_and_resume(server, tmp_path):
    output, keys, stderr = tmp_path / "out.jsonl", ("Xk3vQ9pLm2ZtR8aB", "hunter"), ""
    with MjpegCamera() as camera:
        names = {f"{camera.name}/***", f"{camera.name}/***#2"}
        job = (*(f"{camera.url}/{key}" for key in keys), "--track", "-o", output)
        for _ in range(2):
            start = len(read_complete_records(output))
            with start_job(tmp_path, *job, "--url", server.url) as process:
                wait_until(
                    lambda start=start: (
                        {row["file"] for row in read_complete_records(output)[start:]} == names
                    ),
                    120,
                )
                title = " ".join(psutil.Process(process.pid).cmdline())
                stderr += stop_job(process)

    assert f"detect '{camera.name}/***'" in title
    assert not any(secret in title for secret in (PASSWORD, *keys))

    for name in names:
        frames = [record["frame"] for record in read_records(output) if record["file"] == name]
        assert frames == sorted(set(frames))
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(key in stderr or key.encode() in stored for key in keys)


def test_table_marks_reused_results_of_an_earlier_run(server, tmp_path, monkeypatch):
    iter_frames = Camera.iter_frames
    monkeypatch.setattr(Camera, "iter_frames", lambda *args: islice(iter_frames(*args), 4))
    monkeypatch.setattr(motion, "MAX_REUSE_SECONDS", 600)
    with MjpegCamera() as camera:
        for options in (["--skip-still"], []):
            run_detect(server, tmp_path, camera.url, "-o", "out.csv", *options)

    rows = read_csv_rows(tmp_path / "out.csv")
    assert [row["reused"] for row in rows] == ["", "", "1", "1", "", "", "", ""]


def test_overloaded_model_serves_cameras_equally_and_its_failure_ends_the_job(server):
    with MjpegCamera() as camera, Client(server.url) as client, ThreadPoolExecutor(1) as engine:
        result, errors = client.detect(camera.render_jpeg()), []

        def detect(*_, **__):
            if errors:
                raise errors[0]
            engine.submit(time.sleep, 0.03).result()
            return result

        pipeline = DetectionPipeline(
            SimpleNamespace(info=client.info, detect=detect), {}, False, False
        )
        urls = [f"{camera.url}/{index}" for index in range(4)]
        group = CameraGroup(configure_urls(urls, None, print, is_in_group=False), print)
        with closing(group.iter_tasks(pipeline, 1, threading.Event(), {})) as tasks:
            connected = set()
            while len(connected) < len(urls):
                connected.add(next(tasks).record["file"])
            counts = Counter(task.record["file"] for task in islice(tasks, 24))
            errors.append(NotReady("The server is down."))
            with pytest.raises(NotReady):
                list(tasks)

    assert min(counts[name] for name in connected) >= 3


def test_variables_are_percent_encoded_in_credentials_only(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "a/b@c#")
    monkeypatch.setenv("ADDRESS", "127.0.0.1:9/live")
    (tmp_path / "a.yaml").write_bytes(
        b"\xef\xbb\xbfcameras:\r\n  010: rtsp://me:${PASSWORD}@${ADDRESS}?pwd=${PASSWORD}\r\n"
    )
    ((config,), errors) = read_camera_file(tmp_path / "a.yaml", print)
    assert (config.camera.name, errors) == ("010", [])
    assert config.camera._url == "rtsp://me:a%2Fb%40c%23@127.0.0.1:9/live?pwd=a%2Fb%40c%23"
    (config,) = configure_urls(["rtsp://me:${PASSWORD}@${ADDRESS}"], None, print, False)
    assert config.camera._url == "rtsp://me:a%2Fb%40c%23@127.0.0.1:9/live"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must have one key"),
        ("cameras:\n- URL", "must have one key"),
        ("cameras:\n  a: 'URL", "Invalid YAML"),
        ("cameras:\n  a: URL\n  a: URL", "duplicate key a"),
        ("cameras:\n  URL: a", "expected a name"),
        ("cameras:\n  a: secret", "expected a URL"),
        ("cameras:\n  a: {url: 'URL', line: {}}", "line: Extra inputs"),
        ("cameras:\n  a: {url: 'URL', lines: {b: [1, 2, 3]}}", "Invalid line"),
        ("cameras:\n  a: {url: 'URL', roi: [5, 5, 2, 2]}", "roi: expected"),
        ("cameras:\n  a: {url: 'URL', certificate: ab}", "requires an rtsps"),
    ],
)
def test_invalid_camera_file_is_rejected_without_its_passwords(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text.replace("URL", "rtsp://me:secret@127.0.0.1:9"))
    with pytest.raises(BadParameter, match=cause) as caught:
        read_camera_file(tmp_path / "a.yaml", print)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")
