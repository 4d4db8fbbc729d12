"""Jobs on local tar and zip archives."""

import io
import json
import zipfile

import pytest
from PIL import Image

from peakbox import archives
from peakbox.jobs.sources import Source
from tests.support.archives import build_archive, build_images
from tests.support.blobs import build_indexed_scene, draw_scene
from tests.support.jobs import (
    assert_one_record_per_image,
    parse_stdout_records,
    read_records,
    run_detect,
    save_images,
)


def write_archive(directory, name, members):
    (directory / name).write_bytes(build_archive(name, members))


@pytest.mark.parametrize(
    "name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.tar.zst", "a.zip"]
)
def test_members_are_named_after_their_archive(server, tmp_path, name):
    images, boxes = build_images(name, 3)
    write_archive(tmp_path, name, images | {"__MACOSX/._000.png": b"fork", "000.json": b"{}"})
    completed = run_detect(server, tmp_path, name)
    assert completed.returncode == 0, completed.stderr
    assert_one_record_per_image(parse_stdout_records(completed), boxes)


def test_glob_files_and_duplicates_are_processed_once(server, tmp_path):
    boxes = save_images(tmp_path, ["loose/x.png"])
    for index in range(2):
        images, archive_boxes = build_images(f"{index}.tar", 2, 10 * index)
        write_archive(tmp_path, f"{index}.tar", images)
        boxes |= archive_boxes
    for arguments in (["*.tar", "0.tar", "loose"], [tmp_path / "1.tar", tmp_path / "loose"]):
        assert run_detect(server, tmp_path, *arguments, "-o", "out.jsonl").returncode == 0
        assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_concatenated_tar_files_are_read_whole(server, tmp_path):
    (first, boxes), (second, more_boxes) = build_images("a.tar", 1), build_images("a.tar", 1, 5)
    (tmp_path / "a.tar").write_bytes(build_archive(".tar", first) + build_archive(".tar", second))
    records = parse_stdout_records(run_detect(server, tmp_path, "a.tar"))
    assert_one_record_per_image(records, boxes | more_boxes)


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_only_changed_members_are_reprocessed(server, tmp_path, name):
    images, boxes = build_images(name, 3)
    write_archive(tmp_path, name, images)
    run_detect(server, tmp_path, name, "-o", "out.jsonl")
    images["001.png"], boxes[f"{name}/001.png"] = build_indexed_scene(50)
    write_archive(tmp_path, name, images)
    completed = run_detect(server, tmp_path, name, "-o", "out.jsonl")
    assert "Wrote 3 results to out.jsonl, 2 of them in earlier runs" in completed.stderr
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_finished_archive_is_opened_only_if_records_are_missing(server, tmp_path, monkeypatch):
    images, boxes = build_images("a.tar", 3)
    write_archive(tmp_path, "a.tar", images)
    output = tmp_path / "out.jsonl"
    run_detect(server, tmp_path, "a.tar", "-o", output)
    with monkeypatch.context() as patch:
        patch.delattr(Source, "open")
        assert run_detect(server, tmp_path, "a.tar", "-o", output).returncode == 0
    output.write_bytes(output.read_bytes()[:-20])
    assert run_detect(server, tmp_path, "a.tar", "-o", output).returncode == 0
    assert_one_record_per_image(read_records(output), boxes)


class UnseekableBuffer(io.BytesIO):
    def seek(self, *_):
        raise OSError


def build_truncated_archive(kind, images):
    """Return an archive whose last member is cut."""
    if kind == "streamed.zip":  # has data descriptors
        buffer = UnseekableBuffer()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in images.items():
                archive.writestr(name, data)
        data = buffer.getvalue()
    else:
        data = build_archive(kind, images, int(kind == "deflated.zip") * zipfile.ZIP_DEFLATED)
    if kind == "a.tar.gz":
        return data[:-100]
    return data[: data.index(b"002.png") + {"boundary.tar": 0, "data.tar": 600}.get(kind, 50)]


