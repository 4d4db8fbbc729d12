"""Helpers shared by the ONNX import tests."""

import numpy as np
import onnx
import onnx.inliner
import torch

from peakbox import Detector
from peakbox.engine.openvino_library import get_core
from peakbox.engine.session import create_session_options, open_session, run_batch, stack_inputs
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_image
from peakbox_export.export import export_model
from peakbox_export.load import load_source
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.network import DecodeContext
from tests.support.boxes import candidates_to_rows


def load_with_options(source, arch=None, **options):
    return load_source(str(source), arch, None, ExportOptions(**options))


def load_network_and_card(source, arch=None, **options):
    loaded = load_with_options(source, arch, **options)
    return loaded.network, build_draft_card(loaded, ExportOptions(**options))


def export_source(source, output, arch=None, **options):
    export_model(*load_network_and_card(source, arch, **options), output, options.get("images"))
    return output


def detect_image(model, image, **options):
    with Detector(model, device="cpu", rewrite=False, bf16=False) as detector:
        return detector.detect(image, **options)


@torch.no_grad()
def decode_rows(network, x, top_k=20):
    """Return the candidate rows for the first normalized image in `x`, without exporting."""
    height, width = x.shape[2:]
    context = DecodeContext(width, height, torch.tensor([[0, 0, width, height]]), top_k)
    return candidates_to_rows(network.decode(network.compute_heads(x), context))


def assert_openvino_runs(model, card):
    """Assert that OpenVINO compiles each input shape and matches ONNX Runtime's top score."""
    session = open_session(model, create_session_options(1))
    # OpenVINO does not support local functions, such as corner pooling.
    inlined = onnx.inliner.inline_local_functions(onnx.load(model)).SerializeToString()
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    for spec in card.input.list_variants():
        preprocessed = preprocess_image(DecodedImage.from_pixels(pixels), spec)
        graph = get_core().read_model(inlined)
        graph.reshape({name: array.shape for name, array in stack_inputs([preprocessed]).items()})
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        outputs = get_core().compile_model(graph, "CPU", settings)(stack_inputs([preprocessed]))
        (expected,) = run_batch(session, [preprocessed])
        np.testing.assert_allclose(outputs["scores"][0, 0], expected.scores[0], atol=1e-3)
