"""Shape buckets: smaller input shapes that skip the padding of wide and tall images."""

import math
from collections import Counter

import torch

from peakbox.card import Card, InputSpec
from peakbox.imaging.resize import create_dummy_input, select_input_shape
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import MIN_CONFIDENT_BOXES, AccuracyEvaluator
from peakbox_models.pipeline import Pipeline

# Each shape needs its own sessions, so only typical camera formats get one.
_ASPECT_RATIOS = [(4, 3), (16, 9), (3, 4)]
_TYPICAL_IMAGE_SIZES = [(640, 480), (600, 400), (1920, 1080), (480, 640), (400, 600)]

MAX_SHAPE_AP_DROP = 0.3


def compute_shape_buckets(spec: InputSpec, size_multiple: int) -> tuple[tuple[int, int], ...]:
    if spec.resize.mode != "fit":
        return ()
    # A centered image shifts by half the removed padding, and must stay stride-aligned.
    granularity = max(size_multiple, 64) if spec.resize.anchor == "center" else size_multiple
    shapes = set()
    for width, height in _ASPECT_RATIOS:
        scale = min(spec.width / width, spec.height / height)
        padding = spec.width - math.ceil(width * scale), spec.height - math.ceil(height * scale)
        shapes.add(
            (
                spec.width - padding[0] // granularity * granularity,
                spec.height - padding[1] // granularity * granularity,
            )
        )
    return tuple(sorted(shapes - {(spec.width, spec.height)}))


def find_common_shapes(
    spec: InputSpec, images: samples.ImageSource | None
) -> tuple[tuple[int, int], ...]:
    """Return a dynamic input's most frequent shapes for `images`, or for typical cameras."""
    shapes = [select_input_shape(size, spec) for size in _TYPICAL_IMAGE_SIZES]
    if images:
        shapes = [image.shape for image in samples.load_samples(images, spec)]
    return tuple(shape for shape, _ in Counter(shapes).most_common(len(_TYPICAL_IMAGE_SIZES)))


def has_shape_buckets(card: Card) -> bool:
    """Return whether extra shapes only remove padding, unlike a stretched model's."""
    return bool(card.input.smaller) and card.input.resize.mode == "fit"


@torch.no_grad()
def count_candidates_per_shape(pipeline: Pipeline, card: Card) -> set[int]:
    """Return the distinct candidate counts. A small shape may have fewer cells than K."""
    return {
        len(pipeline.run(create_dummy_input(spec)).scores) for spec in card.input.list_variants()
    }


def measure_shape_ap_drop(evaluator: AccuracyEvaluator) -> float | None:
    """Return the shape buckets' AP drop, or None if their images have too few boxes."""
    spec = evaluator.card.input
    sizes = [run.transform.image_size for run in evaluator.runs]
    full_shape = (spec.width, spec.height)
    subset = evaluator.select_subset(
        [i for i, size in enumerate(sizes) if select_input_shape(size, spec) != full_shape]
    )
    if subset.confident_box_count < MIN_CONFIDENT_BOXES:
        return None
    padded_card = evaluator.card.model_copy(update={"input": spec.list_variants()[0]})
    return AccuracyEvaluator.from_session(
        evaluator.session, padded_card, subset.image_set
    ).compute_ap_drop(subset.runs)


def get_rejection_reason(ap_drop: float | None) -> str | None:
    if ap_drop is None:
        return f"such images in --images have fewer than {MIN_CONFIDENT_BOXES} confident detections"
    if ap_drop > MAX_SHAPE_AP_DROP:
        return f"their AP drop is {ap_drop:g}, and the limit is {MAX_SHAPE_AP_DROP}"
    return None