@pytest.mark.parametrize(
    "kind",
    ["boundary.tar", "header.tar", "data.tar", "a.tar.gz", "a.zip", "deflated.zip", "streamed.zip"],
)
def test_truncated_archive_gives_intact_members_and_an_error(server, tmp_path, kind):
    images, boxes = build_images(kind, 3)
    (tmp_path / kind).write_bytes(build_truncated_archive(kind, images))
    assert run_detect(server, tmp_path, kind, "-o", "out.jsonl").returncode == 1
    *records, error = read_records(tmp_path / "out.jsonl")
    assert_one_record_per_image(records, dict(list(boxes.items())[:2]))
    assert error["file"] == kind
    assert "Cannot read the rest" in error["error"]["detail"]

    write_archive(tmp_path, kind, images)
    assert run_detect(server, tmp_path, kind, "-o", "out.jsonl").returncode == 0
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_limits_give_errors(server, tmp_path, monkeypatch, name):
    images, _ = build_images(name, 2)
    write_archive(tmp_path, name, {"large.png": bytes(20_000)} | images)
    monkeypatch.setattr(archives, "MAX_IMAGE_BYTES", 10_000)
    large, *others = parse_stdout_records(run_detect(server, tmp_path, name))
    assert "over the limit of 10,000" in large["error"]["detail"]
    assert ["detections" in record for record in others] == [True, True]
    monkeypatch.setattr(archives, "MAX_MEMBER_COUNT", 2)
    assert "over the limit of 2 members" in run_detect(server, tmp_path, name).stderr


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
def test_per_image_outputs_stay_in_their_directories(server, tmp_path, name):
    data, _ = build_indexed_scene(0)
    members = {"../../up.png": data, "/root.png": data, "b\\..\\..\\c.png": data}
    write_archive(tmp_path, name, members)
    arguments = ["-o", "out", "--format", "ultralytics", "--draw", "drawn"]
    completed = run_detect(server, tmp_path, name, *arguments)
    assert completed.returncode == 0, completed.stderr
    for stem in ("%2E%2E/%2E%2E/up", "root", "b/%2E%2E/%2E%2E/c"):
        assert (tmp_path / f"out/images/{name}/{stem}.png").read_bytes() == data
        assert (tmp_path / f"out/labels/{name}/{stem}.txt").read_text().startswith("0 ")
        assert Image.open(tmp_path / f"drawn/{name}/{stem}.jpg").size == (256, 192)


@pytest.mark.parametrize("arguments", [[], ["-o", "out.csv"]])
def test_crops_are_cut_from_members(server, tmp_path, arguments):
    write_archive(tmp_path, "a.tar", build_images("", 2)[0])
    assert run_detect(server, tmp_path, "a.tar", "--crops", "crops", *arguments).returncode == 0
    assert [Image.open(path).size for path in tmp_path.glob("crops/**/*.jpg")] == [(110, 60)] * 2


def test_coco_results_match_members_by_name(server, tmp_path):
    write_archive(tmp_path, "val.zip", build_images("", 1)[0])
    annotations = {
        "images": [{"id": 7, "file_name": "000.png", "width": 256, "height": 192}],
        "categories": [{"id": 3, "name": "red"}],
        "annotations": [],
    }
    (tmp_path / "val.json").write_text(json.dumps(annotations))
    run_detect(server, tmp_path, "val.zip", "-o", "out.json", "--annotations", "val.json")
    assert [row["image_id"] for row in json.loads((tmp_path / "out.json").read_text())] == [7]


def test_output_of_other_inputs_is_rejected(server, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        write_archive(tmp_path, f"{name}/0.tar", build_images("", 1)[0])
        completed = run_detect(server, tmp_path, f"{name}/0.tar", "-o", "out.jsonl")
    assert "different inputs" in completed.stderr


def test_corrected_record_outlives_changed_member(server, tmp_path):
    (images, _), output = build_images("a.tar", 1), tmp_path / "out.jsonl"
    write_archive(tmp_path, "a.tar", images)
    run_detect(server, tmp_path, "a.tar", "-o", output)
    corrected = read_records(output)[0] | {"detections": []}
    output.write_text(json.dumps(corrected))
    write_archive(tmp_path, "a.tar", {"000.png": build_indexed_scene(50)[0]})

    completed = run_detect(server, tmp_path, "a.tar", "-o", output)

    assert read_records(output) == [corrected]
    assert "Review them:\n  a.tar/000.png" in completed.stderr


def test_each_tiff_page_has_one_record_after_interruption_and_change(server, tmp_path):
    def write_scan(*offsets):
        first, *others = [draw_scene(red=(offset, 9, 200, 99)) for offset in offsets]
        first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
        write_archive(tmp_path, "a.tar", {"scan.tif": file.getvalue()})

    def run_job(*options):
        completed = run_detect(server, tmp_path, "a.tar", "-o", output.name, *options)
        assert completed.returncode == 0, completed.stderr
        return [(item["page"], item["detections"][0]["box"][0]) for item in read_records(output)]

    output = tmp_path / "out.jsonl"
    write_scan(10, 60, 110)
    assert run_job() == run_job() == [(0, 10), (1, 60), (2, 110)]

    output.write_text(output.read_text().splitlines(keepends=True)[0])
    (tmp_path / "out.jsonl.peakbox/read-archives.jsonl").unlink()
    assert run_job() == [(0, 10), (1, 60), (2, 110)]

    write_scan(20, 70)
    assert run_job("--draw", "drawn") == [(0, 20), (1, 70)]
    with Image.open(tmp_path / "drawn/a.tar/scan.tif/000001.jpg") as image:
        assert image.getpixel((45, 70))[0] < 140 < image.getpixel((150, 70))[0]


def test_empty_tar_file_is_an_error(server, tmp_path):
    (tmp_path / "a.tar").touch()
    (record,) = parse_stdout_records(run_detect(server, tmp_path, "a.tar"))
    assert record["error"]["detail"].endswith("it is empty, corrupt or not a tar file.")


@pytest.mark.parametrize("url", ["gs://photos/may", "https://id:hunter2@127.0.0.1:1/a.tar"])
def test_other_url_schemes_are_rejected(server, tmp_path, url):
    stderr = run_detect(server, tmp_path, url).stderr
    assert "only local paths and s3:// URLs" in stderr
    assert "hunter2" not in stderr
