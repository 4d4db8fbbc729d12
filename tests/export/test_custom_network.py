"""`export_network` on custom modules with each output layout."""

import json
import math
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from peakbox import Detector, PeakboxError
from peakbox.card import Resize
from peakbox_export import export_network
from peakbox_export.onnx_import.layout_choice import compute_sample_outputs, select_layout
from peakbox_models.layouts.layout import WrappedNetwork
from peakbox_models.layouts.registry import LAYOUTS
from peakbox_models.network import DecodeContext
from tests.export.onnx_import.helpers import assert_openvino_runs
from tests.support.boxes import assert_same_rows, candidates_to_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.other_toolkits import HEIGHT, WIDTH, CenterNet
from tests.support.shared import REPOSITORY

SETTINGS = {
    "width": WIDTH,
    "height": HEIGHT,
    "resize": "stretch",
    "mean": (0,) * 3,
    "std": (1,) * 3,
}
BOX = (16, 8, 48, 40)


@pytest.mark.slow
def test_example_detects_square(tmp_path, capsys, mock_cuda):
    runpy.run_path(REPOSITORY / "examples/own_network.py")["main"](tmp_path / "squares.onnx")
    detection = json.loads(capsys.readouterr().out)["detections"][0]
    assert (detection["label"], detection["box"]) == (
        "green",
        pytest.approx([30, 10, 46, 26], abs=2),
    )
    assert_no_cpu_fallback(mock_cuda, tmp_path / "squares.onnx")


class ConstantHeads(nn.Module):
    """Constant heads that encode only BOX, with class 1."""

    def __init__(self, heads):
        super().__init__()
        self.heads = heads

    def forward(self, x):
        def expand_to_batch(head):
            if isinstance(head, list):
                return [expand_to_batch(level) for level in head]
            return head + 0 * x.mean((1, 2, 3)).view(-1, *[1] * head.dim())

        return {
            n: head if n == "priors" else expand_to_batch(head) for n, head in self.heads.items()
        }


def get_grid_size(stride):
    return math.ceil(HEIGHT / stride), math.ceil(WIDTH / stride)


def create_heatmap(stride, x=None, y=None, channels=2):
    logits = torch.full((channels, *get_grid_size(stride)), -9.0)
    if x is not None:
        logits[-1, y, x] = 9
    return logits


def create_constant_map(stride, *values):
    return torch.tensor(values).float()[:, None, None].repeat(1, *get_grid_size(stride))


QUERIES = torch.tensor([[0.5, 0.5, 0.1, 0.1], [32 / WIDTH, 24 / HEIGHT, 32 / WIDTH, 32 / HEIGHT]])
EXTREMES = {"t": (8, 2), "l": (4, 6), "b": (8, 10), "r": (12, 6)}
HEADS = {
    "cornernet": {
        "tl_heat": create_heatmap(4, 4, 2),
        "br_heat": create_heatmap(4, 12, 10),
        **{f"{corner}_tag": create_constant_map(4, 0) for corner in ("tl", "br")},
        **{f"{corner}_off": create_constant_map(4, 0, 0) for corner in ("tl", "br")},
    },
    "extremenet": {
        "ct_heat": create_heatmap(4, 8, 6),
        **{f"{side}_heat": create_heatmap(4, *cell) for side, cell in EXTREMES.items()},
        **{f"{side}_off": create_constant_map(4, 0, 0) for side in EXTREMES},
    },
    # The cell's point is (24, 24).
    "fcos": {
        "cls": [create_heatmap(8), create_heatmap(16, 1, 1)],
        "ctr": [create_constant_map(8, 9), create_constant_map(16, 9)],
        "box": [create_constant_map(8, 1, 1, 1, 1), create_constant_map(16, 8, 16, 24, 16)],
    },
    # The fourth anchor is a 32-pixel square, centered on its cell's corner.
    "retinanet": {
        "cls": [F.pad(create_heatmap(8, 4, 3, 8), (0, 0, 0, 0, 0, 10), value=-9)]
        + [create_heatmap(stride, channels=18) for stride in (16, 32, 64, 128)],
        "box": [create_constant_map(stride, *[0] * 36) for stride in (8, 16, 32, 64, 128)],
    },
    "ssd": {
        "conf": torch.tensor([[12.0, 0, 0], [0, 0, 12]]),
        "loc": torch.tensor([[0, 0, 0, 0], [5, 0, math.log(2) / 0.2, 0]]),
        "priors": torch.tensor([[9, 9, 9, 9], [24, 24, 16, 32]])
        / torch.tensor([WIDTH, HEIGHT] * 2),
    },
    "detr": {"logits": torch.tensor([[0.0, 0, 9], [0, 9, 0]]), "pred_boxes": QUERIES},
    "detr_sigmoid": {"logits": torch.tensor([[-9.0, -9], [-9, 9]]), "pred_boxes": QUERIES},
}


