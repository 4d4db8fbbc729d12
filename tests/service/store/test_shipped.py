"""The models in the package."""

import hashlib
import json
import sys
from itertools import product

import numpy as np
import pytest
from PIL import Image

from benchmarks.reduce import convert_precision_unchecked
from benchmarks.smear import CELLS, draw_platelet_grid, draw_smear
from peakbox import Client, Detector
from peakbox.boxes.compare import count_matches
from peakbox.boxes.geometry import box_iou
from peakbox.store.ap_drops import is_fp16_allowed
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.server import run_peakbox, run_server
from tests.support.shared import get_test_data_path

# Each model's revision, and its AP in PyTorch after training.
RELEASED = {"cells-centernet": ("c7c70904a45c", 57.98), "cells-cornernet": ("00eb11b621ec", 58.07)}
WITHOUT_TORCH = (
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from peakbox.cli import main; main()",
)


@pytest.fixture(scope="module")
def server():
    with run_server(*RELEASED, command=WITHOUT_TORCH, env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.mark.parametrize("name", RELEASED)
def test_shipped_file_matches_released_hash(name):
    data = SHIPPED_MODELS[name].read_bytes()
    assert hashlib.sha256(data).hexdigest().startswith(RELEASED[name][0])
    assert len(data) <= 8_000_000
    card = read_model_file(SHIPPED_MODELS[name]).card
    assert card.allows_bf16
    assert is_fp16_allowed(card)


@pytest.mark.parametrize("name", RELEASED)
def test_shipped_model_finds_each_cell_of_crowd_once(name):
    with Detector(name, device="cpu", rewrite=False) as detector:
        result = detector.detect(draw_platelet_grid(12), min_score=0.3)
    centers = (result.boxes[:, :2] + result.boxes[:, 2:]) / 2
    assert sorted(map(tuple, centers // 60)) == list(product(range(12), repeat=2))
    np.testing.assert_allclose(centers % 60, 30, atol=10)
    assert not result.notes


@pytest.mark.parametrize("name", RELEASED)
def test_shipped_model_detects_synthetic_cells(server, name):
    with Client(server.url, model=name) as client:
        detections = client.detect(draw_smear()).detections
    for label, x, y, radius in CELLS:
        boxes = np.array([detection.box for detection in detections if detection.label == label])
        cell = np.array([[x - radius, y - radius, x + radius, y + radius]])
        assert box_iou(cell, boxes).max() > 0.4  # the dataset's boxes are loose
    assert len(detections) == len(CELLS)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_ap_over_http_matches_pytorch(server, name):
    arguments = (
        "--annotations",
        get_test_data_path("data/bccd"),
        "--url",
        server.url,
        "--model",
        name,
        "--json",
    )
    scores = json.loads(run_peakbox("eval", *arguments).stdout)
    assert scores["ap"] == pytest.approx(RELEASED[name][1], abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_every_node_has_cuda_kernel(name, mock_cuda):
    assert_no_cpu_fallback(mock_cuda, SHIPPED_MODELS[name])


@pytest.mark.slow
def test_fp16_model_matches_fp32_and_skips_autotuning(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path))
    convert_precision_unchecked(
        SHIPPED_MODELS["cells-centernet"], tmp_path / "half.onnx", "fp16", []
    )
    with (
        Detector("cells-centernet", device="cpu", rewrite=False) as full,
        Detector(tmp_path / "half.onnx", device="cpu") as half,
    ):
        detections = [detector.detect(draw_smear()).detections for detector in (full, half)]
    assert count_matches(*detections, 0.95, 0.01) == len(CELLS)
    assert not (tmp_path / "rewritten").exists()


@pytest.mark.slow
def test_cli_commands_resolve_shipped_names(tmp_path):
    Image.fromarray(draw_smear()).save(tmp_path / "smear.png")
    detected = run_peakbox("detect", tmp_path / "smear.png", "--model", "cells-centernet")
    assert json.loads(detected.stdout)["detections"][0]["label"] in ("WBC", "RBC")
    assert "cornernet_small" in run_peakbox("inspect", "cells-cornernet").stdout
    assert "comes with Peakbox" in run_peakbox("pull", "cells-centernet").stderr
