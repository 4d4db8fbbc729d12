"""Crashes, decoder exceptions and runs of errors, in jobs on streamed sources."""

import io
import os
from contextlib import chdir
from functools import partial
from itertools import count, islice
from pathlib import Path

import pytest
from PIL import Image

from peakbox.jobs import pages
from peakbox.jobs.read_ahead import detect_images, read_images
from peakbox.jobs.sources import Source, StreamedInputs
from peakbox.jobs.streaming_job import ResumableStreamingJob
from peakbox.video.pipeline import DetectionPipeline
from tests.support.archives import build_archive
from tests.support.fake_jobs import (
    KILLED_STATUS,
    FakeTarget,
    create_job,
    get_record_number,
    run_in_child,
)
from tests.support.jobs import read_records


def write_numbered_archive(directory, *members):
    """Write a.tar, with a TIFF file for each list of page numbers."""
    files = {}
    for index, numbers in enumerate(members):
        first, *others = (Image.new("RGB", (250, 4), (number, 0, 0)) for number in numbers)
        first.save(buffer := io.BytesIO(), "TIFF", save_all=True, append_images=others)
        files[f"{index}.tif"] = buffer.getvalue()
    (directory / "a.tar").write_bytes(build_archive("a.tar", files))


def run_job(directory, target=None):
    with chdir(directory):
        job = create_job(Path("out.jsonl"), "jsonl", target, ResumableStreamingJob)
        job.process_sources(StreamedInputs(["a.tar"]))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("crashing_pages", [[2], [9, 2]])
def test_member_that_crashes_the_process_is_skipped(tmp_path, crashing_pages):
    write_numbered_archive(tmp_path, [1], crashing_pages, [3])
    target = FakeTarget()
    target.on_image = lambda number: number == 2 and os._exit(KILLED_STATUS)

    statuses = [run_in_child(partial(run_job, tmp_path, target)) for _ in range(5)]

    assert statuses == [KILLED_STATUS] * 3 + [0, 0]
    first, skipped, last = read_records(tmp_path / "out.jsonl")
    assert (get_record_number(first), get_record_number(last)) == (1, 3)
    assert "crashed" in skipped["error"]["detail"]
    write_numbered_archive(tmp_path, [1], [4], [3])
    run_job(tmp_path, target)
    assert list(map(get_record_number, read_records(tmp_path / "out.jsonl"))) == [1, 3, 4]


def test_unexpected_decoder_exception_fails_only_its_member(tmp_path, monkeypatch):
    write_numbered_archive(tmp_path, [1, 2], [3])
    with monkeypatch.context() as patch:
        patch.setattr(pages, "load_image", lambda *_, **__: 1 // 0)
        run_job(tmp_path)
    failed, last = read_records(tmp_path / "out.jsonl")
    assert "ZeroDivisionError" in failed["error"]["detail"]
    assert get_record_number(last) == 3
    run_job(tmp_path)
    assert list(map(get_record_number, read_records(tmp_path / "out.jsonl"))) == [3, 1, 2]


def test_errors_are_not_buffered_until_the_listing_ends(tmp_path):
    indices = count()
    sources = (Source(f"{tmp_path}/{index}.png", "", 0, "") for index in islice(indices, 5000))
    pipeline = DetectionPipeline(FakeTarget(), {}, track=False, keep_images=False)
    tasks = list(islice(detect_images(pipeline, read_images(sources)), 200))
    assert [task.record["error"]["retry"] for task in tasks] == [True] * 200
    assert next(indices) < 500
