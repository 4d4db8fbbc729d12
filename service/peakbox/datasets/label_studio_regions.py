"""Conversion of one image's Label Studio regions to normalized boxes."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat

from peakbox.datasets.dataset import parse_image_size, read_oriented_size
from peakbox.datasets.masks import compute_component_bounds
from peakbox.datasets.shapes import (
    Corners,
    Shape,
    compute_ellipse_bounds,
    compute_point_bounds,
    compute_rotated_box_bounds,
)
from peakbox.type_aliases import Size

_REGION_KINDS = ("rectangle", "ellipse", "polygon", "vector", "brush", "magicwand", "keypoint")
# A result with any of these keys describes a region.
_GEOMETRY_KEYS = {"x", "points", "vertices", "rle", "imageDataURL", "sequence"}


class AnnotationResult(BaseModel):
    id: str | int | None = None
    type: str = ""
    to_name: str | None = None  # the name of its Image tag
    value: dict[str, Any] = {}
    original_width: FiniteFloat | None = None
    original_height: FiniteFloat | None = None

    @property
    def kind(self) -> str:
        """`rectangle` for a Rectangle tag and for a RectangleLabels tag."""
        return self.type.lower().removesuffix("labels")

    @property
    def has_geometry(self) -> bool:
        return not _GEOMETRY_KEYS.isdisjoint(self.value)


class _Rectangle(BaseModel):
    """In percent of the image size, rotated clockwise about (x, y)."""

    x: FiniteFloat
    y: FiniteFloat
    width: FiniteFloat
    height: FiniteFloat
    rotation: FiniteFloat | None = 0


class _Ellipse(BaseModel):
    """In percent of the image size, centered on and rotated about (x, y)."""

    x: FiniteFloat
    y: FiniteFloat
    radius_x: FiniteFloat = Field(alias="radiusX")
    radius_y: FiniteFloat = Field(alias="radiusY")
    rotation: FiniteFloat | None = 0


class _Polygon(BaseModel):
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)


class _Vertex(BaseModel):
    x: FiniteFloat
    y: FiniteFloat
    is_curved: bool = Field(False, alias="isBezier")


class _Vector(BaseModel):
    vertices: list[_Vertex] = Field(min_length=1)


class _Brush(BaseModel):
    rle: list[Annotated[int, Field(ge=0, le=255)]]


def parse_regions(
    results: list[AnnotationResult], image: Path, skipped: Counter[str]
) -> list[Shape]:
    """Convert `results` to shapes, counting regions with no area in `skipped`.

    Raise ValueError for an unsupported region.
    """
    # With separate Rectangle and Labels tags, a region is two results of one id.
    with_id = [item for item in results if item.id is not None]
    labels_by_id = {item.id: item.value.get("labels") for item in with_id if item.type == "labels"}
    known_ids = {item.id for item in with_id if item.kind in _REGION_KINDS}
    shapes = []
    for result in results:
        if result.kind not in _REGION_KINDS:
            if result.has_geometry and result.id not in known_ids:
                raise ValueError(f"the region type {result.type[:40]!r} is not supported")
            continue
        for corners in _compute_region_bounds(result, image):
            if corners is None:
                skipped[result.kind] += 1
                continue
            labels = result.value.get(f"{result.kind}labels") or labels_by_id.get(result.id)
            if not (labels and isinstance(labels, list)):
                raise ValueError(f"a region of the type {result.kind} has no label")
            shapes += [Shape(str(label).strip(), corners) for label in labels]
    return shapes


def _compute_region_bounds(result: AnnotationResult, image: Path) -> list[Corners | None]:
    """Return the region's normalized boxes, with None for a part that has no area."""
    if result.kind == "rectangle":
        return [_compute_rectangle_bounds(result, image)]
    if result.kind == "ellipse":
        return [_compute_ellipse_bounds(result, image)]
    if result.kind == "polygon":
        points = _Polygon.model_validate(result.value).points
        return [compute_point_bounds((x / 100, y / 100) for x, y in points)]
    if result.kind == "vector" and result.value.get("closed"):
        vertices = _Vector.model_validate(result.value).vertices
        if any(vertex.is_curved for vertex in vertices):
            raise ValueError("a vector has curved sides, which are not supported")
        return [compute_point_bounds((vertex.x / 100, vertex.y / 100) for vertex in vertices)]
    if result.kind in ("brush", "magicwand"):
        return _compute_brush_bounds(result, image)
    return [None]


def _compute_brush_bounds(result: AnnotationResult, image: Path) -> list[Corners | None]:
    size = _get_image_size(result, image)
    components = compute_component_bounds(bytes(_Brush.model_validate(result.value).rle), size)
    if not components:  # the mask was completely erased
        return [None]
    return [None if box is None else _normalize_box(box, size) for box in components]


def _compute_rectangle_bounds(result: AnnotationResult, image: Path) -> Corners:
    box = _Rectangle.model_validate(result.value)
    # Rotate in pixels, since normalized coordinates do not preserve lengths.
    width, height = size = _get_image_size(result, image) if box.rotation else (1, 1)
    x, y = box.x / 100 * width, box.y / 100 * height
    unrotated = (x, y, x + box.width / 100 * width, y + box.height / 100 * height)
    return _normalize_box(
        compute_rotated_box_bounds(unrotated, box.rotation or 0, pivot=(x, y)), size
    )


def _compute_ellipse_bounds(result: AnnotationResult, image: Path) -> Corners:
    ellipse = _Ellipse.model_validate(result.value)
    width, height = size = _get_image_size(result, image) if ellipse.rotation else (1, 1)
    center = ellipse.x / 100 * width, ellipse.y / 100 * height
    radii = ellipse.radius_x / 100 * width, ellipse.radius_y / 100 * height
    return _normalize_box(compute_ellipse_bounds(center, radii, ellipse.rotation or 0), size)


def _get_image_size(result: AnnotationResult, image: Path) -> Size:
    return parse_image_size(result.original_width, result.original_height) or read_oriented_size(
        image
    )


def _normalize_box(corners: Corners, size: Size) -> Corners:
    (x1, y1, x2, y2), (width, height) = corners, size
    return x1 / width, y1 / height, x2 / width, y2 / height
