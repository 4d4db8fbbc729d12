"""Targets and losses, against outputs of the reference implementations where available."""

import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from peakbox_models.decoding.priors import PYRAMID_STRIDES, Grid
from peakbox_models.families import centernet, ssd
from peakbox_models.families.cornernet import loss as cornernet
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.families.darknet.loss import assign_anchors, compute_yolo_loss
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.kmeans import fit_anchors, fit_level_anchors
from peakbox_models.losses.multibox import compute_multibox_loss, match_priors
from peakbox_models.losses.point_loss import PointLoss, compute_centerness
from peakbox_models.network import DecodeContext
from peakbox_models.trainable import GroundTruthBatch
from tests.support.shared import load_reference


def load_reference_case(family, scale=1):
    case = {name: torch.tensor(array) for name, array in load_reference(f"{family}.train").items()}
    rows = [case[f"boxes{i}"].float() * torch.tensor([scale] * 4 + [1]) for i in (0, 1)]
    maps = {
        name[5:]: HeadOutput(values) for name, values in case.items() if name.startswith("pred.")
    }
    height, width = case["input_hw"].tolist() if "input_hw" in case else (scale, scale)
    return (
        case,
        GroundTruthBatch.from_rows(rows),
        maps,
        DecodeContext.from_batch(torch.empty(2, 3, height, width)),
    )


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_present_objects_close(actual, expected, targets, mask):
    assert_close(actual[targets.is_valid], expected[mask.bool()])


def flatten_cell_indices(cells, like):
    return cells[..., 1] * like.shape[3] + cells[..., 0]


def test_centernet_targets_and_losses_match_reference():
    case, targets, maps, _ = load_reference_case("centernet")
    heatmap, cells, offsets, sizes = centernet.build_targets(case["pred.hm"], targets)

    assert_close(centernet.compute_gaussian_radius(case["radius_hw"]), case["radius"])
    assert_close(heatmap, case["target.hm"])
    for name, values in {
        "ind": flatten_cell_indices(cells, heatmap),
        "reg": offsets,
        "wh": sizes,
    }.items():
        assert_present_objects_close(
            values, case[f"target.{name}"], targets, case["target.reg_mask"]
        )
    losses = centernet.compute_losses(maps, targets)
    assert_close(list(losses.values()), [case["loss.hm"], case["loss.wh"] / 10, case["loss.off"]])
    assert_close(sum(losses.values()), case["loss.total"])


def test_cornernet_targets_and_losses_match_reference():
    case, targets, maps, context = load_reference_case("cornernet")

    assert_close(cornernet.compute_gaussian_radius(case["radius_hw"]), case["radius"])
    for name, (heatmap, cells, offsets) in cornernet.build_targets(
        case["pred.tl_heat"], context, targets
    ).items():
        assert_close(heatmap, case[f"target.{name}_heat"])
        assert_present_objects_close(
            flatten_cell_indices(cells, heatmap),
            case[f"target.{name}_ind"],
            targets,
            case["target.mask"],
        )
        assert_present_objects_close(
            offsets, case[f"target.{name}_off"], targets, case["target.mask"]
        )
    losses = cornernet.compute_losses(maps, context, targets)
    expected = [
        case["loss.focal"],
        case["loss.pull"] / 10,
        case["loss.push"] / 10,
        case["loss.off"],
    ]
    assert_close(list(losses.values()), expected)
    assert_close(sum(losses.values()), case["loss.total"])


@pytest.mark.parametrize("variant", ["plain", "imprv"])
def test_fcos_targets_and_losses_match_reference(variant):
    case, targets, maps, context = load_reference_case("fcos")
    loss = PointLoss(Grid(PYRAMID_STRIDES), improved=variant == "imprv")

    def concatenate_levels(name):
        levels = [case[f"{variant}.{name}{level}"].flatten(-2) for level in range(3, 8)]
        return torch.cat(levels, -1)

    classes, distances, strides = loss.build_targets(maps, context, targets)
    positive, unit = classes >= 0, strides[:, None] if loss.improved else 1
    assert classes.tolist() == concatenate_levels("label").tolist()
    assert_close((distances / unit)[positive], concatenate_levels("box").mT[positive])
    assert_close(compute_centerness(distances[positive]), concatenate_levels("ctr")[positive])
    expected = [case[f"{variant}.loss.{name}"] for name in ("cls", "box", "ctr")]
    assert_close(list(loss(maps, context, targets).values()), expected)


