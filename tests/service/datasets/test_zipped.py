"""Datasets in zip files, with the layouts of Roboflow's and CVAT's exports."""

import json

import pytest

from peakbox.datasets import zipped
from peakbox.datasets.reading import read_dataset
from peakbox.errors import BadParameter
from tests.support.archives import build_archive
from tests.support.blobs import draw_scene, encode_image
from tests.support.jobs import run_cli_in_process

IMAGE = encode_image(draw_scene((200, 100)))
YOLO = b"0 0.25 0.5 0.3 0.4\n"
COCO = {
    "images": [{"id": 1, "file_name": "é.png", "width": 200, "height": 100}],
    "categories": [{"id": 1, "name": "dog"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 30, 60, 40]}],
}
ROBOFLOW_YOLO = {
    "data.yaml": b"train: ../train/images\nval: ../valid/images\nnc: 1\nnames: [dog]\n",
    "train/images/b.png": IMAGE,
    "train/labels/b.txt": b"",
    "valid/images/a.png": IMAGE,
    "valid/labels/a.txt": YOLO,
}
LAYOUTS = {
    "roboflow-yolo": ROBOFLOW_YOLO,
    "roboflow-coco": {"valid/_annotations.coco.json": json.dumps(COCO), "valid/é.png": IMAGE},
    "cvat-coco": {
        "annotations/instances_default.json": json.dumps(COCO),
        "images/default/é.png": IMAGE,
    },
    "cvat-yolo": {
        "obj.names": b"dog\n",
        "obj_train_data/a.png": IMAGE,
        "obj_train_data/a.txt": YOLO,
    },
    "macos": {f"export/{name}": data for name, data in ROBOFLOW_YOLO.items()}
    | {"__MACOSX/export/valid/images/._a.png": b"metadata"},
}


def write_zip(directory, members):
    (directory / "export.zip").write_bytes(build_archive("export.zip", members))
    return directory / "export.zip"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zip_is_read_as_its_directory(tmp_path, layout):
    dataset = read_dataset(write_zip(tmp_path, LAYOUTS[layout]))
    (sample,) = dataset.samples
    assert (list(dataset.classes), sample.image.read_bytes()) == (["dog"], IMAGE)
    (box,) = sample.boxes
    assert (box.x1, box.y1, box.x2, box.y2) == pytest.approx((20, 30, 80, 70))


def test_eval_takes_a_zip(server, tmp_path):
    image = encode_image(draw_scene((200, 100), red=(20, 30, 80, 70)))
    config = ROBOFLOW_YOLO["data.yaml"].replace(b"dog", b"red")
    path = write_zip(tmp_path, ROBOFLOW_YOLO | {"data.yaml": config, "valid/images/a.png": image})
    completed = run_cli_in_process(tmp_path, "eval", "--annotations", path, "--url", server.url)
    assert completed.returncode == 0, completed.stderr
    assert "red" in completed.stdout


def test_replaced_zip_is_extracted_again(tmp_path):
    read_dataset(write_zip(tmp_path, ROBOFLOW_YOLO))
    dataset = read_dataset(write_zip(tmp_path, ROBOFLOW_YOLO | {"valid/labels/a.txt": b""}))
    assert not dataset.samples[0].boxes


def test_members_stay_in_the_extraction_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path / "home"))
    path = write_zip(tmp_path, {"../../../a.txt": b"", f"{tmp_path}/b.txt": b""})
    directory = zipped.extract_dataset(path)
    assert [file.is_relative_to(directory) for file in tmp_path.rglob("*.txt")] == [True, True]


def test_oversized_and_truncated_zips_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(zipped, "_MIN_EXPANDED_LIMIT_BYTES", 1000)
    path = write_zip(tmp_path, {"a.txt": bytes(1_000_000)})
    with pytest.raises(BadParameter, match="expands to 1,000,000 bytes"):
        read_dataset(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(BadParameter, match=r"Cannot extract .*export\.zip"):
        read_dataset(path)
