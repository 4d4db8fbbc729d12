"""Camera and watch jobs: rotation, edits, new model revisions, and reused file names."""

import json
import os
import shutil
import threading
from functools import partial

import pytest

from peakbox.errors import BadParameter, ModelError, NotReady
from peakbox.jobs import watch
from peakbox.jobs.inputs import find_inputs
from peakbox.jobs.resume.journal import Journal
from peakbox.video.tracking.regions import Line
from tests.support.fake_jobs import (
    KILLED_STATUS,
    FakeCameras,
    FakeTarget,
    get_record_number,
    run_camera_job,
    run_file_job,
    run_in_child,
    save_numbered_image,
    touch_file,
)
from tests.support.jobs import read_csv_rows, read_records

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def read_frames(path):
    return [int(row["frame"]) for row in read_csv_rows(path)]


def run_killed_camera_job(output, format, last_frame, **config):
    def kill_after_last_frame(frame):
        if frame == last_frame:
            os._exit(KILLED_STATUS)

    job = partial(run_camera_job, output, format, FakeCameras(99, kill_after_last_frame), **config)
    assert run_in_child(job) == KILLED_STATUS


def save_steps(directory, *images):
    return [partial(save_numbered_image, directory / "in" / name, n) for name, n in images]


def test_killed_runs_frames_reach_new_csv_while_camera_is_off(tmp_path):
    output = tmp_path / "door.csv"
    run_camera_job(output, "csv", FakeCameras(3))
    run_killed_camera_job(output, "csv", last_frame=6)
    output.rename(tmp_path / "monday.csv")

    with pytest.raises(NotReady):
        run_camera_job(output, "csv", FakeCameras(0))

    assert read_frames(tmp_path / "monday.csv") == [0, 1, 2]
    assert read_frames(output) == [3, 4, 5, 6]


@pytest.mark.parametrize("is_copy_and_truncate", [False, True])
def test_rotation_keeps_frame_numbers_and_counts(tmp_path, is_copy_and_truncate):
    output, rotated = tmp_path / "door.jsonl", tmp_path / "door.1"
    counting = {"track": True, "lines": (Line.parse("45,0,45,20"),)}

    def rotate_output(frame):
        if frame == 7 and is_copy_and_truncate:
            shutil.copy(output, rotated)
            os.truncate(output, 0)
        elif frame == 7:
            output.rename(rotated)

    run_camera_job(output, "jsonl", FakeCameras(10, rotate_output), **counting)
    totals = run_camera_job(output, "jsonl", FakeCameras(2), **counting).get_totals()

    assert [record["frame"] for record in read_records(rotated)] == list(range(8))
    assert [record["frame"] for record in read_records(output)] == [8, 9, 10, 11]
    assert (totals["images"], totals["lines"]["45,0,45,20"]["right"]) == (12, {"red": 1})


def test_start_parses_only_records_after_checkpoint(tmp_path, monkeypatch):
    output, line = tmp_path / "door.jsonl", Line.parse("525,0,525,20")
    run_camera_job(output, "jsonl", FakeCameras(50), track=True, lines=(line,))
    run_killed_camera_job(output, "jsonl", last_frame=54, track=True, lines=(line,))
    parsed, parse_line = [], Journal._parse_line
    monkeypatch.setattr(Journal, "_parse_line", lambda *args: parsed.append(0) or parse_line(*args))

    summary = run_camera_job(output, "jsonl", FakeCameras(1), track=True, lines=(line,))

    assert (len(parsed), summary.resumed_count) == (4, 55)
    assert summary.get_totals()["lines"][line.name]["right"] == {"red": 1}
    moved = Line.parse("105,0,105,20")
    totals = run_camera_job(
        output, "jsonl", FakeCameras(1), track=True, lines=(moved,)
    ).get_totals()
    assert (totals["images"], totals["lines"][moved.name]["right"]) == (57, {"red": 1})


def test_only_endless_job_continues_with_new_revision(tmp_path):
    target = FakeTarget()
    steps = [partial(target.set_model, "second"), *save_steps(tmp_path, ("b.png", 2))]
    save_numbered_image(tmp_path / "in/a.png", 1)
    run_file_job(tmp_path, "out.jsonl", "jsonl", target, steps)
    save_numbered_image(tmp_path / "in/c.png", 3)
    run_file_job(tmp_path, "out.jsonl", "jsonl", FakeTarget("third"), steps=())

    revisions = [record["revision"] for record in read_records(tmp_path / "out.jsonl")]
    assert revisions == ["first", "second", "third"]
    with pytest.raises(BadParameter, match="every was 1 and is now 2"):
        run_file_job(tmp_path, "out.jsonl", "jsonl", FakeTarget("fourth"), steps=(), every=2)
    target.on_image = lambda number: target.set_model(f"revision {number}")
    with pytest.raises(ModelError, match="revision changed"):
        run_file_job(tmp_path, "batch.jsonl", "jsonl", target)


