"""The heads, decoder and losses shared by all SSD variants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from peakbox_models.architecture import ChannelLookup
from peakbox_models.decoding.boxes import clip_boxes
from peakbox_models.decoding.peaks import gather_rows, select_top_k
from peakbox_models.decoding.priors import Priors, apply_deltas
from peakbox_models.heads import HeadOutput, get_last_conv
from peakbox_models.losses.multibox import CENTER_VARIANCE, SIZE_VARIANCE, compute_multibox_loss
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import divmod_indices
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable

HeadBuilder = Callable[[int, int, int], nn.Module]  # level, in_channels, out_channels


@dataclass(frozen=True)
class SsdDecoder:
    """Decodes the heads `locL` and `confL` (logits) of each level L. Channels are prior-major."""

    priors: Priors
    background_last: bool = False
    clips_boxes: bool = False

    def flatten_head(self, maps: HeadOutputs, name: str) -> Tensor:
        """Concatenate all levels of `loc` or `conf` into [N, R, channels], in prior order."""
        levels = range(len(self.priors.sizes))
        return self.priors.flatten_maps(
            [maps[f"{name}{level}"].compute_dense() for level in levels]
        )

    def compute_prior_boxes(self, maps: HeadOutputs, context: DecodeContext) -> Tensor:
        levels = range(len(self.priors.sizes))
        return self.priors.compute_boxes([maps[f"loc{level}"].source for level in levels], context)

    def __call__(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        probabilities = self.flatten_head(maps, "conf").softmax(2)
        probabilities = probabilities[..., :-1] if self.background_last else probabilities[..., 1:]
        scores, flat_indices = select_top_k(probabilities.flatten(1), context.top_k)
        prior_indices, classes = divmod_indices(flat_indices, probabilities.shape[2])
        priors = self.compute_prior_boxes(maps, context).index_select(0, prior_indices.flatten())
        center_deltas, size_deltas = gather_rows(
            self.flatten_head(maps, "loc"), prior_indices
        ).split(2, 2)
        boxes = apply_deltas(
            priors.view(*prior_indices.shape, 4),
            center_deltas * CENTER_VARIANCE,
            size_deltas * SIZE_VARIANCE,
        )
        candidates = Candidates(boxes, scores.relu(), classes)
        return clip_boxes(candidates, context) if self.clips_boxes else candidates


class Ssd(Trainable):
    """An SSD. `widths` has the channel count of each map that `backbone` returns."""

    def __init__(
        self,
        backbone: nn.Module,
        widths: Sequence[int],
        build_head: HeadBuilder,
        class_count: int,
        decoder: SsdDecoder,
    ) -> None:
        super().__init__()
        self.num_classes, self.decoder = class_count, decoder
        self.backbone = backbone
        self.loc, self.conf = nn.ModuleList(), nn.ModuleList()
        for level, (width, sizes) in enumerate(zip(widths, decoder.priors.sizes, strict=True)):
            self.loc.append(build_head(level, width, len(sizes) * 4))
            self.conf.append(build_head(level, width, len(sizes) * (class_count + 1)))

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        # There are about as many candidates as cells, so a sparse `loc` would not be faster.
        maps = {}
        for level, features in enumerate(self.backbone(x)):
            maps[f"loc{level}"] = HeadOutput(self.loc[level](features))
            maps[f"conf{level}"] = HeadOutput(self.conf[level](features))
        return maps

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return self.decoder(maps, context)

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        maps, decoder = self.compute_heads(x), self.decoder
        loc, conf = (decoder.flatten_head(maps, name).float() for name in ("loc", "conf"))
        conf = conf.roll(int(decoder.background_last), 2)
        return compute_multibox_loss(
            loc, conf, decoder.compute_prior_boxes(maps, DecodeContext.from_batch(x)), ground_truth
        )

    def get_class_layers(self) -> list[ClassLayer]:
        class_offset = int(not self.decoder.background_last)
        levels = zip(self.conf, self.decoder.priors.sizes, strict=True)
        return [ClassLayer(get_last_conv(head), len(sizes), class_offset) for head, sizes in levels]


def infer_class_count(
    get_channels: ChannelLookup, key_suffix: str, decoder: SsdDecoder, default: int
) -> int:
    """Infer the class count from the tensor `conf.0.<key_suffix>`."""
    prior_count = len(decoder.priors.sizes[0])
    return max(
        1, get_channels(f"conf.0.{key_suffix}", prior_count * (default + 1)) // prior_count - 1
    )
