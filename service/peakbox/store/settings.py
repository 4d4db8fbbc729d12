"""Editing a model file's labels and default thresholds, without changing its graph."""

from pathlib import Path

import onnx_ir as ir
from pydantic import ValidationError

from peakbox.card import FORMAT_VERSION, Card
from peakbox.errors import BadParameter, format_validation_error
from peakbox.files import write_atomically
from peakbox.store.labels import read_labels
from peakbox.store.model_file import read_model_file, write_model_file


def change_settings(
    source: Path,
    output: Path,
    labels: str | None,
    min_score: float | None,
    iou: float | None,
    class_min_scores: dict[int, float] | None = None,
) -> Card:
    """Write `source` to `output`, which may be the same path. None keeps a setting."""
    card = read_model_file(source).card
    fields = card.model_dump() | {"format": FORMAT_VERSION}
    if labels is not None:
        fields["labels"] = read_labels(labels, len(card.labels))
    if min_score is not None:
        fields["min_score"] = min_score
    if class_min_scores is not None:
        fields["class_min_scores"] = class_min_scores
    try:
        card = Card.model_validate(fields | {"nms": card.nms.with_iou(iou)})
    except ValidationError as error:
        raise BadParameter(format_validation_error(error)) from error
    with write_atomically(output) as temporary_path:
        write_model_file(ir.load(source), card, temporary_path)
    return card
