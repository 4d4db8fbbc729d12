import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from peakbox.boxes.nms import apply_nms
from peakbox.boxes.postprocess import (
    Candidates,
    PostprocessConfig,
    build_truncation_notes,
    select_detections,
)
from peakbox.card import CandidateLimit, Card, Nms
from peakbox.errors import BadParameter
from peakbox.imaging.resize import ResizeTransform
from peakbox.results import Options, parse_options
from tests.support.blobs import CARD


@given(st.integers(0, 2**32), st.integers(0, 300), st.floats(0.05, 0.95))
def test_hard_nms_matches_torchvision(seed, count, iou):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 100, (count, 2))
    boxes = np.hstack([starts, starts + rng.uniform(1, 80, (count, 2))])
    scores, classes = rng.uniform(0.01, 1, count), rng.integers(0, 3, count)

    kept, _ = apply_nms(boxes, scores, classes, Nms(iou=iou), (200, 200))

    assert kept == batched_nms(*map(torch.from_numpy, (boxes, scores, classes)), iou).tolist()


def postprocess_rows(rows, card=CARD, **options):
    """Postprocess `rows`, for a 200x100 image at half scale with 10 pixels of top padding."""
    rows = np.array(rows, np.float32)
    candidates = Candidates(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
    transform = ResizeTransform((200, 100), 0, 10, 100, 50)
    selected = select_detections(
        candidates, transform, PostprocessConfig.from_options(card, Options(**options))
    )
    return [(d.label, round(d.score, 2), d.box) for d in selected]


def test_boxes_are_mapped_back_and_clipped():
    assert postprocess_rows([[-5, 15, 120, 30, 0.5, 1]]) == [("green", 0.5, (0, 10, 200, 40))]


def test_invalid_boxes_do_not_count_toward_max_detections():
    rows = [
        [0, 0, 50, 9, 0.9, 0],  # in the padding
        [30, 30, 20, 40, 0.8, 0],  # inverted
        [0, 10, np.inf, 40, 0.7, 0],
        [0, 10, np.nan, 40, 0.6, 0],
        [0, 10, 10, 20, 0.5, 0],
    ]
    assert postprocess_rows(rows, max_detections=1) == [("red", 0.5, (0, 0, 20, 20))]


def test_unused_rows_are_never_reported():
    assert postprocess_rows([[0, 10, 10, 20, 0, 0]], min_score=0) == []


@pytest.mark.parametrize("nms", [Nms(iou=0.5), Nms(kind="gaussian", iou=0)])
def test_duplicate_peaks_give_one_box_unless_nms_is_disabled(nms):
    duplicates = [[10, 20, 50, 50, 0.9, 0], [10.5, 20, 50.5, 50, 0.9, 0]]
    card = CARD.model_copy(update={"nms": nms})
    assert len(postprocess_rows(duplicates, card)) == 1
    assert [score for _, score, _ in postprocess_rows(duplicates, card, iou=1)] == [0.9, 0.9]


def test_plus_one_iou_can_use_input_coordinates():
    # The IoU is 6/10 in the input, and 15/27 in the image, which is twice the size.
    rows = [[0, 10, 3, 11, 0.9, 0], [1, 10, 4, 11, 0.8, 0]]
    for in_input, count in ((False, 2), (True, 1)):
        nms = Nms(iou=0.58, plus_one=True, in_input=in_input)
        assert len(postprocess_rows(rows, CARD.model_copy(update={"nms": nms}))) == count


def test_ghost_box_is_penalized_by_boxes_below_min_score():
    inside = [[10 * i, 20, 10 * i + 5, 30, 0.28, 0] for i in range(6)]
    rows = [[0, 10, 90, 50, 0.8, 0], [0, 10, 90, 50, 0.7, 1], *inside]
    card = CARD.model_copy(update={"nms": Nms(iou=0.5, ghosts=True)})
    assert [detection[:2] for detection in postprocess_rows(rows, card)] == [
        ("green", 0.7),
        ("red", 0.4),
    ]
    assert [detection[:2] for detection in postprocess_rows(rows, card, max_detections=1)] == [
        ("green", 0.7)
    ]


@pytest.mark.parametrize("classes", [["green", "blue"], ["Green, BLUE"], ["1,2"]])
def test_class_filter_precedes_max_detections(classes):
    rows = [[0, 10, 10, 20, 0.9 - i / 10, i] for i in range(3)]
    selected = postprocess_rows(rows, classes=classes, max_detections=2)
    assert [label for label, _, _ in selected] == ["green", "blue"]


def test_unknown_class_error_suggests_closest_label():
    with pytest.raises(BadParameter, match="Did you mean 'green'"):
        PostprocessConfig.from_options(CARD, Options(classes=["gren"]))


NUMERIC_LABEL_CARD = CARD.model_copy(update={"labels": ("1", "2", "Dining_Table")})
ONE_ROW_PER_CLASS = [[20 * i, 10, 20 * i + 10, 20, 0.9 - i / 10, i] for i in range(3)]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (None, ["1", "2", "Dining_Table"]),
        (1, ["2"]),
        (np.array([0, 2]), ["1", "Dining_Table"]),
        ("1", ["1"]),
        ("0", ["1"]),
        ([1, "dining table"], ["2", "Dining_Table"]),
        ([], []),
    ],
)
def test_integer_is_class_id_and_string_is_label(classes, labels):
    options = parse_options({"classes": classes}).model_dump()
    assert [
        detection[0]
        for detection in postprocess_rows(ONE_ROW_PER_CLASS, NUMERIC_LABEL_CARD, **options)
    ] == labels


