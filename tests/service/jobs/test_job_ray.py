"""`detect --ray`: the driver and the actor in this process, and the command on two nodes."""

import io
import os
import shutil
import subprocess
import sys
from contextlib import chdir

import pyarrow.parquet
import pytest
from PIL import Image

from benchmarks import object_store
from peakbox.errors import BadParameter
from peakbox.jobs import ray_job
from peakbox.jobs.ray_crashes import CrashLog, run_attempt
from peakbox.jobs.ray_job import RayTotals
from peakbox.jobs.sources import StreamedInputs
from peakbox.video.tasks import Task
from tests.support.archives import build_archive, build_images
from tests.support.blobs import build_indexed_scene
from tests.support.jobs import make_image_names, run_cli_in_process, run_detect, save_images
from tests.support.namespaces import build_loopback_prefix
from tests.support.shared import REPOSITORY


def assert_one_row_per_image(directory, boxes, prefix=None):
    rows = pyarrow.parquet.read_table(directory / "results").to_pylist()
    actual = [(row["file"], (row["x1"], row["y1"], row["x2"], row["y2"])) for row in rows]
    expected = [(f"{prefix or directory}/{name}", box) for name, box in boxes.items()]
    assert sorted(actual) == sorted(expected)


@pytest.fixture
def run_job(blobs_model, tmp_path):
    """Run each task twice, as Ray does if an actor dies after writing its part."""
    output = ray_job.open_part_directory(str(tmp_path / "results"), b"model", {})
    writer = ray_job.PartWriter(blobs_model.read_bytes, "cpu", {}, output, CrashLog())

    def write_parts(tasks):
        for task in tasks:
            writer.write_part(task)
            yield task.name, writer.write_part(task)

    def run_job(*arguments):
        with chdir(tmp_path):
            return ray_job.write_missing_parts(StreamedInputs(arguments), output, 2, write_parts)

    return run_job


def test_rerun_processes_only_missing_and_changed_sources(run_job, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_job, "_FIRST_WINDOW_SIZE", 3)
    boxes = save_images(tmp_path, make_image_names(6))
    images, member_boxes = build_images("a.tar", 3)
    archive = build_archive("a.tar", images)
    (tmp_path / "a.tar").write_bytes(archive[: archive.index(b"002.png")])
    assert run_job("photos", "a.tar") == RayTotals(9, processed_count=9, error_count=1)

    (tmp_path / "a.tar").write_bytes(archive)
    data, boxes["photos/001.png"] = build_indexed_scene(50)
    (tmp_path / "photos/001.png").write_bytes(data)
    (tmp_path / "photos/002.png").unlink()
    boxes |= save_images(tmp_path, ["photos/new.png"])
    assert run_job("photos", "a.tar") == RayTotals(10, processed_count=5)
    assert run_job("photos", "a.tar") == RayTotals(10, processed_count=0)
    assert_one_row_per_image(tmp_path, boxes | member_boxes)


def test_columns_equal_those_of_a_local_job(run_job, server, tmp_path):
    save_images(tmp_path, make_image_names(2))
    run_job("photos")
    run_detect(server, tmp_path, tmp_path / "photos", "-o", "local.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "results").drop_columns(["notes", "page"])
    assert table.equals(pyarrow.parquet.read_table(tmp_path / "local.parquet"))


def test_each_page_has_a_row_and_a_repeated_member_has_one(run_job, tmp_path):
    scenes = [build_indexed_scene(index) for index in range(3)]
    first, *others = (Image.open(io.BytesIO(data)) for data, _ in scenes)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    versions = (build_archive(".tar", {"b.png": data}) for data, _ in scenes[:2])
    (tmp_path / "b.tar").write_bytes(b"".join(versions))
    run_job("a.tif", "b.tar")
    table = pyarrow.parquet.read_table(tmp_path / "results").sort_by("file")
    assert table["page"].to_pylist() == [0, 1, 2, None]
    assert table["x1"].to_pylist() == [scenes[index][1][0] for index in (0, 1, 2, 1)]


def test_retries_skip_an_image_that_crashes_the_actor():
    def run_inference(images):
        tasks = list(images)
        if any(task.record["file"] == "b" for task in tasks):
            raise SystemExit
        return iter(tasks)

    def run_task(log):
        images = [Task({"file": name}, b"") for name in "abc"]
        return [task.record for task in run_attempt(log, "part", images, run_inference)]

    log = CrashLog()
    for _ in range(3):
        with pytest.raises(SystemExit):
            run_task(log)
    first, skipped, last = run_task(log)
    assert (first, last) == ({"file": "a"}, {"file": "c"})
    assert "crashed" in skipped["error"]["detail"]


def test_other_settings_and_foreign_files_are_rejected(run_job, tmp_path):
    save_images(tmp_path, make_image_names(1))
    run_job("photos")
    output = ray_job.open_part_directory(str(tmp_path / "results"), b"model", {"min_score": 0.7})
    with pytest.raises(BadParameter, match=r"min_score was None and is now 0\.7"):
        output.read_footer(next(output.list_parts()))
    (tmp_path / "results/mine.txt").write_text("notes")
    with pytest.raises(BadParameter, match=r"mine\.txt was not written by this job"):
        run_job("photos")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "requires --model"), (["--draw", "drawn"], "excludes"), (["--watch"], "do not apply")],
)
def test_unsupported_options_are_rejected(tmp_path, arguments, message):
    completed = run_cli_in_process(tmp_path, "detect", "a.png", "--ray", "127.0.0.1:1", *arguments)
    assert message in completed.stderr


def run_in_namespace(directory, module, *arguments):
    """Run a script of tests/support with only loopback, and return its stderr."""
    search_path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    completed = subprocess.run(
        [*build_loopback_prefix(), sys.executable, "-m", f"tests.support.{module}", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    print(completed.stdout, completed.stderr)
    assert completed.returncode == 0
    return completed.stderr


@pytest.mark.heavy
def test_each_image_is_written_once_after_worker_and_driver_are_killed(blobs_model, tmp_path):
    boxes = save_images(tmp_path, ["blocked.png", *make_image_names(95)])
    arguments = ["blocked.png", "photos", "--model", blobs_model, "-o", "results"]
    stderr = run_in_namespace(tmp_path, "ray_cluster", *arguments)
    assert "Another job is writing" in stderr
    assert "This run processed 96." not in stderr
    assert "has results for 96 images. This run processed 0." in stderr
    assert_one_row_per_image(tmp_path, boxes)


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which(object_store.WEED), reason="needs SeaweedFS")
def test_job_from_and_to_a_bucket(blobs_model, tmp_path):
    boxes = save_images(tmp_path, make_image_names(20))
    stderr = run_in_namespace(tmp_path, "ray_bucket", blobs_model)
    assert "has results for 20 images. This run processed 0." in stderr
    assert object_store.SECRET_KEY not in stderr
    assert_one_row_per_image(tmp_path, boxes, f"s3://{object_store.BUCKET}")
