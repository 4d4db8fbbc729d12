"""Resuming after modified inputs, relocated directories, and from version 1 jobs."""

import json
import os
import shutil
import time

import pytest

from peakbox.jobs.resume.output import JobOutput
from tests.support.blobs import build_indexed_scene
from tests.support.jobs import (
    assert_one_record_per_image,
    make_image_names,
    read_csv_rows,
    read_records,
    run_cli_in_process,
    run_detect,
    save_images,
)
from tests.support.shared import REPOSITORY

STORED_JOB = REPOSITORY / "tests/stored/job-1"
YOLO_JOB = ("photos", "--format", "yolo", "-o", "labels")


def replace_image(path, index):
    data, box = build_indexed_scene(index)
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(0, before.st_mtime_ns - 10**10))  # older mtime, as after a restore
    return box


def test_only_modified_inputs_are_reprocessed(server, tmp_path):
    boxes = save_images(tmp_path, make_image_names(3))
    (tmp_path / "photos/002.png").write_text("broken")
    run_detect(server, tmp_path, "photos", "-o", "out.jsonl")
    for index in (1, 2):
        boxes[f"photos/00{index}.png"] = replace_image(tmp_path / f"photos/00{index}.png", 50)

    completed = run_detect(server, tmp_path, "photos", "-o", "out.jsonl")

    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)
    assert "1 of them in earlier runs.\nReprocessed 2 files" in completed.stderr
    assert (
        "3 of them in earlier" in run_detect(server, tmp_path, "photos", "-o", "out.jsonl").stderr
    )


def test_modified_input_regenerates_outputs_except_edited_labels(server, tmp_path):
    save_images(tmp_path, make_image_names(2))
    run_detect(server, tmp_path, *YOLO_JOB, "--draw", "drawn")
    annotated = (tmp_path / "drawn/000.jpg").read_bytes()
    (tmp_path / "labels/001.txt").write_text("corrected")
    for name in make_image_names(2):
        replace_image(tmp_path / name, 73)

    completed = run_detect(server, tmp_path, *YOLO_JOB, "--draw", "drawn")

    assert (tmp_path / "labels/000.txt").read_text().startswith("0 0.500000 ")
    assert (tmp_path / "labels/001.txt").read_text() == "corrected"
    assert "labels/001.txt" in completed.stderr.partition("their images have changed")[2]
    assert (tmp_path / "drawn/000.jpg").read_bytes() != annotated


def test_edited_label_keeps_its_image_copy(server, tmp_path):
    job = ("photos", "--format", "ultralytics", "-o", "set")
    save_images(tmp_path, make_image_names(2))
    run_detect(server, tmp_path, *job)
    first = (tmp_path / "photos/001.png").read_bytes()
    (tmp_path / "set/labels/001.txt").write_text("corrected")
    for name in make_image_names(2):
        replace_image(tmp_path / name, 73)

    run_detect(server, tmp_path, *job)

    copies = [file.read_bytes() for file in sorted((tmp_path / "set/images").iterdir())]
    assert copies == [(tmp_path / "photos/000.png").read_bytes(), first]


@pytest.mark.parametrize("sibling", ["a.png", "a.bmp"])
def test_label_path_is_stable_when_same_stem_images_change(server, tmp_path, sibling):
    def run_and_read_labels():
        run_detect(server, tmp_path, *YOLO_JOB)
        return {file.name: file.read_text() for file in tmp_path.glob("labels/a.*")}

    save_images(tmp_path, ["photos/a.jpg"])
    run_and_read_labels()
    (tmp_path / "labels/a.txt").write_text("corrected")
    save_images(tmp_path, [f"photos/{sibling}"])
    replace_image(tmp_path / "photos/a.jpg", 9)

    both = run_and_read_labels()
    (tmp_path / "photos/a.jpg").unlink()

    assert both.keys() == {"a.txt", f"{sibling}.txt"}
    assert both["a.txt"] == "corrected"
    assert run_and_read_labels() == both


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("absolute", [False, True])
def test_job_resumes_in_moved_or_copied_project(server, tmp_path, move, absolute):
    def run_job(project):
        inputs = project / "photos" if absolute else "photos"
        return run_detect(server, project, inputs, *YOLO_JOB[1:], "--draw", "drawn")

    old, new = tmp_path / "old", tmp_path / "deeper/new"
    save_images(old, make_image_names(2))
    run_job(old)
    (old / "labels/000.txt").write_text("corrected")
    save_images(old / "more", make_image_names(3))
    (old / "more/photos/002.png").rename(old / "photos/002.png")
    new.parent.mkdir()
    move(old, new)

    assert "3 results to labels, 2 of them in earlier runs" in run_job(new).stderr

    assert (new / "labels/000.txt").read_text() == "corrected"
    assert (new / "drawn/002.jpg").exists()
    names = [record["file"] for record in read_records(new / "labels.peakbox/journal.jsonl")]
    assert names == [str(new / name) if absolute else name for name in make_image_names(3)]


