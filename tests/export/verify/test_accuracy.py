"""Measurement and estimation of the AP drop."""

from dataclasses import replace

import onnx_ir as ir
import pytest

from peakbox.datasets import read_dataset
from peakbox.errors import BadParameter
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from peakbox_export.graph.rounding import simulate_bfloat16
from peakbox_export.graph.session import create_model_session
from peakbox_export.int8.quantize import Quantizer
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import AccuracyEvaluator
from peakbox_export.verify.image_set import ImageSet
from peakbox_export.verify.precision import measure_bf16_ap_drop
from tests.export.labeled_images import create_labeled_dataset, list_image_paths
from tests.support.blobs import CARD
from tests.support.shared import get_test_data_path


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_labeled_dataset(tmp_path_factory.mktemp("scenes"), 70)


@pytest.fixture(scope="module")
def create_evaluator(blobs_model):
    session = create_model_session(ir.load(blobs_model))
    return lambda images: AccuracyEvaluator.from_session(
        session, CARD, ImageSet.from_source(images, CARD.labels)
    )


def modify_detections(runs, change):
    """Yield modified runs. `change` returns a detection's new fields, or None to drop it."""
    for run in runs:
        detections = [
            detection.model_copy(update=fields)
            for detection in run.result.detections
            if (fields := change(detection))
        ]
        yield replace(run, result=run.result.model_copy(update={"detections": detections}))


def test_ap_drop_uses_labels_when_available(create_evaluator, dataset):
    evaluator = create_evaluator(dataset)
    assert (
        evaluator.uses_labels,
        evaluator.accuracy.ap,
        evaluator.compute_ap_drop(evaluator.runs),
    ) == (
        True,
        100,
        0,
    )
    without_red = modify_detections(
        evaluator.runs, lambda detection: detection.label != "red" and {"score": detection.score}
    )
    assert evaluator.compute_ap_drop(list(without_red)) == 33.33


def test_few_labels_give_ap_but_are_not_used_for_ap_drop(create_evaluator, dataset):
    evaluator = create_evaluator(replace(dataset, samples=dataset.samples[:10]))
    assert (evaluator.uses_labels, evaluator.accuracy.ap) == (False, 100)


@pytest.mark.parametrize(
    ("change", "harmless"),
    [
        (lambda detection: {"score": detection.score - 0.2}, True),
        (lambda detection: {"box": tuple(edge + 0.2 for edge in detection.box)}, True),
        (lambda detection: {"box": tuple(edge + 4 for edge in detection.box)}, False),
        (lambda detection: {"class_id": 0}, False),
        (lambda detection: detection.box[1] > 10 and {"score": detection.score}, False),
    ],
    ids=["lower scores", "a fifth of a pixel", "four pixels", "other classes", "lost boxes"],
)
def test_estimate_is_nonzero_only_for_changes_that_lower_ap(
    change, harmless, create_evaluator, dataset
):
    evaluator = create_evaluator(list_image_paths(dataset)[:10])
    ap_drop = evaluator.compute_ap_drop(list(modify_detections(evaluator.runs, change)))
    assert ap_drop == 0 if harmless else ap_drop > 1


def test_bfloat16_is_not_measured_with_too_few_boxes(create_evaluator, dataset, blobs_model):
    model = ir.load(blobs_model)
    assert measure_bf16_ap_drop(model, create_evaluator(list_image_paths(dataset)[:6])) is None
    assert measure_bf16_ap_drop(model, create_evaluator(list_image_paths(dataset)[:7])) == 0


def test_directory_labels_are_used_only_for_model_classes(dataset):
    directory = dataset.samples[0].image.parent
    assert ImageSet.from_source(directory, CARD.labels).labeled_box_count == 210
    assert ImageSet.from_source(directory, ["red", "cat"]).labeled_box_count == 70
    assert ImageSet.from_source(directory, ["cat", "dog"]).labeled_box_count == 0
    with pytest.raises(BadParameter, match="None of the model's labels"):
        ImageSet.from_source(dataset, ["cat", "dog"])


@pytest.mark.slow
def test_estimate_tracks_measured_ap_drop():
    file, dataset = (
        read_model_file(SHIPPED_MODELS["cells-centernet"]),
        read_dataset(get_test_data_path("data/bccd")),
    )
    model, bf16_model = ir.load(file.path), ir.load(file.path)
    evaluator = AccuracyEvaluator.from_session(
        create_model_session(model), file.card, ImageSet.from_source(dataset, file.card.labels)
    )
    simulate_bfloat16(bf16_model)
    quantizer = Quantizer(model, samples.load_samples(dataset, file.card.input, 16))
    layers = list(quantizer.macs_by_layer)
    variants = (
        bf16_model,
        quantizer.quantize_layers(set(layers[2:])),
        quantizer.quantize_layers(set(layers)),
    )

    runs = [evaluator.run_session(create_model_session(variant)) for variant in variants]

    measured, estimated = (
        [evaluator.compute_ap_drop(variant_runs) for variant_runs in runs],
        [evaluator.estimate_ap_drop(variant_runs) for variant_runs in runs],
    )
    assert measured[0] < 0.3
    assert measured[2] > 5
    assert estimated == pytest.approx(measured, abs=0.5, rel=0.75)
