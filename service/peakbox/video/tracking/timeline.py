"""A common coordinate system and clock for the frames of one recording."""

from dataclasses import dataclass
from typing import Any

from peakbox.type_aliases import Size

_MAX_LOST_SECONDS, _MAX_LOST_FRAMES = 2.0, 3


@dataclass
class Timeline:
    """Frame times that continue across files, and the scale to the first frame's pixels."""

    frame_count: int = 0
    time: float = 0  # of the latest frame
    interval: float = 0  # between the latest two frames
    offset: float = 0  # the start time of the current file
    size: Size | None = None  # of the first frame
    scale: tuple[float, float, float, float] = (1, 1, 1, 1)  # multiplies the latest frame's boxes

    def add_frame(self, time: float, size: Size | None) -> None:
        """Advance to the next frame. A `time` that restarts begins the next file."""
        if self.frame_count:
            if time == 0 or time + self.offset < self.time - self.interval:
                self.offset = self.time + self.interval - time
            self.interval = max(0, time + self.offset - self.time)
        self.frame_count += 1
        self.time = max(self.time, time + self.offset)
        if size is not None:
            self.size = self.size or size
            x_scale, y_scale = self.size[0] / size[0], self.size[1] / size[1]
            self.scale = (x_scale, y_scale, x_scale, y_scale)

    def is_expired(self, last_frame: Any, last_time: Any) -> Any:
        """Return whether a track last detected then has ended. Accepts scalars or arrays."""
        return (self.frame_count - last_frame > _MAX_LOST_FRAMES) & (
            self.time - last_time > _MAX_LOST_SECONDS
        )
