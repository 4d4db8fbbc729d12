"""A synthetic dataset of red boxes and green discs, in YOLO, VOC and COCO formats."""

import json

import numpy as np
from PIL import Image, ImageDraw

from peakbox_train.splits import DatasetSource, read_splits

CLASSES = ("box", "disc")
SIZE = (160, 120)
TINY_MODEL_OPTIONS = ("--backbone", "test_resnet", "--no-pretrained", "--width", 96, "--height", 64)


def generate_image(seed):
    """Return an image with an object in each half, and rows of (class, x1, y1, x2, y2)."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(90, 140, (SIZE[1], SIZE[0], 3), np.uint8))
    canvas, rows = ImageDraw.Draw(image), []
    for left, class_id in zip((0, 80), rng.permutation(2).tolist(), strict=True):
        width, height = rng.integers(32, 64, 2).tolist()
        x, y = left + int(rng.integers(4, 76 - width)), int(rng.integers(4, 116 - height))
        draw_shape = (canvas.rectangle, canvas.ellipse)[class_id]
        draw_shape((x, y, x + width - 1, y + height - 1), ("red", "lime")[class_id])
        rows.append((class_id, x, y, x + width, y + height))
    return image, rows


def save_yolo(root, splits, names=CLASSES):
    """Save in YOLO format. `splits` maps split names ("" for none) to image seeds."""
    for split, seeds in splits.items():
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            image, rows = generate_image(seed)
            image.save(root / "images" / split / f"{seed}.png")
            w, h = SIZE
            lines = [
                f"{class_id} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} "
                f"{(x2 - x1) / w} {(y2 - y1) / h}"
                for class_id, x1, y1, x2, y2 in rows
            ]
            (root / "labels" / split / f"{seed}.txt").write_text("\n".join(lines))
    (root / "classes.txt").write_text("\n".join(names))
    return root


def save_voc(root, splits, get_class_name=lambda seed, class_id: CLASSES[class_id]):
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for split, seeds in splits.items():
        if split:
            (root / f"ImageSets/Main/{split}.txt").write_text("\r\n".join(map(str, seeds)))
        for seed in seeds:
            image, rows = generate_image(seed)
            image.save(root / f"JPEGImages/{seed}.png")
            objects = "".join(
                f"<object><name>{get_class_name(seed, class_id)}</name>"
                f"<bndbox><xmin>{x1 + 1}</xmin>"
                f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
                for class_id, x1, y1, x2, y2 in rows
            )
            size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
            (root / f"Annotations/{seed}.xml").write_text(
                f"<annotation>{size}{objects}</annotation>"
            )
    return root


def save_coco(root, splits):
    for split, seeds in splits.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        images, boxes = [], []
        for seed in seeds:
            image, rows = generate_image(seed)
            image.save(root / split / f"{seed}.png")
            images.append({"id": seed, "file_name": f"{seed}.png"})
            boxes += [
                {"image_id": seed, "category_id": 7 + class_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for class_id, x1, y1, x2, y2 in rows
            ]
        categories = [{"id": 7 + class_id, "name": name} for class_id, name in enumerate(CLASSES)]
        document = {"images": images, "annotations": boxes, "categories": categories}
        (root / split / "_annotations.coco.json").write_text(json.dumps(document))
    return root


def load_splits(path, val=None, names=None):
    return read_splits(DatasetSource(path), val and DatasetSource(val), names)
