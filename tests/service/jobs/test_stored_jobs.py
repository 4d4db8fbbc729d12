"""Version 2 and 3 jobs, as 0.3.0 and 0.4.0 wrote them, resume with every stored field intact."""

import json
import os
import shutil
from itertools import islice

import pytest

from peakbox.video import camera as camera_module
from peakbox.video.camera import Camera
from peakbox.video.urls import create_fingerprint
from tests.support.cameras import PASSWORD, MjpegCamera
from tests.support.jobs import read_csv_rows, read_records, run_cli_in_process
from tests.support.shared import REPOSITORY

STORED = REPOSITORY / "tests/stored"
STORED_MTIME = 1_700_000_000
ARGUMENTS = {
    "tracks.jsonl": "photos/clip.mp4 --line 37,0,37,64 --zone 0,0,37,64",
    "boxes.csv": "photos --videos --every 2 --min-score 0.25 --iou 0.6 --max-detections 50 "
    "--classes 0 --across-classes --tile 192 --draw drawn",
}


@pytest.fixture
def project(tmp_path):
    return copy_project("job-2", tmp_path)


@pytest.fixture
def project_v3(tmp_path):
    copy_project("job-3", tmp_path)
    for name, mtime in (("a.png", STORED_MTIME), ("latest.png", STORED_MTIME + 1)):
        os.utime(tmp_path / "inbox" / name, (mtime, mtime))
    return tmp_path


def copy_project(name, tmp_path):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    for path in shutil.copytree(STORED / "job-1/photos", tmp_path / "photos").iterdir():
        os.utime(path, (STORED_MTIME, STORED_MTIME))
    for path in tmp_path.glob("*.peakbox/job.json"):
        path.write_text(path.read_text().replace("/project", str(tmp_path)))
    return tmp_path


def run_job(project, output, arguments):
    model = ("--model", STORED / "format-1.onnx", "--device", "cpu")
    return run_cli_in_process(project, "detect", *arguments.split(), "-o", output, *model)


def read_state(project, output, name):
    return json.loads((project / f"{output}.peakbox" / name).read_text())


def assert_contains_fields(actual, expected):
    assert {name: actual.get(name, "missing") for name in expected} == expected


@pytest.mark.parametrize(("output", "count"), [("tracks.jsonl", 4), ("boxes.csv", 5)])
def test_finished_job_keeps_manifest_totals_and_outputs(project, output, count):
    manifest = read_state(project, output, "job.json")
    totals = read_state(project, output, "totals.json")
    paths = [project / output, *project.glob("*.peakbox/*.jsonl"), *project.glob("drawn/**/*.jpg")]
    contents = [path.read_bytes() for path in paths]
    (project / f"{output}.peakbox/totals.json").unlink()

    completed = run_job(project, output, ARGUMENTS[output])

    assert f"{count} results to {output}, {count} of them in" in completed.stderr
    assert_contains_fields(read_state(project, output, "job.json"), manifest | {"version": 3})
    assert_contains_fields(read_state(project, output, "totals.json"), totals)
    assert [path.read_bytes() for path in paths] == contents


def test_interrupted_tracking_job_keeps_track_ids_and_counts(project):
    output = project / "tracks.jsonl"
    expected, totals = read_records(output), read_state(project, output.name, "totals.json")
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:2]) + '{"file": "ph')

    completed = run_job(project, output.name, ARGUMENTS[output.name])

    assert "4 results to tracks.jsonl, 2 of them in" in completed.stderr
    assert_contains_fields(read_state(project, output.name, "totals.json"), totals)
    for record, stored in zip(read_records(output), expected, strict=True):
        (detection,), (stored_detection,) = record.pop("detections"), stored.pop("detections")
        assert record == stored
        assert detection.pop("box") == pytest.approx(stored_detection.pop("box"), abs=0.5)
        assert detection == pytest.approx(stored_detection, abs=0.02)


def test_csv_job_reprocesses_only_input_with_changed_signature(project):
    stored_rows = {(row["file"], row["frame"]): row for row in read_csv_rows(project / "boxes.csv")}
    stored_drawing = (project / "drawn/a.jpg").read_bytes()
    shutil.copyfile(project / "photos/c.png", project / "photos/a.png")

    completed = run_job(project, "boxes.csv", ARGUMENTS["boxes.csv"])

    assert "5 results to boxes.csv, 4 of them in" in completed.stderr
    rows = {(row["file"], row["frame"]): row for row in read_csv_rows(project / "boxes.csv")}
    assert float(rows.pop(("photos/a.png", ""))["x1"]) == pytest.approx(20.25, abs=0.5)
    del stored_rows["photos/a.png", ""]
    assert rows == stored_rows
    assert (project / "drawn/a.jpg").read_bytes() != stored_drawing


