"""Decoding from a user-supplied `--outputs` specification."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from peakbox import PeakboxError
from peakbox.store.model_file import read_model_file
from peakbox_export.onnx_import.layout_choice import (
    compute_sample_outputs,
    read_output_spec,
    select_layout,
)
from peakbox_models.layouts.layout import WrappedNetwork
from peakbox_models.layouts.output_spec import OutputSpec
from peakbox_models.layouts.registry import LAYOUTS
from tests.export.onnx_import.helpers import (
    assert_openvino_runs,
    decode_rows,
    detect_image,
    export_source,
    load_network_and_card,
)
from tests.support.boxes import assert_same_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.other_toolkits import HEIGHT, WIDTH, CenterNet, YoloV5, YoloV8, save_onnx
from tests.support.server import run_peakbox

IMAGES = torch.rand(1, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(1))
# The box center is (36, 22): cell (2, 1) at stride 16, which is index 8 of the 6x4 grid.
BOX, BOX_ROW, ROW_COUNT = (16, 10, 56, 34), 8, 24


def wrap_module(module, spec_text, class_count=None):
    sample = compute_sample_outputs(module, WIDTH, HEIGHT)
    sample = replace(sample, class_count=class_count)
    return WrappedNetwork(
        module, select_layout(sample, LAYOUTS, None, read_output_spec(spec_text))[1]
    )


class ConstantOutputs(nn.Module):
    def __init__(self, **outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, x):
        return {name: output.expand(len(x), *output.shape) for name, output in self.outputs.items()}


def create_table(box, scores=(0.1, 0.9), other_scores=(0.0, 0.0)):
    rows = torch.tensor([[*box, *other_scores]] * ROW_COUNT).float()
    rows[BOX_ROW, len(box) :] = torch.tensor(scores)
    return rows


def encode_bins(*distances):
    """Return logits that split each distance between its two nearest integer bins."""
    probabilities = [max(0, 1 - abs(distance - n)) for distance in distances for n in range(4)]
    return [math.log(probability + 1e-9) for probability in probabilities]


LOG_SIZES = (math.log(2.5), math.log(1.5))
ENCODED_BOXES = {
    "form=corners units=pixels": BOX,
    "form=corners units=fraction order=yx": (10 / 64, 16 / 96, 34 / 64, 56 / 96),
    "form=centre units=fraction": (36 / 96, 22 / 64, 40 / 96, 24 / 64),
    "form=top-left units=pixels": (16, 10, 40, 24),
    "form=center units=cells strides=16 sizes=log": (0.25, 0.375, *LOG_SIZES),
    "form=center units=cells strides=16 point=0.5 order=yx": (-0.125, -0.25, 1.5, 2.5),
    "form=distances units=pixels strides=16": (24, 14, 16, 10),
    "form=distances units=cells strides=16 point=0": (1, 0.375, 1.5, 1.125),
    "form=distances units=pixels strides=16 sizes=log": tuple(map(math.log, (24, 14, 16, 10))),
    "form=distances units=cells strides=16 sizes=bins": encode_bins(1.5, 0.875, 1, 0.625),
    "coding=yolov3 strides=16 anchors=16x16": (math.log(1 / 3), math.log(0.6), *LOG_SIZES),
    "coding=ssd strides=16 anchors=16x16": (-2.5, -1.25, LOG_SIZES[0] / 0.2, LOG_SIZES[1] / 0.2),
}


@pytest.mark.parametrize("spec_text", ENCODED_BOXES)
@pytest.mark.parametrize("arrangement", ["rows", "columns", "map", "map with channels last"])
def test_each_box_encoding_decodes_to_expected_box(spec_text, arrangement):
    rows, count = create_table(ENCODED_BOXES[spec_text]), len(ENCODED_BOXES[spec_text])
    output, axes = {
        "rows": (rows, ""),
        "columns": (rows.T, "axes=channels-first"),
        "map": (rows.T.unflatten(1, (4, 6)), ""),
        "map with channels last": (rows.unflatten(0, (4, 6)), "axes=channels-last"),
    }[arrangement]
    spec_text = f"boxes=out[0:{count}] scores=out[{count}:] {axes} {spec_text}"
    assert_same_rows(
        decode_rows(wrap_module(ConstantOutputs(out=output), spec_text), IMAGES),
        np.array([[*BOX, 0.9, 1]]),
    )


@pytest.mark.parametrize(
    ("spec_text", "scores", "other_scores", "expected"),
    [
        ("scores=out[4:] report=every-class", (0.5, 0.9), (0, 0), [(0.5, 0), (0.9, 1)]),
        ("scores=out[5:] objectness=out[4]", (0.5, 0.2, 0.9), (0, 0, 0), [(0.45, 1)]),
        ("scores=out[4:] activation=sigmoid", (0, math.log(9)), (-200, -200), [(0.9, 1)]),
        ("scores=out[4:] activation=softmax background=first", (0, 0), (200, 0), [(0.5, 0)]),
        ("scores=out[4:] activation=softmax background=last", (0, 0, 0), (0, 0, 200), [(1 / 3, 0)]),
        ("scores=out[4] classes=out[5]", (0.9, 2), (0, 0), [(0.9, 2)]),
        ("scores=out[4] classes=out[5] background=first", (0.9, 3), (0.5, 0), [(0.9, 2)]),
    ],
)
def test_each_score_encoding_decodes_to_expected_scores(spec_text, scores, other_scores, expected):
    module = ConstantOutputs(out=create_table(BOX, scores, other_scores))
    network = wrap_module(
        module, f"boxes=out[:4] form=corners units=pixels {spec_text}", class_count=3
    )
    assert_same_rows(
        decode_rows(network, IMAGES),
        np.array([[*BOX, *score_and_class] for score_and_class in expected]),
    )


class RawLevels(nn.Module):
    """A network that outputs its raw level maps, without decoding."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return dict(zip(("p3", "p4", "p5"), self.network.compute_levels(x), strict=True))


