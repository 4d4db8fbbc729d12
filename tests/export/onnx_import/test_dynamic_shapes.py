"""Rewriting a static-shape graph to accept landscape and portrait input shapes."""

import numpy as np
import pytest
import torch

from peakbox import Detector
from peakbox.store.model_file import read_model_file
from tests.export.onnx_import.helpers import assert_openvino_runs, export_source, load_with_options
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.other_toolkits import YoloV5, YoloV8, save_onnx
from tests.support.shared import get_test_data_path


@pytest.mark.parametrize("network", [YoloV5(), YoloV8()], ids=["yolov5", "yolov8"])
@pytest.mark.parametrize("export_shape", [(1, 3, 128, 128), (2, 3, 96, 128)], ids=["square", "two"])
@torch.no_grad()
def test_rewritten_graph_matches_network_at_smaller_shapes(network, export_shape, tmp_path):
    loaded = load_with_options(
        save_onnx(network, tmp_path / "m.onnx", example=torch.zeros(export_shape))
    )
    assert (loaded.defaults.fixed_size, loaded.defaults.size_multiple) == (False, 32)
    for height, width in [(64, 128), (96, 32)]:
        x = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0))
        (table,) = loaded.network.module(x).values()
        np.testing.assert_allclose(table, network(x), atol=1e-3)


def test_graph_with_shape_dependent_weights_stays_static(tmp_path):
    class Mixing(YoloV8):
        def forward(self, x):
            table = super().forward(x)
            return table @ torch.eye(table.shape[2]).flip(0)

    assert load_with_options(save_onnx(Mixing(), tmp_path / "m.onnx")).defaults.fixed_size


@pytest.mark.slow
def test_yolox_uses_shape_buckets(tmp_path, mock_cuda):
    source = get_test_data_path("data/weights/yolox/yolox_nano.onnx")
    model = export_source(source, tmp_path / "m.onnx", labels="coco")

    card = read_model_file(model).card
    assert {(416, 320), (320, 416)} <= set(card.input.smaller)
    with Detector(model, device="cpu", rewrite=False, bf16=False) as detector:
        result = detector.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg"), min_score=0.7
        )
    scores = {detection.label: detection.score for detection in result.detections}
    assert scores == pytest.approx({"dog": 0.86, "bicycle": 0.80, "car": 0.80}, abs=0.03)
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, card)
