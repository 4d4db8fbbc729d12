"""End-to-end tests of `detect`, `eval` and `inspect`."""

import json

import pytest

from peakbox import Result
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import run_peakbox, run_server


@pytest.fixture(
    scope="module", params=["in process", pytest.param("over http", marks=pytest.mark.slow)]
)
def target(request, blobs_model):
    if request.param == "in process":
        yield "--model", blobs_model, "--device", "cpu"
    else:
        with run_server(blobs_model) as server:
            yield "--url", server.url


@pytest.fixture
def image_boxes(tmp_path):
    """Write three images, and return their expected boxes by path."""
    boxes = {}
    for index, name in enumerate(["a/one.PNG", "b/one.png", "två ord.png"]):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data, boxes[path] = build_indexed_scene(index * 40)
        path.write_bytes(data)
    (tmp_path / "images/notes.txt").write_text("not an image")
    return boxes


def test_detect_writes_one_record_per_image_and_continues_after_error(
    target, image_boxes, tmp_path
):
    (tmp_path / "images/a/broken.jpg").write_text("not an image")

    completed = run_peakbox("detect", tmp_path / "images", "-o", tmp_path / "out.jsonl", *target)

    broken, *lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (completed.returncode, broken["error"]["status"]) == (1, 400)
    assert "1 of 4" in completed.stderr
    for line, (path, box) in zip(lines, image_boxes.items(), strict=True):
        assert line["file"] == str(path)
        assert_detections(Result(**line), red=box)


def test_detect_prints_to_standard_output(target, image_boxes):
    path, box = image_boxes.popitem()
    assert_detections(
        Result.model_validate_json(run_peakbox("detect", path, *target).stdout), red=box
    )


def test_rejected_detect_command_leaves_files_unchanged(target, image_boxes, tmp_path):
    path = next(iter(image_boxes))
    before = path.read_bytes()
    assert "already exists" in run_peakbox("detect", path, "-o", path, *target).stderr
    assert path.read_bytes() == before
    rejected = run_peakbox("detect", path, "-o", tmp_path / "out", "--classes", "dog", *target)
    assert "no class 'dog'" in rejected.stderr
    assert not (tmp_path / "out").exists()


def test_eval_matches_classes_by_name_and_counts_false_negatives(target, image_boxes, tmp_path):
    boxes = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in image_boxes.values()]
    ground_truth = {
        "images": [
            {"id": i, "file_name": str(f.relative_to(tmp_path))} for i, f in enumerate(image_boxes)
        ],
        "categories": [{"id": 0, "name": "dog"}, {"id": 7, "name": "RED"}],
        "annotations": [
            *(
                {"id": i, "image_id": i, "category_id": 7, "bbox": box}
                for i, box in enumerate(boxes)
            ),
            {"id": 3, "image_id": 0, "category_id": 0, "bbox": [0, 0, 50, 50], "iscrowd": None},
            {"id": 4, "image_id": 99, "category_id": 7, "bbox": [0, 0, 50, 50]},
        ],
    }
    (tmp_path / "truth.json").write_text(json.dumps(ground_truth), encoding="utf-8-sig")

    completed = run_peakbox(
        "eval", "--annotations", tmp_path / "truth.json", "--images", tmp_path, "--json", *target
    )

    scores = json.loads(completed.stdout)
    assert (scores["ap"], scores["unmatched_categories"]) == (50, ["dog"])
    assert "1 annotations were ignored" in completed.stderr


def test_inspect_prints_card(blobs_model):
    assert "256 wide, 192 high" in run_peakbox("inspect", blobs_model).stdout
    card = json.loads(run_peakbox("inspect", blobs_model, "--json").stdout)
    assert (card["format"], card["check"]["batch_sizes"]) == (3, [1, 2, 3])
