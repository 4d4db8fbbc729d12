"""Resuming after a kill or a full disk, and protection of existing files."""

import resource
import shutil
import signal

import pytest

from tests.support.jobs import (
    assert_one_record_per_image,
    make_image_names,
    read_complete_records,
    read_records,
    run_detect,
    save_images,
    start_blocked_job,
    start_job,
)
from tests.support.server import run_peakbox, run_server, wait_until

JOB = ("photos", "-o", "out.jsonl")


def read_tree(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


def get_image_count(server):
    return server.get_metric("peakbox_batch_size_count")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "yolo", pytest.param("csv", marks=pytest.mark.heavy)])
def test_job_killed_in_each_stage_matches_uninterrupted_job(server, tmp_path, format):
    save_images(tmp_path, make_image_names(150))

    def build_arguments(name):
        return "photos", "--format", format, "-o", f"{name}/out", "--draw", f"{name}/drawn"

    run_detect(server, tmp_path, *build_arguments("calm"))
    killed = tmp_path / "killed"
    journal = killed / ("out" if format == "jsonl" else "out.peakbox/journal.jsonl")
    for condition in (
        lambda: (killed / "out.peakbox").exists(),
        lambda: len(read_complete_records(journal)) > 15,
        lambda: (killed / "out").exists(),
        lambda: (killed / "drawn/010.jpg").exists(),
    ):
        with start_job(tmp_path, *build_arguments("killed"), "--url", server.url):
            wait_until(condition, 120)

    assert run_detect(server, tmp_path, *build_arguments("killed")).returncode == 0
    for directory in (killed, tmp_path / "calm"):
        shutil.rmtree(directory / "out.peakbox")
    assert read_tree(killed) == read_tree(tmp_path / "calm")


def test_job_locks_output_and_resumes_from_another_directory(server, tmp_path):
    boxes = save_images(tmp_path, make_image_names(60))
    job = (*boxes, "-o", "out.jsonl", "--url", server.url)
    with start_blocked_job(tmp_path, "photos/040.png", "out.jsonl", *job):
        assert "Another job is writing" in run_detect(server, tmp_path, *JOB).stderr
    previous = (tmp_path / "out.jsonl").read_text()
    (tmp_path / "link").symlink_to(tmp_path / "photos")

    completed = run_detect(server, tmp_path / "photos", tmp_path / "link", "-o", "../out.jsonl")

    assert f"60 results to ../out.jsonl, {previous.count('file')} of them in" in completed.stderr
    assert (tmp_path / "out.jsonl").read_text().startswith(previous)
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_sigterm_prints_resume_hint(server, tmp_path):
    boxes = save_images(tmp_path, make_image_names(20))
    job = (*boxes, "-o", "out.jsonl", "--url", server.url)
    with start_blocked_job(tmp_path, "photos/019.png", "out.jsonl", *job) as (process, unblock):
        process.send_signal(signal.SIGTERM)
        assert "Run the same command to resume" in process.stderr.readline()
        unblock()
        assert process.wait(60) != 0


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_full_disk_stops_job_without_data_loss(server, tmp_path, format):
    boxes = save_images(tmp_path, make_image_names(30))
    job = ("photos", "-o", "out", "--format", format)
    journal = tmp_path / ("out" if format == "jsonl" else "out.peakbox/journal.jsonl")

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    # Under RLIMIT_FSIZE, Python could cache truncated bytecode and break later imports.
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    stopped = run_peakbox(
        "detect", *job, "--url", server.url, cwd=tmp_path, env=env, preexec_fn=fill_disk
    )

    assert (stopped.returncode, journal.stat().st_size) == (1, 2000)
    assert f"File too large: '{journal}'" in stopped.stderr
    assert not journal.read_text().endswith("\n")
    assert run_detect(server, tmp_path, *job).returncode == 0
    assert_one_record_per_image(read_records(journal), boxes)
    assert (tmp_path / "out").read_text().count("photos/") == 30


@pytest.mark.parametrize("tail", [b'{"fi', b'{"file": "photos/002.png", "mod', b"\0" * 99])
def test_resume_after_partial_line_sends_only_missing_images(server, tmp_path, tail):
    save_images(tmp_path, make_image_names(4))
    run_detect(server, tmp_path, *JOB)
    expected = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(b"".join(expected.splitlines(keepends=True)[:2]) + tail)
    before = get_image_count(server)

    run_detect(server, tmp_path, *JOB)

    assert (tmp_path / "out.jsonl").read_bytes() == expected
    assert get_image_count(server) == before + 2


