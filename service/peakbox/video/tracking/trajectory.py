"""The path of an object's center, including the parts at and beyond the frame's borders.

A box that the frame clips has its center further inside than the object's, and an object enters
and leaves between frames. Without a correction, a line near a border would count nothing.
"""

from dataclasses import dataclass

from peakbox.type_aliases import Point, Size

Box = tuple[float, float, float, float]

# The borders are indexed like a box: left, top, right, bottom.
_BORDERS = range(4)
_BORDER_TOLERANCE = 0.05  # in box sizes: a box this close to a border is clipped
_MIN_DISPLACEMENT = 0.1  # in box sizes: less may be jitter


@dataclass
class Trajectory:
    first_box: Box
    box: Box
    center: Point
    is_in_first_frame: bool
    full_size: Point = (0, 0)  # the latest unclipped width and height
    step: Point = (0, 0)  # the latest displacement per frame
    entry_borders: list[int] | None = None  # those it may have entered by; None before a step

    @classmethod
    def from_box(cls, box: Box, is_in_first_frame: bool) -> "Trajectory":
        return cls(box, box, _compute_center(box), is_in_first_frame)

    def add_box(self, box: Box, frame_gap: int, frame_size: Size | None) -> None:
        """Move to `box`, which was detected `frame_gap` frames after the previous one."""
        previous, self.box = self.box, box
        if frame_size is None:
            self.center = _compute_center(box)
            return
        center, full_size, step = list(_compute_center(box)), list(self.full_size), [0.0, 0.0]
        for axis in (0, 1):
            start, end = axis, axis + 2
            if not any(_is_clipped(previous, border, frame_size) for border in (start, end)):
                full_size[axis] = _get_extent(previous, axis)
            is_start_clipped = _is_clipped(box, start, frame_size)
            is_end_clipped = _is_clipped(box, end, frame_size)
            hidden = max(0, full_size[axis] - _get_extent(box, axis))
            center[axis] += (is_end_clipped - is_start_clipped) * hidden / 2
            # A clipped side does not move, so the faster side has the object's speed.
            step[axis] = max(box[start] - previous[start], box[end] - previous[end], key=abs)
        self.center, self.full_size = (center[0], center[1]), (full_size[0], full_size[1])
        self.step = (step[0] / frame_gap, step[1] / frame_gap)
        if self.entry_borders is None:
            self.entry_borders = [
                border
                for border in _BORDERS
                if _is_clipped(self.first_box, border, frame_size)
                or (
                    not self.is_in_first_frame
                    and _get_gap(self.first_box, border, frame_size)
                    < -self._get_outward_step(border)
                )
            ]

    def pop_origin(self, frame_size: Size) -> Point | None:
        """Return the center before the first detection, once the box has left its entry border."""
        for border in self.entry_borders or ():
            extent = _get_extent(self.box, border)
            first_gap = _get_gap(self.first_box, border, frame_size)
            if _get_gap(self.box, border, frame_size) - first_gap > _MIN_DISPLACEMENT * extent:
                self.entry_borders = []
                inner_gap = first_gap + _get_extent(self.first_box, border)
                gap = inner_gap - extent / 2 if self.is_in_first_frame else -extent / 2
                return _move_to_gap(_compute_center(self.first_box), border, gap, frame_size)
        return None

    def find_destination(self, frame_size: Size) -> Point | None:
        """Return the center after the last detection, if the object was leaving the frame."""
        for border in sorted(_BORDERS, key=self._get_outward_step, reverse=True):
            extent, step = _get_extent(self.box, border), self._get_outward_step(border)
            if step < max(map(abs, self.step)) / 2 or step <= 0:  # moves along this border
                break
            has_moved = (
                max(abs(a - b) for a, b in zip(self.box, self.first_box, strict=True))
                > _MIN_DISPLACEMENT * extent
            )
            if has_moved and _get_gap(self.box, border, frame_size) < max(
                step, _BORDER_TOLERANCE * extent
            ):
                gap = -max(extent, self.full_size[border % 2]) / 2
                return _move_to_gap(self.center, border, gap, frame_size)
        return None

    def _get_outward_step(self, border: int) -> float:
        return self.step[border % 2] * (-1 if border < 2 else 1)


def _compute_center(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _get_extent(box: Box, border: int) -> float:
    """Return the size of `box` perpendicular to `border`."""
    return box[border % 2 + 2] - box[border % 2]


def _get_gap(box: Box, border: int, frame_size: Size) -> float:
    return box[border] if border < 2 else frame_size[border % 2] - box[border]


def _is_clipped(box: Box, border: int, frame_size: Size) -> bool:
    return _get_gap(box, border, frame_size) <= 1 + _BORDER_TOLERANCE * _get_extent(box, border)


def _move_to_gap(point: Point, border: int, gap: float, frame_size: Size) -> Point:
    """Return `point` moved to the distance `gap` inside `border`."""
    value = gap if border < 2 else frame_size[border % 2] - gap
    return (point[0], value) if border % 2 else (value, point[1])
