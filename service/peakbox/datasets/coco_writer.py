"""Writing of a dataset as a COCO file."""

import json
from pathlib import Path

from peakbox.datasets.dataset import Dataset
from peakbox.files import write_atomically


def write_coco(dataset: Dataset, path: Path) -> None:
    """Write `dataset`, whose boxes must be in pixels, with absolute image paths."""
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, sample in enumerate(dataset.samples, 1):
        size = dict(zip(("width", "height"), sample.size or (), strict=False))
        images.append({"id": image_id, "file_name": str(sample.image.absolute()), **size})
        for box in sample.boxes:
            width, height = box.x2 - box.x1, box.y2 - box.y1
            annotation: dict[str, object] = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": box.class_id + 1,
                "bbox": [box.x1, box.y1, width, height],
                "area": width * height if box.area is None else box.area,
                "iscrowd": int(box.crowd),
            }
            annotations.append(annotation | ({"voc_difficult": True} if box.difficult else {}))
    categories = [{"id": index, "name": name} for index, name in enumerate(dataset.classes, 1)]
    document = {"images": images, "categories": categories, "annotations": annotations}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document), "utf-8")
