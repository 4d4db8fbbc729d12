"""Comparison of a candidate configuration's outputs with the baseline's."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.compare import compare_candidates
from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec
from peakbox.engine.session import stack_inputs
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_image

Inputs = dict[str, NDArray[Any]]
Outputs = Sequence[NDArray[Any]]

MAP_TOLERANCE = 1e-3  # relative to a feature map's maximum, as in export's check
# In 16 or 8 bits, rounding alone changes values. Export measured the resulting AP drop, so these
# tolerances only need to detect a broken configuration.
LOW_PRECISION_MAP_TOLERANCE = 0.3  # relative to a feature map's standard deviation
LOW_PRECISION_SCORE_TOLERANCE = 0.15
_MIN_SCORE = 1e-4
_DYNAMIC_SAMPLE_SIZE = (448, 320)


def create_sample_inputs(spec: InputSpec) -> Inputs:
    """Create an image of multi-scale noise, which activates a network more than white noise."""
    if spec.is_dynamic:  # a small shape that the graph accepts
        size_multiple, size_offset = spec.resize.step, spec.resize.slack
        spec = spec.to_static(
            *(side + -side % size_multiple - size_offset for side in _DYNAMIC_SAMPLE_SIZE)
        )
    rng = np.random.default_rng(0)
    size = (spec.width, spec.height)
    layers = [cv2.resize(rng.normal(size=(n, n, 3)), size) for n in (4, 16, 64, 256)]
    pixels = (128 + 45 * np.sum(layers, axis=0)).clip(0, 255).astype(np.uint8)
    return stack_inputs([preprocess_image(DecodedImage.from_pixels(pixels), spec)])


def has_same_maps(expected: Outputs, actual: Outputs, is_low_precision: bool) -> bool:
    for expected_map, actual_map in zip(expected, actual, strict=True):
        if expected_map.shape != actual_map.shape:
            return False
        error, max_value = np.abs(expected_map - actual_map), np.abs(expected_map).max()
        is_close = error.max() <= MAP_TOLERANCE * max_value
        if is_low_precision and not is_close:
            is_close = (
                np.sqrt(np.mean(error**2)) <= LOW_PRECISION_MAP_TOLERANCE * expected_map.std()
            )
        if not is_close:
            return False
    return True


def has_same_boxes(expected: Outputs, actual: Outputs, is_low_precision: bool) -> bool:
    baseline, candidate = (Candidates(*(array[0] for array in side)) for side in (expected, actual))
    if is_low_precision:
        return _has_similar_boxes(baseline, candidate)
    # A few candidates may differ, where rounding breaks a tie.
    matched = compare_candidates(baseline, candidate, min_score=_MIN_SCORE).is_matched
    same_scores = np.allclose(baseline.scores[:1], candidate.scores[:1], rtol=0, atol=1e-3)
    return bool(matched.sum() >= 0.9 * len(matched) and same_scores)


def _has_similar_boxes(baseline: Candidates, candidate: Candidates) -> bool:
    """Check that the top scores agree, and that a fifth of the top boxes have a near match."""
    if (
        not np.median(np.abs(baseline.scores - candidate.scores)[:20])
        <= LOW_PRECISION_SCORE_TOLERANCE
    ):
        return False
    top_boxes = baseline.boxes[baseline.scores > _MIN_SCORE][:20]
    distances = np.abs(top_boxes[:, None] - candidate.boxes).max(2).min(1)
    sides = np.abs(top_boxes[:, 2:] - top_boxes[:, :2]).max(1)
    return bool(np.sum(distances <= 2 + 0.2 * sides) >= len(top_boxes) // 5)