@pytest.mark.slow
def test_all_errors_except_decode_errors_are_retried(server, blobs_model, tmp_path):
    boxes = save_images(tmp_path, ["photos/large.png", "elsewhere.png"])
    (tmp_path / "photos/link.png").symlink_to(tmp_path / "unmounted.png")
    (tmp_path / "photos/text.png").write_text("not an image")
    with run_server(blobs_model, "--max-pixels", 1000) as strict:
        assert "3 of 3 images" in run_detect(strict, tmp_path, *JOB).stderr
    errors = [record["error"] for record in read_records(tmp_path / "out.jsonl")]
    assert [error["status"] for error in errors] == [413, 400, 400]
    (tmp_path / "elsewhere.png").rename(tmp_path / "unmounted.png")

    completed = run_detect(server, tmp_path, *JOB)

    undecodable, *results = read_records(tmp_path / "out.jsonl")
    assert (undecodable["error"], completed.returncode) == (errors[2], 1)
    boxes["photos/link.png"] = boxes.pop("elsewhere.png")
    assert_one_record_per_image(results, boxes)
    assert "1 of 3 images" in completed.stderr


def test_different_settings_or_inputs_are_rejected(server, tmp_path):
    save_images(tmp_path, ["photos/a.png", "others/a.png"])
    run_detect(server, tmp_path, *JOB)
    before = read_tree(tmp_path)

    changed = ("--min-score=0.6", "--iou=0.9", "--max-detections=1", "--classes=red", "--tile=64")
    rejected = run_detect(server, tmp_path, *JOB, *changed, "--every=2", "--across-classes")
    others = run_detect(server, tmp_path, "others", "-o", "out.jsonl")

    assert "min_score was 0.3 and is now 0.6" in rejected.stderr
    assert rejected.stderr.count("and is now") == 7
    assert "different inputs" in others.stderr
    assert read_tree(tmp_path) == before
    assert run_detect(server, tmp_path, *JOB, "--min-score=0.3").returncode == 0


@pytest.mark.parametrize("format", ["jsonl", "csv", "voc"])
def test_deleting_output_restarts_job(server, tmp_path, format):
    save_images(tmp_path, make_image_names(2))
    job = ("photos", "--format", format, "-o", "out")
    run_detect(server, tmp_path, *job)
    (tmp_path / "out").rename(tmp_path / "old")
    assert run_detect(server, tmp_path, *job, "--iou=0.9").stderr.startswith(
        "Wrote 2 results to out.\n"
    )


def test_output_without_state_directory_is_not_modified(server, tmp_path):
    save_images(tmp_path, make_image_names(2))
    (tmp_path / "out.jsonl").write_text(run_detect(server, tmp_path, "photos/000.png").stdout)
    before = read_tree(tmp_path)
    assert "already exists" in run_detect(server, tmp_path, *JOB).stderr
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [("out.jsonl", "mine"), ("out.jsonl", '{"file": "photos/000.png"}\n'), ("out.csv", "mine")],
)
def test_externally_replaced_output_is_not_modified(server, tmp_path, name, text):
    save_images(tmp_path, make_image_names(1))
    run_detect(server, tmp_path, "photos", "-o", name)
    (tmp_path / name).write_text(text)
    assert run_detect(server, tmp_path, "photos", "-o", name).returncode == 1
    assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize(
    "options", [("--format=yolo", "-o", "photos"), ("--draw", "photos"), ("--draw=.", "-o", "out")]
)
def test_non_empty_output_directory_is_rejected(server, tmp_path, options):
    save_images(tmp_path, ["photos/a.jpg"])
    before = read_tree(tmp_path / "photos")
    rejected = run_detect(server, tmp_path, "photos", *options).stderr
    assert "already exists" in rejected
    assert "remove" not in rejected.lower()
    assert read_tree(tmp_path / "photos") == before
    assert not (tmp_path / "out").exists()


def test_new_inputs_are_added_and_edited_labels_are_preserved(server, tmp_path):
    job = ("--format", "yolo", "-o", "labels")
    save_images(tmp_path, make_image_names(2))
    run_detect(server, tmp_path, "photos", *job)
    (tmp_path / "labels/000.txt").write_text("corrected")
    save_images(tmp_path, [*make_image_names(3), "outside.png"])

    completed = run_detect(server, tmp_path, "photos", *job)

    assert (tmp_path / "labels/000.txt").read_text() == "corrected"
    assert "labels/000.txt" in completed.stderr
    assert (tmp_path / "labels/002.txt").read_text().startswith("0 0.222656 ")
    assert "outside that" in run_detect(server, tmp_path, "photos", "outside.png", *job).stderr
