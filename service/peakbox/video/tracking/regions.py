"""Counting lines and zones, in pixel coordinates of the displayed frame."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from peakbox.errors import BadParameter
from peakbox.type_aliases import Point


@dataclass(frozen=True)
class Line:
    name: str
    start: Point
    end: Point

    @classmethod
    def parse(cls, text: str) -> "Line":
        points = _parse_points(text)
        if len(points) != 2 or points[0] == points[1]:
            raise BadParameter(f"Invalid line {text!r}: expected two distinct points, x1,y1,x2,y2.")
        _validate_pixel_units(points, text)
        return cls(text, *points)

    @property
    def directions(self) -> tuple[str, str]:
        """The direction names toward the positive and the negative side of the line."""
        dx, dy = self.end[0] - self.start[0], self.end[1] - self.start[1]
        if abs(dx) >= abs(dy):
            return ("down", "up") if dx > 0 else ("up", "down")
        return ("left", "right") if dy > 0 else ("right", "left")

    def compute_signed_distance(self, point: Point) -> float:
        """Return the signed distance from `point` to the infinite line."""
        return _cross_product(self.start, self.end, point) / math.dist(self.start, self.end)

    def intersects_step(self, before: Point, after: Point) -> bool:
        """Return whether a step that changes side passes between the segment's endpoints."""
        return _passes_between(self.start, self.end, before, after)


@dataclass(frozen=True)
class Zone:
    name: str
    vertices: tuple[Point, ...]

    @classmethod
    def parse(cls, text: str) -> "Zone":
        points = _parse_points(text)
        if len(points) == 2:
            (x1, y1), (x2, y2) = points
            points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
        if len(set(points)) < 3:
            raise BadParameter(
                f"Invalid zone {text!r}: expected a rectangle x1,y1,x2,y2, or at least 3 vertices."
            )
        _validate_pixel_units(points, text)
        return cls(text, tuple(points))

    def contains(self, point: Point) -> bool:
        """Test whether `point` is inside the polygon, by ray casting."""
        x, y = point
        crossing_count = 0
        for (x1, y1), (x2, y2) in self._iter_edges():
            if (y1 > y) != (y2 > y) and x < x1 + (y - y1) / (y2 - y1) * (x2 - x1):
                crossing_count += 1
        return crossing_count % 2 == 1

    def find_intersections(self, before: Point, after: Point) -> list[float]:
        """Return the sorted fractions of the step at which it intersects the boundary."""
        fractions = []
        for start, end in self._iter_edges():
            first, second = _cross_product(start, end, before), _cross_product(start, end, after)
            if (first > 0) != (second > 0) and _passes_between(start, end, before, after):
                fractions.append(first / (first - second))
        return sorted(fractions)

    def compute_boundary_distance(self, point: Point) -> float:
        distances = []
        for (x1, y1), (x2, y2) in self._iter_edges():
            dx, dy = x2 - x1, y2 - y1
            projection = ((point[0] - x1) * dx + (point[1] - y1) * dy) / (dx**2 + dy**2 or 1)
            fraction = min(1, max(0, projection))
            distances.append(math.dist(point, (x1 + fraction * dx, y1 + fraction * dy)))
        return min(distances)

    def _iter_edges(self) -> Iterator[tuple[Point, Point]]:
        return pairwise([*self.vertices, self.vertices[0]])


def _passes_between(start: Point, end: Point, before: Point, after: Point) -> bool:
    return _cross_product(before, after, start) * _cross_product(before, after, end) <= 0


def _cross_product(start: Point, end: Point, point: Point) -> float:
    """Return (end - start) x (point - start): positive on the right, with y pointing down."""
    return (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])


def _validate_pixel_units(points: list[Point], text: str) -> None:
    if all(0 <= value <= 1 for point in points for value in point):
        raise BadParameter(
            f"{text!r} looks like normalized coordinates. Specify lines and zones in pixels."
        )


def _parse_points(text: str) -> list[Point]:
    """Parse coordinate pairs. Return an empty list if `text` is invalid."""
    try:
        numbers = [float(token) for token in re.findall(r"[^\s,;()\[\]]+", text)]
        points = list(zip(numbers[::2], numbers[1::2], strict=True))
    except ValueError:
        return []
    return points if all(map(math.isfinite, numbers)) else []