def test_moved_inputs_are_matched_by_signature_not_name(server, tmp_path, monkeypatch):
    boxes = save_images(tmp_path, ["monday/a.png"])
    run_detect(server, tmp_path, "monday", "-o", "out.jsonl")
    (tmp_path / "monday").rename(tmp_path / "archive")
    save_images(tmp_path, ["tuesday/a.png"])
    replace_image(tmp_path / "tuesday/a.png", 5)
    assert "different inputs" in run_detect(server, tmp_path, "tuesday", "-o", "out.jsonl").stderr

    with monkeypatch.context() as patch:  # simulate a crash during the relocation
        patch.setattr(JobOutput, "finish_relocation", lambda _: os.close(-1))
        assert run_detect(server, tmp_path, "archive", "-o", "out.jsonl").returncode == 1
    assert (
        "1 of them in earlier" in run_detect(server, tmp_path, "archive", "-o", "out.jsonl").stderr
    )

    assert_one_record_per_image(
        read_records(tmp_path / "out.jsonl"), {"archive/a.png": boxes["monday/a.png"]}
    )


def copy_stored_project(directory, stage, moved=False):
    shutil.copytree(STORED_JOB / "photos", directory / "photos")
    shutil.copytree(STORED_JOB / stage, directory, dirs_exist_ok=True)
    project_path = directory / "renamed since" if moved else directory
    for file in directory.glob("*.peakbox/job.json"):
        file.write_text(file.read_text().replace("/project", str(project_path)))


def run_stored_job(directory, *arguments):
    model = ("--model", STORED_JOB.parent / "format-1.onnx", "--device", "cpu")
    return run_cli_in_process(directory, "detect", "photos", *arguments, *model)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(
    ("stage", "line_count", "image_count"), [("finished", 7, 3), ("half-done", 5, 1)]
)
def test_version_1_jobs_resume(tmp_path, stage, line_count, image_count, moved):
    copy_stored_project(tmp_path, stage, moved)

    video = run_stored_job(tmp_path, "--videos", "-o", "boxes.jsonl")
    table = run_stored_job(tmp_path, "-o", "boxes.csv", "--draw", "drawn")
    labels = run_stored_job(tmp_path, "--format", "yolo", "-o", "labels")

    assert f"7 results to boxes.jsonl, {line_count} of them in earlier runs" in video.stderr
    assert f"3 results to boxes.csv, {image_count} of them in earlier runs" in table.stderr
    assert f"3 results to labels, {image_count} of them in earlier runs" in labels.stderr
    finished_directory = STORED_JOB / "finished"
    actual, expected = (
        read_records(directory / "boxes.jsonl") for directory in (tmp_path, finished_directory)
    )
    assert actual[:line_count] == expected[:line_count]
    assert [(record["file"], record.get("frame")) for record in actual] == [
        (record["file"], record.get("frame")) for record in expected
    ]
    for row, old_row in zip(
        *(read_csv_rows(f / "boxes.csv") for f in (tmp_path, finished_directory)), strict=True
    ):
        assert list(row) == list(old_row)
        assert float(row["x1"]) == pytest.approx(float(old_row["x1"]), abs=0.5)
    assert len([*tmp_path.glob("labels/?.txt"), *tmp_path.glob("drawn/?.jpg")]) == 6


def test_version_1_truncated_or_outdated_records_are_reprocessed(tmp_path):
    copy_stored_project(tmp_path, "finished")
    records = read_records(tmp_path / "boxes.jsonl")
    records[0]["detections"] *= 100
    # Under a suffix that a new job would not use for JSON Lines.
    (tmp_path / "old.json").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "boxes.jsonl.peakbox").rename(tmp_path / "old.json.peakbox")
    os.utime(tmp_path / "photos/b.png", (0, time.time() + 3600))

    rejected = run_stored_job(tmp_path, "-o", "old.json", "--max-detections", 200)
    completed = run_stored_job(tmp_path, "-o", "old.json")

    assert "max_detections was 100 and is now 200" in rejected.stderr
    assert "5 of them in earlier runs" in completed.stderr
    *_, a, b = read_records(tmp_path / "old.json")
    assert (a["file"], len(a["detections"]), b["file"]) == ("photos/a.png", 1, "photos/b.png")
