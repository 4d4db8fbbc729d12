"""Export's checks detect incorrect graphs, and then no file is written."""

import logging
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from peakbox.errors import ModelError
from peakbox.store.ap_drops import is_fp16_allowed
from peakbox_export.export import export_model
from peakbox_export.graph.corner_pool import build_corner_pool_function as corner_pool_function
from peakbox_export.graph.session import create_model_session
from peakbox_export.graph.trace import to_onnx
from peakbox_models.heads import HeadOutput
from peakbox_models.ops import corner_pool
from tests.export.labeled_images import create_labeled_dataset
from tests.support.blobs import CARD, Blobs, draw_scene

is_exporting = torch.onnx.is_in_onnx_export


class WrongHead(Blobs):
    def compute_heads(self, x):
        return super().compute_heads(x * 1.01 if is_exporting() else x)


class WrongBoxes(Blobs):
    def decode(self, maps, context):
        rows = super().decode(maps, context)
        return rows._replace(boxes=rows.boxes + 1) if is_exporting() else rows


class WrongClasses(Blobs):
    def decode(self, maps, context):
        rows = super().decode(maps, context)
        return rows._replace(classes=2 - rows.classes) if is_exporting() else rows


class ReversesBatch(Blobs):
    def decode(self, maps, context):
        rows = super().decode(maps, context)
        return rows._replace(boxes=rows.boxes.flip(0))


class FailsOnBlank(Blobs):
    def compute_heads(self, x):
        return super().compute_heads(x / x.amax((1, 2, 3), keepdim=True))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (WrongBoxes, "up to 1 px"),
        pytest.param(WrongHead, "head purity differs", marks=pytest.mark.slow),
        pytest.param(WrongClasses, "boxes differ", marks=pytest.mark.slow),
        pytest.param(ReversesBatch, "in a batch of [23]", marks=pytest.mark.slow),
        pytest.param(FailsOnBlank, "image 5 .* NaN", marks=pytest.mark.slow),
    ],
)
def test_incorrect_graph_is_rejected_and_old_file_is_kept(network, message, tmp_path):
    (tmp_path / "model.onnx").write_text("the old model")
    with pytest.raises(ModelError, match=message):
        export_model(network(), CARD, tmp_path / "model.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the old model"]


def test_export_preserves_log_levels_and_environment(tmp_path, monkeypatch):
    logger = logging.getLogger("torch.onnx")
    monkeypatch.setattr(logger, "level", logging.INFO)
    before = dict(os.environ), logging.root.level, logging.root.manager.disable
    export_model(Blobs(), CARD, tmp_path / "model.onnx")
    assert logger.level == logging.INFO
    assert (dict(os.environ), logging.root.level, logging.root.manager.disable) == before


class ScaledNetwork(Blobs):
    """Multiplies and then divides by `gain`, which float32 can do and float16 may not."""

    def __init__(self, gain):
        super().__init__()
        self.up, self.down = (nn.Conv2d(3, 3, 1, groups=3, bias=False) for _ in range(2))
        nn.init.constant_(self.up.weight, gain)
        nn.init.constant_(self.down.weight, 1 / gain)

    def compute_heads(self, x):
        x = self.down(self.up(x).relu())
        return {"purity": HeadOutput(2 * x - x.sum(1, keepdim=True))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gain", "has_boxes", "message"),
    [(1e5, True, "overflow"), (1e-9, True, "fp16 lowers AP"), (2, False, "finds nothing")],
)
def test_float16_is_rejected_on_overflow_ap_drop_or_no_detections(
    gain, has_boxes, message, tmp_path
):
    (draw_scene(red=(9, 9, 99, 99)) if has_boxes else draw_scene()).save(tmp_path / "image.png")
    card = CARD.model_copy(update={"precision": "fp16"})
    with pytest.raises(ModelError, match=message):
        export_model(ScaledNetwork(gain), card, tmp_path / "model.onnx", images=tmp_path)
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("length", [1, 2, 17, 128, 129])
@pytest.mark.parametrize(("axis", "step"), [(2, 1), (2, -1), (3, 1), (3, -1)])
def test_corner_pool_function_is_cumulative_maximum(length, axis, step):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19, "ai.peakbox": 1]>
        pool (float[2, 3, {length}, {length}] x) => (float[2, 3, {length}, {length}] y) {{
            y = ai.peakbox.CornerPool<axis = {axis}, step = {step}>(x)
        }}"""
    )
    model.functions.append(corner_pool_function(length, 19))
    x = torch.randn(2, 3, length, length, generator=torch.Generator().manual_seed(0))
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert (session.run(None, {"x": x.numpy()})[0] == corner_pool(x, axis, step).numpy()).all()


def test_twice_clamped_tensor_keeps_both_bounds():
    class ClampedTwice(torch.nn.Module):
        def forward(self, x):
            doubled = x * 2
            return doubled.clamp(min=0, max=1), doubled.clamp(min=2, max=3), doubled

    session = create_model_session(to_onnx(ClampedTwice().eval(), {"x": torch.zeros(2, 1)}))
    low, high, _ = session.run(None, {"x": np.float32([[-5], [5]])})
    assert (low.tolist(), high.tolist()) == ([[0], [1]], [[2], [3]])


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "expected"), [(2, True), (3e4, False), (1e-9, False)])
def test_default_float16_requires_headroom_and_small_ap_drop(gain, expected, tmp_path):
    create_labeled_dataset(tmp_path, 8)
    card = export_model(ScaledNetwork(gain), CARD, tmp_path / "model.onnx", images=tmp_path)
    assert is_fp16_allowed(card) == expected
    assert (card.fp16_cost is None) == (gain == 3e4)
