"""Flip augmentation and decoding rules without reference arrays, against naive versions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from peakbox.card import Normalization
from peakbox_models.families import cornernet, extremenet, yolov3
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.heads import HeadOutput
from peakbox_models.network import DecodeContext
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from tests.support.boxes import assert_same_rows, candidates_to_rows
from tests.support.exported import RESNET_18


def build_small_cornernet(get_channels):
    def build_backbone():
        return nn.Conv2d(3, 256, 4, 4)

    return cornernet.MmdetCornerNet(build_backbone, get_channels, kernel_size=1, corner_count=20)


@pytest.mark.parametrize(
    ("build", "inset"),
    [
        (ARCHITECTURES["fcos_r50"].build, 1),
        (ARCHITECTURES["mmdet_fcos_r50"].build, 0),
        (ARCHITECTURES["mmdet_centernet_r18"].build, 0),
        (build_small_cornernet, 0),
    ],
    ids=["fcos", "mmdet_fcos", "mmdet_centernet", "mmdet_cornernet"],
)
@torch.no_grad()
def test_flip_adds_boxes_of_image_flipped_before_padding(build, inset):
    torch.manual_seed(0)
    network = build((RESNET_18 | {"tl.heat.out.weight": 1}).get)
    left, right = 5, 80
    images, flipped = torch.zeros(2, 1, 64, 96, 3, dtype=torch.uint8)
    images[:, :, left:right] = torch.randint(256, (64, right - left, 3))
    flipped[:, :, left:right] = images[:, :, left:right].flip(2)

    def detect_rows(images, flip):
        pipeline = Pipeline(network, Normalization(std=(0.01, 0.01, 0.01)), 20, flip)
        return candidates_to_rows(pipeline(images, torch.tensor([[left, 0, right, 64]]))[0])

    unflipped = detect_rows(flipped, False)
    unflipped[:, [0, 2]] = left + right - inset - unflipped[:, [2, 0]]
    assert_same_rows(detect_rows(images, True), np.vstack([detect_rows(images, False), unflipped]))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_edge_aggregation_adds_monotonic_runs_on_both_sides(column):
    def sum_run(cell, step):
        neighbor = cell + step
        is_descending = 0 <= neighbor < len(column) and column[neighbor] <= column[cell]
        return column[neighbor] + sum_run(neighbor, step) if is_descending else 0

    expected = [value + 0.1 * (sum_run(i, -1) + sum_run(i, 1)) for i, value in enumerate(column)]
    actual = extremenet.aggregate_edges(torch.tensor(column).float().view(1, 1, -1, 1))
    np.testing.assert_allclose(actual.flatten(), expected, atol=1e-5)


def test_mmdet_yolo_applies_both_thresholds_and_ranks_by_product():
    # Objectness and class probability of four cells in a row.
    probabilities = torch.tensor([[0.1, 0.9], [0.9, 0.8], [0.004, 0.99], [0.9, 0.04]])
    raw = torch.cat([torch.zeros(4, 4), probabilities.logit()], 1).T.reshape(1, 6, 1, 4)

    def decode_top_k(k):
        head = AnchorHead([(10, 20)], 1, False, 1, False)
        return candidates_to_rows(
            yolov3.decode_heads([raw], [head], DecodeContext(128, 32, None, k))
        )

    first, second = [11, 6, 21, 26, 0.09, 0], [43, 6, 53, 26, 0.72, 0]
    np.testing.assert_allclose(decode_top_k(4), [second, first], atol=1e-5)
    np.testing.assert_allclose(decode_top_k(1), [second], atol=1e-5)


def test_mmdet_ssd_has_background_last_and_unclamped_priors():
    with torch.device("meta"):
        decoder = ARCHITECTURES["mmdet_ssd300"].build({}.get).decoder
    maps = {}
    for level, (side, priors) in enumerate([(38, 4), (19, 6), (10, 6), (5, 6), (3, 4), (1, 4)]):
        maps[f"loc{level}"] = HeadOutput(torch.zeros(1, priors * 4, side, side))
        logits = torch.tensor([0.0, 0, 9] * priors).view(1, -1, 1, 1)
        maps[f"conf{level}"] = HeadOutput(logits.repeat(1, 1, side, side))
    maps["conf5"].source[0, 7] = 9  # class 1 of the last cell's wide prior: 369 by 185 pixels
    maps["loc5"].source[0, 10] = -5 * np.log(2)  # at half its width

    rows = candidates_to_rows(
        decoder(maps, DecodeContext(300, 300, torch.tensor([[0, 0, 300, 300]]), 1))
    )

    half_size = 261 / 2**0.5 / 2
    np.testing.assert_allclose(
        rows, [[150 - half_size] * 2 + [150 + half_size] * 2 + [0.5, 1]], atol=1e-3
    )
