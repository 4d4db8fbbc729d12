"""Layouts for YOLOX and Ultralytics YOLO: one table, with a box and class scores per row."""

import re
from dataclasses import replace

import torch

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.layouts.box_decoding import count_cells
from peakbox_models.layouts.layout import Layout, OutputDecoder, SampleOutputs, is_center_format
from peakbox_models.layouts.tables import find_single_table, infer_top_k_spec, match_table

# P6 models have one more level, and tiny models one fewer.
_STRIDE_SETS = [(8, 16, 32), (8, 16, 32, 64), (16, 32)]
_WITH_OBJECTNESS = "boxes=@[0:4] objectness=@[4] scores=@[5:]"
_WITHOUT_OBJECTNESS = "boxes=@[0:4] scores=@[4:]"
# The earliest Ultralytics release known to predict at an NMS IoU of 0.5. 8.4.190 uses 0.7.
_FIRST_VERSION_WITH_LOWER_IOU = (8, 4, 255)


def _match_yolox(sample: SampleOutputs) -> OutputDecoder | None:
    table_name = find_single_table(sample)
    if table_name is None:
        return None
    rows = sample.outputs[table_name]
    for strides in _STRIDE_SETS:
        has_one_row_per_cell = rows.shape[1] == count_cells(sample.width, sample.height, strides)
        # Cell offsets and log sizes are small and can be negative.
        if has_one_row_per_cell and rows[..., :4].min() < 0 and rows[..., :2].abs().median() < 4:
            spec_text = f"{_WITH_OBJECTNESS} form=center units=cells sizes=log"
            return match_table(
                sample, f"{spec_text} strides={','.join(map(str, strides))}", table_name
            )
    return None


def _match_decoded_yolox(sample: SampleOutputs) -> OutputDecoder | None:
    if _has_anchors(sample):
        return None
    return _match_pixel_table(sample, _WITH_OBJECTNESS)


def _match_yolov5(sample: SampleOutputs) -> OutputDecoder | None:
    decoder = _match_pixel_table(sample, _WITH_OBJECTNESS)
    if decoder is None or decoder.class_count > 1 or not _has_anchors(sample):
        return decoder
    # Neither toolkit trains the class column of a single-class model. YOLOv5 initializes it near 1
    # and multiplies by it. In YOLOv7, which stores no `stride` metadata, it can stay near 0.5, and
    # the score is the objectness.
    if "stride" in sample.metadata:
        return decoder
    objectness_only = _match_pixel_table(sample, "boxes=@[0:4] scores=@[4]")
    assumption = "With one class, the score is taken to be objectness alone, as YOLOv7 has it."
    return objectness_only and replace(objectness_only, assumptions=(assumption,))


def _match_yolov8(sample: SampleOutputs) -> OutputDecoder | None:
    channels_first = _match_pixel_table(sample, f"{_WITHOUT_OBJECTNESS} axes=channels-first")
    decoder = channels_first or (
        None if _has_anchors(sample) else _match_pixel_table(sample, _WITHOUT_OBJECTNESS)
    )
    version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", sample.metadata.get("version", ""))
    if decoder and version and tuple(map(int, version.groups())) >= _FIRST_VERSION_WITH_LOWER_IOU:
        return replace(decoder, defaults=replace(_YOLOV8, nms=Nms(iou=0.5)))
    return decoder


def _match_yolov8_corners(sample: SampleOutputs) -> OutputDecoder | None:
    if "'nms': True" not in sample.metadata.get("args", ""):
        return None
    return _match_pixel_table(sample, f"{_WITHOUT_OBJECTNESS} axes=channels-first", "corners")


def _match_yolov10(sample: SampleOutputs) -> OutputDecoder | None:
    table_name = find_single_table(sample)
    if table_name is None or not (spec_text := infer_top_k_spec(sample, table_name)):
        return None
    boxes = sample.outputs[table_name][..., :4]
    is_end_to_end = sample.metadata.get("end2end") == "True"
    if boxes.max() < 2 or (is_center_format(boxes) and not is_end_to_end):
        return None
    return match_table(sample, f"{spec_text} form=corners units=pixels", table_name)


def _match_pixel_table(
    sample: SampleOutputs, spec_text: str, box_format: str = "center"
) -> OutputDecoder | None:
    """Match a table whose boxes are in pixels and are spread over the whole input."""
    table_name = find_single_table(sample)
    decoder = table_name and match_table(
        sample, f"{spec_text} form={box_format} units=pixels", table_name
    )
    if not decoder:
        return None
    boxes = decoder.extract_heads(sample.outputs)["boxes"]
    max_position = boxes[..., :2].amax((0, 1)) / torch.tensor([sample.width, sample.height])
    is_plausible = (max_position > 0.5).all() and is_center_format(boxes) == (
        box_format == "center"
    )
    return decoder if is_plausible else None


def _has_anchors(sample: SampleOutputs) -> bool:
    """Return whether there are three rows per cell, as only in YOLOv5 and YOLOv7."""
    counts = {3 * count_cells(sample.width, sample.height, strides) for strides in _STRIDE_SETS}
    return any(
        output.dim() == 3 and output.shape[1] in counts for output in sample.outputs.values()
    )


_GRAY = (114, 114, 114)
_YOLOX = InferenceDefaults(
    family="yolox",
    input=InputSpec(
        width=640,
        height=640,
        resize=Resize(mode="fit", rounding="floor", anchor="top-left", fill=_GRAY),
    ),
    normalization=Normalization(channels="bgr", std=(1 / 255, 1 / 255, 1 / 255)),
    nms=Nms(iou=0.65),
    top_k=2000,
)
_YOLOV5 = InferenceDefaults(
    family="yolo",
    input=InputSpec(width=640, height=640, resize=Resize(mode="fit", fill=_GRAY)),
    normalization=Normalization(),
    nms=Nms(iou=0.45),
    top_k=2000,
)
_YOLOV8 = replace(_YOLOV5, nms=Nms(iou=0.7))

LAYOUTS = [
    Layout("yolox", "[N, cells, 5 + classes], with boxes in cells", _YOLOX, _match_yolox, "YOLOX"),
    Layout(
        "yolox_decoded",
        "[N, cells, 5 + classes], with boxes in pixels, from BGR of 0 to 255",
        _YOLOX,
        _match_decoded_yolox,
        "YOLOX",
    ),
    Layout(
        "yolov5",
        "[N, anchors, 5 + classes], with boxes in pixels, from RGB of 0 to 1 (YOLOv5, 6 and 7)",
        _YOLOV5,
        _match_yolov5,
        "YOLOv5 and YOLOv7",
    ),
    Layout(
        "yolov8",
        "[N, 4 + classes, cells] or its transpose, with boxes in pixels and no objectness",
        _YOLOV8,
        _match_yolov8,
        "Ultralytics",
    ),
    Layout(
        "yolov8_corners",
        "[N, 4 + classes, cells], with corners in pixels, before the NMS of Ultralytics' nms=True",
        _YOLOV8,
        _match_yolov8_corners,
        "Ultralytics",
    ),
    Layout(
        "yolov10",
        "[N, rows, 6]: corners in pixels, score and class (YOLOv10, and YOLO26 end to end)",
        replace(_YOLOV5, nms=Nms(iou=1)),  # trained to predict one box per object
        _match_yolov10,
        "Ultralytics",
    ),
]