def slice_levels(channels):
    return ",".join(f"{name}[{channels}]" for name in ("p3", "p4", "p5"))


RAW_YOLOV5 = (
    f"boxes={slice_levels('0:4')} objectness={slice_levels(4)} "
    f"scores={slice_levels('5:')} activation=sigmoid "
    "strides=8,16,32 coding=yolov5 anchors="
    + "/".join(",".join([f"{side}x{side}"] * 3) for side in (16, 32, 64))
)
RAW_YOLOV8 = (
    f"boxes={slice_levels('0:16')} scores={slice_levels('16:')} "
    "activation=sigmoid strides=8,16,32 "
    "form=distances units=cells sizes=bins"
)


@pytest.mark.parametrize(("network", "spec_text"), [(YoloV5(), RAW_YOLOV5), (YoloV8(), RAW_YOLOV8)])
def test_raw_levels_match_built_in_decoding(network, spec_text):
    assert_same_rows(
        decode_rows(wrap_module(RawLevels(network), spec_text), IMAGES),
        decode_rows(wrap_module(network, None), IMAGES),
    )


def test_five_axis_maps_are_anchor_major():
    class Maps(YoloV5):
        def forward(self, x):
            return dict(zip(("p3", "p4", "p5"), super().forward(x)[1:], strict=True))

    actual = decode_rows(wrap_module(Maps(with_maps=True), RAW_YOLOV5), IMAGES)
    assert_same_rows(actual, decode_rows(wrap_module(YoloV5(), None), IMAGES))


@pytest.mark.slow
def test_cli_reads_output_spec_from_file(tmp_path, mock_cuda):
    source = save_onnx(RawLevels(YoloV5()), tmp_path / "raw.onnx", output_names=["p3", "p4", "p5"])
    lines = ["# From our training notes", *RAW_YOLOV5.split()]
    (tmp_path / "outputs.txt").write_text("\ufeff" + "\r\n".join(lines), "utf-8")
    model, pixels = tmp_path / "m.onnx", (IMAGES[0].permute(1, 2, 0) * 255).byte().numpy()

    process = run_peakbox("export", source, "-o", model, "--outputs", tmp_path / "outputs.txt")

    assert process.returncode == 0, process.stderr
    expected = export_source(
        save_onnx(YoloV5(), tmp_path / "whole.onnx"), tmp_path / "e.onnx", iou=0.5
    )
    assert_same_rows(
        result_to_rows(detect_image(model, pixels)),
        result_to_rows(detect_image(expected, pixels)),
        px=0.02,
    )
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, read_model_file(model).card)


class CenterFaceEncoding(CenterNet):
    """CenterFace's conventions: log sizes, yx order, and offsets from the cell center."""

    def forward(self, x):
        hm, wh, reg = super().forward(x).values()
        return {"hm": hm, "wh": wh.log().flip(1), "reg": reg.flip(1) - 0.5}


