"""Imported graphs that run one image at a time, and those that are already quantized."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime import quantization
from PIL import Image
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import box_convert, nms

from peakbox import Detector
from peakbox.errors import PeakboxError
from peakbox.store.model_file import read_model_file
from tests.export.onnx_import.helpers import (
    decode_rows,
    detect_image,
    export_source,
    load_network_and_card,
)
from tests.support.boxes import assert_same_rows, result_to_rows
from tests.support.mock_cuda import LOAD_AND_REPLAY, read_calls
from tests.support.other_toolkits import HEIGHT, WIDTH, YoloV8, save_onnx
from tests.support.shared import get_test_data_path

IMAGES = np.random.default_rng(0).integers(0, 256, (6, HEIGHT, WIDTH, 3), np.uint8)
IMAGES //= np.arange(1, 7, dtype=np.uint8)[:, None, None, None]  # different activation ranges
INPUTS = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255


class BatchMeanYolo(YoloV8):
    """Correct for one image only: in a batch, every image would get the same boxes."""

    def forward(self, x):
        return super().forward(x).mean(0, keepdim=True)


def save_batch_mean(path):
    return save_onnx(BatchMeanYolo(), path)


def save_dynamically_quantized(path):
    save_onnx(YoloV8(), path, dynamic_axes={"images": {0: "batch"}})
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "precision"), [(save_batch_mean, "fp32"), (save_dynamically_quantized, "int8")]
)
def test_concurrent_images_get_their_single_image_scores(save, precision, tmp_path):
    source = save(tmp_path / "source.onnx")
    model = export_source(source, tmp_path / "model.onnx")
    card = read_model_file(model).card
    assert (card.batchable, card.precision, card.format) == (False, precision, 4)

    with Detector(model, device="cpu", max_batch=4) as detector, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda image: detector.detect(image, min_score=0.01), IMAGES))

    session = ort.InferenceSession(source)
    expected = [session.run(None, {"images": x[None].numpy()})[0][0, 4:].max() for x in INPUTS]
    assert [result.detections[0].score for result in results] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_unbatchable_graph_runs_on_cuda_without_capture(mock_cuda, tmp_path):
    model = export_source(save_batch_mean(tmp_path / "source.onnx"), tmp_path / "model.onnx")
    script = LOAD_AND_REPLAY.replace("rewrite=False", "rewrite=True")
    mock_cuda.run_python(tmp_path / "calls", "-c", script, model)
    assert read_calls(tmp_path / "calls", "plan")
    assert not read_calls(tmp_path / "calls", "capture")


class CalibrationImages(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"images": x[None].numpy()} for x in INPUTS)

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("quant_format", quantization.QuantFormat)
def test_statically_quantized_graph_keeps_its_scores(quant_format, tmp_path):
    source, quantized = save_onnx(YoloV8(), tmp_path / "m.onnx", opset=13), tmp_path / "q.onnx"
    quantization.quantize_static(source, quantized, CalibrationImages(), quant_format)

    network, card = load_network_and_card(quantized)

    expected = decode_rows(load_network_and_card(source)[0], INPUTS[:1])[:, 4]
    np.testing.assert_allclose(decode_rows(network, INPUTS[:1])[:, 4], expected, atol=0.04)
    assert card.precision == "int8"
    with pytest.raises(PeakboxError, match="quantized already"):
        load_network_and_card(quantized, precision="int8")


def test_quantized_file_gives_the_boxes_of_its_last_float_tensor():
    """The file's anchor grid is rounded to 2.49 pixels, so one duplicate box survives NMS."""
    case = get_test_data_path("cases/onnx-int8-scores-zero")
    pixels = np.full((640, 640, 3), 114, np.uint8)
    pixels[80:560] = Image.open(case / "scene.png").convert("RGB")
    x = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    model, name = onnx.load(case / "static_int8.onnx"), "output0_QuantizeLinear_Input"
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    )
    (table,) = ort.InferenceSession(model.SerializeToString()).run([name], {"images": x.numpy()})
    table = torch.tensor(table[0].T[table[0, 5] >= 0.3])
    boxes, scores = box_convert(table[:, :4], "cxcywh", "xyxy"), table[:, 5]

    rows = decode_rows(load_network_and_card(case / "static_int8.onnx")[0], x, top_k=1000)

    assert_same_rows(rows[rows[:, 4] >= 0.3], np.column_stack([boxes, scores, np.ones(len(boxes))]))
    assert len(nms(boxes, scores, 0.7)) == 5


class ScaledYolo(YoloV8):
    def forward(self, x):
        return super().forward(x) * 0.99


def test_output_scale_that_cannot_hold_scores_is_rejected(tmp_path):
    source = save_onnx(ScaledYolo(), tmp_path / "m.onnx", opset=13)
    quantization.quantize_static(source, source, CalibrationImages())
    with pytest.raises(PeakboxError, match="cannot hold scores"):
        load_network_and_card(source)


@pytest.mark.slow
def test_faster_rcnn_matches_torchvision(tmp_path):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16, 32),), ((1.0,),))
    network = FasterRCNN(
        backbone, 4, 128, 192, rpn_anchor_generator=anchors, box_detections_per_img=20
    ).eval()
    network.roi_heads.box_predictor.cls_score.weight.data *= 20
    source, labels = tmp_path / "source.onnx", tmp_path / "labels.txt"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, ([INPUTS[0]],), source, dynamo=False, opset_version=11)

    model = export_source(source, tmp_path / "model.onnx")

    for index in (0, 1):
        with torch.no_grad():
            (output,) = network([INPUTS[index]])
        expected = np.column_stack([output["boxes"], output["scores"], output["labels"]])
        result = detect_image(model, IMAGES[index], min_score=0.05)
        assert_same_rows(result_to_rows(result), expected, px=0.02, score=1e-4)
        assert result.note_codes == ["candidate_limit"]
    labels.write_text("a\nb\nc\n")
    assert load_network_and_card(source, labels=str(labels))[1].class_channels == (1, 2, 3)
