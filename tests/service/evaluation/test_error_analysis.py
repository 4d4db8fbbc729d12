"""Error types and their AP gains, against hand-computed values."""

from pathlib import Path

import pytest

from peakbox import Detection, Result
from peakbox.datasets import Box, Dataset, Sample
from peakbox.datasets.matching import match_classes
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.evaluation.box_matching import NO_INDEX
from peakbox.evaluation.error_analysis import (
    ErrorType,
    classify_errors,
    compute_ap_gains,
    count_confusions,
)

CAT, DOG = 0, 1


def make_square(index, shift=0):
    return (100 * index + shift, 0, 100 * index + shift + 40, 40)


def analyze_errors(boxes, rows):
    detections = [Detection(label="", class_id=id, score=score, box=box) for id, score, box in rows]
    result = Result(model="", revision="", width=999, height=99, detections=detections)
    dataset = Dataset(["cat", "dog"], [Sample(Path("a.png"), None, boxes)])
    evaluation = evaluate_detections(
        dataset, match_classes(dataset.classes, dataset.classes), [result], 0
    )
    return evaluation, [classify_errors(image) for image in evaluation.images]


TWO_CATS = [Box(CAT, *make_square(0)), Box(CAT, *make_square(1))]
FIRST, SECOND = (CAT, 0.9, make_square(0)), (CAT, 0.5, make_square(1))
# 50 of COCO's 101 recall thresholds need the second cat. A false positive before it costs 1/3.
FALSE_NEGATIVE_COST, FALSE_POSITIVE_COST = 100 * 50 / 101, 100 * 50 / 101 / 3


@pytest.mark.parametrize(
    ("error_type", "rows", "cost"),
    [
        (ErrorType.CLASSIFICATION, [FIRST, (DOG, 0.5, make_square(1))], FALSE_NEGATIVE_COST),
        (
            ErrorType.LOCALIZATION,
            [FIRST, (CAT, 0.5, make_square(1, shift=20))],
            FALSE_NEGATIVE_COST,
        ),
        (
            ErrorType.DUPLICATE,
            [FIRST, (CAT, 0.7, make_square(0, shift=2)), SECOND],
            FALSE_POSITIVE_COST,
        ),
        (ErrorType.BACKGROUND, [FIRST, (CAT, 0.7, make_square(5)), SECOND], FALSE_POSITIVE_COST),
        (ErrorType.MISS, [FIRST], FALSE_NEGATIVE_COST),
    ],
)
def test_single_error_accounts_for_all_ap_loss(error_type, rows, cost):
    evaluation, images = analyze_errors(TWO_CATS, rows)
    assert [(error.error_type, error.class_id) for error in images[0].list_errors(0.3)] == [
        (error_type, CAT)
    ]
    assert compute_ap_gains(evaluation, images) == pytest.approx(
        dict.fromkeys(ErrorType, 0) | {error_type: cost}
    )
    assert evaluation.metrics.ap50 == pytest.approx(100 - cost, abs=0.006)


def test_object_is_missed_if_detection_is_below_threshold():
    _, (image,) = analyze_errors(TWO_CATS, [FIRST, SECOND, (CAT, 0.1, make_square(5))])
    assert image.list_errors(0.3) == []
    assert [(error.error_type, error.target_index) for error in image.list_errors(0.6)] == [
        (ErrorType.MISS, 1)
    ]


def test_crowd_and_difficult_boxes_cause_no_errors():
    boxes = [Box(CAT, *make_square(0)), Box(CAT, 100, 0, 400, 99, crowd=True)]
    boxes += [Box(CAT, *make_square(n), difficult=True) for n in (5, 6)]
    _, images = analyze_errors(boxes, [(CAT, 0.9, make_square(n)) for n in (0, 1, 2, 5)])
    assert (images[0].list_errors(0), count_confusions(images, 0)) == ([], {(CAT, CAT): 1})


def test_confusion_matrix_counts_each_object_and_detection_once():
    boxes = [Box(CAT, *make_square(n)) for n in range(4)]
    rows = [
        FIRST,
        (DOG, 0.8, make_square(0)),
        (DOG, 0.8, make_square(1)),
        (DOG, 0.7, make_square(1, shift=1)),
    ]
    _, images = analyze_errors(boxes, [*rows, (CAT, 0.6, make_square(2, shift=20))])
    expected = {
        (CAT, CAT): 1,
        (CAT, DOG): 1,
        (CAT, NO_INDEX): 2,
        (NO_INDEX, DOG): 2,
        (NO_INDEX, CAT): 1,
    }
    assert count_confusions(images, 0.5) == expected


def test_empty_predictions_and_empty_ground_truth_are_classified():
    evaluation, images = analyze_errors(TWO_CATS, [])
    assert compute_ap_gains(evaluation, images)[ErrorType.MISS] == 100
    _, (image,) = analyze_errors([], [FIRST])
    assert [error.error_type for error in image.list_errors(0)] == [ErrorType.BACKGROUND]
