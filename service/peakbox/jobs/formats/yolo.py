"""YOLO output: a text file per image, and the class name files."""

from collections.abc import Sequence

import yaml

from peakbox.jobs.layout import CLASSES_FILE
from peakbox.records import ResultRecord

_SPLITS = """\
# `peakbox train` holds out validation images. For Ultralytics, move some to val/ and add it here.
train: images
"""


def encode_labels(record: ResultRecord, has_track_ids: bool = True) -> bytes:
    width, height = record["width"], record["height"]
    lines = []
    for detection in record["detections"]:
        x1, y1, x2, y2 = detection["box"]
        center = [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height]
        size = [(x2 - x1) / width, (y2 - y1) / height]
        fields = [str(detection["class_id"]), *(f"{fraction:.6f}" for fraction in center + size)]
        if has_track_ids and "track_id" in detection:  # sixth column, as in Ultralytics
            fields.append(str(detection["track_id"]))
        lines.append(" ".join(fields) + "\n")
    return "".join(lines).encode()


def encode_training_labels(record: ResultRecord) -> bytes:
    """Omit the track IDs, since Ultralytics' trainer skips an image with six columns."""
    return encode_labels(record, has_track_ids=False)


def build_class_files(labels: Sequence[str]) -> dict[str, str]:
    lines = "".join(" ".join(label.splitlines()) + "\n" for label in labels)
    return {CLASSES_FILE: lines, "data.yaml": _format_names_yaml(labels)}


def build_dataset_files(labels: Sequence[str]) -> dict[str, str]:
    """Return the data.yaml of an Ultralytics dataset with images/ and labels/."""
    return {"data.yaml": _SPLITS + _format_names_yaml(labels)}


def _format_names_yaml(labels: Sequence[str]) -> str:
    names = {"nc": len(labels), "names": list(labels)}
    return str(yaml.safe_dump(names, allow_unicode=True, sort_keys=False))
