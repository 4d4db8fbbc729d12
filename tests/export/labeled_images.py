"""Labeled images for the Blobs detector."""

import numpy as np

from peakbox.datasets import Box, Dataset, Sample
from tests.support.blobs import COLORS, draw_scene


def create_labeled_dataset(directory, count, size=(256, 192), colors=tuple(COLORS)):
    """Write a YOLO dataset whose images each have one box per color, side by side."""
    directory.mkdir(exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(COLORS))
    rng, dataset = np.random.default_rng(0), Dataset(list(COLORS))
    for number in range(count):
        boxes, rows = {}, []
        for column, color in enumerate(colors):
            x, y, width, height = (4 * rng.integers((0, 0, 10, 10), (5, 20, 16, 24))).tolist()
            boxes[color] = (84 * column + x, y, 84 * column + x + width, y + height)
            normalized_box = np.divide(
                (84 * column + x + width / 2, y + height / 2, width, height), size * 2
            )
            rows.append(" ".join(map(str, [dataset.classes.index(color), *normalized_box])))
        file = directory / f"{number}.png"
        draw_scene(size, **boxes).save(file)
        file.with_suffix(".txt").write_text("\n".join(rows))
        labels = [Box(dataset.classes.index(color), *box) for color, box in boxes.items()]
        dataset.samples.append(Sample(file, size, labels))
    return dataset


def list_image_paths(dataset):
    return [sample.image for sample in dataset.samples]
