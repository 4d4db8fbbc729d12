"""Changing a model file's labels and defaults with `peakbox export`."""

import shutil

import onnx
import pytest
from typer.testing import CliRunner

from peakbox import Detector
from peakbox.card import FORMAT_VERSION
from peakbox.cli import app
from peakbox.errors import BadParameter
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from tests.support.blobs import draw_scene
from tests.support.shared import REPOSITORY


def run_export(*arguments):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_new_labels_and_min_score_take_effect(blobs_model, tmp_path):
    model, labels = tmp_path / "model.onnx", tmp_path / "names.txt"
    shutil.copy(blobs_model, model)
    labels.write_text("rot\ngrün\nblau\n", "utf-8")

    run_export(model, "-o", model, "--labels", labels, "--min-score", 0.75)

    image = draw_scene(red=(0, 0, 50, 50), green=(60, 0, 99, 50), blue=(0, 90, 50, 150))
    with Detector(model, device="cpu", rewrite=False) as detector:
        assert [detection.label for detection in detector.detect(image).detections] == [
            "rot",
            "grün",
        ]


@pytest.mark.parametrize("source", ["cells-cornernet", REPOSITORY / "tests/stored/format-1.onnx"])
def test_other_fields_and_graph_are_preserved(source, tmp_path):
    old, new = SHIPPED_MODELS.get(source, source), tmp_path / "new.onnx"

    run_export(source, "-o", new, "--iou", 0.25, "--min-score", 0)

    before = read_model_file(old).card
    nms = before.nms.model_copy(update={"iou": 0.25})
    changes = {"format": FORMAT_VERSION, "min_score": 0, "nms": nms}
    assert read_model_file(new).card == before.model_copy(update=changes)
    graphs = [(model.graph, model.functions) for model in map(onnx.load, (old, new))]
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "can be served as it is"),
        ("--iou 0.4 --size 320 --flip", "For --flip, --size, export its checkpoint again"),
        ("--labels voc", "has 3 classes"),
    ],
)
def test_other_options_are_rejected(arguments, cause, tmp_path):
    with pytest.raises(BadParameter, match=cause):
        run_export("cells-centernet", "-o", tmp_path / "new.onnx", *arguments.split())
    assert not list(tmp_path.iterdir())
