"""torchvision's detectors, against torchvision itself."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import detection
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from benchmarks.weights import create_random_checkpoint
from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
from peakbox.card import InputSpec
from peakbox.engine.session import stack_inputs
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import compute_transform, preprocess_image, select_input_shape
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from tests.support.boxes import assert_same_rows

SHORT_SIDE, LONG_SIDE = 150, 300  # needs padding; not a multiple of the P6 and P7 strides
SIZE_OPTIONS = {"min_size": SHORT_SIDE, "max_size": LONG_SIDE}

# Builder, classification layer, its channel count for five IDs, and image (height, width).
CASES = {
    "tv_fcos_r50": (
        partial(detection.fcos_resnet50_fpn, **SIZE_OPTIONS), "cls", 5, (SHORT_SIDE, 270)
    ),
    "tv_retinanet_r50": (
        partial(detection.retinanet_resnet50_fpn, **SIZE_OPTIONS), "cls", 45, (270, SHORT_SIDE)
    ),
    "tv_retinanet_r50_v2": (
        partial(detection.retinanet_resnet50_fpn_v2, **SIZE_OPTIONS), "cls", 45, (SHORT_SIDE, 270)
    ),
    "tv_ssd300": (detection.ssd300_vgg16, "conf.0", 20, (300, 300)),
    "tv_ssdlite320": (detection.ssdlite320_mobilenet_v3_large, "conf.0.1", 30, (320, 320)),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_fine_tuned_model_matches_torchvision_boxes(name, tmp_path):
    builder, layer_name, channel_count, size = CASES[name]
    model = builder(weights_backbone=None, num_classes=5, detections_per_img=100).eval()
    model.load_state_dict(
        torch.load(
            create_random_checkpoint(name, tmp_path, {f"{layer_name}.weight": channel_count})
        )
    )
    torch.save({"model": model.state_dict()}, tmp_path / "saved.pth")
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)

    loaded = load_checkpoint(tmp_path / "saved.pth")

    defaults = loaded.defaults
    spec = InputSpec(width=LONG_SIDE, height=SHORT_SIDE, resize=defaults.input.resize)
    preprocessed = preprocess_image(
        DecodedImage.from_pixels(pixels), spec if spec.is_dynamic else defaults.input
    )
    card = build_draft_card(loaded, ExportOptions())
    pipeline = Pipeline(loaded.network, card.normalisation, card.top_k, False, card.class_channels)
    candidates, _ = pipeline(*map(torch.tensor, stack_inputs([preprocessed]).values()))
    config = PostprocessConfig(card.labels, defaults.nms, model.score_thresh, 100, [])
    detections = select_detections(
        Candidates(*(tensor[0].numpy() for tensor in candidates)), preprocessed.transform, config
    )

    (torchvision_output,) = model([torch.tensor(pixels).permute(2, 0, 1) / 255])
    expected = np.column_stack(
        [torchvision_output["boxes"], torchvision_output["scores"], torchvision_output["labels"]]
    )
    expected = expected[(expected[:, 2:4] > expected[:, :2]).all(1)]
    actual = [
        (*detection.box, detection.score, detection.class_id)
        for detection in detections[: len(expected)]
    ]
    assert loaded.architecture == name
    assert card.labels == tuple("01234")
    assert_same_rows(np.array(actual), expected, px=0.02, score=1e-4)


@given(st.integers(40, 3000), st.integers(40, 3000))
def test_resize_and_padding_match_torchvision(width, height):
    transform = GeneralizedRCNNTransform(800, 1333, [0], [1]).eval()
    batch, _ = transform([torch.empty(1, height, width, device="meta")])
    spec = ARCHITECTURES["tv_fcos_r50"].defaults.input
    assert compute_transform((width, height), spec).resolution == batch.image_sizes[0][::-1]
    assert select_input_shape((width, height), spec) == batch.tensors.shape[:1:-1]


def save_and_load(tensors, directory):
    torch.save(tensors, directory / "saved.pth")
    return load_checkpoint(directory / "saved.pth")


def test_keys_from_before_torchvision_0_13_load(tmp_path):
    """Cover the key format of the published COCO checkpoints."""
    model = detection.retinanet_resnet50_fpn(weights_backbone=None, num_classes=2)

    def to_legacy_key(name):
        name = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", name)
        return re.sub(r"_head\.conv\.(\d)\.0\.", lambda m: f"_head.conv.{2 * int(m[1])}.", name)

    tensors = {to_legacy_key(name): tensor for name, tensor in model.state_dict().items()}
    network = save_and_load(tensors, tmp_path).network

    model.load_state_dict(tensors)  # confirms that these are torchvision's legacy keys
    assert network.box_tower[2].conv.weight.equal(model.head.regression_head.conv[2][0].weight)


def test_ssdlite_loads_without_reduced_tail(tmp_path, monkeypatch):
    full = partial(detection.ssdlite.mobilenet_v3_large, weights=None, reduced_tail=False)
    monkeypatch.setattr(detection.ssdlite, "mobilenet_v3_large", lambda **_: full())
    tensors = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None).state_dict()
    assert save_and_load(tensors, tmp_path).network.loc[1][1].in_channels == 960