def test_possible_log_sizes_require_explicit_sizes_key(tmp_path):
    source = save_onnx(CenterFaceEncoding(), tmp_path / "m.onnx", output_names=["hm", "wh", "reg"])
    for arch in (None, "centernet"):
        with pytest.raises(PeakboxError, match=r"may be logarithms.*sizes=log.*order=yx"):
            load_network_and_card(source, arch)
    network, _ = load_network_and_card(source, outputs="sizes=log order=yx point=0.5")
    assert_same_rows(
        decode_rows(network, IMAGES), decode_rows(wrap_module(CenterNet(), None), IMAGES)
    )


def test_large_sizes_are_decoded_as_cells(tmp_path):
    class Large(CenterNet):
        def forward(self, x):
            hm, wh, _ = super().forward(x).values()
            return hm, wh * 6

    network, _ = load_network_and_card(
        save_onnx(Large(), tmp_path / "m.onnx", output_names=["hm", "wh"])
    )
    x1, y1, x2, y2 = decode_rows(network, IMAGES)[:, :4].T
    # Without offsets, the official decoder uses the cell centers.
    assert np.allclose([(x1 + x2) / 2 % 8, (y1 + y2) / 2 % 8], 4, atol=1e-3)
    assert (x2 - x1).min() >= 6 * 8


@pytest.mark.parametrize(
    ("units", "size"), [("pixels", (24, 40)), ("fraction", (24 / 64, 40 / 96))]
)
def test_tensorflow_heatmaps_are_decoded(units, size):
    heatmap = torch.zeros(4, 6, 2)
    heatmap[1, 2, 1] = 0.9
    pairs = torch.tensor([*size, 0.375, 0.25]).expand(4, 6, 4)
    spec_text = f"heat=a size=b[0:2] offset=b[2:4] axes=channels-last order=yx units={units}"
    rows = decode_rows(wrap_module(ConstantOutputs(a=heatmap, b=pairs), spec_text), IMAGES)
    assert_same_rows(rows[rows[:, 4] > 0.1], np.array([[*BOX, 0.9, 1]]))


CORNERS = "boxes=out[0:4] scores=out[4:] form=corners"


@pytest.mark.parametrize(
    ("spec_text", "box", "expected_error"),
    [
        ("boxes=out[0:4] shape=corners", BOX, "not 'shape=corners'. The keys are boxes"),
        ("boxes=out boxes=out", BOX, "boxes twice"),
        ("boxes='out", BOX, "No closing quotation"),
        (f"{CORNERS} units=inches", BOX, "units: Input should be 'pixels'"),
        (CORNERS, BOX, "need a form and units"),
        ("boxes=x scores=out form=corners units=pixels", BOX, r"out \[2, 24, 6\].*no output x"),
        ("boxes=out scores=out[4:] form=corners units=pixels", BOX, "boxes has 6 channels"),
        ("boxes=out[:4] scores=out[3:] form=corners units=pixels", BOX, "Give an activation"),
        ("boxes=out[:4] scores=out[6:] form=corners units=pixels", BOX, "no channel for a class"),
        ("boxes=out[:4],out[:3] scores=out[4:] form=corners units=pixels", BOX, "concatenated"),
        (f"{CORNERS} units=cells", BOX, "strides must be set"),
        (f"{CORNERS} units=cells strides=8,16", BOX, "24 rows, and those strides give 120"),
        (f"{CORNERS} units=pixels", (36, 22, 20, 12), "inverted"),
        (f"{CORNERS} units=pixels", (0.1, 0.1, 0.5, 0.5), "first 8 pixels"),
        (f"{CORNERS} units=pixels", (0.5, 0.5, 3.2, 4.1), "first 8 pixels"),
        (f"{CORNERS} units=fraction", BOX, "far outside"),
        ("boxes=out[:4] scores=out[5] classes=out[0] form=corners units=pixels", BOX, "--labels"),
        ("heat=out size=out", BOX, "must be maps"),
        ("missing.txt", BOX, "missing.txt"),
    ],
)
def test_invalid_spec_is_rejected_with_cause(spec_text, box, expected_error):
    with pytest.raises(PeakboxError, match=expected_error):
        wrap_module(ConstantOutputs(out=create_table(box)), spec_text)


@pytest.mark.parametrize(
    "spec_text", [RAW_YOLOV5, "heat=detection:0 size=/head/Conv_1[2:4] point=0.5"]
)
def test_spec_round_trips_through_text(spec_text):
    spec = OutputSpec.parse(spec_text)
    assert OutputSpec.parse(str(spec)) == spec
    assert OutputSpec.parse(spec_text.replace("=", " = ").replace(",", ", ")) == spec
