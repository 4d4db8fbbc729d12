"""Axis-aligned bounding boxes of rotated boxes, polygons and ellipses."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from peakbox.datasets.dataset import Box, ClassList
from peakbox.type_aliases import Point

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


class Shape(NamedTuple):
    label: str
    corners: Corners
    group: Hashable = None
    is_segmentation: bool = False  # a polygon or mask; an object may have several


def compute_point_bounds(points: Iterable[Point]) -> Corners:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_box_bounds(
    corners: Corners, degrees: float, pivot: Point | None = None
) -> Corners:
    """Return the bounds after clockwise rotation about `pivot` (default: the center)."""
    x1, y1, x2, y2 = corners
    if not degrees or x1 == x2 or y1 == y2:
        return corners
    px, py = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - px, y - py) for x in (x1, x2) for y in (y1, y2)]
    return compute_point_bounds(
        (px + x * cos - y * sin, py + x * sin + y * cos) for x, y in offsets
    )


def compute_ellipse_bounds(center: Point, radii: Point, degrees: float = 0) -> Corners:
    (x, y), (rx, ry) = center, radii
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def convert_shapes_to_boxes(shapes: Sequence[Shape], classes: ClassList) -> list[Box]:
    """Convert shapes to boxes, merging a group's shapes of one label if any is segmented."""
    segmented = {(shape.label, shape.group) for shape in shapes if shape.is_segmentation}
    objects: dict[tuple[str, Hashable], list[Point]] = {}
    for index, (label, (x1, y1, x2, y2), group, _) in enumerate(shapes):
        is_part = group is not None and (label, group) in segmented
        identity = ("group", group) if is_part else ("alone", index)
        objects.setdefault((label, identity), []).extend([(x1, y1), (x2, y2)])
    return [
        Box(classes.get_or_add_id(label), *compute_point_bounds(points))
        for (label, _), points in objects.items()
    ]


def build_skipped_shape_notes(kinds: Counter[str]) -> list[str]:
    """Return a note on `kinds`, the counts of shapes with no area, such as points."""
    if not kinds:
        return []
    counts = ", ".join(f"{count:,} of the kind {kind}" for kind, count in kinds.items())
    return [f"Shapes that give no box are left out: {counts}."]
