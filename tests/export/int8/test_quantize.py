"""int8 quantization: accuracy, integer kernels in both runtimes, and mixed precision."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from peakbox import Detector
from peakbox.card import InputSpec, Resize
from peakbox.datasets import read_dataset
from peakbox.engine.openvino_library import get_core
from peakbox.engine.session import create_session_options, open_session, stack_inputs
from peakbox.errors import ModelError
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from peakbox_export.export import export_model
from peakbox_export.graph.session import create_model_session
from peakbox_export.graph.trace import trace_pipeline
from peakbox_export.int8.quantize import Quantizer
from peakbox_export.int8.search import MAX_INT8_AP_DROP, quantize_model
from peakbox_export.int8.speed import format_speedup
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import AccuracyEvaluator
from peakbox_export.verify.image_set import ImageSet
from peakbox_models.heads import HeadOutput
from peakbox_models.pipeline import Pipeline
from tests.export.labeled_images import create_labeled_dataset
from tests.service.engine.configs import assert_all_configs_match_baseline
from tests.support.blobs import CARD, Blobs, assert_detections, draw_scene
from tests.support.server import run_peakbox
from tests.support.shared import get_test_data_path

TWO_SHAPES = InputSpec(width=64, height=64, resize=Resize(mode="fit"), smaller=((64, 32),))


class MixedLayerNetwork(Blobs):
    """Dense, depthwise, transposed and linear layers, with imbalanced channel magnitudes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 3, 1)
        self.block = nn.Sequential(
            *(nn.Conv2d(16, 32, 1), nn.LeakyReLU(0.1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)),
            *(nn.ReLU(), nn.Conv2d(32, 16, 3, padding=1)),
        )
        self.block[0].weight.data[::2] *= 20
        self.block[2].weight.data[::2] /= 20
        self.up = nn.ConvTranspose2d(16, 16, 4, 2, 1)
        self.after = nn.Conv2d(16, 16, 3, padding=1)
        self.mixer = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def compute_heads(self, x):
        x = self.first(x).relu()
        x = self.after(self.up((x + self.block(x)).relu()).relu())
        x = self.mixer(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return {"purity": HeadOutput(self.last(x))}


@pytest.fixture(scope="module")
def float_model():
    """Return the float32 graph, whose last output is the head."""
    return trace_pipeline(Pipeline(MixedLayerNetwork(), CARD.normalisation, 3), TWO_SHAPES)


@pytest.fixture(scope="module")
def quantizer(float_model):
    return Quantizer(float_model, samples.generate_samples(TWO_SHAPES))


@pytest.fixture(scope="module")
def int8_path(quantizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "model.onnx"
    ir.save(quantizer.quantize_layers(set(quantizer.macs_by_layer)), path)
    return path


def measure_relative_error(run, plain, image):
    """Return the head's mean absolute error relative to its spatial standard deviation."""
    expected = create_model_session(plain).run(None, stack_inputs([image]))[-1]
    return np.abs(run(stack_inputs([image])) - expected).mean() / expected.std((2, 3)).mean()


@pytest.mark.parametrize("image", [0, -1], ids=["full shape", "smaller shape"])
def test_preparation_is_exact_and_quantization_error_is_small(
    image, float_model, quantizer, int8_path
):
    image = samples.generate_samples(TWO_SHAPES)[image]
    prepared, quantized = (
        create_model_session(quantizer.quantize_layers(set())),
        create_model_session(ir.load(int8_path)),
    )
    assert (
        measure_relative_error(lambda inputs: prepared.run(None, inputs)[-1], float_model, image)
        < 1e-4
    )
    assert (
        1e-3
        < measure_relative_error(lambda inputs: quantized.run(None, inputs)[-1], float_model, image)
        < 0.1
    )


def test_onnx_runtime_runs_every_inner_layer_in_integers(int8_path, tmp_path):
    onnx.checker.check_model(int8_path, full_check=True)
    options = create_session_options(1, 1, TWO_SHAPES.list_variants()[0])
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    open_session(int8_path, options)
    op_counts = Counter(node.op_type for node in ir.load(tmp_path / "optimized.onnx").graph)
    assert (op_counts["QLinearConv"], op_counts["QLinearAdd"]) == (5, 1)
    assert (
        op_counts["MatMulIntegerToFloat"] + op_counts["DynamicQuantizeMatMul"] + op_counts["QGemm"]
        == 2
    )
    assert op_counts["QuantizeLinear"] == 3  # into the convolutions, and into each linear layer


def test_openvino_runs_every_inner_layer_in_integers(float_model, int8_path):
    model = get_core().read_model(int8_path)
    model.reshape({"images": [1, 64, 64, 3], "regions": [1, 4]})
    compiled = get_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    layers = [operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops()]
    precisions = Counter(
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")
    )
    assert (precisions["u8"] + precisions["i8"], precisions["f32"]) == (7, 2)
    image = samples.generate_samples(TWO_SHAPES)[0]
    assert (
        measure_relative_error(lambda inputs: compiled(inputs).to_tuple()[-1], float_model, image)
        < 0.1
    )


def test_two_products_cannot_overflow_16_bits_without_vnni(int8_path):
    max_weights = [
        np.abs(source.inputs[0].const_value.numpy().astype(int)).max()
        for node in ir.load(int8_path).graph
        if node.op_type in ("Conv", "MatMul") and node.attributes.get_int("group", 1) == 1
        if (source := node.inputs[1].producer())
    ]
    assert max_weights == [np.iinfo(np.int16).max // (2 * 255)] * 6


def test_format_speedup_reports_no_speedup():
    assert "int8 is no faster: 9.8 ms per image, against 10.0" in format_speedup(0.010, 0.0098)
    assert "int8 is 2.5 times as fast" in format_speedup(0.100, 0.040)


class QuantizationSensitiveNetwork(Blobs):
    """An identity network. One activation has an offset of 1,000, too large for int8."""

    def __init__(self):
        super().__init__()
        convs = [nn.Conv2d(3, 3, 1) for _ in range(7)]
        for conv, bias in zip(convs, (0, 0, 0, 1000, -1000, 0, 0), strict=True):
            nn.init.dirac_(conv.weight)
            nn.init.constant_(conv.bias, bias)
        self.layers = nn.Sequential(*(step for conv in convs for step in (conv, nn.ReLU())))

    def compute_heads(self, x):
        return super().compute_heads(self.layers(x))


@pytest.mark.slow
def test_sensitive_layers_stay_float_and_model_is_cpu_only(tmp_path, mock_cuda):
    images, model, messages = (
        create_labeled_dataset(tmp_path / "images", 7),
        tmp_path / "model.onnx",
        [],
    )
    card = CARD.model_copy(update={"precision": "int8"})

    card = export_model(QuantizationSensitiveNetwork(), card, model, images, messages.append)

    assert (card.check.precision_cost, card.check.int8_share, card.bf16_cost) == (0, 0.6, None)
    assert messages[-1].startswith("On this CPU int8 is ")
    with Detector(model, device="cpu") as detector:
        assert_detections(
            detector.detect(draw_scene(green=(30, 40, 90, 80))), green=(30, 40, 90, 80)
        )
    assert_all_configs_match_baseline(model)
    on_gpu = {
        "command": (*mock_cuda.python, "-m", "peakbox"),
        "env": mock_cuda.build_env("/dev/null"),
    }
    assert "for CPUs" in run_peakbox("serve", model, "--port", 0, **on_gpu).stderr


def test_network_without_inner_layers_is_rejected(blobs_model, tmp_path):
    model, images = (
        ir.load(blobs_model),
        ImageSet.from_source(create_labeled_dataset(tmp_path, 1), CARD.labels),
    )
    with pytest.raises(ModelError, match="no layers between"):
        quantize_model(
            model, AccuracyEvaluator.from_session(create_model_session(model), CARD, images), print
        )


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["cells-centernet", "cells-cornernet"])
def test_unlabeled_search_generalizes_to_labeled_images(name):
    card, model = read_model_file(SHIPPED_MODELS[name]).card, ir.load(SHIPPED_MODELS[name])
    train, val = (
        read_dataset(get_test_data_path("data/bccd"), split=split) for split in ("train", "val")
    )
    unlabeled, labeled = (
        AccuracyEvaluator.from_session(
            create_model_session(model), card, ImageSet.from_source(images, card.labels)
        )
        for images in (samples.list_image_files(train), val)
    )
    result = quantize_model(model, unlabeled, print)
    assert result.int8_fraction > 0.5
    # The margin allows for sampling noise.
    assert (
        labeled.compute_ap_drop(labeled.run_session(create_model_session(result.model)))
        < MAX_INT8_AP_DROP + 0.3
    )