@pytest.mark.parametrize("layout", HEADS)
def test_layout_decodes_as_documented(layout):
    module = ConstantHeads(HEADS[layout])
    network = WrappedNetwork(
        module, select_layout(compute_sample_outputs(module, WIDTH, HEIGHT), LAYOUTS, layout)[1]
    )
    context = DecodeContext(WIDTH, HEIGHT, torch.tensor([[0, 0, WIDTH, HEIGHT]]), 10)

    rows = candidates_to_rows(
        network.decode(network.compute_heads(torch.zeros(1, 3, HEIGHT, WIDTH)), context)
    )

    assert network.num_classes == 2
    assert_same_rows(rows[rows[:, 4] > 0.9], np.array([[*BOX, 1, 1]]), score=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", HEADS)
def test_each_layout_exports(layout, tmp_path, mock_cuda):
    settings = SETTINGS | {"resize": Resize(mode="fit", fill=(114, 114, 114))}
    card = export_network(
        ConstantHeads(HEADS[layout]), tmp_path / "m.onnx", layout=layout, **settings
    )
    with Detector(tmp_path / "m.onnx", device="cpu", rewrite=False) as detector:
        result = detector.detect(np.zeros((HEIGHT, WIDTH, 3), np.uint8), min_score=0.9)
    assert_same_rows(result_to_rows(result), np.array([[*BOX, 1, 1]]), score=1e-3)
    assert card.input.resize == settings["resize"]
    assert_no_cpu_fallback(mock_cuda, tmp_path / "m.onnx")
    assert_openvino_runs(tmp_path / "m.onnx", card)


class BatchDependentNetwork(nn.Module):
    """Each image's scores depend on the first of its batch."""

    def forward(self, x):
        queries = x[:, 0, :8, :4]
        return {"logits": queries + queries[:1], "pred_boxes": queries}


@pytest.mark.slow
def test_check_detects_batch_dependence_despite_query_selection(tmp_path):
    with pytest.raises(PeakboxError, match=r"The check failed .* in a batch of [23]"):
        export_network(
            BatchDependentNetwork(), tmp_path / "m.onnx", layout="detr_sigmoid", **SETTINGS
        )


def test_module_is_not_modified(tmp_path):
    module = nn.DataParallel(CenterNet()).double().train()
    labels = ["a", "b", "c"]
    card = export_network(
        module, tmp_path / "m.onnx", layout="centernet", labels=labels, **SETTINGS
    )
    assert (module.module.training, next(module.parameters()).dtype) == (True, torch.float64)
    assert (card.labels, card.normalisation.channels) == (tuple(labels), "rgb")
    assert card.check.boxes > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "cornernet"}, r"(?s)hm \[2, 3, 8, 12\].*tl_heat.*They fit centernet"),
        ({"layout": "centrenet"}, "The layouts are .*centernet"),
        ({"layout": None}, "`layout`, or describe its `outputs`"),
        ({"outputs": "form=corners"}, "a heatmap does not support form"),
        ({"labels": ["a", "b"]}, "3 classes, but 2 labels"),
        ({"labels": "coco"}, "3 classes.* has 80"),
        ({"precision": "int8"}, "needs --images"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(options, message, tmp_path):
    with pytest.raises(PeakboxError, match=message):
        export_network(
            CenterNet(), tmp_path / "m.onnx", **SETTINGS | {"layout": "centernet"} | options
        )
    assert list(tmp_path.iterdir()) == []


def test_untraceable_network_is_rejected_with_cause(tmp_path):
    class Branching(CenterNet):
        def forward(self, x):
            return super().forward(x if x.mean().item() > 0 else -x)

    with pytest.raises(PeakboxError, match="cannot trace this network"):
        export_network(Branching(), tmp_path / "m.onnx", layout="centernet", **SETTINGS)