@pytest.mark.parametrize("class_id", [-1, 3])
def test_out_of_range_class_id_is_rejected(class_id):
    with pytest.raises(BadParameter, match=str(class_id)):
        PostprocessConfig.from_options(NUMERIC_LABEL_CARD, parse_options({"classes": [class_id]}))


@pytest.mark.parametrize("nms", [Nms(iou=0.5), Nms(iou=1), Nms(kind="gaussian", iou=0)])
def test_class_agnostic_nms_keeps_one_label_per_object(nms):
    rows = [[10, 20, 50, 50, 0.9, 1], [11, 20, 51, 50, 0.8, 0], [60, 20, 90, 50, 0.7, 0]]
    card = CARD.model_copy(update={"nms": nms})
    assert len(postprocess_rows(rows, card)) == 3
    selected = postprocess_rows(rows, card, across_classes=True)
    assert [detection[:2] for detection in selected] == [("green", 0.9), ("red", 0.7)]


@pytest.mark.parametrize("nms", [Nms(iou=0.5), Nms(kind="linear", iou=0.5)])
def test_crowded_image_is_not_truncated(nms):
    rows = [[x, y, x + 1, y + 1, 0.9, 0] for x in range(0, 100, 2) for y in range(10, 60, 2)]
    card = CARD.model_copy(update={"nms": nms})
    assert len(postprocess_rows(rows * 2, card)) == 1250


@pytest.mark.parametrize(
    ("lowest_score", "options", "expects_note"),
    [
        (0.5, {}, True),
        (0.2, {}, False),
        (0, {"min_score": 0}, False),
        (0.5, {"max_detections": 1}, False),
    ],
)
def test_candidate_limit_adds_note(lowest_score, options, expects_note):
    candidates = Candidates(
        np.array([[0, 0, 9, 9]] * 2), np.array([0.9, lowest_score]), np.arange(2)
    )
    config = PostprocessConfig.from_options(CARD, Options(**options))
    selected = select_detections(candidates, ResizeTransform((50, 50), 0, 0, 50, 50), config)
    notes = build_truncation_notes([candidates], selected, config)
    assert ["All 2 of the model's candidates" in note.text for note in notes] == [
        True
    ] * expects_note


def build_legacy_notes(card, scores, classes=0, edges=None):
    """Return the notes for rows with `scores`, whose boxes have `edges` distinct x1 values."""
    card = Card.model_validate(CARD.model_dump(exclude={"cap"}) | {"format": 2} | card)
    lefts = np.arange(card.top_k) % (edges or card.top_k)
    candidates = Candidates(
        np.float32([[left, 0, 9000, 9] for left in lefts]),
        np.float32(np.pad(scores, (0, card.top_k - len(scores)))),
        np.resize(classes, card.top_k),
    )
    return build_truncation_notes([candidates], [], PostprocessConfig.from_options(card, Options()))


