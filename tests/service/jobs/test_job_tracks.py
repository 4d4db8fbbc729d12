"""Tracking, counting and annotated video output in `peakbox detect`."""

import json
import os
import shutil
from xml.etree import ElementTree

import av
import numpy as np
import pyarrow.parquet
import pytest

from tests.support.jobs import parse_stdout_records, read_csv_rows, read_records, run_detect
from tests.support.videos import make_frame, save_video

IDS = {"red": 1, "blue": 2}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Save a video: red moves right past x = 128, and blue moves left, absent in frames 8-9."""
    frames = []
    for n in range(20):
        blue = {} if n in (8, 9) else {"blue": (200 - 8 * n, 120, 240 - 8 * n, 170)}
        frames.append(make_frame(red=(10 + 8 * n, 30, 60 + 8 * n, 90), **blue))
    return save_video(tmp_path_factory.mktemp("clip") / "clip.mp4", frames)


def collect_track_ids(records):
    return {
        (item["label"], item["track_id"]) for record in records for item in record["detections"]
    }


@pytest.mark.parametrize("every", [1, 6])  # at 6, consecutive boxes barely overlap
def test_objects_keep_ids_and_are_counted(server, tmp_path, clip, every):
    regions = ("--line", "128,0,128,192", "--line", "128,0,128,100", "--zone", "0,100,256,192")

    completed = run_detect(server, tmp_path, clip, "--every", every, *regions, "-o", "out.jsonl")

    assert collect_track_ids(read_records(tmp_path / "out.jsonl")) == set(IDS.items())
    totals = json.loads((tmp_path / "out.jsonl.peakbox/totals.json").read_text())
    assert totals["objects"] == {"red": 1, "blue": 1}
    assert totals["lines"] == {
        "128,0,128,192": {"left": {"blue": 1}, "right": {"red": 1}},
        "128,0,128,100": {"left": {}, "right": {"red": 1}},
    }
    zone = totals["zones"]["0,100,256,192"]
    assert (zone["objects"], zone["most"]) == ({"blue": 1}, 1)
    assert zone["mean"] == (0.9 if every == 1 else 1)
    assert "Crossed line 128,0,128,192 going left: 1 (blue 1)" in completed.stderr


def test_region_outside_frame_is_reported(server, tmp_path, clip):
    regions = ("--line", "0,540,1920,540", "--line", "0,99,1920,99", "--zone", "300,0,400,99")
    stderr = run_detect(server, tmp_path, clip, "--every", 10, *regions).stderr
    reported = stderr.partition("outside the 256 x 192 frames:")[2].split()
    assert reported == ["line", "0,540,1920,540", "zone", "300,0,400,99"]


def test_tracking_reports_the_same_boxes_as_no_tracking(server, tmp_path, clip):
    # Above blue's score.
    untracked = parse_stdout_records(run_detect(server, tmp_path, clip, "--min-score", 0.8))
    tracked = parse_stdout_records(
        run_detect(server, tmp_path, clip, "--min-score", 0.8, "--track")
    )
    assert [record["detections"][0].pop("track_id") for record in tracked] == [1] * 20
    assert tracked == untracked


@pytest.mark.parametrize("lines_kept", [1, 9, 20, 25])
def test_resumed_job_preserves_ids_without_reuse(server, tmp_path, clip, lines_kept):
    shutil.copy(clip, tmp_path / "second.mp4")
    job = (clip, "second.mp4", "--line", "128,0,128,192", "-o", "out.jsonl")
    output = tmp_path / "out.jsonl"
    uninterrupted, expected = run_detect(server, tmp_path, *job), output.read_text()
    output.write_text("".join(expected.splitlines(keepends=True)[:lines_kept]) + '{"fi')

    resumed = run_detect(server, tmp_path, *job)

    assert output.read_text() == expected
    assert collect_track_ids(read_records(output)[20:]) == {("red", 3), ("blue", 4)}
    totals = [line for line in resumed.stderr.splitlines()[1:] if "left the output" not in line]
    assert totals == uninterrupted.stderr.splitlines()[1:]


def test_every_format_includes_track_ids(server, tmp_path, clip):
    def write_format(format):
        run_detect(
            server, tmp_path, clip, "--track", "--every", 10, "--format", format, "-o", format
        )
        return tmp_path / format

    ids = [1, 2, 1, 2]
    assert [int(row["track_id"]) for row in read_csv_rows(write_format("csv"))] == ids
    assert pyarrow.parquet.read_table(write_format("parquet"))["track_id"].to_pylist() == ids
    assert collect_track_ids(json.loads(write_format("json").read_text())) == set(IDS.items())
    assert [
        item["track_id"] for item in json.loads(write_format("coco").read_text())["annotations"]
    ] == ids
    assert np.loadtxt(write_format("yolo") / "clip.mp4/000010.txt")[:, 5].tolist() == [1, 2]
    assert np.loadtxt(write_format("ultralytics") / "labels/clip.mp4/000010.txt").shape == (2, 5)
    voc = ElementTree.parse(write_format("voc") / "clip.mp4/000010.xml")
    assert [item.text for item in voc.iter("track_id")] == ["1", "2"]
    regions = json.loads(write_format("label-studio").read_text())[1]["predictions"][0]["result"]
    assert [item["meta"]["text"] for item in regions] == [["track_id 1"], ["track_id 2"]]


def test_cvat_track_has_outside_box_at_occlusion(server, tmp_path, clip):
    run_detect(server, tmp_path, clip, "--track", "-o", "out.xml")
    red, blue = ElementTree.parse(tmp_path / "out.xml").iter("track")
    assert [(item.get("id"), item.get("label")) for item in (red, blue)] == [
        ("1", "red"),
        ("2", "blue"),
    ]
    frames = [(int(box.get("frame")), box.get("outside")) for box in blue]
    assert frames[7:10] == [(7, "0"), (8, "1"), (10, "0")]


def decode_frames(path):
    with av.open(str(path)) as container:
        return {item.time: item.to_ndarray(format="rgb24") for item in container.decode(video=0)}


@pytest.mark.parametrize("output", [(), ("-o", "out.csv")])
def test_annotated_video_has_source_timestamps_and_boxes(server, tmp_path, clip, output):
    assert not run_detect(
        server, tmp_path, clip, "--every", 5, "--draw", "a/out.mp4", *output
    ).returncode

    frames = decode_frames(tmp_path / "a/out.mp4")
    assert list(frames) == [0, 0.5, 1, 1.5]
    for index, pixels in enumerate(frames.values()):
        edge, inside = pixels[88, 35 + 40 * index], pixels[70, 35 + 40 * index]
        assert edge[1] > 180 > 40 > inside[1]
    data = (tmp_path / "a/out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")  # faststart, for browsers
    assert [file.name for file in (tmp_path / "a").iterdir()] == ["out.mp4"]


def test_resumed_job_renders_full_video_and_preserves_foreign_file(server, tmp_path, clip):
    job = (clip, "--track", "-o", "out.jsonl", "--draw", "out.mp4")
    output, video = tmp_path / "out.jsonl", tmp_path / "out.mp4"
    run_detect(server, tmp_path, *job)
    expected = decode_frames(video)
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:7]))
    video.unlink()

    for _ in range(2):
        assert run_detect(server, tmp_path, *job).returncode == 0
        np.testing.assert_equal(decode_frames(video), expected)

    os.utime(video, (0, 0))  # older than the results
    run_detect(server, tmp_path, *job)
    assert video.stat().st_mtime > 0

    video.write_text("mine")
    assert "was modified or not written" in run_detect(server, tmp_path, *job).stderr
    assert "already exists" in run_detect(server, tmp_path, clip, "--draw", "out.mp4").stderr
    assert video.read_text() == "mine"
