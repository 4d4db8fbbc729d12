"""YOLO text format: one file per image, with a class ID and a normalized box per line."""

from collections.abc import Sequence
from pathlib import Path

from peakbox.datasets.box_checks import CXCYWH, validate_box_format
from peakbox.datasets.dataset import Box, ClassList, Dataset, Sample
from peakbox.datasets.yolo_names import MAX_UNNAMED_CLASSES, YoloNames
from peakbox.datasets.yolo_rows import (
    LongRowFormat,
    Row,
    compute_row_bounds,
    infer_long_row_format,
    read_rows,
)
from peakbox.errors import BadParameter


def read_yolo(images: Sequence[Path], labels: dict[Path, Path], names: YoloNames) -> Dataset:
    """Read YOLO labels. An image with no label file is a background image.

    If `names` has no class names, each class is named by its ID.
    """
    files = [labels[image] for image in images if image in labels]
    name_lists = list(dict.fromkeys(names.by_directory[file.parent] for file in files))
    classes = ClassList(name_lists[0])
    class_ids = {
        name_list: [classes.get_or_add_id(name) for name in name_list]
        for name_list in name_lists[1:]
    }
    class_ids[name_lists[0]] = list(range(len(name_lists[0])))
    ids_by_directory = {
        directory: class_ids.get(name_list, [])
        for directory, name_list in names.by_directory.items()
    }
    dataset = Dataset(
        classes.names, issues=list(names.issues), has_free_text_names=len(name_lists) > 1
    )

    rows: dict[Path, list[Row]] = {}
    for file in files:
        try:
            rows[file] = read_rows(file)
        except (ValueError, BadParameter) as error:
            dataset.skip_image(file, str(error))
    all_rows = [row for file_rows in rows.values() for row in file_rows]
    row_format = "landmarks" if names.has_keypoints else _resolve_long_row_format(all_rows, dataset)
    short_row_boxes = [row.values[:4] for row in all_rows if not row.is_long]
    validate_box_format(short_row_boxes, CXCYWH, files[0].parent)

    for image in images:
        if image not in labels:
            dataset.add_sample(Sample(image, None, []), image)
        elif (file := labels[image]) in rows:
            try:
                boxes = [
                    _parse_box(row, ids_by_directory[file.parent], row_format) for row in rows[file]
                ]
            except ValueError as error:
                dataset.skip_image(file, str(error))
                continue
            class_count = max((box.class_id + 1 for box in boxes), default=0)
            dataset.classes += map(str, range(len(dataset.classes), class_count))
            dataset.add_sample(Sample(image, None, boxes, is_normalized=True), file)
    return dataset


def _resolve_long_row_format(rows: Sequence[Row], dataset: Dataset) -> LongRowFormat:
    row_format = infer_long_row_format([row for row in rows if row.is_long])
    if row_format is None:
        dataset.notes.append(
            "The labels' long rows may be outlines, or boxes followed by landmarks. They are read "
            "as outlines. For landmarks, add `kpt_shape` to data.yaml."
        )
    return row_format or "outlines"


def _parse_box(row: Row, class_ids: Sequence[int], row_format: LongRowFormat) -> Box:
    """Convert `row` to a box. If `class_ids` is empty, keep the row's class ID."""
    class_id, class_count = row.class_id, len(class_ids) or MAX_UNNAMED_CLASSES
    if class_id >= class_count:
        raise ValueError(
            f"line {row.line} has class {class_id:g}, and the classes are 0 to {class_count - 1}"
        )
    return Box(class_ids[class_id] if class_ids else class_id, *compute_row_bounds(row, row_format))
