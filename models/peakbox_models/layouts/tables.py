"""Decoding of tabular outputs, with one box and its scores per row, from an `OutputSpec`.

A feature map is treated as a table with one row per cell.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from peakbox.errors import BadParameter, ModelError
from peakbox_models.decoding.peaks import gather_rows, select_top_k
from peakbox_models.layouts.box_decoding import build_row_geometry, count_cells, decode_boxes
from peakbox_models.layouts.layout import (
    OutputDecoder,
    Outputs,
    SampleOutputs,
    are_integers,
    are_probabilities,
)
from peakbox_models.layouts.output_spec import OutputSlice, OutputSpec
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import divmod_indices

_HEAD_NAMES = ("boxes", "scores", "objectness", "classes")


def build_table_decoder(spec: OutputSpec, sample: SampleOutputs) -> OutputDecoder:
    """Return a decoder for `spec`, or raise BadParameter (a sentence fragment) on a mismatch."""
    _validate_spec(spec)
    for head in _HEAD_NAMES:
        sample.validate_slices(getattr(spec, head))
    try:
        heads = _TableDecoder(spec).extract_heads(sample.outputs)
    except (RuntimeError, IndexError) as error:
        raise BadParameter(
            f"the outputs cannot be concatenated into one table ({error})"
        ) from error
    _validate_heads(spec, heads)
    class_count = _infer_class_count(spec, heads, sample)
    table = _TableDecoder(
        spec, class_count, _infer_rows_per_cell(spec, heads["boxes"].shape[1], sample)
    )
    return OutputDecoder(class_count, table.extract_heads, table.decode, spec=spec)


def match_table(
    sample: SampleOutputs, spec_text: str, table_name: str = ""
) -> OutputDecoder | None:
    """Return a decoder for `spec_text`, or None on a mismatch. `@` stands for `table_name`."""
    spec = OutputSpec.parse(spec_text)
    resolved_slices = {
        head: tuple(
            output_slice._replace(name=table_name) if output_slice.name == "@" else output_slice
            for output_slice in slices
        )
        for head in _HEAD_NAMES
        if (slices := getattr(spec, head))
    }
    with suppress(BadParameter):
        return build_table_decoder(spec.model_copy(update=resolved_slices), sample)
    return None


def find_single_table(sample: SampleOutputs) -> str | None:
    """Return the name of the only output, if it has three axes."""
    # Ignore the raw 5-D level maps that older YOLOv5 files also output.
    names = [name for name, output in sample.outputs.items() if output.dim() != 5]
    return names[0] if len(names) == 1 and sample.outputs[names[0]].dim() == 3 else None


def infer_top_k_spec(sample: SampleOutputs, table_name: str) -> str:
    """Return a partial spec if the rows are (box, score, class) sorted by score, else ""."""
    rows = sample.outputs[table_name]
    if rows.shape[2] == 6 and are_integers(rows[..., 5]) and (rows[..., 4].diff() <= 0).all():
        return "boxes=@[0:4] scores=@[4] classes=@[5]"
    return ""


@dataclass(frozen=True)
class _TableDecoder:
    spec: OutputSpec
    class_count: int = 0
    rows_per_cell: int = 1

    def extract_heads(self, outputs: Outputs) -> Outputs:
        """Return each head as [N, rows, channels]."""
        heads = {}
        for head in _HEAD_NAMES:
            slices: tuple[OutputSlice, ...] = getattr(self.spec, head)
            levels = [
                self._flatten_to_rows(outputs[output_slice.name], level)[
                    ..., output_slice.start : output_slice.stop
                ]
                for level, output_slice in enumerate(slices)
            ]
            if levels:
                heads[head] = (torch.cat(levels, 1) if len(levels) > 1 else levels[0]).float()
        return heads

    def _flatten_to_rows(self, output: Tensor, level: int) -> Tensor:
        axes, anchors = self.spec.axes, self.spec.anchors
        if output.dim() == 2:
            return output[..., None]
        if axes == "channels-first" or (axes is None and output.dim() == 4):
            output = output.movedim(1, -1)
        if anchors and output.dim() == 4:  # channels are anchor-major
            output = output.unflatten(3, (len(anchors[level]), -1))
            if self.spec.coding != "ssd":
                output = output.movedim(3, 1)
        return output.flatten(1, -2)

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        table = self._compute_scores(maps)
        if self.spec.classes:
            scores, rows = select_top_k(table[..., 0], context.top_k)
            classes = maps["classes"].compute_dense()[..., 0].gather(1, rows).round().long()
            classes = classes - int(self.spec.background == "first")
            scores = torch.where((classes >= 0) & (classes < self.class_count), scores, 0)
            classes = classes.clamp(0, self.class_count - 1)
        elif self.spec.report == "every-class":
            scores, flat_indices = select_top_k(table.flatten(1), context.top_k)
            rows, classes = divmod_indices(flat_indices, self.class_count)
        else:
            scores, rows = select_top_k(table.amax(2), context.top_k)
            classes = gather_rows(table, rows).argmax(2)

        geometry = None
        if self.spec.strides:
            all_geometry = build_row_geometry(self.spec, self.rows_per_cell, context)
            geometry = all_geometry.index_select(0, rows.flatten()).view(*rows.shape, 5)
        boxes = decode_boxes(
            self.spec, gather_rows(maps["boxes"].compute_dense(), rows), geometry, context
        )
        return Candidates(boxes, scores.relu(), classes)

    def _compute_scores(self, maps: HeadOutputs) -> Tensor:
        """Return probabilities [N, rows, classes], or [N, rows, 1] if each row has a class ID."""
        activation, background = self.spec.activation, self.spec.background
        scores = maps["scores"].compute_dense()
        if activation != "none":
            scores = scores.sigmoid() if activation == "sigmoid" else scores.softmax(2)
        if background != "none" and not self.spec.classes:
            scores = scores[..., 1:] if background == "first" else scores[..., :-1]
        if self.spec.objectness:
            objectness = maps["objectness"].compute_dense()
            scores = scores * (objectness if activation == "none" else objectness.sigmoid())
        return scores


def _validate_spec(spec: OutputSpec) -> None:
    if not (spec.boxes and spec.scores) or spec.size or spec.offset:
        raise BadParameter("it needs either boxes and scores, or heat and size")
    if spec.coding or spec.anchors:
        if not spec.coding or not 0 < len(spec.anchors) == len(spec.strides):
            raise BadParameter("anchors need a coding, and a group of sizes for each of strides")
        if spec.form or spec.units or spec.sizes != "plain":
            raise BadParameter("with anchors, coding replaces form, units and sizes")
        return
    if spec.form is None or spec.units is None:
        raise BadParameter("boxes need a form and units")
    needs_strides = spec.units == "cells" or spec.form == "distances"
    if needs_strides != bool(spec.strides):
        raise BadParameter("strides must be set if and only if units=cells or form=distances")
    if spec.sizes == "bins" and spec.form != "distances":
        raise BadParameter("sizes=bins requires form=distances")
    if spec.sizes == "log" and spec.form == "corners":
        raise BadParameter("sizes=log is incompatible with form=corners")


def _validate_heads(spec: OutputSpec, heads: Outputs) -> None:
    if len({head.shape[1] for head in heads.values()}) > 1:
        counts = ", ".join(f"{name} {head.shape[1]}" for name, head in heads.items())
        raise BadParameter(f"the heads have different row counts ({counts}). Check axes")
    channels = {name: head.shape[2] for name, head in heads.items()}
    bins = max(2, channels["boxes"] // 4) if spec.sizes == "bins" else 1
    expected_channels = {"boxes": 4 * bins, "objectness": 1, "classes": 1}
    if spec.classes:
        expected_channels["scores"] = 1
    for name, count in channels.items():
        if count != expected_channels.get(name, count):
            raise BadParameter(
                f"{name} has {count} channels, and must have {expected_channels[name]}. Check "
                "axes, or select channels as in output[0:4]"
            )
    if spec.activation == "none":
        for name in heads.keys() & {"scores", "objectness"}:
            if not are_probabilities(heads[name]):
                raise BadParameter(f"{name} is not between 0 and 1. Give an activation")


def _infer_class_count(spec: OutputSpec, heads: Outputs, sample: SampleOutputs) -> int:
    if not spec.classes:
        count = heads["scores"].shape[2] - (spec.background != "none")
        if count < 1:
            raise BadParameter("scores has no channel for a class")
        return count
    if not are_integers(heads["classes"]):
        raise BadParameter("classes has non-integer values")
    if sample.class_count is None:
        raise ModelError("The file does not say how many classes it has. Name them with --labels.")
    return sample.class_count


def _infer_rows_per_cell(spec: OutputSpec, row_count: int, sample: SampleOutputs) -> int:
    if not spec.strides:
        return 1
    anchor_counts = [len(level) for level in spec.anchors] or [1] * len(spec.strides)
    expected = sum(
        count * count_cells(sample.width, sample.height, (stride,))
        for count, stride in zip(anchor_counts, spec.strides, strict=True)
    )
    if row_count % expected or (spec.anchors and row_count != expected):
        raise BadParameter(f"there are {row_count} rows, and those strides give {expected}")
    return row_count // expected
