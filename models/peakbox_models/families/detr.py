"""DETR and its successors in `transformers`: each query predicts class logits and a box."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.decoding.peaks import gather_rows, select_top_candidates, select_top_k
from peakbox_models.heads import HeadOutput
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs, Network
from peakbox_models.ops import divmod_indices, stack_sizes

_DISABLE_CHECKS_VARIABLE = "TRANSFORMERS_DISABLE_TORCH_CHECK"


class Detr(Network):
    """Wraps a `transformers` model. `channels` lists the used class channels (COCO has gaps).

    Boxes are fractions of the padded input or, with `within_image`, of the image region.
    `keeps_aspect_ratio` is true if the model's image processor does not stretch images.
    """

    def __init__(
        self,
        model: nn.Module,
        channels: Sequence[int],
        *,
        softmax: bool,
        selects_top_queries: bool,
        uses_pixel_mask: bool = False,
        within_image: bool = False,
        keeps_aspect_ratio: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.channels = channels
        self.softmax = softmax
        self.selects_top_queries = selects_top_queries
        self.uses_pixel_mask = uses_pixel_mask
        self.within_image = within_image
        self.keeps_aspect_ratio = keeps_aspect_ratio
        self.num_classes = len(channels)

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        inputs = {"pixel_values": x}
        if self.uses_pixel_mask:
            inputs = {"pixel_values": x[:, :3], "pixel_mask": x[:, 3].long()}
        with _DynamicShapeMode():
            return to_head_outputs(self.model(**inputs))

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return decode_heads(maps, context, self.channels, self.softmax, self.within_image)

    @contextmanager
    def enable_tracing(self) -> Iterator[None]:
        """Disable the data-dependent assertions in `transformers` (D-FINE), which break tracing."""
        previous_value = os.environ.get(_DISABLE_CHECKS_VARIABLE)
        os.environ[_DISABLE_CHECKS_VARIABLE] = "1"
        try:
            yield
        finally:
            if previous_value is None:
                del os.environ[_DISABLE_CHECKS_VARIABLE]
            else:
                os.environ[_DISABLE_CHECKS_VARIABLE] = previous_value


class _DynamicShapeMode(TorchFunctionMode):
    """Keeps sizes symbolic in `linspace` and `as_tensor`, which Deformable DETR calls."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.linspace and any(isinstance(arg, torch.SymInt) for arg in args[2:]):
            start, end, count = args
            step = (end - start) / torch.sym_max(count - 1, 1)
            return start + torch.arange(count, **kwargs) * step
        if function is torch.as_tensor and isinstance(args[0], list):
            return torch.tensor(*args, **kwargs)
        return function(*args, **kwargs)


def to_head_outputs(outputs: Mapping[str, Tensor]) -> HeadOutputs:
    return {"logits": HeadOutput(outputs["logits"]), "boxes": HeadOutput(outputs["pred_boxes"])}


def decode_heads(
    maps: HeadOutputs,
    context: DecodeContext,
    channels: Sequence[int],
    softmax: bool,
    within_image: bool = False,
) -> Candidates:
    """Decode queries: the best class with `softmax` (last channel: no object), else all."""
    center, size = maps["boxes"].compute_dense().split(2, 2)
    boxes = torch.cat([center - size / 2, center + size / 2], 2)
    if within_image:
        start, end = context.regions.float()[:, None].split(2, 2)
        boxes = boxes * (end - start).repeat(1, 1, 2) + start.repeat(1, 1, 2)
    else:
        boxes = boxes * stack_sizes(boxes, context.width, context.height).repeat(2)
    logits = maps["logits"].compute_dense()
    scores = logits.softmax(2) if softmax else logits.sigmoid()
    scores = scores.index_select(2, torch.tensor(channels))
    if softmax:
        return select_top_candidates(Candidates(boxes, *scores.max(2)), context.top_k)
    scores, flat_indices = select_top_k(scores.flatten(1), context.top_k)
    queries, classes = divmod_indices(flat_indices, len(channels))
    return Candidates(gather_rows(boxes, queries), scores, classes)


def build_defaults(
    width: int, height: int, normalization: Normalization, query_count: int
) -> InferenceDefaults:
    return InferenceDefaults(
        family="detr",
        input=InputSpec(
            width=width, height=height, resize=Resize(mode="stretch", filter="antialias")
        ),
        normalization=normalization,
        nms=Nms(iou=1),  # trained to predict one box per object
        top_k=query_count,
        fixed_size=True,
    )
