"""Each decoder finds all objects of a crowded scene with its default `top_k`.

Beyond its limit, the service can detect truncation from the candidates.
"""

import numpy as np
import pytest
import torch

from peakbox.boxes.postprocess import Candidates, is_truncated
from peakbox.card import DEFAULT_MIN_SCORE
from peakbox_models.families import centernet, cornernet, extremenet, fcos, ssd
from peakbox_models.families.cornernet.pairing import score_matched_pairs
from peakbox_models.heads import HeadOutput
from peakbox_models.network import DecodeContext
from peakbox_models.registry import ARCHITECTURES
from tests.support.boxes import candidates_to_rows

OBJECT_COUNT = 600


def create_context(name, side, top_k=None, flip=False):
    regions = torch.tensor([[0, 0, side, side]])
    return DecodeContext(side, side, regions, top_k or ARCHITECTURES[name].defaults.top_k, flip)


def get_confident_rows(candidates):
    rows = candidates_to_rows(candidates)
    return rows[rows[:, 4] > 0.6]


def test_centernet_finds_all_objects():
    flat = torch.ones(1, 2, 128, 128)
    maps = {
        "hm": create_heatmap(OBJECT_COUNT, 0, 0),
        "wh": HeadOutput(flat),
        "reg": HeadOutput(flat),
    }
    assert (
        len(
            get_confident_rows(
                centernet.decode_heads(maps, create_context("centernet_res_18", 512))
            )
        )
        == OBJECT_COUNT
    )


def reports_truncation(candidates, min_score=0.3, network=cornernet.CornerNet):
    return is_truncated(
        Candidates(*(tensor[0].numpy() for tensor in candidates)),
        network.candidate_limit,
        min_score,
    )


