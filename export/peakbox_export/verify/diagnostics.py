"""Plausibility checks of a model's detections on the user's images.

The parity check shares the model's settings, so only these checks can detect a wrong setting.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.postprocess import is_truncated
from peakbox.card import Card, ExportCheck
from peakbox.errors import ModelError
from peakbox.results import Detection
from peakbox_export.verify.accuracy import AccuracyEvaluator, ImageRun, filter_detections
from peakbox_export.verify.preview import save_preview

MIN_AP50 = 5  # the weakest published detectors reach over 20
_MIN_LABELED_BOXES = 5  # a correct model can miss fewer
_HEATMAP_STRIDE = 4
_MAX_LISTED_LABELS = 8
_MAX_DISTORTION = 0.2  # in a 4:3 input, a 3:2 image is within this and a 16:9 one is not

_SETTINGS_HINT = (
    "Check the settings listed above against those that it was trained with: --channels, --mean, "
    "--std, --resize, --arch, and the order of --labels"
)


def report_diagnostics(
    evaluator: AccuracyEvaluator,
    check: ExportCheck,
    on_status: Callable[[str], object],
    preview_path: Path | None,
) -> ExportCheck:
    """Report the detections and warnings, and return `check` with the measured values."""
    detections_per_image = [
        filter_detections(run, evaluator.card.min_score) for run in evaluator.runs
    ]
    on_status(_summarize_detections(detections_per_image, evaluator.card))
    if preview_path:
        file = _draw_preview(evaluator, detections_per_image, preview_path)
        on_status(f"To verify the boxes, open {preview_path}, which shows {file.name}.")
    measured: dict[str, object] = {
        "photos": len(detections_per_image),
        "costs_from_labels": evaluator.uses_labels,
    }
    if accuracy := evaluator.accuracy:
        on_status(
            f"Against {evaluator.image_set.labeled_box_count:,} labeled boxes: "
            f"AP {accuracy.ap:.2f}, AP50 {accuracy.ap50:.2f}."
        )
        measured |= {"ap": accuracy.ap, "ap50": accuracy.ap50}
    for warning in generate_warnings(evaluator):
        on_status(f"Is this right? {warning}")
    return check.model_copy(update=measured)


def validate_accuracy(evaluator: AccuracyEvaluator) -> None:
    accuracy, boxes = evaluator.accuracy, evaluator.image_set.labeled_box_count
    if accuracy and boxes >= _MIN_LABELED_BOXES and accuracy.ap50 < MIN_AP50:
        raise ModelError(
            f"The model has AP50 {accuracy.ap50:.2f} on the labeled images; the minimum is "
            f"{MIN_AP50}. {_SETTINGS_HINT}. If the annotations are wrong, give unlabeled "
            "images. The model was not written."
        )


def describe_distortion(evaluator: AccuracyEvaluator) -> str:
    """Describe the aspect ratio distortion, for a model trained without stretching."""
    distortions = []
    for run in evaluator.runs:
        transform = run.transform
        scales = (
            transform.width / transform.image_size[0],
            transform.height / transform.image_size[1],
        )
        distortions.append(max(scales) / min(scales) - 1)
    distorted_count = sum(distortion > _MAX_DISTORTION for distortion in distortions)
    text = (
        f"{distorted_count:,} of {len(distortions):,} images are stretched by over "
        f"{_MAX_DISTORTION:.0%}, and the maximum is {max(distortions):.0%}. "
        "The model's own processor keeps the aspect ratio."
    )
    if distorted_count > len(distortions) / 5:
        return f"Is this right? {text} Give a --width and --height nearer to their shape."
    return text


def _summarize_detections(detections_per_image: list[list[Detection]], card: Card) -> str:
    boxes = [detection for detections in detections_per_image for detection in detections]
    text = (
        f"Found {len(boxes):,} boxes in {len(detections_per_image):,} images, "
        f"with min_score {card.min_score:g}"
    )
    if not boxes:
        return f"{text}."
    counts = Counter(detection.label for detection in boxes)
    label_counts = [
        f"{count:,} of class {label}" if label.isdecimal() else f"{count:,} {label}"
        for label, count in counts.most_common(_MAX_LISTED_LABELS)
    ]
    if len(counts) > len(label_counts):
        label_counts.append(f"and {len(counts) - len(label_counts):,} more labels")
    sides = _compute_box_sizes(np.array([detection.box for detection in boxes])).max(1)
    return (
        f"{text}: {', '.join(label_counts)}. Their longer sides range from {sides.min():.0f} to "
        f"{sides.max():.0f} pixels, with a median of {np.median(sides):.0f}."
    )


def _draw_preview(
    evaluator: AccuracyEvaluator, detections_per_image: list[list[Detection]], preview_path: Path
) -> Path:
    """Annotate the image with the median nonzero box count, and return its path."""
    with_boxes = [index for index, boxes in enumerate(detections_per_image) if boxes] or [0]
    index = sorted(with_boxes, key=lambda index: len(detections_per_image[index]))[
        len(with_boxes) // 2
    ]
    file = evaluator.image_set.files[index]
    result = evaluator.runs[index].result.model_copy(
        update={"detections": detections_per_image[index]}
    )
    save_preview(result.draw(file), preview_path)
    return file


def generate_warnings(evaluator: AccuracyEvaluator) -> Iterator[str]:
    """Yield warnings about implausible outputs, based on the candidates before NMS."""
    card, runs = evaluator.card, evaluator.runs
    scores = np.concatenate([run.candidates.scores for run in runs])
    if not (scores >= card.min_score).any() or not scores.any():
        yield (
            f"Nothing was found, and the best score is {scores.max():.2g}. Are the model's objects "
            f"in these images? {_SETTINGS_HINT}."
        )
        return
    yield from _check_scores(scores, runs, card)
    yield from _check_boxes(runs, card)
    accuracy = evaluator.accuracy
    if accuracy and accuracy.ap50 >= MIN_AP50 and accuracy.ap < accuracy.ap50 / 4:
        yield (
            "AP is under a quarter of AP50, so the boxes are poorly localized. "
            "Check --resize, and any anchors or prior sizes."
        )


def _check_scores(scores: NDArray[np.float32], runs: list[ImageRun], card: Card) -> Iterator[str]:
    if scores.max() > 2:  # YOLOv1's may pass 1 a little
        yield f"Scores reach {scores.max():.3g}. The outputs may be logits that lack a sigmoid."
    truncated_count = sum(is_truncated(run.candidates, card.cap, card.min_score) for run in runs)
    if truncated_count and card.top_k > len(card.labels):
        yield (
            f"In {truncated_count:,} images, so many candidates pass the threshold that objects "
            "may be missing. For crowds, raise --top-k or detect in tiles. Otherwise the scores "
            "are too high, as when they go through a sigmoid twice."
        )


def _check_boxes(runs: list[ImageRun], card: Card) -> Iterator[str]:
    input_boxes, relative_boxes = [], []
    for run in runs:
        scores = run.candidates.scores
        boxes = run.candidates.boxes[(scores >= card.min_score) & (scores > 0)]
        input_boxes.append(boxes)
        relative_boxes.append(
            run.transform.map_boxes_to_image(boxes) / (run.transform.image_size * 2)
        )
    sides, relative = (
        _compute_box_sizes(np.concatenate(input_boxes)),
        np.concatenate(relative_boxes),
    )

    if (inverted := (sides < 0).any(1).mean()) > 0.1:
        yield (
            f"{inverted:.0%} of the boxes are inverted, and are dropped. The outputs may be "
            "centers and sizes where corners are expected, or offsets that were never decoded."
        )
        return
    max_log_size = _HEATMAP_STRIDE * math.log(max(card.input.width, card.input.height))
    if sides.max() <= max_log_size:
        yield (
            f"No box is over {sides.max():.3g} pixels wide in the network's input. Unless the "
            "objects are that small, the sizes may be logarithms, or normalized to the image."
        )
    centers = (relative[:, :2] + relative[:, 2:]) / 2
    if (outside := ((centers < 0) | (centers > 1)).any(1).mean()) > 0.2:
        yield (
            f"{outside:.0%} of the boxes have their center outside the image. Check --resize. "
            "The outputs may also be in other units, or have x and y swapped."
        )
    if (oversized := (_compute_box_sizes(relative) > 1.5).any(1).mean()) > 0.2:
        yield (
            f"{oversized:.0%} of the boxes are much larger than the image. Check any anchors or "
            "prior sizes. The outputs may also be in other units, or be decoded twice."
        )


def _compute_box_sizes(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    return boxes[:, 2:] - boxes[:, :2]
