"""Real Ultralytics, RF-DETR and RT-DETR-style exports, against each toolkit's predictions."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx_ir as ir
import pytest
import torch

from peakbox import Detector
from peakbox.card import InputSpec, Resize
from peakbox.store.model_file import read_model_file
from peakbox_export.verify import samples
from tests.export.onnx_import.helpers import (
    assert_openvino_runs,
    export_source,
    load_network_and_card,
)
from tests.export.onnx_import.toolkit_exports import MIN_SCORE, NAMES
from tests.support.boxes import assert_same_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback

pytestmark = pytest.mark.slow

LAYOUTS = {
    "yolo11": "yolov8",
    "yolo26": "yolov10",
    "yolov8-nms": "yolov8_corners",
    "ultralytics-rtdetr": "ultralytics_rtdetr",
    "d-fine": "rtdetr",
    "rf-detr": "rfdetr",
}
VARIANT_LAYOUTS = {
    "yolo11-dynamic": "yolov8",
    "yolo12": "yolov8",
    "yolov10": "yolov10",
    "rt-detr": "rtdetr",
}


def run_toolkit_exports(directory, names):
    toolkits = Path(sys.prefix, "toolkits")
    if not toolkits.is_dir():
        pytest.skip("`make install` puts the toolkits beside the virtual environment's packages.")
    for name, (width, height) in {"wide": (512, 384), "tall": (384, 512)}.items():
        spec = InputSpec(width=width, height=height, resize=Resize(mode="stretch"))
        # With multiples of 8, a bilinear resize to the networks' input sizes needs no rounding.
        cv2.imwrite(directory / f"{name}.png", samples.generate_samples(spec)[0].pixels // 8 * 8)
    environment = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "False", "HF_HUB_OFFLINE": "1"}
    environment |= {"YOLO_CONFIG_DIR": str(directory), "PYTHONPATH": str(toolkits)}
    script = Path(__file__).with_name("toolkit_exports.py")
    process = subprocess.run(
        [sys.executable, script, directory, *names],
        env=os.environ | environment,
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    (directory / "names.txt").write_text("\n".join(NAMES.values()), "utf-8")
    return directory


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    return run_toolkit_exports(tmp_path_factory.mktemp("toolkits"), LAYOUTS)


def assert_detections_match(actual, expected, size):
    """Compare detections, except near the threshold, which uint8 resizing can move them across."""
    expected = expected[expected[:, 5] < len(NAMES)]  # RF-DETR also reports its background
    expected[:, :4] = expected[:, :4].clip(0, size * 2)
    expected = expected[(expected[:, 2:4] > expected[:, :2]).all(1)]
    is_close = (np.abs(actual[:, None] - expected[None]) <= [0.5, 0.5, 0.5, 0.5, 5e-3, 0]).all(2)
    safe_threshold = MIN_SCORE + 0.01
    assert (expected[:, 4] > safe_threshold).sum() >= 5
    assert is_close.any(0)[expected[:, 4] > safe_threshold].all()
    assert is_close.any(1)[actual[:, 4] > safe_threshold].all()


def assert_export_matches_toolkit(directory, name, layout, tmp_path, mock_cuda):
    # RT-DETR and D-FINE files have no class names.
    labels = str(directory / "names.txt") if layout == "rtdetr" else None
    model = export_source(directory / f"{name}.onnx", tmp_path / "m.onnx", labels=labels)

    card = read_model_file(model).card
    assert (card.architecture, card.labels) == (layout, tuple(NAMES.values()))
    assert max(card.check.batch_sizes) > 1
    with Detector(model, device="cpu", rewrite=False) as detector:
        for image_name, expected in np.load(directory / f"{name}.npz").items():
            result = detector.detect(directory / f"{image_name}.png", max_detections=300)
            assert_detections_match(result_to_rows(result), expected, (result.width, result.height))
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, card)


@pytest.mark.parametrize("name", LAYOUTS)
def test_export_matches_toolkit_boxes(name, export_directory, tmp_path, mock_cuda):
    assert_export_matches_toolkit(export_directory, name, LAYOUTS[name], tmp_path, mock_cuda)


@pytest.mark.heavy
@pytest.mark.parametrize("name", VARIANT_LAYOUTS)
def test_variant_export_matches_toolkit_boxes(name, tmp_path, mock_cuda):
    directory = run_toolkit_exports(tmp_path, [name])
    assert_export_matches_toolkit(directory, name, VARIANT_LAYOUTS[name], tmp_path, mock_cuda)


@pytest.mark.parametrize("name", ["yolo11", "yolo26", "yolov8-nms"])
def test_rewritten_graph_matches_network_at_image_aspect_ratio(name, export_directory):
    network, _ = load_network_and_card(export_directory / f"{name}.onnx")
    for image_name in ("wide", "tall"):
        pixels = cv2.resize(
            cv2.imread(export_directory / f"{image_name}.png"), None, fx=0.5, fy=0.5
        )
        (table,) = network.module(torch.tensor(pixels).permute(2, 0, 1)[None] / 255).values()
        expected = np.load(export_directory / f"{name}-{image_name}.npy")
        if name == "yolo26":
            assert_same_rows(table[0, :50].numpy(), expected[0, :50], score=1e-4)
        else:
            np.testing.assert_allclose(table, expected, atol=1e-2, rtol=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "FLOAT16"), ("int8", "INT8")])
@pytest.mark.parametrize("name", LAYOUTS)
def test_export_supports_reduced_precision(name, precision, dtype, export_directory, tmp_path):
    model = export_source(
        export_directory / f"{name}.onnx",
        tmp_path / "m.onnx",
        precision=precision,
        images=export_directory,
    )
    weights = ir.load(model).graph.initializers.values()
    sizes = [(value.dtype.name, value.const_value.size) for value in weights]
    assert sum(size for kind, size in sizes if kind == dtype) > sum(size for _, size in sizes) / 2
