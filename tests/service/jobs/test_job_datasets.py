"""Dataset output formats for annotation and training tools."""

import re

import numpy as np
import pytest
import supervision
import yaml
from PIL import Image
from pycocotools.coco import COCO

from peakbox.datasets import SplitNotFoundError, read_dataset
from peakbox.jobs.formats import FORMATS
from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.layout import OutputLayout
from tests.support.blobs import draw_scene
from tests.support.jobs import run_detect, save_images
from tests.support.shared import REPOSITORY
from tests.support.videos import find_red_box, get_expected_box, save_video

BOXES = {"red": (20, 30, 120, 90), "blue": (300, 100, 500, 200)}


@pytest.fixture
def input_images(tmp_path):
    (tmp_path / "in").mkdir()
    draw_scene((512, 256), **BOXES).save(tmp_path / "in/a.png")
    draw_scene().save(tmp_path / "in/empty.png")
    (tmp_path / "in/text.png").write_text("not an image")


def assert_expected_boxes(dataset):
    detections, empty = (dataset.annotations[path] for path in sorted(dataset.image_paths))
    assert [dataset.classes[id] for id in detections.class_id] == list(BOXES)
    np.testing.assert_allclose(detections.xyxy, list(BOXES.values()), atol=0.01)
    assert len(empty) == 0


def test_coco_dataset_loads_in_supervision_and_pycocotools(server, tmp_path, input_images):
    run_detect(server, tmp_path, "in", "--format", "coco", "-o", "out.json")

    paths = (str(tmp_path / "in"), str(tmp_path / "out.json"))
    assert_expected_boxes(supervision.DetectionDataset.from_coco(*paths))
    coco = COCO(tmp_path / "out.json")
    assert coco.getAnnIds(catIds=coco.getCatIds(["blue"]), areaRng=[19_999, 20_001]) == [2]


def test_ultralytics_dataset_loads_in_supervision(server, tmp_path, input_images):
    run_detect(server, tmp_path, "in", "--format", "ultralytics", "-o", "out")

    directory = tmp_path / "out"
    images = directory / yaml.safe_load((directory / "data.yaml").read_text())["train"]
    paths = map(str, (images, directory / "labels", directory / "data.yaml"))
    assert_expected_boxes(supervision.DetectionDataset.from_yolo(*paths))
    with pytest.raises(SplitNotFoundError):  # no training image is also for validation
        read_dataset(directory, None, "val")
    assert len(read_dataset(directory, None, "train").samples) == 2
    assert (images / "a.png").read_bytes() == (tmp_path / "in/a.png").read_bytes()


def test_ultralytics_images_and_labels_share_stems(server, tmp_path):
    save_images(tmp_path, ["a.jpg", "a.png"])
    save_video(tmp_path / "clip.mp4")
    for _ in range(2):  # the second run must not treat the copies as inputs
        run_detect(
            server, tmp_path, ".", "--videos", "--every", 10, "--format", "ultralytics", "-o", "out"
        )

    for directory in (tmp_path / "out/images", tmp_path / "out/labels"):
        files = (file.relative_to(directory) for file in directory.rglob("*") if file.is_file())
        stems = sorted(str(file.with_suffix("")) for file in files)
        assert stems == ["a.jpg", "a.png", "clip.mp4/000000", "clip.mp4/000010"]
    frame = np.asarray(Image.open(tmp_path / "out/images/clip.mp4/000010.jpg"))
    np.testing.assert_allclose(find_red_box(frame), get_expected_box(10), atol=1)


def make_results(tracked):
    """Return results for two images, or for three frames of which two have a detection."""
    labels = ["dog", 'cat <&"猫>']
    detection = {"label": labels[1], "class_id": 1, "score": 0.75, "box": [20, 30.5, 120, 90]}
    image = {"model": "pets", "revision": "9f2c41d07a3b", "width": 400, "height": 200}
    if tracked:
        detections = [[detection | {"track_id": 7}]] * 2 + [[]]
        records = [{"file": "clip.mp4", "frame": n, "detections": detections[n]} for n in range(3)]
    else:
        records = [
            {"file": "photos/may/två #1.jpg", "detections": [detection]},
            {"file": "photos/empty.jpg", "detections": []},
        ]
    layout = OutputLayout("/project" if tracked else "/project/photos", "/project")
    records = [image | record for record in records]
    return JobResults(
        iter_records=lambda: records, layout=layout, labels=labels, is_tracked=tracked
    )


@pytest.mark.parametrize(
    ("format", "name"),
    [("label-studio", "tasks.json"), ("cvat", "images.xml"), ("cvat", "tracks.xml")],
)
def test_output_matches_files_verified_with_label_studio_and_cvat(tmp_path, format, name):
    FORMATS[format].write(make_results(tracked=name == "tracks.xml"), tmp_path / name)
    expected_path = REPOSITORY / "tests/stored/job-labels" / name
    actual, expected = (
        re.sub(r'<image id="\d+"', "<image", path.read_text("utf-8"))  # see test_job_names.py
        for path in (tmp_path / name, expected_path)
    )
    assert actual == expected
