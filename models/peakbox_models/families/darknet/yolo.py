"""Decoding and training logic shared by all YOLO networks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from peakbox_models.decoding.peaks import select_top_pairs
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.families.darknet.grid import GridHead
from peakbox_models.families.darknet.loss import compute_yolo_loss
from peakbox_models.heads import get_last_conv
from peakbox_models.losses.kmeans import fit_level_anchors
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable


class Yolo(Trainable):
    decoders: Mapping[str, AnchorHead | GridHead]  # by head name

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        decoded = [
            head.decode(maps[name].compute_dense(), context.width, context.height)
            for name, head in self.decoders.items()
        ]
        boxes = torch.cat([boxes for boxes, _ in decoded], 1)
        return select_top_pairs(
            boxes, torch.cat([scores for _, scores in decoded], 2), context.top_k
        )

    @property
    def anchor_heads(self) -> dict[str, AnchorHead]:
        return {name: head for name, head in self.decoders.items() if isinstance(head, AnchorHead)}

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        maps = self.compute_heads(x)
        heads = [(head, maps[name].compute_dense()) for name, head in self.anchor_heads.items()]
        return compute_yolo_loss(heads, x.shape[3], x.shape[2], ground_truth)

    def build_class_layers(self, modules: Iterable[nn.Module]) -> list[ClassLayer]:
        """Return the class layers of the output `modules`.

        New classes get a bias of 0, since objectness already keeps the initial scores low.
        """
        pairs = zip(modules, self.anchor_heads.values(), strict=True)
        return [
            ClassLayer(get_last_conv(module), len(head.anchors), 5, bias=0)
            for module, head in pairs
        ]

    def fit_settings(self, class_count: int, box_sizes: Tensor) -> dict[str, Any]:
        return {
            "anchors": fit_level_anchors(
                box_sizes, [head.anchors for head in self.anchor_heads.values()]
            )
        }
