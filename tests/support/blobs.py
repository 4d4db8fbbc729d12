"""A detector with known outputs: it detects the pure red, green and blue regions of an image."""

import io
import json

import numpy as np
import onnx
import torch
from PIL import Image

from peakbox.card import METADATA_KEY, Card, InputSpec, Nms, Normalization, Resize
from peakbox_models.decoding.peaks import select_top_candidates
from peakbox_models.heads import HeadOutput
from peakbox_models.network import Candidates, Network

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}

CARD = Card(
    family="blobs",
    architecture="blobs",
    labels=tuple(COLORS),
    input=InputSpec(width=256, height=192, resize=Resize(mode="fit")),
    normalisation=Normalization(),
    nms=Nms(iou=0.5),
    top_k=3,
    checkpoint_sha256="",
)


class Blobs(Network):
    num_classes = 3

    def compute_heads(self, x):
        return {"purity": HeadOutput(2 * x - x.sum(1, keepdim=True))}

    def decode(self, maps, frame):
        purity = maps["purity"].compute_dense()
        (x1, x2), (y1, y2) = _find_span(purity.amax(2) > 0.5), _find_span(purity.amax(3) > 0.5)
        scores = purity.amax((2, 3)).clamp(0, 1) * torch.tensor([0.9, 0.8, 0.7]) * (x2 > x1)
        classes = torch.arange(3).expand(purity.shape[0], 3)
        return select_top_candidates(
            Candidates(torch.stack([x1, y1, x2, y2], 2), scores, classes), 3
        )


def _find_span(mask):
    positions = torch.arange(mask.shape[2]).float()
    return torch.where(mask, positions, 1e4).amin(2), torch.where(mask, positions + 1, 0).amax(2)


def draw_scene(size=(256, 192), **boxes):
    """Return a gray image with a rectangle for each named color."""
    image = Image.new("RGB", size, (120, 120, 120))
    for color, box in boxes.items():
        image.paste(COLORS[color], box)
    return image


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def build_indexed_scene(index):
    """Return PNG bytes, and a box that is unique to `index`."""
    box = (index % 100, index // 100, 110 + index % 100, 60 + index // 100)
    return encode_image(draw_scene(red=box)), box


def assert_detections(result, px=0, **boxes):
    assert [detection.label for detection in result.detections] == list(boxes)
    np.testing.assert_allclose([d.box for d in result.detections], list(boxes.values()), atol=px)


def replace_card_fields(model, **changes):
    """Return the bytes of `model` with `changes` applied to its card."""
    proto = onnx.load(model)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps(json.loads(entry.value) | changes)
    return proto.SerializeToString()
