"""A run's initial weights, adapted to the dataset's classes and box sizes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from peakbox.card import Normalization
from peakbox.errors import BadParameter, ModelError
from peakbox.label_sets import LabelIndex
from peakbox_export.load import add_zoo_labels
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.loading.log_level import suppress_warnings
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.backbones.resnet import DEPTHS, ResNet, get_depth_marker
from peakbox_models.backbones.timm_pyramid import TimmPyramid
from peakbox_models.checkpoint_format import CheckpointInfo
from peakbox_models.families import small
from peakbox_models.registry import find_architecture
from peakbox_models.trainable import Trainable
from peakbox_train.augment import compute_box_sizes
from peakbox_train.splits import Splits

_TIMM_EPSILON = 1e-5  # BatchNorm epsilon of timm's ResNets


@dataclass(frozen=True)
class InitializationOptions:
    """A checkpoint, or an architecture with a timm `backbone`. Runs store the field names."""

    arch: str | None = None
    weights: Path | None = None
    cfg: Path | None = None
    backbone: str | None = None
    pretrained: bool = True
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class InitialWeights:
    record: CheckpointInfo
    state_dict: dict[str, Tensor]
    description: str


def build_initial_weights(
    options: InitializationOptions, splits: Splits, seed: int = 0
) -> InitialWeights:
    torch.manual_seed(seed)
    base, description = (
        _load_from_checkpoint(options) if options.weights else _build_from_architecture(options)
    )
    network = base.network
    if not isinstance(network, Trainable):
        raise BadParameter(f"{base.architecture} cannot be trained from boxes alone.")
    card = build_draft_card(
        base, ExportOptions(width=options.width, height=options.height, aspect=False)
    )
    channels = card.class_channels or range(len(card.labels))
    label_index = LabelIndex(card.labels if base.labels else ())
    indices = [label_index.find_first(label) for label in splits.labels]
    sources = [None if index is None else channels[index] for index in indices]
    state_dict = network.state_dict() | _remap_class_layers(network, sources)

    settings = dict(base.settings)
    if len(sources) != network.num_classes or None in sources:
        settings |= network.fit_settings(
            len(sources), compute_box_sizes(card.input, splits.train.samples)
        )
    record = CheckpointInfo(
        architecture=base.architecture,
        settings=settings,
        labels=splits.labels,
        input=card.input,
        normalisation=card.normalisation,
    )
    if options.weights:
        kept_count = len(sources) - sources.count(None)
        description += f", which has {kept_count} of the {len(sources)} classes"
    return InitialWeights(record, state_dict, f"{base.architecture}, from {description}")


def _load_from_checkpoint(options: InitializationOptions) -> tuple[LoadedCheckpoint, str]:
    assert options.weights
    if options.backbone or not options.pretrained:
        raise BadParameter("--weights cannot be combined with --backbone or --no-pretrained.")
    checkpoint = load_checkpoint(options.weights, options.arch, options.cfg, all_stacks=True)
    return add_zoo_labels(checkpoint), options.weights.name


def _build_from_architecture(options: InitializationOptions) -> tuple[LoadedCheckpoint, str]:
    if options.arch is None or options.cfg:
        names = ", ".join(item.name for item in small.ARCHITECTURES)
        raise BadParameter(f"Specify --weights, or --arch without --cfg. Try {names}.")
    architecture = find_architecture(options.arch)
    if architecture.weights_format:
        raise BadParameter(f"{options.arch} requires --weights and --cfg.")
    if options.backbone and not architecture.is_peakbox_only:
        raise BadParameter(f"{options.arch} has a fixed backbone. Remove --backbone.")
    depth = next(n for n in DEPTHS if architecture.get_name_for_depth(n) == options.arch)
    backbone = (options.backbone or small.BACKBONE).removeprefix("timm/")
    settings = {"backbone": backbone} if architecture.is_peakbox_only else {}
    try:
        network = architecture.create_network(
            get_depth_marker(depth).get, settings, every_stack=True
        )
    except ValueError as error:
        raise BadParameter(f"--backbone: {error}.") from error
    checkpoint = LoadedCheckpoint(
        network, options.arch, architecture.defaults, "", "", settings=settings
    )

    trunks = (item for item in network.modules() if isinstance(item, ResNet | TimmPyramid))
    trunk = next(trunks, None)
    if trunk is None or not options.pretrained:
        return checkpoint, "random weights, which need much more data than pretrained ones"
    name = f"resnet{depth}.a1_in1k" if isinstance(trunk, ResNet) else backbone
    normalization = _load_pretrained(trunk, name).model_copy(
        update={"zero_padding": checkpoint.defaults.normalization.zero_padding}
    )
    defaults = replace(checkpoint.defaults, normalization=normalization)
    return replace(checkpoint, defaults=defaults), f"timm/{name}"


def _load_pretrained(trunk: ResNet | TimmPyramid, name: str) -> Normalization:
    """Load timm's weights into `trunk`, and return the normalization that they expect."""
    try:
        with suppress_warnings(logging.getLogger("timm")):  # it warns of the unused classifier
            model: Any = timm.create_model(name, pretrained=True, features_only=True)
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot download the weights of timm/{name} from Hugging Face: {str(error)[:300]} "
            "Check the name and the connection, or pass --weights or --no-pretrained."
        ) from error
    if isinstance(trunk, TimmPyramid):
        trunk.trunk.load_state_dict(model.state_dict())
    else:
        trunk.load_state_dict(model.state_dict())
        # Adjust the running variances for any difference in BatchNorm epsilon.
        for key, tensor in trunk.state_dict().items():
            if key.endswith("running_var"):
                tensor += _TIMM_EPSILON - trunk.bn1.eps
    config = model.pretrained_cfg
    return Normalization(mean=config["mean"], std=config["std"])


def _remap_class_layers(network: Trainable, sources: Sequence[int | None]) -> dict[str, Tensor]:
    """Build the class layers. `sources` has each class's old channel, or None if new."""
    names = {module: name for name, module in network.named_modules()}
    tensors = {}
    for conv, groups, before, bias in network.get_class_layers():
        for parameter_name, tensor in conv.state_dict().items():
            grouped = tensor.unflatten(0, (groups, -1))
            prefix, old, suffix = grouped.tensor_split([before, before + network.num_classes], 1)
            new = old.new_full((groups, len(sources), *old.shape[2:]), bias)
            if parameter_name == "weight":
                torch.nn.init.normal_(new, std=0.01)
            for index, source in enumerate(sources):
                if source is not None:
                    new[:, index] = old[:, source]
            tensors[f"{names[conv]}.{parameter_name}"] = torch.cat(
                [prefix, new, suffix], 1
            ).flatten(0, 1)
    return tensors
