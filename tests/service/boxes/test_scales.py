"""Multi-scale testing, against the arithmetic of CenterNet's and CornerNet's test code."""

import cv2
import numpy as np
import pytest
import torch

from benchmarks.weights import create_random_checkpoint
from peakbox import Detector
from peakbox.boxes.postprocess import Candidates, PostprocessConfig
from peakbox.boxes.scales import select_multiscale_detections
from peakbox.card import InputSpec, Resize
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import compute_min_decode_size, preprocess_scales
from peakbox_export.export import export_model
from peakbox_export.load import load_source
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from tests.support.boxes import assert_same_rows, result_to_rows

SCALES = (0.5, 0.75, 1, 1.25, 1.5)
PIXELS = np.random.default_rng(0).integers(0, 256, (101, 171, 3), np.uint8)


def build_native_input(step, slack, scale_factors=SCALES):
    resize = Resize(mode="native", step=step, slack=slack)
    return InputSpec(width=1920, height=1280, resize=resize, scales=scale_factors)


@pytest.mark.parametrize(
    ("spec", "padded"),
    [
        (build_native_input(32, 0), lambda side: (side | 31) + 1),
        (build_native_input(128, 1), lambda side: side | 127),
    ],
    ids=["CenterNet", "CornerNet"],
)
def test_multiscale_preprocessing_matches_reference(spec, padded):
    for scale, preprocessed in zip(
        SCALES, preprocess_scales(DecodedImage.from_pixels(PIXELS), spec), strict=True
    ):
        width, height = int(171 * scale), int(101 * scale)
        expected = np.zeros((padded(height), padded(width), 3), np.uint8)
        top, left = padded(height) // 2 - height // 2, padded(width) // 2 - width // 2
        expected[top : top + height, left : left + width] = cv2.resize(PIXELS, (width, height))
        np.testing.assert_array_equal(preprocessed.pixels, expected)


def test_min_decode_size_covers_largest_scale():
    assert compute_min_decode_size((19200, 12800), build_native_input(32, 0)) == (2880, 1920)


def merge_scales(name, *rows_at_scales):
    """Merge one row per scale, given in image coordinates."""
    inputs = preprocess_scales(
        DecodedImage.from_pixels(PIXELS[:100, :160]), build_native_input(32, 0, (0.5, 1, 1.5))
    )
    outputs = []
    for (*box, score, class_id), preprocessed in zip(rows_at_scales, inputs, strict=True):
        transform = preprocessed.transform
        box = np.array([box]) * transform.width / 160 + (transform.left, transform.top) * 2
        outputs.append(Candidates(box, np.array([score]), np.array([class_id])))
    config = PostprocessConfig("ab", ARCHITECTURES[name].defaults.multi_scale_nms, 0.3, 100, [])
    return np.array(
        [
            (*d.box, d.score, d.class_id)
            for d in select_multiscale_detections(outputs, inputs, config)
        ]
    )


BEST, NEAR, OTHER = (10, 10, 109, 89, 0.9, 0), (14, 10, 109, 89, 0.2, 0), (12, 12, 99, 79, 0.5, 1)


@pytest.mark.parametrize("name", ["centernet_res_18", "extremenet"])
def test_centernet_and_extremenet_keep_highest_scoring_box(name):
    assert_same_rows(merge_scales(name, NEAR, BEST, OTHER), np.array([BEST, OTHER]))


def test_extremenet_multiscale_skips_ghost_removal():
    rows = (0, 0, 150, 90, 0.5, 0), (10, 10, 20, 20, 0.9, 0), (40, 10, 50, 20, 0.9, 0)
    assert_same_rows(merge_scales("extremenet", *rows), np.array(rows), score=1e-3)


def test_cornernet_multiscale_applies_box_voting():
    """Match `soft_nms_merge`, which weights every box by score * (1 - weight) ** 10."""
    weight = 0.2 * (1 - np.exp(-(0.96**2) / 0.5)) ** 10  # the IoU is 96 / 100, with +1 widths
    left = (10 * 0.9 + 14 * weight) / (0.9 + weight)
    assert left > 10.1
    assert_same_rows(
        merge_scales("cornernet", NEAR, BEST, OTHER), np.array([(left, *BEST[1:]), OTHER])
    )


@pytest.mark.slow
@torch.no_grad()
def test_multiscale_model_runs_every_scale(tmp_path):
    checkpoint = create_random_checkpoint("centernet_res_18", tmp_path, {"hm.out.weight": 2})
    options = ExportOptions(multi_scale=True, top_k=20)
    loaded = load_source(str(checkpoint), None, None, options)
    card = export_model(loaded.network, build_draft_card(loaded, options), tmp_path / "m.onnx")

    with Detector(tmp_path / "m.onnx", device="cpu") as detector:
        actual = result_to_rows(detector.detect(PIXELS, min_score=0.01))

    pipeline = Pipeline(loaded.network, card.normalisation, card.top_k)
    inputs = preprocess_scales(DecodedImage.from_pixels(PIXELS), card.input)
    config = PostprocessConfig("ab", card.nms, 0.01, 1000, [])
    expected = select_multiscale_detections(
        [pipeline.run(preprocessed) for preprocessed in inputs], inputs, config
    )
    assert len(actual) > 20  # more than one scale gives
    rows = np.array([(*d.box, d.score, d.class_id) for d in expected])
    assert_same_rows(actual, rows, px=0.05, score=1e-3)
