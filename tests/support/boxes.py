"""Comparing lists of boxes. A row is x1, y1, x2, y2, score, class."""

import numpy as np

from peakbox.boxes.nms import apply_nms


def result_to_rows(result):
    rows = [(*d.box, d.score, d.class_id) for d in result.detections]
    return np.array(rows).reshape(-1, 6)


def candidates_to_rows(candidates, image=0):
    boxes, scores, classes = (np.asarray(part[image].detach(), float) for part in candidates)
    return np.column_stack([boxes, scores, classes])[scores > 0]


def apply_nms_to_rows(rows, config, size, **options):
    kept, scores = apply_nms(rows[:, :4], rows[:, 4], rows[:, 5], config, size, **options)
    return np.column_stack([rows[kept, :4], scores, rows[kept, 5]])


def assert_same_rows(actual, expected, px=1e-2, score=1e-5):
    """Compare as sets, since rows with close scores may be reordered."""
    assert len(expected) > 0
    assert len(actual) == len(expected)
    close = (np.abs(actual[:, None] - expected[None]) <= [px, px, px, px, score, 0]).all(2)
    assert close.any(0).all(), f"missing: {expected[~close.any(0)][:3]}"
    assert close.any(1).all(), f"extra: {actual[~close.any(1)][:3]}"


def assert_same_map(actual, expected):
    actual = np.asarray(actual.detach())
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 2e-4 * np.abs(expected).max()
