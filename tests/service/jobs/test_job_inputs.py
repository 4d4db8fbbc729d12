"""Inputs of `peakbox detect`."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from peakbox.cli.progress import format_progress
from peakbox.errors import BadParameter
from peakbox.jobs.inputs import find_inputs
from tests.support.blobs import draw_scene
from tests.support.jobs import (
    assert_one_record_per_image,
    make_image_names,
    parse_stdout_records,
    read_csv_rows,
    read_records,
    run_cli_in_process,
    run_detect,
    save_images,
)
from tests.support.server import PEAKBOX, run_peakbox
from tests.support.shared import get_test_data_path
from tests.support.videos import (
    corrupt_packet,
    find_packet_ranges,
    get_expected_box,
    save_video,
    set_display_matrix,
)

NAMES = ["in/a/one.PNG", "in/b/one.png", "in/b/写真 [1].png", "in/caf\udce9.png", "in/två ord.Png"]


@pytest.mark.parametrize(
    "paths", [["in"], ["./in/"], ["in/**/*"], ["in/[ab]", "in/*.[pP]ng"], NAMES, ["in", *NAMES]]
)
def test_directories_globs_and_files_yield_each_image_once_in_order(server, tmp_path, paths):
    boxes = save_images(tmp_path, NAMES)
    (tmp_path / "in/notes.txt").write_text("not an image")
    (tmp_path / "in/._one.png").write_text("macOS's")

    records = parse_stdout_records(run_detect(server, tmp_path, *paths))

    assert [record["file"] for record in records] == NAMES
    assert_one_record_per_image(records, boxes)


@pytest.mark.parametrize("template", ["{}\n", '"{}" \r\n\r\n', "{}\0"])
def test_stdin_list_records_missing_file_as_error(server, tmp_path, template):
    boxes = save_images(tmp_path, NAMES)
    listing = "\ufeff" + "".join(map(template.format, ["gone.jpg", *NAMES]))

    completed = run_peakbox(
        "detect", "-", "--url", server.url, cwd=tmp_path, input=listing, errors="surrogateescape"
    )

    missing, *records = parse_stdout_records(completed)
    assert_one_record_per_image(records, boxes)
    assert (missing["file"], completed.returncode) == ("gone.jpg", 1)
    assert "1 of 6 images could not be read" in completed.stderr
    assert "No such file" in completed.stderr


@pytest.mark.parametrize(("path", "cause"), [("no", "No such file"), ("*.jpg", "no images")])
def test_argument_without_matches_is_rejected(server, tmp_path, path, cause):
    completed = run_detect(server, tmp_path, path, "-o", "out.jsonl")
    assert (completed.returncode, list(tmp_path.iterdir())) == (1, [])
    assert cause in completed.stderr


def test_terminal_progress_shows_throughput_and_eta(server, tmp_path):
    save_images(tmp_path, make_image_names(3))
    master_fd, slave_fd = pty.openpty()
    command = [*PEAKBOX, "detect", "photos", "-o", "out.jsonl", "--url", server.url]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run(command, cwd=tmp_path, stderr=slave_fd, env=env, check=True)
    output = os.read(master_fd, 9999).decode()
    os.close(master_fd)
    os.close(slave_fd)
    assert re.search(r"Detecting: 1 of 3 \(33%\), [\d.,]+ a second, \d:\d\d:\d\d left", output)
    assert (
        format_progress("Doing", 500, 2000, 10)
        == "Doing: 500 of 2,000 (25%), 50.0 a second, 0:00:30 left"
    )


def assert_frames(records, frames):
    assert [(record["frame"], record["time"]) for record in records] == [
        (n, n / 10) for n in frames
    ]
    boxes = [record["detections"][0]["box"] for record in records]
    np.testing.assert_allclose(boxes, list(map(get_expected_box, frames)), atol=1)


@pytest.mark.parametrize("name", ["clip.MP4", "clip.ts"])  # the .ts has a nonzero start PTS
def test_every_samples_frames_with_timestamps(server, tmp_path, name):
    save_video(tmp_path / name)
    records = parse_stdout_records(
        run_detect(server, tmp_path, name, "--every", 6, "--draw", "drawn")
    )
    assert_frames(records, [0, 6, 12, 18])
    assert ["last" in record for record in records] == [False, False, False, True]
    with Image.open(tmp_path / "drawn" / name / "000012.jpg") as drawn:
        inside, outside = drawn.getpixel((130, 60)), drawn.getpixel((50, 60))
    np.testing.assert_allclose([inside, outside], [(255, 0, 0), (120, 120, 120)], atol=20)


def test_rotated_video_is_detected_in_display_orientation(server, tmp_path):
    set_display_matrix(save_video(tmp_path / "phone.mov", frames=1), 0, 1, -1, 0)
    (record,) = parse_stdout_records(run_detect(server, tmp_path, "phone.mov"))
    assert (record["width"], record["height"]) == (192, 256)
    turned_clockwise = (192 - 80, 10, 192 - 20, 90)
    np.testing.assert_allclose(record["detections"][0]["box"], turned_clockwise, atol=2)


def test_videos_flag_includes_videos_and_records_invalid_ones(server, tmp_path):
    save_images(tmp_path, ["in/b.png"])
    save_video(tmp_path / "in/c.mp4", frames=2)
    for name in ("a.mp4", "d.mp4"):
        (tmp_path / "in" / name).write_text("not a video")

    assert [
        record["file"] for record in parse_stdout_records(run_detect(server, tmp_path, "in"))
    ] == ["in/b.png"]
    records = parse_stdout_records(run_detect(server, tmp_path, "in", "--videos"))

    assert [record["file"][3] for record in records] == list("abccd")
    assert ["error" in record for record in records] == [True, False, False, False, True]


def test_video_resumes_at_missing_frames_and_is_skipped_when_complete(server, tmp_path):
    save_video(tmp_path / "clip.mp4")
    job, output = ("clip.mp4", "--every", 2, "-o", "out.jsonl"), tmp_path / "out.jsonl"
    run_detect(server, tmp_path, *job)
    lines = output.read_text().splitlines(keepends=True)

    for kept_lines in (lines[:4], lines[:3] + lines[5:]):
        output.write_text("".join(kept_lines))
        run_detect(server, tmp_path, *job)
        assert sorted(output.read_text().splitlines(keepends=True)) == sorted(lines)

    clip = tmp_path / "clip.mp4"
    status = clip.stat()
    clip.write_bytes(bytes(status.st_size))  # undecodable, with the same signature
    os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run_detect(server, tmp_path, *job).returncode == 0
    assert_frames(sorted(read_records(output), key=lambda record: record["frame"]), range(0, 20, 2))


def test_missing_pyav_error_names_extra(server, tmp_path, monkeypatch):
    (tmp_path / "clip.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    assert "`video` extra" in run_detect(server, tmp_path, "clip.mp4").stderr


def test_truncated_video_is_reprocessed_when_complete(server, tmp_path):
    clip = save_video(tmp_path / "clip.mkv")
    complete_data, job = clip.read_bytes(), ("clip.mkv", "--every", 3, "-o", "out")
    clip.write_bytes(complete_data[: find_packet_ranges(clip)[10][0]])

    for _ in range(2):
        assert run_detect(server, tmp_path, *job).returncode == 1
    *frames, failure = read_records(tmp_path / "out")
    assert_frames(frames, [0, 3, 6, 9])
    assert "truncated" in failure["error"]["detail"]
    assert "last" not in (tmp_path / "out").read_text()

    clip.write_bytes(complete_data)
    assert run_detect(server, tmp_path, *job).returncode == 0
    assert_frames(read_records(tmp_path / "out"), range(0, 20, 3))


def test_corrupt_packet_gives_one_error_and_note_in_csv_and_summary(server, tmp_path):
    corrupt_packet(save_video(tmp_path / "a.mp4", codec="libx264", encoder={"bf": "0"}), 3)

    for _ in range(2):
        completed = run_detect(server, tmp_path, "a.mp4", "--every", 2, "-o", "out.csv")

    rows = read_csv_rows(tmp_path / "out.csv")
    assert [int(row["frame"]) for row in rows] == [0, 2, 3, *range(4, 20, 2)]
    assert [row["frame"] for row in rows if row["error"]] == ["3"]
    assert [row["frame"] for row in rows if "built on a damaged" in row["notes"]] == ["4"]
    assert "parts of it may be wrong. (1, the first in a.mp4)" in completed.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "every", "frames", "errors"),
    [
        ("video-cut-short/half.mp4", 5, [0, 5], [10]),
        ("video-mirrored/mirror.mp4", 1, [0], []),
        ("video-one-bad-packet/cctv.mp4", 5, [0, 5, 10, 15], [3]),
        ("video-other-suffixes/cam.*", 1, [0, 1, 0, 1], []),
        ("video-thumbnail-first/flight.mp4", 1, [0, 1, 2, 3], []),
    ],
)
def test_videos_from_bug_reports(tmp_path, files, every, frames, errors):
    model = ("--model", "cells-centernet", "--device", "cpu", "--min-score", 0.5)
    completed = run_cli_in_process(
        tmp_path, "detect", get_test_data_path(f"cases/{files}"), "--every", every, *model
    )

    successful = [record for record in parse_stdout_records(completed) if "error" not in record]
    assert [(record["frame"], record["time"]) for record in successful] == [
        (n, n / 10) for n in frames
    ]
    assert [
        record["frame"] for record in parse_stdout_records(completed) if "error" in record
    ] == errors
    assert completed.returncode == len(errors)
    if not errors:
        cells = [(22, 23, 77, 76), (32, 110, 87, 162), (124, 20, 179, 72), (189, 105, 242, 156)]
        for record in successful:
            boxes = sorted(detection["box"] for detection in record["detections"])
            np.testing.assert_allclose(boxes, cells, atol=4)


def test_skipped_files_and_symlinks_are_reported(server, tmp_path):
    save_images(tmp_path, ["in/a.png", "elsewhere/b.png"])
    for name in ("a.txt", "b.TXT", "c.mp4", "d.cr2", ".DS_Store"):
        (tmp_path / "in" / name).touch()
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")

    stderr = run_detect(server, tmp_path, "in").stderr

    assert re.search(r"Skipped 4 files of other types: 2 \.txt, .* add --videos", stderr)
    assert "Skipped 1 symlinked directories. To include one, pass its path:\n  in/linked" in stderr
    assert "Boxes: 1 (red 1)" in stderr


def test_tile_option_matches_http_api(server, tmp_path):
    image = draw_scene((600, 200), red=(10, 10, 60, 60))
    image.paste((255, 0, 0), (500, 100, 580, 190))
    image.save(tmp_path / "wide.png")
    (record,) = parse_stdout_records(run_detect(server, tmp_path, "wide.png", "--tile", 200))
    response = server.http.post("/v1/detect?tile=200", content=(tmp_path / "wide.png").read_bytes())
    assert record == {"file": "wide.png", **response.json()}
    assert len(record["detections"]) > 1


@pytest.mark.parametrize(
    "url", ["me:secret@camera/stream", "rtsp:/me:secret@camera", "camera/video?pwd=secret"]
)
def test_malformed_camera_url_error_omits_password(url):
    with pytest.raises(BadParameter, match="start it with rtsp://") as caught:
        find_inputs([url], include_videos=False)
    assert "secret" not in str(caught.value)
