"""Label Studio tasks with predictions, for its bounding-box object detection template."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.formats.json_lists import write_list
from peakbox.jobs.layout import OutputLayout
from peakbox.records import ResultRecord


def write_tasks(results: JobResults, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        write_list(
            (_build_task(record, results.layout) for record in results.iter_successful_records()),
            file,
        )


def _build_task(record: ResultRecord, layout: OutputLayout) -> dict[str, Any]:
    # Label Studio serves local files only from a subdirectory of its document root.
    name = Path(layout.root).name / layout.get_relative_path(record)
    regions = [
        _build_region(detection, record, index)
        for index, detection in enumerate(record["detections"])
    ]
    prediction = {
        "model_version": f"{record['model']} {record['revision']}",
        # Sorting by the minimum score lists the least confident images first.
        "score": min((detection["score"] for detection in record["detections"]), default=0),
        "result": regions,
    }
    task = {
        "data": {"image": f"/data/local-files/?d={quote(os.fsencode(name.as_posix()))}"},
        "predictions": [prediction],
    }
    return task | ({"meta": {"notes": record["notes"]}} if "notes" in record else {})


def _build_region(detection: dict[str, Any], record: ResultRecord, index: int) -> dict[str, Any]:
    width, height = record["width"], record["height"]
    x1, y1, x2, y2 = detection["box"]
    region = {
        "id": f"box{index}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "score": detection["score"],
        "value": {
            "x": _to_percent(x1, width),
            "y": _to_percent(y1, height),
            "width": _to_percent(x2 - x1, width),
            "height": _to_percent(y2 - y1, height),
            "rotation": 0,
            "rectanglelabels": [detection["label"]],
        },
    }
    if "track_id" in detection:
        region["meta"] = {"text": [f"track_id {detection['track_id']}"]}
    return region


def _to_percent(pixels: float, image_size: int) -> float:
    return round(100 * pixels / image_size, 6)