def test_class_ids_are_stable_across_revisions(tmp_path):
    target = FakeTarget()
    steps = [
        partial(target.set_model, "second", ("cat", "blue"), "blue"),
        *save_steps(tmp_path, ("b.png", 2)),
        partial(target.set_model, "third", ("cat", "blue"), "cat"),
        *save_steps(tmp_path, ("c.png", 3)),
    ]
    save_numbered_image(tmp_path / "in/a.png", 1)

    run_file_job(tmp_path, "out", "yolo", target, steps)

    classes = (tmp_path / "out/classes.txt").read_text().split()
    ids = [int((tmp_path / f"out/{stem}.txt").read_text()[0]) for stem in "abc"]
    assert [classes[id] for id in ids] == ["red", "blue", "cat"]


def test_each_version_of_reused_name_has_result(tmp_path):
    path = tmp_path / "in/latest.png"
    save_numbered_image(path, 1)
    steps = [
        *save_steps(tmp_path, ("latest.png", 2)),
        partial(touch_file, path),
        path.unlink,
        *save_steps(tmp_path, ("latest.png", 3)),
    ]

    run_file_job(tmp_path, "out.csv", "csv", steps=steps)

    rows = read_csv_rows(tmp_path / "out.csv")
    assert [(row["x2"], row["version"]) for row in rows] == [
        ("1.0", ""),
        ("2.0", "2"),
        ("3.0", "3"),
    ]


def test_only_latest_version_has_plain_label_name(tmp_path):
    save_numbered_image(tmp_path / "in/a.png", 25)
    job = partial(run_file_job, tmp_path, "out", "yolo", steps=(), draw=tmp_path / "drawn")
    job()
    (tmp_path / "out/a.txt").write_text("corrected")
    save_numbered_image(tmp_path / "in/a.png", 50)

    job()

    assert (tmp_path / "out/a.png.v1.txt").read_text() == "corrected"
    assert (tmp_path / "out/a.txt").read_text().startswith("0 0.100000 ")
    assert sorted(path.name for path in tmp_path.glob("drawn/*")) == ["a.jpg", "a.png.v1.jpg"]


def test_result_replaces_error_of_partly_written_file(tmp_path):
    path = tmp_path / "in/a.png"
    save_numbered_image(path, 7)
    data = path.read_bytes()
    path.write_bytes(data[:40])

    run_file_job(tmp_path, "out.jsonl", "jsonl", steps=[partial(path.write_bytes, data)])

    (record,) = read_records(tmp_path / "out.jsonl")
    assert (get_record_number(record), "version" in record) == (7, False)


def test_watch_job_keeps_edited_csv_and_continues(tmp_path):
    output = tmp_path / "out.csv"
    save_numbered_image(tmp_path / "in/a.png", 1)
    steps = [partial(output.write_text, "edited"), *save_steps(tmp_path, ("b.png", 2))]

    summary = run_file_job(tmp_path, "out.csv", "csv", steps=steps)

    assert summary.renamed_outputs == [tmp_path / "out.edited-1.csv"]
    assert summary.renamed_outputs[0].read_text() == "edited"
    assert [row["file"] for row in read_csv_rows(output)] == ["in/a.png", "in/b.png"]


@pytest.mark.parametrize(("format", "read"), [("jsonl", read_records), ("csv", read_csv_rows)])
def test_watch_job_repeats_no_rotated_result(tmp_path, format, read):
    output = tmp_path / "out"
    save_numbered_image(tmp_path / "in/a.png", 1)
    steps = [partial(output.rename, tmp_path / "rotated"), *save_steps(tmp_path, ("b.png", 2))]

    run_file_job(tmp_path, "out", format, steps=steps)
    run_file_job(tmp_path, "out", format, steps=())

    assert [record["file"] for record in read(tmp_path / "rotated")] == ["in/a.png"]
    assert [record["file"] for record in read(output)] == ["in/b.png"]
    assert json.loads((tmp_path / "out.peakbox/job.json").read_text())["is_endless"]


def test_watch_survives_rotated_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0)
    inbox = tmp_path / "in"
    scan_inputs = partial(find_inputs, [str(inbox)], False, allow_empty=True, allow_missing=True)
    batches = watch.watch_inputs(scan_inputs, threading.Event())

    def poll_files():
        return [file for _ in range(3) for file in next(batches).files]

    save_numbered_image(inbox / "a.png", 1)
    assert poll_files() == [str(inbox / "a.png")]
    inbox.rename(tmp_path / "yesterday")
    assert poll_files() == []
    save_numbered_image(inbox / "a.png", 2)
    assert poll_files() == [str(inbox / "a.png")]


def test_watch_follows_replaced_symlink(tmp_path):
    def link_new_directory(number):
        save_numbered_image(tmp_path / f"day{number}/a.png", 25 * number)
        (tmp_path / "in").unlink(missing_ok=True)
        (tmp_path / "in").symlink_to(f"day{number}")

    link_new_directory(1)
    run_file_job(tmp_path, "out", "yolo", steps=[partial(link_new_directory, 2)])
    link_new_directory(3)
    run_file_job(tmp_path, "out", "yolo", steps=())

    widths = {path.name: path.read_text().split()[3] for path in tmp_path.glob("out/a.*")}
    assert widths == {"a.png.v1.txt": "0.100000", "a.png.v2.txt": "0.200000", "a.txt": "0.300000"}
