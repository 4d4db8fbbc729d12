"""Stored cards, on the graph of `format-2.onnx`.

Peakbox 0.3.0 wrote `format-3.onnx`, with no optional field at its default. Its values are
arbitrary, and do not describe the graph. 0.4.0 wrote `format-4.onnx`, with each new field.
"""

import pytest

from peakbox import Detector
from peakbox.store.model_file import read_model_file
from peakbox.store.settings import change_settings
from tests.support.blobs import draw_scene
from tests.support.jobs import run_cli_in_process
from tests.support.shared import REPOSITORY

STORED_MODEL = REPOSITORY / "tests/stored/format-3.onnx"
STORED_FIELDS = {
    "format": 3,
    "family": "blobs",
    "architecture": "blobs_v3",
    "labels": ["red", "green", "blue"],
    "class_channels": [1, 2, 4],
    "input": {
        "width": 128,
        "height": 96,
        "resize": {
            "mode": "short-side",
            "filter": "bicubic",
            "rounding": "short-first",
            "anchor": "top-left",
            "fill": [114, 115, 116],
            "step": 32,
            "slack": 1,
        },
        "smaller": [[127, 63]],
        "common": [[127, 95], [95, 127]],
        "scales": [0.5, 1.0],
    },
    "normalisation": {
        "channels": "bgr",
        "mean": [0.41, 0.45, 0.47],
        "std": [0.29, 0.27, 0.28],
        "zero_padding": True,
    },
    "nms": {
        "kind": "gaussian",
        "iou": 0.45,
        "sigma": 0.7,
        "floor": 0.01,
        "plus_one": True,
        "distance_power": 0.6,
        "in_input": True,
        "ghosts": True,
        "across_classes": True,
        "merge_power": 8.0,
    },
    "min_score": 0.25,
    "top_k": 3,
    "flip": True,
    "cap": {"kind": "queries", "count": 7},
    "precision": "fp16",
    "bf16_cost": 0.12,
    "checkpoint_sha256": "0123456789abcdef" * 4,
    "check": {
        "images": 5,
        "batch_sizes": [1, 2],
        "worst_head": 2e-06,
        "boxes": 11,
        "worst_box_px": 0.003,
        "worst_score": 4e-07,
        "photos": 40,
        "ap": 51.5,
        "ap50": 80.25,
        "costs_from_labels": True,
        "precision_cost": 0.05,
        "int8_share": 0.75,
        "shape_cost": -0.02,
        "agreement": 0.99,
        "shape_agreement": 0.97,
    },
}


def dump_stored_fields(path):
    return read_model_file(path).card.model_dump(mode="json", include=set(STORED_FIELDS))


@pytest.mark.parametrize("field", STORED_FIELDS)
def test_format_3_card_field_is_read(field):
    assert dump_stored_fields(STORED_MODEL)[field] == STORED_FIELDS[field]


def test_changing_one_setting_preserves_the_other_fields(tmp_path):
    change_settings(STORED_MODEL, tmp_path / "changed.onnx", None, 0.5, None)
    assert dump_stored_fields(tmp_path / "changed.onnx") == STORED_FIELDS | {"min_score": 0.5}


def test_format_4_card_is_read_and_its_class_threshold_applies():
    image = draw_scene(red=(20, 20, 80, 80), green=(120, 20, 180, 80))
    path = STORED_MODEL.with_name("format-4.onnx")
    with Detector(path, device="cpu") as detector:
        assert detector.detect(image).labels.tolist() == ["green"]
        assert detector.detect(image, min_score=0.3).labels.tolist() == ["red", "green"]
        card = detector.card
    assert (card.format, card.batchable, card.fp16_cost) == (4, False, 0.07)
    assert card.class_min_scores == {0: 0.95}
    assert card.cap.model_dump() == {"kind": "rows", "count": 3, "ignores_score": True}
    assert card.assumptions == ("It was trained with the published mean.",)
    assert card.assumptions[0] in run_cli_in_process(REPOSITORY, "inspect", path).stdout
