"""Metrics of `peakbox eval`, against hand-computed values and pycocotools."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from peakbox import Detection, Result
from peakbox.datasets import Box, Dataset, Sample, read_dataset
from peakbox.datasets.matching import match_classes
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.evaluation.box_matching import GroundTruth, Predictions, find_overlaps
from tests.support.blobs import draw_scene
from tests.support.jobs import make_image_names, run_cli_in_process, run_detect, save_images
from tests.support.server import PEAKBOX, run_peakbox, run_server
from tests.support.shared import get_test_data_path


def build_result(rows, size=(999, 999)):
    detections = [Detection(label="", class_id=id, score=score, box=box) for id, score, box in rows]
    return Result(model="", revision="", width=size[0], height=size[1], detections=detections)


def make_square(index):
    return (50 * index, 0, 50 * index + 40, 40)


def compute_metrics(boxes, rows, size=None):
    dataset = Dataset(["a"], [Sample(Path("a.png"), size, boxes)])
    return evaluate_detections(
        dataset, match_classes(["a"], ["a"]), [build_result(rows)], 0.001
    ).metrics


def test_suggested_threshold_maximizes_f1():
    true_positives, false_positives = (
        {0: 0.9, 1: 0.8, 2: 0.6, 3: 0.1},
        {4: 0.7, 5: 0.4, 6: 0.3, 7: 0.2},
    )
    rows = [
        (0, score, make_square(index))
        for index, score in (true_positives | false_positives).items()
    ]
    best = compute_metrics(
        [Box(0, *make_square(index)) for index in true_positives], rows
    ).threshold
    assert (best.precision, best.recall, best.f1) == (75, 75, 75)
    assert best.min_score == pytest.approx(0.5, abs=0.011)


def test_difficult_box_is_ignored():
    boxes = [Box(0, *make_square(n), difficult=n > 0) for n in range(3)]
    metrics = compute_metrics(boxes, [(0, 0.9, make_square(1)), (0, 0.5, make_square(0))])
    assert (metrics.ap, metrics.classes[0].boxes, metrics.threshold.f1) == (100, 1, 100)


def test_no_detections_score_zero_and_size_mismatch_is_reported():
    metrics = compute_metrics([Box(0, *make_square(0))], [], size=(640, 480))
    assert (metrics.ap, metrics.threshold) == (0, None)
    assert "(640, 480) in its annotation" in metrics.faults[0]


def test_per_class_ap_matches_pycocotools_on_coco():
    path, rng = get_test_data_path("data/coco/instances.json"), np.random.default_rng(0)
    dataset = read_dataset(path)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(path)
        categories = truth.dataset["categories"]
        detections = [
            {key: item[key] for key in ("image_id", "category_id")}
            | {"bbox": list(item["bbox"] * rng.uniform(0.95, 1.05, 4)), "score": rng.random()}
            for item in truth.dataset["annotations"]
        ]
        evaluator = COCOeval(truth, truth.loadRes(detections), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    class_ids = {category["id"]: index for index, category in enumerate(categories)}
    results = [
        build_result(
            (class_ids[item["category_id"]], item["score"], (x, y, x + width, y + height))
            for item in evaluator.cocoDt.imgToAnns[image["id"]]
            for x, y, width, height in [item["bbox"]]
        )
        for image in truth.dataset["images"]
    ]

    metrics = evaluate_detections(
        dataset, match_classes(dataset.classes, dataset.classes), results, 0
    ).metrics

    actual = [
        metrics.ap,
        metrics.ap50,
        metrics.ap75,
        metrics.ap_small,
        metrics.ap_medium,
        metrics.ap_large,
    ]
    np.testing.assert_allclose(actual, 100 * evaluator.stats[:6], atol=0.006)
    by_class = 100 * evaluator.eval["precision"][..., 0, -1].mean((0, 1))
    names = [truth.cats[id]["name"] for id in evaluator.params.catIds]
    expected = dict(zip(names, by_class, strict=True))
    assert {item.name: item.ap for item in metrics.classes} == pytest.approx(expected, abs=0.006)


def evaluate_with_pycocotools(images, limit):
    """Return the six AP metrics for `images`, pairs of ground truth and detections."""

    def build_index(annotations):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": 0}, {"id": 1}],
            "annotations": [item | {"id": id} for id, item in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    def build_annotation(image, class_id, x1, y1, x2, y2, **more):
        sized = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        return {"image_id": image, "category_id": class_id, **sized, **more}

    ground_truth, detections = [], []
    for image, (boxes, rows) in enumerate(images):
        ground_truth += [
            build_annotation(image, b.class_id, b.x1, b.y1, b.x2, b.y2, iscrowd=b.crowd)
            for b in boxes
        ]
        detections += [build_annotation(image, id, *box, score=score) for id, score, box in rows]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(build_index(ground_truth), build_index(detections), "bbox")
        evaluator.params.maxDets = [limit]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0]  # [IoU, recall, class, area]
    parts = [precision[..., 0], precision[0, ..., 0], precision[5, ..., 0]]
    parts += [precision[..., area] for area in (1, 2, 3)]
    return [100 * part[part >= 0].mean() if (part >= 0).any() else None for part in parts]


def assert_matches_pycocotools(images, limit=100):
    dataset = Dataset(["a", "b"], [Sample(Path("a.png"), None, boxes) for boxes, _ in images])
    results = [build_result(rows) for _, rows in images]
    metrics = evaluate_detections(dataset, match_classes("ab", "ab"), results, 0).metrics
    actual = [
        metrics.ap,
        metrics.ap50,
        metrics.ap75,
        metrics.ap_small,
        metrics.ap_medium,
        metrics.ap_large,
    ]
    assert actual == pytest.approx(evaluate_with_pycocotools(images, limit), abs=0.006)
    return metrics


# Few distinct values, so that IoUs and scores tie, and areas fall on range boundaries.
OFFSETS, SIDES = st.sampled_from([0, 8, 16]), st.sampled_from([24, 32, 40, 96, 104])
CORNERS = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), OFFSETS, OFFSETS, SIDES, SIDES)
CLASSES = st.integers(0, 1)
BOXES = st.builds(lambda id, at, n: Box(id, *at, crowd=n == 4), CLASSES, CORNERS, st.integers(0, 4))
ROWS = st.tuples(CLASSES, st.sampled_from([0.2, 0.5, 0.9]), CORNERS)
IMAGES = st.tuples(st.lists(BOXES, max_size=8), st.lists(ROWS, max_size=14))


@given(st.lists(IMAGES, min_size=1, max_size=3))
def test_random_boxes_match_pycocotools(images):
    assert_matches_pycocotools(images)


def test_iou_is_bit_identical_to_pycocotools():
    """Use decimal coordinates, for which x + (x2 - x) may differ from x2, and zero-area boxes."""
    rng = np.random.default_rng(0)
    corners = np.sort(rng.integers(0, 300, (700, 2, 2)) / 10, axis=1).reshape(-1, 4)
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    is_crowd = rng.random(100) < 0.2
    expected = mask.iou(xywh[100:], xywh[:100], is_crowd.astype(np.uint8))

    predictions = Predictions(corners[100:], classes=None, scores=None)
    ground_truth = GroundTruth(corners[:100], classes=None, crowd=is_crowd, is_evaluated=None)
    rows, columns, ious = find_overlaps(predictions, ground_truth, min_iou=0)

    actual = np.zeros_like(expected)
    actual[rows, columns] = ious
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("object_count", "limit"), [(20, 100), (150, 10_000)])
def test_max_detections_applies_only_to_sparse_dataset(object_count, limit):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 900, (150, 2))
    corners = np.hstack([corners, corners + rng.uniform(20, 60, (150, 2))])
    predictions = np.vstack([corners, corners]) + rng.normal(0, 2, (300, 4))
    image = (
        [Box(0, *box) for box in corners[:object_count]],
        [(0, rng.random(), b) for b in predictions],
    )
    metrics = assert_matches_pycocotools([image], limit)
    assert metrics.ap != pytest.approx(
        evaluate_with_pycocotools([image], 10_100 - limit)[0], abs=0.5
    )


def test_top_k_note_is_reported_only_for_crowded_image():
    result = build_result([]).model_copy(
        update={
            "notes": ["Use a larger --top-k.", "Read as 12-bit."],
            "note_codes": ["candidate_limit", "bit_depth_inferred"],
        }
    )

    def get_notes(count):
        sample = Sample(Path("a.png"), None, [Box(0, n, 0, n + 1, 1) for n in range(count)])
        return evaluate_detections(
            Dataset(["a"], [sample]), match_classes("a", "a"), [result], 0
        ).metrics.notes

    assert (get_notes(5), len(get_notes(120))) == (["1 of the images: Read as 12-bit."], 2)


@pytest.mark.slow
def test_eval_counts_all_detections_in_dense_image(tmp_path):
    cells = [(x, y) for y in range(40, 960, 80) for x in range(40, 1280, 80)]
    image = Image.new("RGB", (1280, 960), (215, 205, 195))
    canvas = ImageDraw.Draw(image)
    for x, y in cells:
        canvas.ellipse((x - 25, y - 25, x + 25, y + 25), (190, 140, 145))
        canvas.ellipse((x - 10, y - 10, x + 10, y + 10), (205, 175, 170))
    image.save(tmp_path / "a.png")
    rows = [f"0 {x / 1280} {y / 960} {50 / 1280} {50 / 960}" for x, y in cells]
    (tmp_path / "a.txt").write_text("\n".join(rows))
    (tmp_path / "classes.txt").write_text("RBC")

    with run_server("cells-centernet", "--no-rewrite") as server:
        arguments = ("eval", "--annotations", ".", "--url", server.url, "--tile", 320, "--json")
        unlimited = json.loads(run_cli_in_process(tmp_path, *arguments).stdout)
        limited = json.loads(
            run_cli_in_process(tmp_path, *arguments, "--max-detections", 100).stdout
        )

    assert min(unlimited["ap50"], unlimited["threshold"]["recall"]) > 95
    assert "every detection counts" in unlimited["notes"][0]
    assert limited["threshold"]["recall"] == pytest.approx(100 * 100 / len(cells), abs=1)


@pytest.fixture(params=["yolo", "voc"])
def eval_arguments(request, server, tmp_path):
    """Arguments for four red boxes and one blue, with the blue and one red undetectable."""
    save_images(tmp_path, make_image_names(4))
    draw_scene(red=(5, 5, 90, 90), blue=(100, 100, 200, 150)).save(tmp_path / "photos/000.png")
    run_detect(server, tmp_path, "photos", "--format", request.param, "-o", "labels")
    draw_scene().save(tmp_path / "photos/000.png")
    return "eval", "--annotations", tmp_path / "labels", "--images", tmp_path / "photos"


def test_eval_prints_class_metrics_and_threshold_and_saves_plot(eval_arguments, server, tmp_path):
    finished = run_cli_in_process(
        tmp_path, *eval_arguments, "--url", server.url, "--plot", tmp_path / "pr.svg"
    )
    as_json = json.loads(
        run_cli_in_process(tmp_path, *eval_arguments, "--url", server.url, "--json").stdout
    )

    # Precision is 1 at 76 of COCO's 101 recalls.
    lines = [line.split() for line in finished.stdout.splitlines()]
    assert lines[1:3] == [["red", "4", "75.25", "75.25"], ["blue", "1", "0.00", "0.00"]]
    assert "precision 100.0%, recall 60.0% and F1 75.0%" in finished.stdout
    assert (as_json["ap"], as_json["classes"][0]["ap50"]) == (37.62, 75.25)
    assert "red, 75.2" in (tmp_path / "pr.svg").read_text()


def test_plot_without_matplotlib_names_required_extra(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from peakbox.cli import main; main()"
    command = (PEAKBOX[0], "-c", script)
    finished = run_peakbox("eval", "--annotations", tmp_path, "--plot", "a.png", command=command)
    assert "`plots` extra" in finished.stderr
