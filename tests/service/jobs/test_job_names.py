"""Unusual file names in label outputs, and the image IDs of CVAT XML."""

from xml.etree import ElementTree

import pytest

from peakbox.datasets import read_dataset
from tests.support.fake_jobs import run_file_job, save_numbered_image

NAMES = [
    *("caf\udce9.png", "caf\udce8.png", "100%E9.png", "bell\a.png", " a.png", "a.png"),
    *("day\\b.png", "day/b.png", " day/c.png", "x" * 251 + ".png", "写" * 83 + ".tiff"),
]


@pytest.mark.parametrize(
    ("format", "output"),
    [
        *(("coco", "out.json"), ("label-studio", "out.json"), ("cvat", "out.xml")),
        *(("voc", "out"), ("yolo", "out"), ("ultralytics", "out")),
    ],
)
def test_labels_read_back_onto_their_images(tmp_path, format, output):
    expected = {name: 10 + 10 * index for index, name in enumerate(NAMES)}
    for name, number in expected.items():
        save_numbered_image(tmp_path / "in" / name, number)

    summary = run_file_job(tmp_path, output, format, draw=tmp_path / "drawn")

    images = tmp_path / ("out/images" if format == "ultralytics" else "in")
    samples = read_dataset(tmp_path / output, images).samples
    actual = {
        str(sample.image.relative_to(images)): sample.boxes[0].x2
        * (250 if sample.is_normalized else 1)
        for sample in samples
    }
    assert actual == pytest.approx(expected, abs=0.01)
    assert summary.render_errors == []


def test_output_name_is_shortened_if_over_file_system_limit(tmp_path):
    for suffix in (".png", ".bmp"):
        save_numbered_image(tmp_path / "in" / ("x" * 251 + suffix), 9)
    run_file_job(tmp_path, "out", "ultralytics", draw=tmp_path / "drawn")
    assert len([*tmp_path.glob("out/*/x*"), *tmp_path.glob("drawn/x*")]) == 6


def test_label_path_that_is_also_directory_fails_alone(tmp_path):
    for name in ("a.png", "a.txt/b.png", "c.png"):
        save_numbered_image(tmp_path / "in" / name, 9)
    summary = run_file_job(tmp_path, "out", "yolo")
    assert len([path for path in tmp_path.glob("out/**/?.txt") if path.is_file()]) >= 2
    assert (tmp_path / "out/c.txt").exists()
    assert len(summary.render_errors + summary.conflicting_files) <= 1


@pytest.mark.parametrize(
    ("late_name", "expected"),
    [("a.png", {"a.png": 0, "b.png": 1, "c.png": 2}), ("d/a.png", {}), ("d/c.png", {})],
)
def test_cvat_id_is_frame_number_or_matches_no_frame(tmp_path, late_name, expected):
    for names in (["b.png", "c.png"], [late_name]):
        for name in names:
            save_numbered_image(tmp_path / "in" / name, 9)
        run_file_job(tmp_path, "out.xml", "cvat")

    images = ElementTree.parse(tmp_path / "out.xml").findall("image")

    ids = {image.get("name"): int(image.get("id")) for image in images}
    assert {name: id for name, id in ids.items() if id < 10**9} == expected
    assert len(set(ids.values())) == 3
