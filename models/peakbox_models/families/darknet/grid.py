"""Decoding of YOLOv1's [detection] layer: several boxes and one class vector per cell."""

from dataclasses import dataclass

import torch
from torch import Tensor

from peakbox_models.families.darknet.cfg import Section
from peakbox_models.ops import stack_sizes


@dataclass(frozen=True)
class GridHead:
    """A [detection] layer. Its outputs have no activation, so a score can exceed 1."""

    side: int
    boxes_per_cell: int
    class_count: int
    softmax: bool
    sqrt: bool

    @classmethod
    def from_section(cls, section: Section, value_count: int) -> "GridHead":
        side, boxes_per_cell = (
            section.get_int("side", 7, minimum=1),
            section.get_int("num", 1, minimum=1),
        )
        class_count = section.get_int("classes", 1, minimum=1)
        if section.get_int("coords", 4) != 4:
            raise section.create_error("only coords=4 is supported")
        if value_count != (required_count := side * side * (class_count + 5 * boxes_per_cell)):
            raise section.create_error(
                f"side={side}, num={boxes_per_cell} and classes={class_count} need "
                f"output={required_count} in the previous layer, which has {value_count}"
            )
        flags = (bool(section.get_int(key, 0)) for key in ("softmax", "sqrt"))
        return cls(side, boxes_per_cell, class_count, *flags)

    def decode(self, raw: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
        """Return boxes [N, R, 4] in input pixels and scores [N, C, R], for all R boxes."""
        cell_count = self.side**2
        lengths = [
            cell_count * self.class_count,
            cell_count * self.boxes_per_cell,
            cell_count * self.boxes_per_cell * 4,
        ]
        parts = raw.flatten(1).split(lengths, 1)
        classes, confidences, boxes = (part.unflatten(1, (cell_count, -1)) for part in parts)
        if self.softmax:
            classes = classes.softmax(2)
        xy, size = boxes.unflatten(2, (-1, 4)).split(2, 3)
        cell_origins = raw.new_tensor(
            [[(x, y)] for y in range(self.side) for x in range(self.side)]
        )
        center = (cell_origins + xy) / self.side
        half_size = (size * size if self.sqrt else size) / 2
        input_size = stack_sizes(raw, width, height).repeat(2)
        boxes = torch.cat([center - half_size, center + half_size], 3) * input_size
        scores = classes.mT[..., None] * confidences[:, None]  # [N, C, cells, boxes]
        return boxes.flatten(1, 2), scores.flatten(2)
