"""Outputs of `peakbox detect`, verified with third-party readers."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO

from peakbox.datasets import read_dataset
from peakbox.jobs.formats import voc
from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.formats.tables import write_csv
from peakbox.jobs.layout import OutputLayout
from tests.support.blobs import draw_scene, encode_image
from tests.support.jobs import read_csv_rows, read_records, run_detect, save_images


def list_files(directory):
    return sorted(
        str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file()
    )


def test_csv_has_rows_for_detections_empty_images_and_errors(server, tmp_path):
    draw_scene(red=(5, 6, 50, 60), blue=(100, 100, 120, 130)).save(tmp_path / '=SUM(1,2) "写".png')
    draw_scene().save(tmp_path / "empty.png")
    (tmp_path / "text.png").write_text("not an image")

    assert run_detect(server, tmp_path, ".", "-o", "out/boxes.csv").returncode == 1

    red, blue, empty, broken = read_csv_rows(tmp_path / "out/boxes.csv")
    assert (red["file"], red["label"], blue["label"]) == ('\'=SUM(1,2) "写".png', "red", "blue")
    assert [float(red[key]) for key in ("score", "x1", "y1", "x2", "y2")] == [0.9, 5, 6, 50, 60]
    assert (empty["file"], empty["width"], empty["label"]) == ("empty.png", "256", "")
    assert "not an image" in broken["error"]


def test_output_format_is_inferred_from_suffix(server, tmp_path):
    save_images(tmp_path, ["in/=a.png", "in/caf\udce9.png"])
    (tmp_path / "in/text.png").write_text("not an image")
    for name in ("out.PARQUET", "out.csv", "out.json", "out.jsonl"):
        run_detect(server, tmp_path, "in", "-o", name)

    table = pyarrow.parquet.read_table(tmp_path / "out.PARQUET")
    assert table.column_names == list(read_csv_rows(tmp_path / "out.csv")[0])
    types = [str(table.schema.field(name).type) for name in ("file", "frame", "class_id", "x1")]
    assert types == ["string", "int64", "int64", "double"]
    assert table.select(["file", "label", "x2"]).to_pydict() == {
        "file": ["in/=a.png", "in/caf\\udce9.png", "in/text.png"],
        "label": ["red", "red", None],
        "x2": [110, 111, None],
    }
    assert json.loads((tmp_path / "out.json").read_text()) == read_records(tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o out.xlsx", "Unsupported output suffix .xlsx"),
        ("-o out.mp4", "use --draw"),
        ("-o out.json --format jsonl", "writes a .jsonl file"),
        ("-o out.parquet --format csv", "writes a .csv file"),
        ("-o out.xml --format voc", "writes a directory"),
        ("--draw out.jpg", "expected a directory"),
        ("--draw out.webm", "expected a directory"),
        ("--draw out.mp4", "requires exactly one video"),
        ("--track", "requires a video"),
    ],
)
def test_inconsistent_output_options_are_rejected(server, tmp_path, options, cause):
    save_images(tmp_path, ["a.png"])
    assert cause in run_detect(server, tmp_path, "a.png", *options.split()).stderr
    assert list_files(tmp_path) == ["a.png"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t1", " =1", "\r1"])
def test_csv_formulas_are_escaped(name, tmp_path):
    detection = {"label": name, "class_id": 0, "score": 1, "box": [0, 0, 1, 1]}
    records = [{"file": name, "detections": [detection]}]
    write_csv(
        JobResults(iter_records=lambda: records, layout=OutputLayout("", ""), labels=[]),
        tmp_path / "out.csv",
    )
    (row,) = read_csv_rows(tmp_path / "out.csv")
    assert row["file"] == row["label"] == f"'{name}"


def test_xml_text_is_escaped(tmp_path):
    detection = {"label": "<b>&\x07", "score": 1, "box": [0, 1.2, 9, 3.6]}
    record = {"file": "caf\udce9.png", "width": 9, "height": 9, "detections": [detection]}
    (tmp_path / "a.xml").write_bytes(voc.encode_labels(record))
    (tmp_path / "a.png").touch()
    dataset = read_dataset(tmp_path)
    (box,) = dataset.samples[0].boxes
    assert (dataset.classes, box.x1, box.y1, box.x2, box.y2) == (["<b>&\ufffd"], 0, 1, 9, 4)


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_supervision_reads_the_labels(server, tmp_path, format):
    (tmp_path / "in").mkdir()
    boxes = {"red": (20, 30, 120, 90), "blue": (300, 100, 500, 200)}
    draw_scene((512, 256), **boxes).save(tmp_path / "in/a.png")

    run_detect(server, tmp_path, "in", "--format", format, "-o", "out")

    paths = [str(tmp_path / name) for name in ("in", "out", "out/data.yaml")]
    if format == "yolo":
        dataset = supervision.DetectionDataset.from_yolo(*paths)
        assert (tmp_path / "out/classes.txt").read_text() == "red\ngreen\nblue\n"
    else:
        dataset = supervision.DetectionDataset.from_pascal_voc(*paths[:2])
    (detections,) = dataset.annotations.values()
    assert [dataset.classes[id] for id in detections.class_id] == list(boxes)
    np.testing.assert_allclose(detections.xyxy, list(boxes.values()), atol=0.01)


@pytest.mark.parametrize(("format", "suffix"), [("yolo", ".txt"), ("voc", ".xml")])
def test_per_image_outputs_mirror_inputs_without_collisions(server, tmp_path, format, suffix):
    stems = {
        "a/one.PNG": "a/one",
        "b/one.png": "b/one",
        "b/två ord.png": "b/två ord",
        "c.jpg": "c.jpg",
        "c.jpg.png": "c.jpg.png",
        "c.png": "c.png",
    }
    boxes = save_images(tmp_path / "in", stems)

    run_detect(server, tmp_path, "in", "--format", format, "-o", "out", "--draw", "drawn")

    labels = [stem + suffix for stem in stems.values()] + ["classes.txt", "data.yaml"] * (
        format == "yolo"
    )
    assert list_files(tmp_path / "out") == sorted(labels)
    assert list_files(tmp_path / "drawn") == sorted(stem + ".jpg" for stem in stems.values())
    samples = read_dataset(tmp_path / "out", tmp_path / "in").samples
    actual = [(box.x1, box.y1, box.x2, box.y2) for sample in samples for box in sample.boxes]
    np.testing.assert_allclose(actual, list(boxes.values()), atol=0.01)


def test_image_named_classes_does_not_overwrite_classes_txt(server, tmp_path):
    save_images(tmp_path, ["classes.png"])
    run_detect(server, tmp_path, "classes.png", "--format", "yolo", "-o", "out")
    assert list_files(tmp_path / "out") == ["classes.png.txt", "classes.txt", "data.yaml"]


def test_annotated_images_are_excluded_from_inputs(server, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(encode_image(draw_scene(blue=(40, 60, 200, 160))))
    for _ in range(2):
        completed = run_detect(server, tmp_path, "in", "-o", "out.jsonl", "--draw", "in/drawn")
        assert "Wrote 1 results" in completed.stderr
    for other_job in (["in", "-o", "out.jsonl"], ["in", "-o", "b.csv"], ["in/**/*.*g", "-o", "c"]):
        assert "Wrote 1 results" in run_detect(server, tmp_path, *other_job).stderr
    assert "in/drawn/a.jpg" in run_detect(server, tmp_path, "in/drawn").stdout
    with Image.open(tmp_path / "in/drawn/a.jpg") as drawn:
        edge, middle = drawn.getpixel((120, 159)), drawn.getpixel((120, 110))
    assert edge[1] > 150 > middle[1]


@pytest.fixture
def annotations(tmp_path):
    ground_truth = {
        "images": [{"id": 70, "file_name": "x\\a.png"}, {"id": 5, "file_name": "y/a.png"}],
        "categories": [{"id": 3, "name": "dog"}, {"id": 18, "name": "Red"}],
        "annotations": [],
    }
    (tmp_path / "truth.json").write_text(json.dumps(ground_truth | {"info": {}}))
    return "--format", "coco", "--annotations", "truth.json", "-o", "out.json"


def test_coco_results_use_annotation_file_ids(server, tmp_path, annotations):
    save_images(tmp_path, ["in/x/a.png", "in/y/a.png"])
    draw_scene(red=(5, 6, 50, 60), blue=(100, 100, 120, 130)).save(tmp_path / "in/y/a.png")

    completed = run_detect(server, tmp_path, "in", *annotations)

    loaded = COCO(tmp_path / "truth.json").loadRes(str(tmp_path / "out.json")).anns.values()
    assert [(row["image_id"], row["category_id"], row["bbox"]) for row in loaded] == [
        (70, 18, [0, 0, 110, 60]),
        (5, 18, [5, 6, 45, 54]),
    ]
    assert "no COCO category, so their boxes are omitted:\n  green\n  blue" in completed.stderr


@pytest.mark.parametrize(
    ("other", "cause"), [("in/z/a.png", "no image ID"), ("in/copy/x/a.png", "the same image ID")]
)
def test_image_without_unique_coco_id_is_rejected(server, tmp_path, annotations, other, cause):
    save_images(tmp_path, ["in/x/a.png", other])
    assert cause in run_detect(server, tmp_path, "in", *annotations).stderr
    assert not list(tmp_path.glob("out*"))
