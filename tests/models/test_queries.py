"""RF-DETR's background channel, whose index depends on the release that trained the model."""

import pytest
import torch

from peakbox_export.onnx_import.layout_choice import read_output_spec, select_layout
from peakbox_models.heads import HeadOutput
from peakbox_models.layouts.layout import SampleOutputs
from peakbox_models.layouts.registry import FILE_LAYOUTS
from peakbox_models.network import DecodeContext


@pytest.mark.parametrize(("outputs", "class_id"), [("background=last", 1), ("background=first", 0)])
def test_rfdetr_background_channel_follows_output_spec(outputs, class_id):
    logits = torch.tensor([-9.0, 9.0, -9.0]).repeat(2, 1, 1)
    boxes = torch.tensor([0.5, 0.5, 0.2, 0.2]).repeat(2, 1, 1)
    sample = SampleOutputs({"dets": boxes, "labels": logits}, 64, 64, class_count=2)

    _, decoder = select_layout(sample, FILE_LAYOUTS, None, read_output_spec(outputs))

    maps = {name: HeadOutput(head) for name, head in decoder.extract_heads(sample.outputs).items()}
    candidates = decoder.decode(maps, DecodeContext(64, 64, None, 1))
    assert (decoder.class_count, candidates.classes[0].tolist()) == (2, [class_id])
