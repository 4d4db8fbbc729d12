"""Long-running jobs: cameras and watch mode."""

from contextlib import ExitStack
from datetime import UTC, datetime

import av
import numpy as np
import pyarrow.parquet
import pytest

from benchmarks.ports import find_free_port
from tests.support.blobs import build_indexed_scene
from tests.support.cameras import PASSWORD, MjpegCamera, serve_rtsp_camera
from tests.support.jobs import (
    assert_one_record_per_image,
    read_complete_records,
    read_csv_rows,
    read_records,
    run_detect,
    save_images,
    start_job,
    stop_job,
)
from tests.support.server import wait_until
from tests.support.videos import get_expected_box


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_mjpeg_job_tracks_renders_stops_and_resumes(server, tmp_path):
    journal, start = tmp_path / "out.parquet.peakbox/journal.jsonl", datetime.now(UTC)
    with MjpegCamera() as camera:
        job = (camera.url, "--track", "-o", "out.parquet", "--url", server.url)
        with start_job(tmp_path, *job, "--draw", "out.mp4") as process:
            wait_until(lambda: len(read_complete_records(journal)) >= 3, 120)
            stderr = stop_job(process)
        first_run = len(read_complete_records(journal))
        with start_job(tmp_path, *job) as process:
            wait_until(lambda: len(read_complete_records(journal)) > first_run, 120)
            stderr += stop_job(process)

    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert {row["file"] for row in rows} == {camera.name}
    assert [row["track_id"] for row in rows] == [1] * first_run + [2] * (len(rows) - first_run)
    assert sum(1 + row["dropped"] for row in rows) == rows[-1]["frame"] + 1
    assert start < rows[0]["timestamp"] < rows[-1]["timestamp"] < datetime.now(UTC)
    assert [row["time"] for row in rows] == sorted(row["time"] for row in rows)
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert len(list(container.decode(video=0))) == first_run
    assert "Distinct objects: 1 (red 1)" in stderr
    assert PASSWORD not in stderr
    for file in tmp_path.rglob("*"):
        assert file.is_dir() or PASSWORD.encode() not in file.read_bytes()


def test_camera_with_different_redacted_value_is_rejected(server, tmp_path):
    output = tmp_path / "out.jsonl"
    with MjpegCamera() as camera:
        with start_job(
            tmp_path, f"{camera.url}?src=porch", "-o", output, "--url", server.url
        ) as job:
            wait_until(lambda: read_complete_records(output), 120)
            stop_job(job)
        written = output.read_bytes()
        stderr = run_detect(server, tmp_path, f"{camera.url}?src=garage", "-o", output).stderr

    assert "differs in a redacted value" in stderr
    assert output.read_bytes() == written
    for file in tmp_path.rglob("*"):
        assert file.is_dir() or b"porch" not in file.read_bytes()


@pytest.mark.slow
def test_rtsp_job_reconnects_after_camera_restart(server, tmp_path):
    port, output = find_free_port(), tmp_path / "out.jsonl"

    def has_detected(box):
        boxes = [
            item["box"] for record in read_complete_records(output) for item in record["detections"]
        ]
        return any(np.allclose(item, box, atol=2) for item in boxes)

    url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/camera"
    with ExitStack() as stack:
        with serve_rtsp_camera(tmp_path, port, get_expected_box(0)):
            rejected = run_detect(server, tmp_path, url.replace(PASSWORD, "wrong"))
            process = stack.enter_context(
                start_job(tmp_path, url, "-o", output, "--url", server.url)
            )
            wait_until(lambda: has_detected(get_expected_box(0)), 120)
        with serve_rtsp_camera(tmp_path, port, get_expected_box(20)):
            wait_until(lambda: has_detected(get_expected_box(20)), 120)
            stderr = stop_job(process)

    assert f"Cannot read the camera rtsp://127.0.0.1:{port}/camera: " in rejected.stderr
    assert "disconnected" in stderr
    assert "reconnected" in stderr
    assert PASSWORD not in stderr + output.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("a.png", "cannot be combined"),
        ("--format yolo -o out", "frames are not stored"),
        ("--draw images", "takes a video"),
    ],
)
def test_unsupported_camera_options_are_rejected(server, tmp_path, options, cause):
    with MjpegCamera() as camera:
        stderr = run_detect(server, tmp_path, camera.url, *options.split()).stderr
    assert cause in stderr
    assert (camera.sent_count, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.slow
def test_watch_processes_each_file_once_when_complete(server, tmp_path):
    (tmp_path / "in").mkdir()
    journal = tmp_path / "out.csv.peakbox/journal.jsonl"
    job = ("in", "--watch", "-o", "out.csv", "--draw", "in/drawn", "--url", server.url)
    slow, slow_box = build_indexed_scene(40)
    other, other_box = build_indexed_scene(80)

    with start_job(tmp_path, *job) as process:
        wait_until(journal.exists, 120)
        with (tmp_path / "in/a-slow.png").open("wb", buffering=0) as stalled:
            stalled.write(slow[:200])
            boxes = save_images(tmp_path, ["in/b.png", "in/later/c.png"])
            wait_until((tmp_path / "in/drawn/later/c.jpg").exists, 120)
            wait_until(lambda: len(read_complete_records(journal)) >= 2, 120)
            assert_one_record_per_image(read_complete_records(journal), boxes)
            stalled.write(slow[200:])
        (tmp_path / "in/b.png").write_bytes(other)
        boxes |= {"in/a-slow.png": slow_box, "in/b.png": other_box}
        wait_until(
            lambda: (
                {40, 80}
                <= {record["detections"][0]["box"][0] for record in read_complete_records(journal)}
            ),
            120,
        )
        stderr = stop_job(process)

    superseded, *latest = read_records(journal)
    assert (superseded["file"], "version" in superseded) == ("in/b.png", False)
    assert_one_record_per_image(latest, boxes)
    assert sorted(float(row["x1"]) for row in read_csv_rows(tmp_path / "out.csv")) == [0, 1, 40, 80]
    assert "Wrote 4 results to out.csv.\n" in stderr
