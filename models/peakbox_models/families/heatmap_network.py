"""The base of networks whose heads share one feature map, optionally with heads per stack."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from peakbox_models.backbones.hourglass import StackedHourglass
from peakbox_models.heads import get_last_conv
from peakbox_models.losses.heatmap import HEATMAP_BIAS
from peakbox_models.network import DecodeContext, HeadOutputs
from peakbox_models.trainable import ClassLayer, GroundTruthBatch, Losses, Trainable


class HeatmapNetwork(Trainable):
    """With `every_stack`, the extra heads in `early` supervise the first hourglass stack."""

    def __init__(
        self,
        backbone: nn.Module,
        build_heads: Callable[[], dict[str, nn.Module]],
        every_stack: bool,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        for name, head in build_heads().items():
            self.add_module(name, head)
        self.early = nn.ModuleDict(build_heads()) if every_stack else None
        self.num_classes = self.get_class_layers()[0].conv.out_channels

    @abstractmethod
    def apply_heads(self, heads: nn.Module, features: Tensor) -> HeadOutputs:
        """Apply one stack's heads to `features`. `heads` is this network or `self.early`."""

    @abstractmethod
    def compute_stack_losses(
        self, maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
    ) -> Losses: ...

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        return self.apply_heads(self, self.backbone(x))

    def compute_losses(self, x: Tensor, ground_truth: GroundTruthBatch) -> Losses:
        if self.early is None:
            return self.compute_stack_losses(
                self.compute_heads(x), DecodeContext.from_batch(x), ground_truth
            )
        assert isinstance(self.backbone, StackedHourglass)
        first, last = (
            self.compute_stack_losses(
                self.apply_heads(heads, features), DecodeContext.from_batch(x), ground_truth
            )
            for heads, features in zip(
                (self.early, self), self.backbone.forward_stacks(x), strict=True
            )
        )
        return {name: (first[name] + last[name]) / 2 for name in last}

    def get_class_layers(self) -> list[ClassLayer]:
        heatmap_heads = [
            module for name, module in self.named_modules() if name.endswith(("hm", "heat"))
        ]
        return [ClassLayer(get_last_conv(head), bias=HEATMAP_BIAS) for head in heatmap_heads]
