"""An architecture: a network builder, its state dict key mapping and its inference defaults."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peakbox.card import DEFAULT_MIN_SCORE, ChannelOrder, InputSpec, Nms, Normalization, Resize
from peakbox_models.network import Network

# (pattern, replacement) pairs, applied in order to a state dict key.
RenameRules = Sequence[tuple[str, str]]

# Called as (key, default). Returns dimension 0 of the checkpoint's tensor with that internal key,
# or `default` if there is none.
ChannelLookup = Callable[[str, int], int]

Settings = Mapping[str, Any]  # keyword arguments of an architecture's builder

TEST_SCALES = (0.5, 0.75, 1, 1.25, 1.5)  # from the papers' multi-scale tests

IMAGENET = Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
STRETCH = Resize(mode="stretch")
LETTERBOX = Resize(mode="fit", filter="corners", rounding="floor", fill=(128, 128, 128))

# Default top_k values. A heatmap peak is one object, whereas dense heads predict each object
# several times.
PEAK_TOP_K = 1000
DENSE_TOP_K = 2000
PYRAMID_TOP_K = 3000

TORCHVISION_ANCHOR_ASSUMPTION = (
    "It has the default anchors of torchvision's builder. With a custom anchor generator, "
    "export it as a custom network (docs/other-models.md)."
)


@dataclass(frozen=True)
class InferenceDefaults:
    """The preprocessing, postprocessing and input constraints of a reference implementation."""

    family: str
    input: InputSpec
    normalization: Normalization
    nms: Nms
    top_k: int
    # Input width and height are multiples of `size_multiple`, minus at most `size_offset`.
    size_multiple: int = 32
    size_offset: int = 0
    fixed_size: bool = False  # the network accepts only the size in `input`
    supports_flip: bool = False
    supports_native: bool = False
    multi_scale_nms: Nms | None = None  # merges the boxes of all scales
    # The ID of channel 0, if class channels are indexed by the dataset's (sparse) category IDs.
    first_category_id: int | None = None
    # True if COCO's 80 classes occupy the first channels and the remaining channels are untrained.
    has_leading_coco_classes: bool = False
    min_score: float = DEFAULT_MIN_SCORE
    learning_rate: float = 2e-4  # for AdamW
    assumptions: tuple[str, ...] = ()  # printed on export, with the overriding options


@dataclass(frozen=True)
class WeightsFormat:
    """A family-specific weights file that replaces a state dict. A cfg defines its network."""

    suffix: str
    load: Callable[[Any, Path], None]  # loads the file into the network built from the cfg


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[..., Network]  # takes a ChannelLookup and any recorded `settings`
    defaults: InferenceDefaults
    rename_rules: RenameRules  # internal keys to checkpoint keys
    # Auto-detection tries this architecture only on checkpoints that contain this key. An empty
    # string disables auto-detection.
    marker_key: str
    unused_key_pattern: str | None = None  # matches checkpoint keys that inference ignores
    legacy_rename_rules: RenameRules = ()  # keys of older toolkit versions to current ones
    depth: int | None = None  # the ResNet depth in `name`; a checkpoint's may differ
    # Options that cannot be inferred from the tensors: `build` keyword to config path.
    settings: Mapping[str, str] = field(default_factory=dict)
    # The keywords that --set accepts, with the reference implementation's values.
    default_settings: Settings = field(default_factory=dict)
    # Returns the default settings that depend on the network, such as on its class count.
    select_settings: Callable[[Any], Settings] | None = None
    # Config path to the only value that the network supports.
    required_config: Mapping[str, Any] = field(default_factory=dict)
    # Returns the defaults, if they depend on the network or on the checkpoint's name.
    select_defaults: Callable[[Any, str], InferenceDefaults] | None = None
    weights_format: WeightsFormat | None = None
    is_peakbox_only: bool = (
        False  # only `peakbox train` writes its checkpoints, which record the name
    )
    is_stacked: bool = False  # `build` takes `every_stack`, which adds training-only heads

    def create_network(
        self, get_channels: ChannelLookup, settings: Settings, every_stack: bool
    ) -> Network:
        stack_settings = {"every_stack": every_stack} if self.is_stacked else {}
        return self.build(get_channels, **settings, **stack_settings)

    def get_defaults(self, network: Network, checkpoint_name: str = "") -> InferenceDefaults:
        if self.select_defaults is None:
            return self.defaults
        return self.select_defaults(network, checkpoint_name)

    def get_default_settings(self, network: Network) -> Settings:
        if self.select_settings is None:
            return self.default_settings
        return {**self.default_settings, **self.select_settings(network)}

    def to_checkpoint_key(self, name: str) -> str:
        """Return the checkpoint key for the internal state dict key `name`."""
        return rename_key(name, self.rename_rules)

    def get_name_for_depth(self, depth: int) -> str:
        return self.name.replace(str(self.depth), str(depth))


def rename_key(name: str, rules: RenameRules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def create_caffe_normalization(
    channels: ChannelOrder, mean: tuple[float, float, float]
) -> Normalization:
    """Return a normalization that subtracts `mean` from 0-255 pixels, without scaling."""
    a, b, c = (value / 255 for value in mean)
    return Normalization(channels=channels, mean=(a, b, c), std=(1 / 255, 1 / 255, 1 / 255))


def enable_zero_padding(normalization: Normalization) -> Normalization:
    return normalization.model_copy(update={"zero_padding": True})
