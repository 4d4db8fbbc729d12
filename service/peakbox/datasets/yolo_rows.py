"""Rows of a YOLO label file: a class ID, then a normalized box or polygon."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from peakbox.datasets.shapes import Corners, compute_point_bounds
from peakbox.errors import BadParameter
from peakbox.files import MAX_TEXT_BYTES, read_text
from peakbox.type_aliases import Point

# The content of a row with more than six values.
LongRowFormat = Literal["outlines", "landmarks"]

_KEYPOINT_MARGIN = 0.1  # tolerance outside the box, as a fraction of its size


class Row(NamedTuple):
    line: int
    class_id: int
    values: list[float]

    @property
    def is_long(self) -> bool:
        return len(self.values) > 5  # a box's fifth value is a score


def read_rows(file: Path) -> list[Row]:
    """Parse `file`. Raise ValueError unless each line has a class ID and 4 or more values."""
    lines = [
        (line_number, [_parse_float(field) for field in fields])
        for line_number, line in enumerate(read_text(file, MAX_TEXT_BYTES).splitlines(), 1)
        if (fields := _split_fields(line.partition("#")[0]))
    ]
    if len(lines) > 1 and all(map(math.isnan, lines[0][1])):
        del lines[0]  # a header row
    rows = []
    for line, values in lines:
        if len(values) < 5 or not all(map(math.isfinite, values)):
            raise _build_row_error(line)
        if not values[0].is_integer() or values[0] < 0:
            raise ValueError(
                f"line {line} has class {values[0]:g}: expected a non-negative integer"
            )
        rows.append(Row(line, int(values[0]), values[1:]))
    return rows


def has_label_rows(file: Path) -> bool:
    """Return whether `file` has YOLO labels, and not an image list, caption or note."""
    try:
        return bool(read_rows(file))
    except (ValueError, BadParameter):
        return False


def compute_row_bounds(row: Row, row_format: LongRowFormat) -> Corners:
    # A segmentation or an oriented box.
    is_polygon = row.is_long and row_format == "outlines"
    coordinates = row.values if is_polygon else row.values[:4]
    if len(coordinates) % 2:
        raise _build_row_error(row.line)
    if not all(-0.5 < value < 1.5 for value in coordinates):  # a box may reach past the edge
        raise ValueError(
            f"line {row.line} has a value far outside 0 to 1. Divide pixels by the image's size"
        )
    if is_polygon:
        return compute_point_bounds(_extract_points(coordinates, 2))
    x, y, width, height = coordinates
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def infer_long_row_format(long_rows: Sequence[Row]) -> LongRowFormat | None:
    """Infer the format of a dataset's long rows by majority, or return None on a tie."""
    if len({len(row.values) for row in long_rows}) != 1:
        return "outlines"  # every object would have the same keypoint count
    votes = Counter(_classify_long_row(row.values) for row in long_rows)
    if votes["landmarks"] == votes["outlines"]:
        return None
    return "landmarks" if votes["landmarks"] > votes["outlines"] else "outlines"


def _classify_long_row(values: list[float]) -> LongRowFormat | None:
    (x, y, width, height), rest = values[:4], values[4:]
    flags = rest[2::3] if len(rest) % 3 == 0 else []
    if -1 in rest or (2 in flags and set(flags) <= {0, 1, 2}):
        return "landmarks"  # visibility flags

    def is_in_box(point: Point) -> bool:
        max_offset = 0.5 + _KEYPOINT_MARGIN
        return abs(point[0] - x) <= max_offset * width and abs(point[1] - y) <= max_offset * height

    def has_keypoints(length: int) -> bool:
        """Test for keypoints of `length` values (2, or 3 with a score). (0, 0) is hidden."""
        if len(rest) % length:
            return False
        return all(point == (0, 0) or is_in_box(point) for point in _extract_points(rest, length))

    box_fits = min(x - width / 2, y - height / 2, 1 - x - width / 2, 1 - y - height / 2) > -0.05
    if not (box_fits and (has_keypoints(2) or has_keypoints(3))):
        return "outlines"
    if len(rest) % 2 or not is_in_box((width, height)):
        return "landmarks"  # a polygon's second vertex would be near the others
    # A small polygon also fits in that box, but keypoints span much of theirs.
    x1, y1, x2, y2 = compute_point_bounds(_extract_points(values, 2))
    return "outlines" if x2 - x1 < width / 3 and y2 - y1 < height / 3 else None


def _extract_points(values: list[float], step: int) -> list[Point]:
    return list(zip(values[::step], values[1::step], strict=True))


def _split_fields(line: str) -> list[str]:
    """Split `line`. Commas are decimal separators if it has enough fields without them."""
    fields = [stripped for field in re.split(r"[\s;]+", line) if (stripped := field.strip(',"'))]
    if len(fields) >= 5:
        return [field.replace(",", ".") for field in fields]
    return [stripped for field in re.split(r"[\s;,]+", line) if (stripped := field.strip('"'))]


def _parse_float(field: str) -> float:
    try:
        return float(field)
    except ValueError:
        return math.nan


def _build_row_error(line: int) -> ValueError:
    return ValueError(
        f"line {line} is not five numbers: class, center x, center y, width and height"
    )
