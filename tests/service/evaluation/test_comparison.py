"""`peakbox eval` with several models, and its thresholds by class."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from peakbox.cli.metrics_tables import format_metrics
from peakbox.datasets import Box, Dataset, Sample
from peakbox.datasets.matching import match_classes
from peakbox.evaluation import bootstrap
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.evaluation.comparison import ModelEvaluation, compare_models
from peakbox.results import Options
from peakbox.system import tuning
from tests.service.evaluation.test_evaluation import build_result, make_square
from tests.support.blobs import draw_scene, replace_card_fields
from tests.support.jobs import run_cli_in_process


def evaluate_images(images, names=("a", "b", "c")):
    """Evaluate pairs of ground-truth boxes and detection rows."""
    dataset = Dataset(list(names), [Sample(Path("a.png"), None, boxes) for boxes, _ in images])
    results = [build_result(rows) for _, rows in images]
    return evaluate_detections(dataset, match_classes(names, names), results, 0, keep_all=True)


def generate_images(count):
    generator, images = np.random.default_rng(0), []
    for _ in range(count):
        boxes = [
            Box(int(generator.integers(3)), *make_square(index), crowd=generator.random() < 0.2)
            for index in range(generator.integers(5))
        ]
        rows = [
            (box.class_id, generator.random(), make_square(index) + generator.normal(0, 3, 4))
            for index, box in enumerate(boxes)
            for _ in range(generator.integers(3))
        ]
        images.append((boxes, [*rows, (0, generator.random(), make_square(9))]))
    return images


def test_weighted_ap_equals_ap_of_dataset_with_repeated_images():
    images = generate_images(8)
    weights = np.random.default_rng(1).multinomial(8, [1 / 8] * 8, 10)
    weights[0] = [1] + [0] * 7  # omits a class
    expected = [
        evaluate_images([images[index] for index in np.repeat(range(8), row)]).metrics.ap
        for row in weights
    ]
    actual = bootstrap.WeightedAp(evaluate_images(images)).compute(weights)
    np.testing.assert_allclose(actual, expected, atol=0.006)


def test_resamples_do_not_depend_on_chunk_size(monkeypatch):
    evaluation = evaluate_images(generate_images(8))
    expected = bootstrap.resample_ap(evaluation)
    monkeypatch.setattr(bootstrap, "_MAX_CHUNK_ELEMENTS", 3000)
    np.testing.assert_allclose(bootstrap.resample_ap(evaluation), expected)


def build_model(name, recalled_count, image_count=100):
    rows = [[(0, 0.9, make_square(0))] * (index < recalled_count) for index in range(image_count)]
    evaluation = evaluate_images([([Box(0, *make_square(0))], row) for row in rows])
    return ModelEvaluation(name, "", 0.3, evaluation)


def test_interval_is_paired_and_matches_binomial_distribution():
    baseline = build_model("old", 50)
    same, close, better = compare_models(
        [baseline, replace(baseline, name="same"), build_model("close", 51), build_model("new", 70)]
    ).differences
    assert (same.ap, same.interval, same.is_significant) == (0, (0, 0), False)
    assert (close.interval[0], close.is_significant) == (0, False)
    # AP is the recall here, so the difference is binomial(100, 0.2): 95% lies in 12 to 28.
    assert better.interval == pytest.approx((12, 28), abs=1.2)
    assert better.describe().endswith("new is more accurate.")


def test_small_dataset_is_never_significant():
    comparison = compare_models([build_model("old", 0, 3), build_model("new", 3, 3)])
    assert not comparison.differences[0].is_significant
    assert "fewer than 30 images" in comparison.notes[0]


def test_class_thresholds_are_suggested_only_with_enough_boxes_and_gain():
    def build_image(class_id, true_score, false_score):
        rows = [(class_id, true_score, make_square(0)), (class_id, false_score, make_square(5))]
        return [Box(class_id, *make_square(0))], rows

    images = [build_image(0, 0.9, 0.7)] * 90 + [build_image(1, 0.4, 0.2)] * 20
    images += [build_image(2, 0.4, 0.2)] * 19
    metrics = evaluate_images(images, ("common", "it's: a, b", "rare")).metrics
    assert metrics.threshold.min_score == pytest.approx(0.8, abs=0.011)
    assert metrics.class_min_scores == {"it's: a, b": pytest.approx(0.3, abs=0.011)}

    arguments = shlex.split(format_metrics(metrics).rpartition("default: ")[2])
    option = arguments[arguments.index("--class-min-scores") + 1]
    assert Options(class_min_scores=option).class_min_scores == metrics.class_min_scores


@pytest.fixture
def run_eval(tmp_path):
    boxes = {"red": (20, 30, 100, 90), "green": (150, 100, 240, 180)}
    draw_scene(**boxes).save(tmp_path / "a.png")
    shapes = [{"label": label, "points": [box[:2], box[2:]]} for label, box in boxes.items()]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": ""}))
    return lambda *options: run_cli_in_process(tmp_path, "eval", "--annotations", ".", *options)


def test_json_names_model(run_eval, server):
    metrics = json.loads(run_eval("--url", server.url, "--json").stdout)
    info = server.http.get("/v1/models/blobs").json()
    assert (metrics["model"], metrics["revision"]) == ("blobs", info["revision"])


def test_models_with_same_file_name_are_compared(run_eval, blobs_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tune_process", lambda: None)  # it would outlast the test
    for directory, labels in (("old", ["red", "lime", "blue"]), ("new", ["red", "green", "blue"])):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "m.onnx").write_bytes(
            replace_card_fields(blobs_model, labels=labels)
        )
    models = ("--model", "old/m.onnx", "--model", "new/m.onnx")

    comparison = json.loads(run_eval(*models, "--json").stdout)
    finished = run_eval(*models, "--plot", "curves.svg")

    old, new = comparison["models"]
    assert (old["model"], old["ap"], new["model"], new["ap"]) == (
        "old/m.onnx",
        50,
        "new/m.onnx",
        100,
    )
    assert min(old["latency_ms"], new["latency_ms"]) > 0
    assert comparison["differences"][0]["ap"] == 50
    assert ["green", "1", "0.00", "100.00"] in map(str.split, finished.stdout.splitlines())
    assert "old/m.onnx has no label" in finished.stderr
    assert "new/m.onnx, AP50 100.0" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("name", "message"), [("blobs", "given twice"), ("typo", "no model 'typo'")]
)
def test_repeated_or_unknown_model_is_rejected(run_eval, server, name, message):
    finished = run_eval("--url", server.url, "--model", "blobs", "--model", name)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert message in finished.stderr