FCOS = {"family": "fcos", "architecture": "fcos_r50", "top_k": 5000}
SSD = {"family": "ssd", "architecture": "ssd300", "top_k": 4000}
SQUEEZE = {"family": "cornernet", "architecture": "cornernet_squeeze", "top_k": 100}
EXTREMENET = {"family": "extremenet", "architecture": "extremenet", "top_k": 1000}
MMDET_YOLO = {"family": "yolo", "architecture": "mmdet_yolov3_d53", "top_k": 1000}
DETR = {"family": "detr", "architecture": "detr", "top_k": 100}
CONDITIONAL_DETR = DETR | {"architecture": "conditional_detr"}


@pytest.mark.parametrize(
    ("card", "high_count", "low_count", "rows", "expects_note"),
    [
        (FCOS, 1000, 500, {}, True),
        (FCOS, 999, 500, {}, False),
        (FCOS | {"flip": True}, 1999, 500, {}, False),
        (FCOS | {"format": 3}, 1000, 500, {}, False),
        (MMDET_YOLO, 1, 999, {}, True),
        (MMDET_YOLO, 1, 998, {}, False),
        (MMDET_YOLO | {"format": 3}, 1, 999, {}, False),
        (SSD, 200, 500, {}, True),
        (SSD, 398, 500, {"classes": [0, 1]}, False),
        (SSD | {"architecture": "mmdet_ssd300"}, 200, 500, {}, False),
        (SQUEEZE, 20, 0, {}, True),
        (SQUEEZE, 15, 0, {}, False),
        (SQUEEZE, 20, 5, {}, False),
        (SQUEEZE | {"architecture": "cornernet_small", "format": 1}, 25, 0, {}, False),
        (SQUEEZE | {"architecture": "cornernet_small", "format": 1}, 26, 0, {}, True),
        (EXTREMENET, 300, 0, {"edges": 40}, True),
        (EXTREMENET, 300, 0, {"edges": 12}, False),
        (DETR, 76, 24, {}, True),
        (DETR, 75, 25, {}, False),
        (CONDITIONAL_DETR, 99, 1, {}, False),
    ],
)
def test_candidate_limits_of_formats_1_and_2_add_notes(
    card, high_count, low_count, rows, expects_note
):
    notes = build_legacy_notes(card, [0.9] * high_count + [0.1] * low_count, **rows)
    assert ["boxes may be missing" in note.text for note in notes] == [True] * expects_note


@pytest.mark.parametrize(
    ("card", "advice"),
    [(DETR, "a larger --top-k adds none"), (CONDITIONAL_DETR, "export with a larger --top-k")],
)
def test_larger_top_k_is_advised_only_for_detr_with_unused_queries(card, advice):
    (note,) = build_legacy_notes(card, [0.9] * 100)
    assert advice in note.text


def test_legacy_candidate_limit_survives_format_upgrade():
    old = Card.model_validate(CARD.model_dump(exclude={"cap"}) | SQUEEZE | {"format": 2})
    assert Card.model_validate(old.model_dump() | {"format": 3}).cap.kind == "points"


@pytest.mark.parametrize(
    "limit",
    [
        None,
        CandidateLimit(kind="queries", count=2),
        CandidateLimit(kind="rows", count=3),
        CandidateLimit(kind="rows", count=3, ignores_score=True),
        CandidateLimit(kind="class", count=2),
        CandidateLimit(kind="points", count=1),
    ],
)
def test_notes_are_unchanged_when_the_engine_zeroes_low_scores(limit):
    card = CARD.model_copy(update={"cap": limit})
    config = PostprocessConfig.from_options(card, Options(min_score=0.5))
    boxes, classes = np.arange(16, dtype=np.float32).reshape(4, 4), np.zeros(4, int)
    scores = np.float32([0.9, 0.8, 0.1, 0])
    masked_scores = np.where(scores < config.candidate_min_score, 0, scores)

    expected, actual = (
        build_truncation_notes([Candidates(boxes, values, classes)], [], config)
        for values in (scores, masked_scores)
    )
    assert actual == expected
