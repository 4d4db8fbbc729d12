"""Test data: one dog in one image, in each annotation format."""

import json

import numpy as np
from PIL import Image

from tests.support.blobs import encode_image

IMAGE = encode_image(Image.new("RGB", (200, 100)))
DOG = ("dog", 20, 10, 120, 60)
YOLO = "1 0.35 0.35 0.5 0.5\n"
OTHER_YOLO = "0 0.5 0.5 0.1 0.1\n"
NAMES = "cat\ndog\n"


def build_voc_xml(name="dog", corners=(21, 11, 120, 60), extra_xml=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    content = f"<name>{name}</name>{extra_xml}<bndbox>{box}</bndbox>"
    return f"<annotation><object>{content}</object></annotation>"


def build_coco_json(file_name="a.png", bbox=(20, 10, 100, 50)):
    return json.dumps(
        {
            "images": [{"id": 0, "file_name": file_name}],
            "categories": [{"id": 4, "name": "cat"}, {"id": 9, "name": "dog"}],
            "annotations": [{"image_id": 0, "category_id": 9, "bbox": bbox}],
        }
    )


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def get_named_boxes(dataset):
    return [
        (dataset.classes[box.class_id], *np.round([box.x1, box.y1, box.x2, box.y2], 3))
        for sample in dataset.samples
        for box in sample.boxes
    ]