def test_camera_job_verifies_fingerprint_and_continues_numbering(project, monkeypatch):
    stored = read_records(project / "camera.jsonl")
    manifest = read_state(project, "camera.jsonl", "job.json")
    url = stored[0]["file"].replace("//", f"//admin:{PASSWORD}@")
    open_container, iter_frames = camera_module.open_container, Camera.iter_frames
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Camera, "iter_frames", lambda *args: islice(iter_frames(*args), 2))

    with MjpegCamera() as camera:
        # The fingerprint covers the stored port, so redirect the connection to this camera's.
        monkeypatch.setattr(
            camera_module, "open_container", lambda _, **kw: open_container(camera.url, **kw)
        )
        rejected = run_job(project, "camera.jsonl", url.replace("***", "garage") + " --track")
        completed = run_job(project, "camera.jsonl", url.replace("***", "porch") + " --track")

    assert "differs in a redacted value" in rejected.stderr
    assert completed.returncode == 0
    *previous, first, second = read_records(project / "camera.jsonl")
    assert previous == stored
    assert first.keys() == stored[-1].keys()
    assert first["frame"] == stored[-1]["frame"] + 1 + first["dropped"]
    assert stored[-1]["time"] <= first["time"] <= second["time"]
    assert [record["detections"][0]["track_id"] for record in (first, second)] == [2, 2]
    assert_contains_fields(read_state(project, "camera.jsonl", "job.json"), manifest)
    assert read_state(project, "camera.jsonl", "totals.json")["objects"] == {"red": 2}


def test_stored_key_in_a_camera_path_is_removed_on_resume(project, monkeypatch):
    output, manifest = project / "camera.jsonl", read_state(project, "camera.jsonl", "job.json")
    stored, iter_frames = read_records(output), Camera.iter_frames
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Camera, "iter_frames", lambda *args: islice(iter_frames(*args), 1))

    with MjpegCamera() as camera:
        output.write_text(output.read_text().replace(stored[0]["file"], f"{camera.name}/Xk3vQ9p"))
        manifest["camera"] = create_fingerprint(f"{camera.url}/Xk3vQ9p")
        (project / "camera.jsonl.peakbox/job.json").write_text(json.dumps(manifest))
        rejected = run_job(project, "camera.jsonl", f"{camera.url}/other --track")
        completed = run_job(project, "camera.jsonl", f"{camera.url}/Xk3vQ9p --track")

    assert "differs in a redacted value" in rejected.stderr
    assert completed.returncode == 0
    assert read_records(output)[:-1] == [row | {"file": f"{camera.name}/***"} for row in stored]
    for file in project.rglob("*"):
        assert file.is_dir() or b"Xk3vQ9p" not in file.read_bytes()


def test_version_3_job_keeps_its_edited_record(project_v3):
    stored = read_records(project_v3 / "boxes.jsonl")
    for name in ("a.png", "b.png"):
        (project_v3 / "photos" / name).touch()

    completed = run_job(
        project_v3, "boxes.jsonl", "photos --class-min-scores 0:0.2 --roi 0,0,90,60"
    )

    assert "3 results to boxes.jsonl, 2 of them in" in completed.stderr
    assert read_records(project_v3 / "boxes.jsonl")[:2] == [stored[0], stored[2]]


def test_version_3_watch_job_keeps_its_versions_and_deletions(project_v3):
    labels, manifest = project_v3 / "labels", read_state(project_v3, "labels", "job.json")
    stored = [(labels / name).read_text() for name in ("latest.png.v1.txt", "latest.txt")]
    shutil.copyfile(project_v3 / "photos/a.png", project_v3 / "inbox/latest.png")

    completed = run_job(project_v3, "labels", "inbox --format yolo --draw drawn --draw-style blur")

    assert "4 results to labels, 3 of them in" in completed.stderr
    assert [(labels / f"latest.png.v{number}.txt").read_text() for number in (1, 2)] == stored
    assert (labels / "latest.txt").read_text() not in stored
    assert not (labels / "a.txt").exists()
    assert_contains_fields(read_state(project_v3, "labels", "job.json"), manifest)


def test_version_3_camera_job_continues_from_its_checkpoint(project_v3, monkeypatch):
    stored_rows, iter_frames = read_csv_rows(project_v3 / "door.csv"), Camera.iter_frames
    totals = read_state(project_v3, "door.csv", "totals.json")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    with MjpegCamera() as camera:
        monkeypatch.setenv("DOOR_URL", camera.url)
        monkeypatch.setattr(Camera, "iter_frames", lambda *args: islice(iter_frames(*args), 1))
        completed = run_job(project_v3, "door.csv", "--cameras cameras.yaml")

    assert completed.returncode == 0
    *previous, row = read_csv_rows(project_v3 / "door.csv")
    assert previous == stored_rows
    assert int(row["frame"]) == int(stored_rows[-1]["frame"]) + 1 + int(row["dropped"])
    assert row["track_id"] == "2"
    assert read_state(project_v3, "door.csv", "totals.json")["lines"] == totals["lines"]
