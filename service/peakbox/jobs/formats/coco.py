"""COCO dataset output: images, categories and annotations. All IDs are 1-based."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.formats.json_lists import write_list


def write_dataset(results: JobResults, path: Path) -> None:
    categories = (
        {"id": id, "name": label, "supercategory": ""} for id, label in enumerate(results.labels, 1)
    )
    with path.open("w", encoding="utf-8") as file:
        file.write('{"info": {"description": "Model-labelled by Peakbox"}, "licenses": [],\n')
        file.write('"categories": ')
        write_list(categories, file)
        file.write(', "images": ')
        write_list(_iter_images(results), file)
        file.write(', "annotations": ')
        write_list(_iter_annotations(results), file)
        file.write("}\n")


def build_box_fields(
    detection: dict[str, Any], image_id: int | str, category_id: int
) -> dict[str, Any]:
    x1, y1, x2, y2 = detection["box"]
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
        "score": detection["score"],
    }


def _iter_images(results: JobResults) -> Iterator[dict[str, Any]]:
    for id, record in enumerate(results.iter_successful_records(), 1):
        image = {"id": id, "file_name": results.layout.get_relative_path(record).as_posix()}
        fields = ("width", "height", "frame", "time", "notes")
        yield image | {name: record[name] for name in fields if name in record}


def _iter_annotations(results: JobResults) -> Iterator[dict[str, Any]]:
    ids = count(1)
    for image_id, record in enumerate(results.iter_successful_records(), 1):
        for detection in record["detections"]:
            box = build_box_fields(detection, image_id, detection["class_id"] + 1)
            width, height = box["bbox"][2:]
            row = {"id": next(ids), **box, "area": round(width * height, 2)}
            row |= {"iscrowd": 0, "segmentation": []}
            if "track_id" in detection:
                # Tracking tools read `track_id`, and CVAT reads `attributes`.
                track = {"track_id": detection["track_id"]}
                row |= track | {"attributes": track}
            yield row
