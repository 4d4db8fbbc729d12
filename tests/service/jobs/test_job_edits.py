"""The user's corrections, moves and deletions in a job's output."""

import json
import shutil

import pytest

from tests.support.fake_jobs import get_record_number, run_file_job, save_numbered_image, touch_file
from tests.support.jobs import read_records


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("?.*"))


def save_inputs(directory, stems):
    for stem in stems:
        save_numbered_image(directory / f"in/{stem}.png", ord(stem))


@pytest.mark.parametrize("is_version_2", [False, True])
def test_split_and_pruned_dataset_gets_only_new_images(tmp_path, is_version_2):
    output = tmp_path / "set"
    save_inputs(tmp_path, "abc")
    run_file_job(tmp_path, "set", "ultralytics")
    if is_version_2:
        (tmp_path / "set.peakbox/index.sqlite").unlink()
        manifest = tmp_path / "set.peakbox/job.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    for name in ("images/a.png", "labels/a.txt"):
        (output / "val" / name).parent.mkdir(parents=True)
        (output / name).rename(output / "val" / name)
        (output / name.replace("a.", "b.")).unlink()
    touch_file(tmp_path / "in/a.png")
    save_inputs(tmp_path, "d")

    run_file_job(tmp_path, "set", "ultralytics")

    assert list_files(output) == [
        *("images/c.png", "images/d.png", "labels/c.txt", "labels/d.txt"),
        *("val/images/a.png", "val/labels/a.txt"),
    ]


@pytest.mark.parametrize(("format", "suffix"), [("yolo", ".txt"), ("voc", ".xml")])
def test_deleted_label_file_stays_deleted(tmp_path, format, suffix):
    save_inputs(tmp_path, "ab")
    run_file_job(tmp_path, "out", format)
    (tmp_path / f"out/a{suffix}").unlink()
    run_file_job(tmp_path, "out", format)
    assert list_files(tmp_path / "out") == [f"b{suffix}"]


def test_corrected_line_outlives_touched_image_and_moved_project(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    save_inputs(old, "ab")
    run_file_job(old, "out.jsonl", "jsonl")
    first, last = read_records(old / "out.jsonl")
    corrected = last | {"detections": []}
    (old / "out.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(corrected)}")
    shutil.move(old, new)
    save_numbered_image(new / "in/a.png", 5)
    touch_file(new / "in/b.png")

    summary = run_file_job(new, "out.jsonl", "jsonl")

    kept, replacement = read_records(new / "out.jsonl")
    assert (kept, get_record_number(replacement)) == (corrected, 5)
    assert summary.stale_edited_labels == {"in/b.png"}
    assert read_records(summary.archive_directory / "records.jsonl") == [first]


def test_restarted_job_archives_results_of_deleted_inputs(tmp_path):
    save_inputs(tmp_path, "ab")
    run_file_job(tmp_path, "out.csv", "csv")
    for name in ("out.csv", "in/a.png"):
        (tmp_path / name).unlink()

    summary = run_file_job(tmp_path, "out.csv", "csv")

    archived = read_records(summary.archive_directory / "1/journal.jsonl")
    assert [record["file"] for record in archived] == ["in/a.png", "in/b.png"]
