"""Decoding of [yolo] and [region] layers, which predict deltas for each cell's anchors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from peakbox_models.families.darknet.cfg import Section
from peakbox_models.ops import divmod_indices, stack_sizes


@dataclass(frozen=True)
class AnchorHead:
    anchors: list[tuple[float, float]]
    class_count: int
    is_region: bool  # YOLOv2: anchors are in cells, and classes use a softmax
    scale_xy: float
    new_coords: bool  # scaled YOLOv4: the convolution has applied the sigmoid

    @classmethod
    def from_anchors(cls, anchors: Iterable[Sequence[float]], class_count: int) -> "AnchorHead":
        """Create a head with YOLOv3's box encoding."""
        return cls([(w, h) for w, h in anchors], class_count, False, 1, False)

    @classmethod
    def from_section(cls, section: Section, channels: int) -> "AnchorHead":
        is_region = section.kind == "region"
        if is_region:
            section = _remove_yolo_options(section)
        sides = section.get_numbers("anchors", float)
        anchor_count = section.get_int("num", 1, minimum=1)
        mask = (
            section.get_numbers("mask", int) if "mask" in section.options else range(anchor_count)
        )
        if not all(0 <= i < anchor_count for i in mask):
            raise section.create_error(
                f"mask indices must be from 0 to num - 1 (num={anchor_count})"
            )
        if len(sides) < (required_count := 2 * max(mask) + 2):
            raise section.create_error(
                f"anchors needs {required_count} numbers with commas, not {len(sides)}"
            )
        if len(sides) != 2 * anchor_count:
            section.add_warning(
                f"num={anchor_count} does not fit the {len(sides)} numbers in anchors, "
                "which are read in pairs from the first"
            )
        if is_region and (section.get_int("softmax", 0), section.get_int("coords", 4)) != (1, 4):
            raise section.create_error("only softmax=1 with coords=4 is supported")
        class_count = section.get_int("classes", 20, minimum=1)
        if channels != len(mask) * (class_count + 5):
            raise section.create_error(
                f"classes={class_count} with {len(mask)} anchors needs filters="
                f"{len(mask) * (class_count + 5)} in the previous layer, which has {channels}"
            )
        return cls(
            [(sides[2 * i], sides[2 * i + 1]) for i in mask],
            class_count,
            is_region,
            section.get_float("scale_x_y", 1),
            bool(section.get_int("new_coords", 0)),
        )

    def decode(self, raw: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
        """Return boxes [N, R, 4] in input pixels and scores [N, C, R], for all R anchors."""
        boxes, objectness, classes = self.decode_components(raw, width, height)
        return boxes, objectness * classes

    def decode_components(
        self, raw: Tensor, width: int, height: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes [N, R, 4], objectness [N, 1, R] and class probabilities [N, C, R]."""
        rows, columns = raw.shape[2:]
        xy, wh, objectness, classes = self._split_anchors(raw).split([2, 2, 1, self.class_count], 1)
        if self.new_coords:
            size_scale = (2 * wh) * (2 * wh)
        else:
            xy, size_scale, objectness = xy.sigmoid(), wh.exp(), objectness.sigmoid()
            classes = classes.softmax(1) if self.is_region else classes.sigmoid()

        stride = _compute_stride(raw, width, height).view(2, 1, 1)
        y, x = divmod_indices(torch.arange(rows * columns, device=raw.device), columns)
        cells = torch.stack([x, y])[:, None].to(raw.dtype)
        center = (xy * self.scale_xy + (cells - (self.scale_xy - 1) / 2)) * stride
        half_size = size_scale * (self.get_anchor_sizes(raw, width, height).T[:, :, None] / 2)
        boxes = torch.cat([center - half_size, center + half_size], 1)
        return boxes.flatten(2).transpose(1, 2), objectness.flatten(2), classes.flatten(2)

    def get_anchor_sizes(self, raw: Tensor, width: int, height: int) -> Tensor:
        """Return the anchor sizes [A, 2] in input pixels."""
        anchors = raw.new_tensor(self.anchors)
        return anchors * _compute_stride(raw, width, height) if self.is_region else anchors

    def get_logits(self, raw: Tensor) -> Tensor:
        """Return the objectness and class logits, as [N, R, 1 + C]."""
        values = self._split_anchors(raw)[:, 4:].flatten(2).mT
        return values.logit(1e-6) if self.new_coords else values

    def _split_anchors(self, raw: Tensor) -> Tensor:
        """Reshape `raw` to [N, 5 + C, A, H * W]."""
        return torch.unflatten(raw.flatten(2), 1, (len(self.anchors), -1)).transpose(1, 2)


def _remove_yolo_options(region: Section) -> Section:
    """Return a copy of `region` without [yolo]-only options. It shares the warnings list."""
    options = dict(region.options)
    for key in ("mask", "scale_x_y", "new_coords"):
        if options.pop(key, None) is not None:
            region.add_warning(f"{key} is for [yolo], and is skipped")
    return replace(region, options=options)


def _compute_stride(raw: Tensor, width: int, height: int) -> Tensor:
    return stack_sizes(raw, width, height) / stack_sizes(raw, raw.shape[3], raw.shape[2])