def test_ssd_targets_and_losses_match_reference():
    case, targets, _, context = load_reference_case("ssd", scale=300)
    priors = ssd.DECODER.priors.compute_boxes(
        [torch.empty(1, 1, n, n) for n in (38, 19, 10, 5, 3, 1)], context
    )

    labels, box_targets = match_priors(priors, targets)
    assert labels.tolist() == case["target.label"].tolist()
    assert_close(box_targets / torch.tensor([0.1, 0.1, 0.2, 0.2]), case["target.loc"])
    losses = compute_multibox_loss(case["pred.loc"], case["pred.conf"], priors, targets)
    assert_close([losses["class"], losses["box"]], [case["loss.conf"], case["loss.loc"]])


def build_yolo_heads():
    """Build heads for a 64x32 input: two anchors on an 8x4 grid, and one on 4x2."""
    heads = [AnchorHead.from_anchors([(8, 8), (10, 8)], 2), AnchorHead.from_anchors([(40, 20)], 2)]
    return list(zip(heads, [torch.zeros(1, 14, 4, 8), torch.zeros(1, 7, 2, 4)], strict=True))


def test_yolo_assigns_similar_anchors_in_center_cell():
    small, large, thin = [16, 8, 24, 16, 0], [20, 10, 60, 30, 1], [0, 0, 1, 30, 0]
    assignments = assign_anchors(
        build_yolo_heads(),
        64,
        32,
        GroundTruthBatch.from_rows([torch.tensor([small, large, thin]) * 1.0]),
    )
    assigned = {
        index: int(box_index) for index, box_index in enumerate(assignments[0]) if box_index >= 0
    }
    assert assigned == {8 + 2: 0, 32 + 8 + 2: 0, 64 + 4 + 2: 1, 8: 2}


def test_yolo_losses_match_hand_computed_values():
    # Zero logits decode to each anchor centered in its cell, with all probabilities 0.5.
    targets = GroundTruthBatch.from_rows([torch.tensor([[20.0, 14, 60, 30, 1]])])
    losses = compute_yolo_loss(build_yolo_heads(), 64, 32, targets)
    anchors, log2, iou = 2 * 32 + 8, math.log(2), 16 / 20
    assert_close(list(losses.values()), [anchors * log2, 2 * log2, 2 * (1 - iou)])


@pytest.mark.parametrize(
    ("region", "scale", "new_coords"), [(True, 1, False), (False, 1, False), (False, 2, True)]
)
def test_yolo_decoder_is_consistent_with_loss(region, scale, new_coords):
    head = AnchorHead([(2, 2) if region else (16, 16)], 3, region, scale, new_coords)
    box, raw = [11.0, 5, 35, 24], torch.zeros(1, 8, 4, 8, requires_grad=True)
    optimizer = torch.optim.Adam([raw], 0.04)
    for _ in range(200):
        output = raw.sigmoid() if new_coords else raw
        losses = compute_yolo_loss(
            [(head, output)], 64, 32, GroundTruthBatch.from_rows([torch.tensor([[*box, 2]])])
        )
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    boxes, scores = head.decode(output.detach(), 64, 32)
    ((_, class_id, row),) = (scores > 0.5).nonzero().tolist()
    assert class_id == 2
    assert box_iou(boxes[0, row, None], torch.tensor([box])) > 0.9


def test_k_means_recovers_anchor_clusters():
    centers = torch.tensor([[10.0, 12], [20, 60], [70, 22], [150, 140]])
    noise = 1 + 0.05 * torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    sizes = centers.repeat(100, 1) * noise

    np.testing.assert_allclose(fit_anchors(sizes, 4), centers, rtol=0.02)
    coarse, fine = fit_level_anchors(sizes, [[(9, 9)], [(1, 1)] * 3])
    np.testing.assert_allclose([*fine, *coarse], centers, rtol=0.02)
    assert fit_anchors(torch.tensor([[5.0, 7]]), 3) == [(5, 7)] * 3