def create_heatmap(object_count, x, y, *, class_count=1, score=0.9, side=128):
    """Return a heatmap with a peak at (x, y) of each object's 5x5 block, in random rank order."""
    heatmap = torch.full((1, class_count, side, side), -9.0)
    scores = score + np.random.default_rng([x, y]).uniform(0, 0.05, object_count)
    for number, logit in enumerate(torch.tensor(scores).logit()):
        row, column = divmod(number, side // 5)
        heatmap[0, number % class_count, 5 * row + y, 5 * column + x] = logit
    return HeadOutput(heatmap)


def create_corner_heads(object_count, score=0.9):
    blocks = torch.arange(128) // 5
    tags = (blocks[:, None] * 30 + blocks).float()[None, None]  # one for each object
    maps = {
        "tl_heat": create_heatmap(object_count, 0, 0, score=score),
        "br_heat": create_heatmap(object_count, 3, 3),
    }
    for corner in ("tl", "br"):
        maps |= {
            f"{corner}_tag": HeadOutput(tags),
            f"{corner}_off": HeadOutput(torch.zeros(1, 2, 128, 128)),
        }
    return maps


@pytest.mark.parametrize(
    ("object_count", "corner_count", "top_k"),
    [(5, 100, None), (333, 100, None), (333, 20, None), (500, 100, 1500)],
)
def test_cornernet_finds_all_objects_within_limit(object_count, corner_count, top_k):
    candidates = cornernet.decode_heads(
        create_corner_heads(object_count), create_context("cornernet", 512, top_k), corner_count
    )
    rows = get_confident_rows(candidates)
    np.testing.assert_allclose(rows[:, 2:4] - rows[:, :2], np.full((object_count, 2), 12))
    assert not reports_truncation(candidates)


@pytest.mark.parametrize(("object_count", "top_k"), [(334, None), (625, None), (501, 5000), (3, 1)])
def test_cornernet_reports_truncation_beyond_limit(object_count, top_k):
    candidates = cornernet.decode_heads(
        create_corner_heads(object_count), create_context("cornernet", 512, top_k), 100
    )
    assert 0 < len(get_confident_rows(candidates)) < object_count
    assert reports_truncation(candidates)
    assert not reports_truncation(candidates, min_score=0.96)


def test_cornernet_reports_dropped_corners_only_above_min_score():
    candidates = cornernet.decode_heads(
        create_corner_heads(21, score=0.2), create_context("cornernet", 512), 20
    )
    assert reports_truncation(candidates, min_score=0.15)
    assert not reports_truncation(candidates, min_score=0.3)


@pytest.mark.parametrize(
    ("object_counts", "expected_truncated"), [((5, 5), False), ((400, 5), True), ((5, 400), True)]
)
def test_truncation_is_reported_for_either_flip_pass(object_counts, expected_truncated):
    original, flipped = map(create_corner_heads, object_counts)
    maps = {
        name: HeadOutput(torch.cat([original[name].source, flipped[name].source]))
        for name in original
    }
    assert (
        reports_truncation(
            cornernet.decode_heads(maps, create_context("cornernet", 512, flip=True), 100)
        )
        == expected_truncated
    )


@pytest.mark.parametrize("tag_error", [0, 0.7])
def test_small_cornernet_separates_objects_with_equal_tags(tag_error):
    maps = create_corner_heads(300)
    for name, tag in (("tl_tag", 0), ("br_tag", tag_error)):
        maps[name] = HeadOutput(torch.full((1, 1, 128, 128), float(tag)))
    candidates = cornernet.decode_heads(
        maps, create_context("cornernet_small", 512), 100, score_matched_pairs
    )
    rows = candidates_to_rows(candidates)
    rows = rows[rows[:, 4] >= DEFAULT_MIN_SCORE]
    np.testing.assert_allclose(rows[:, 2:4] - rows[:, :2], np.full((300, 2), 12))
    assert not reports_truncation(candidates)


def decode_extremenet_scene(object_count, class_count):
    """Return the candidates, and how many ground truth boxes are among them."""
    cells = {"t": (2, 0), "l": (0, 2), "b": (2, 4), "r": (4, 2), "ct": (2, 2)}
    maps = {
        f"{n}_heat": create_heatmap(object_count, *cells[n], class_count=class_count, side=65)
        for n in cells
    }
    maps |= {f"{side}_off": HeadOutput(torch.zeros(1, 2, 65, 65)) for side in "tlbr"}
    candidates = extremenet.decode_heads(maps, create_context("extremenet", 65))
    rows = get_confident_rows(candidates)
    return candidates, int((rows[:, 2:4] - rows[:, :2] == 4).all(1).sum())


@pytest.mark.parametrize(("object_count", "class_count"), [(5, 1), (60, 12), (125, 24)])
def test_extremenet_finds_all_objects_within_limit(object_count, class_count):
    candidates, count = decode_extremenet_scene(object_count, class_count)
    assert count == object_count
    assert not reports_truncation(candidates, network=extremenet.ExtremeNet)


@pytest.mark.parametrize(("object_count", "class_count"), [(126, 24), (169, 24), (70, 1)])
def test_extremenet_reports_truncation_at_point_or_pair_limit(object_count, class_count):
    candidates, count = decode_extremenet_scene(object_count, class_count)
    assert count < object_count
    assert reports_truncation(candidates, network=extremenet.ExtremeNet)


def test_pyramid_has_no_per_level_limit():
    maps = {}
    for number, side in enumerate((48, 24, 12, 6, 3), 3):
        maps[f"cls{number}"] = HeadOutput(
            torch.full((1, 1, side, side), 3.0 if number == 3 else -9.0)
        )
        maps[f"box{number}"] = HeadOutput(torch.ones(1, 4, side, side))
    assert len(get_confident_rows(fcos.DECODER(maps, create_context("fcos_r50", 384)))) == 48 * 48


def test_ssd_has_no_per_class_limit():
    maps = {}
    for level, (side, priors) in enumerate([(38, 4), (19, 6), (10, 6), (5, 6), (3, 4), (1, 4)]):
        logits = torch.tensor([9.0, 0] * priors).view(1, -1, 1, 1).repeat(1, 1, side, side)
        maps[f"conf{level}"] = HeadOutput(logits)
        maps[f"loc{level}"] = HeadOutput(torch.zeros(1, priors * 4, side, side))
    maps["conf0"].source[0, 1] = 18  # the first prior of every cell
    assert len(get_confident_rows(ssd.DECODER(maps, create_context("ssd300", 300)))) == 38 * 38
