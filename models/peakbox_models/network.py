"""The interface of every family: compute heads from images, and decode boxes from heads."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from peakbox.card import CandidateLimit
from peakbox_models.heads import HeadOutput

HeadOutputs = dict[str, HeadOutput]


class Candidates(NamedTuple):
    """Candidate boxes before NMS, by descending score. A padding row has score 0."""

    boxes: Tensor  # [N, K, 4]: x1, y1, x2, y2 in input pixels
    scores: Tensor  # [N, K]
    classes: Tensor  # [N, K]


@dataclass(frozen=True)
class DecodeContext:
    """The inputs of a decoder other than the heads."""

    width: int
    height: int
    regions: Tensor  # [N, 4]: each image's region in the padded input
    top_k: int
    flip: bool = False  # the batch has 2N rows: the images, then flipped copies

    @classmethod
    def from_batch(cls, x: Tensor) -> "DecodeContext":
        """Create a context for training, which needs only the size of `x` [N, 3, H, W]."""
        height, width = x.shape[2:]
        return cls(width, height, x.new_tensor([[0, 0, width, height]] * len(x)), top_k=0)


class Network(nn.Module, ABC):
    """A detector. Its methods are traced: no loops over images and no data-dependent shapes."""

    num_classes: int
    # Flip augmentation mirrors only the image region, not the padded input.
    flips_image_region = False
    # The head rows are top-K queries, so rounding can reorder them and replace the last one.
    selects_top_queries = False
    # The input has a fourth channel, which is 1 on the image and 0 on the padding.
    uses_pixel_mask = False
    # False for an imported graph that fails on a batch, or whose images affect each other.
    is_batchable = True
    # An imported graph that is in int8 already.
    is_quantized = False
    # A limit on the object count other than top_k. The model card passes it to the service.
    candidate_limit: CandidateLimit | None = None

    @abstractmethod
    def compute_heads(self, x: Tensor) -> HeadOutputs:
        """Return the lazily evaluated heads for normalized images `x` [N, 3, H, W]."""

    @abstractmethod
    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates: ...

    def enable_tracing(self) -> AbstractContextManager[None]:
        """Return a context manager that must be active while the network is traced."""
        return nullcontext()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Return every head as a dense tensor, before any sigmoid."""
        return {name: head.compute_dense() for name, head in self.compute_heads(x).items()}
