"""Pascal VOC output: an XML file per image."""

from pathlib import Path

from peakbox.jobs.formats.xml_utils import add_element, serialize_element
from peakbox.records import ResultRecord


def encode_labels(record: ResultRecord) -> bytes:
    root = add_element(None, "annotation", filename=Path(record["file"]).name)
    add_element(root, "size", width=record["width"], height=record["height"], depth=3)
    for detection in record["detections"]:
        x1, y1, x2, y2 = map(round, detection["box"])
        x2, y2 = max(x2, 1), max(y2, 1)
        fields = {
            "pose": "Unspecified",
            "truncated": 0,
            "difficult": 0,
            "score": detection["score"],
        }
        if "track_id" in detection:
            fields["track_id"] = detection["track_id"]
        item = add_element(root, "object", name=detection["label"], **fields)
        # VOC coordinates are 1-based and inclusive.
        add_element(item, "bndbox", xmin=min(x1 + 1, x2), ymin=min(y1 + 1, y2), xmax=x2, ymax=y2)
    return serialize_element(root)
