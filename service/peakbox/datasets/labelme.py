"""labelme: a JSON file for each image."""

import math
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from peakbox.datasets.dataset import ClassList, Dataset, Sample, parse_image_size
from peakbox.datasets.image_paths import parse_portable_path
from peakbox.datasets.shapes import (
    Corners,
    Shape,
    build_skipped_shape_notes,
    compute_ellipse_bounds,
    compute_point_bounds,
    convert_shapes_to_boxes,
)
from peakbox.errors import BadParameter, format_validation_error
from peakbox.files import read_text

_MAX_BYTES = 200_000_000  # a file may embed its image
_NON_AREA_TYPES = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


class _Shape(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    label: str = Field(min_length=1)
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)
    shape_type: str | None = None  # early versions had only polygons
    group_id: str | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    image_path: str = Field("", alias="imagePath")
    width: FiniteFloat | None = Field(None, alias="imageWidth")
    height: FiniteFloat | None = Field(None, alias="imageHeight")


def is_labelme(file: Path) -> bool:
    """Detect the format by its keys, so that a malformed file is still reported."""
    if not file.is_file() or file.stat().st_size > _MAX_BYTES:
        return False
    data = file.read_bytes()
    return b'"shapes"' in data and b'"imagePath"' in data


def resolve_image_path(file: Path) -> Path | None:
    """Return the file's `imagePath`, or None if that image does not exist."""
    try:
        image = file.parent / parse_portable_path(_parse_file(file).image_path)
    except BadParameter:
        return None
    return image if image.is_file() else None


def read_labelme(labels: dict[Path, Path]) -> Dataset:
    """Read `labels`, a file per image. Class IDs follow the order of first occurrence."""
    classes = ClassList()
    dataset = Dataset(classes.names, has_free_text_names=True)
    skipped: Counter[str] = Counter()
    for image, file in labels.items():
        try:
            document = _parse_file(file)
            shapes = _parse_shapes(document, skipped)
        except BadParameter as error:
            dataset.skip_image(file, str(error))
            continue
        size = parse_image_size(document.width, document.height)
        dataset.add_sample(Sample(image, size, convert_shapes_to_boxes(shapes, classes)), file)
    dataset.notes += build_skipped_shape_notes(skipped)
    return dataset


def _parse_file(file: Path) -> _File:
    try:
        return _File.model_validate_json(read_text(file, _MAX_BYTES))
    except ValidationError as error:
        raise BadParameter(f"invalid labelme JSON ({format_validation_error(error)})") from None


def _parse_shapes(document: _File, skipped: Counter[str]) -> list[Shape]:
    shapes = []
    for shape in document.shapes:
        if shape.shape_type in _NON_AREA_TYPES:
            skipped[shape.shape_type] += 1
        elif shape.label in _RESERVED_LABELS:
            skipped[shape.label] += 1
        else:
            is_segmentation = shape.shape_type in (None, "polygon", "mask")
            shapes.append(
                Shape(shape.label, _compute_bounds(shape), shape.group_id, is_segmentation)
            )
    return shapes


def _compute_bounds(shape: _Shape) -> Corners:
    kind, points = shape.shape_type or "polygon", shape.points
    if kind == "circle":  # the center and a point on the circle
        radius = math.dist(points[0], points[-1])
        return compute_ellipse_bounds(points[0], (radius, radius))
    if kind == "mask":  # its first and last pixels
        x1, y1, x2, y2 = map(int, compute_point_bounds(points))
        return x1, y1, x2 + 1, y2 + 1
    # Other types, such as rotated rectangles, list their vertices. Two points are ambiguous.
    if kind not in ("rectangle", "polygon") and len(points) < 3:
        raise BadParameter(f"the shape type {kind[:40]!r} is not supported")
    return compute_point_bounds(points)
