"""The interface of a trainable family: its losses and its classification layers."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from peakbox_models.network import Network

Losses = dict[str, Tensor]  # already weighted, so the total loss is their sum

PRIOR_LOGIT = -4.6  # logit(0.01), so that background loss does not dominate early training


class GroundTruthBatch(NamedTuple):
    """The objects of a batch. Padding rows have class -1."""

    boxes: Tensor  # [N, K, 4]: x1, y1, x2, y2 in input pixels
    classes: Tensor  # [N, K]

    @classmethod
    def from_rows(cls, images: Sequence[Tensor]) -> "GroundTruthBatch":
        """Pad and stack each image's (x1, y1, x2, y2, class) rows."""
        placeholder = images[0].new_zeros(1, 5)  # ensures K >= 1
        rows = pad_sequence([*images, placeholder], batch_first=True, padding_value=-1)[:-1]
        return cls(rows[..., :4], rows[..., 4].long())

    @property
    def is_valid(self) -> Tensor:
        return self.classes >= 0

    def iter_images(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each image's boxes and classes, including padding rows."""
        return zip(self.boxes, self.classes, strict=True)


class ClassLayer(NamedTuple):
    """A classification convolution with `groups` channel groups.

    In each group, the class channels start at `class_offset`.
    """

    conv: nn.Conv2d
    groups: int = 1
    class_offset: int = 0
    bias: float = PRIOR_LOGIT  # initial bias of a new class


class Trainable(Network):
    @abstractmethod
    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        """Return the losses for normalized images `x` [N, 3, H, W]. Heads may be half precision."""

    @abstractmethod
    def get_class_layers(self) -> list[ClassLayer]: ...

    def fit_settings(self, class_count: int, box_sizes: Tensor) -> dict[str, Any]:
        """Return builder keywords for a new dataset, whose `box_sizes` [B, 2] are in pixels."""
        return {}
