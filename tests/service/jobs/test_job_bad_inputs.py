"""Multi-page TIFFs, and inputs that must not end a job."""

import json
import os
from functools import partial

import pytest
from PIL import Image

from peakbox.jobs import pending
from tests.support.blobs import draw_scene
from tests.support.fake_jobs import (
    KILLED_STATUS,
    FakeTarget,
    get_record_number,
    run_file_job,
    run_in_child,
    save_numbered_image,
    touch_file,
)
from tests.support.jobs import read_csv_rows, read_records, run_cli_in_process, run_detect


def save_pages(path, images):
    path.parent.mkdir(exist_ok=True)
    images[0].save(path, save_all=True, append_images=images[1:])


def test_each_tiff_page_has_result_and_outputs(server, tmp_path):
    save_pages(tmp_path / "in/scan.tif", [draw_scene(red=(x, 9, 200, 99)) for x in (10, 60, 110)])

    run_detect(server, tmp_path, "in", "-o", "out.csv", "--draw", "drawn")
    run_detect(server, tmp_path, "in", "--format", "ultralytics", "-o", "set")

    rows = read_csv_rows(tmp_path / "out.csv")
    assert [(row["page"], float(row["x1"])) for row in rows] == [("0", 10), ("1", 60), ("2", 110)]
    for directory in ("drawn", "set/images"):
        with Image.open(tmp_path / directory / "scan.tif/000002.jpg") as image:
            assert image.getpixel((90, 70))[0] < 140 < image.getpixel((150, 70))[0]
    assert len(list(tmp_path.glob("set/labels/scan.tif/*.txt"))) == 3


@pytest.mark.parametrize("is_version_2", [False, True])
def test_tiff_resumes_at_missing_pages(tmp_path, is_version_2):
    output, manifest = tmp_path / "out.jsonl", tmp_path / "out.jsonl.peakbox/job.json"
    save_pages(tmp_path / "in/a.tif", [Image.new("RGB", (9, 4), (n, 0, 0)) for n in (1, 2, 3)])
    run_file_job(tmp_path, output, "jsonl")
    first = read_records(output)[0]
    if is_version_2:
        del first["page"], first["page_count"]
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    output.write_text(json.dumps(first) + "\n")

    run_file_job(tmp_path, output, "jsonl")

    pages = [(record["page"], get_record_number(record)) for record in read_records(output)]
    assert pages == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("is_remote", [False, True])
def test_huge_bmp_is_rejected_without_being_read(server, blobs_model, tmp_path, is_remote):
    for name in ("huge.bmp", "small.png"):
        draw_scene().save(tmp_path / name)
    os.truncate(tmp_path / "huge.bmp", 1_200_000_000)  # sparse
    target = ("--url", server.url) if is_remote else ("--model", blobs_model, "--device", "cpu")

    run_cli_in_process(tmp_path, "detect", "huge.bmp", "small.png", "-o", "out.jsonl", *target)

    huge, small = read_records(tmp_path / "out.jsonl")
    assert (huge["error"]["status"], small["detections"]) == (413, [])
    assert "1,200,000,000 bytes" in huge["error"]["detail"]


def test_unexpected_decoder_exception_fails_only_its_file(tmp_path, monkeypatch):
    for name in ("a.png", "b.png"):
        save_numbered_image(tmp_path / "in" / name, 1)
    monkeypatch.setattr(pending, "count_pages", lambda file: 1 // file.endswith("b.png"))

    summary = run_file_job(tmp_path, "out.jsonl", "jsonl")

    assert summary.image_count == 2
    assert ["ZeroDivisionError" in failure for failure in summary.failures] == [True]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("steps", [None, ()])
def test_input_that_crashes_the_process_is_skipped(tmp_path, steps):
    for number in (1, 2, 3):
        save_numbered_image(tmp_path / f"in/{number}.png", number)
    target = FakeTarget()
    target.on_image = lambda number: number == 2 and os._exit(KILLED_STATUS)
    job = partial(run_file_job, tmp_path, "out.jsonl", "jsonl", steps=steps)

    statuses = [run_in_child(partial(job, target)) for _ in range(5)]

    assert statuses == [KILLED_STATUS] * 3 + [0, 0]
    first, skipped, last = read_records(tmp_path / "out.jsonl")
    assert (get_record_number(first), get_record_number(last)) == (1, 3)
    assert "crashed" in skipped["error"]["detail"]
    touch_file(tmp_path / "in/2.png")
    assert job().failures == []
