"""Loading of a trained network from checkpoint files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from peakbox.card import Normalization
from peakbox.errors import BadParameter, ModelError
from peakbox.files import MAX_TEXT_BYTES, compute_sha256, read_text
from peakbox_export.loading.checkpoint import read_checkpoint
from peakbox_export.loading.matching import Tensors, load_known_architecture, load_network
from peakbox_export.loading.metadata import find_labels, get_recorded_settings, parse_mmdet_config
from peakbox_export.loading.mmdet_defaults import apply_test_config
from peakbox_export.loading.settings import describe_assumed_settings, reject_unknown_settings
from peakbox_models.architecture import Architecture, InferenceDefaults, Settings
from peakbox_models.checkpoint_format import CheckpointInfo, read_checkpoint_info
from peakbox_models.network import Network
from peakbox_models.ops import LUMA
from peakbox_models.registry import ARCHITECTURES, find_architecture


@dataclass(frozen=True)
class LoadedCheckpoint:
    network: Network
    architecture: str
    defaults: InferenceDefaults
    defaults_source: str  # as shown in the export summary
    sha256: str
    labels: tuple[str, ...] | None = None
    labels_source: str = "checkpoint"
    recorded: tuple[str, ...] = ()  # names of the `defaults` that the checkpoint recorded
    settings: Settings = field(default_factory=dict)  # the builder's keyword arguments
    # Assumed settings and how to override them. Export prints each one.
    assumptions: tuple[str, ...] = ()
    is_grayscale: bool = False  # trained on one channel, now computed from RGB


def load_checkpoint(
    checkpoint: Path,
    arch: str | None = None,
    cfg: Path | None = None,
    all_stacks: bool = False,
    settings: Mapping[str, str] | None = None,
) -> LoadedCheckpoint:
    """Load a checkpoint. `all_stacks` keeps an hourglass's intermediate training heads.

    `settings` are unparsed `--set` values for what the checkpoint does not record.
    """
    if not checkpoint.is_file():
        raise ModelError(f"There is no checkpoint file {checkpoint}.")
    if checkpoint.suffix.lower() in (".cfg", ".onnx"):
        raise ModelError(
            f"{checkpoint.name} is not a checkpoint. Name the file of trained weights."
        )
    if architecture := _find_architecture_by_format(checkpoint, cfg):
        if arch not in (None, architecture.name):
            raise BadParameter(f"{checkpoint.name} is built from its cfg. Omit --arch.")
        reject_unknown_settings(settings or {}, (), architecture.name)
        loaded = _load_with_cfg(architecture, checkpoint, cfg or _find_adjacent_cfg(checkpoint))
    else:
        loaded = _load_pytorch_checkpoint(checkpoint, arch, all_stacks, settings or {})
    for name, tensor in loaded.network.state_dict().items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ModelError(
                f"{checkpoint.name} holds NaN or infinite weights (in {name}). "
                "Training diverged, or the file is damaged: use an earlier checkpoint."
            )
    return loaded


def _load_pytorch_checkpoint(
    path: Path, arch: str | None, all_stacks: bool, user_settings: Mapping[str, str]
) -> LoadedCheckpoint:
    checkpoint, sha256 = read_checkpoint(path), compute_sha256(path)
    if info := read_checkpoint_info(checkpoint.metadata, path):
        if arch not in (None, info.architecture):
            raise BadParameter(f"{path.name} is {info.architecture}. Omit --arch.")
        reject_unknown_settings(user_settings, (), "a checkpoint of `peakbox train`")
        return _load_peakbox_checkpoint(info, checkpoint.tensors, sha256, all_stacks)
    config = parse_mmdet_config(checkpoint.metadata) | {"sha256": sha256}
    loaded = load_network(checkpoint.tensors, arch, config, user_settings, all_stacks)
    architecture, network = loaded.architecture, loaded.network
    default_settings = architecture.get_default_settings(network)
    reject_unknown_settings(user_settings, default_settings, loaded.name)

    defaults = architecture.get_defaults(network, f"{path.parent.name}/{path.name}".lower())
    defaults, recorded = apply_test_config(defaults, config)
    if loaded.is_grayscale:
        defaults = _adapt_to_grayscale(defaults)
    assumptions = list(defaults.assumptions)
    known = {*user_settings, *get_recorded_settings(architecture, config)}
    if assumed := {name: value for name, value in default_settings.items() if name not in known}:
        assumptions.append(describe_assumed_settings(assumed))

    label_counts = {network.num_classes}
    if defaults.first_category_id == 0:  # a list may leave out torchvision's background class
        label_counts.add(network.num_classes - 1)
    return LoadedCheckpoint(
        network,
        loaded.name,
        defaults,
        "published",
        sha256,
        find_labels(checkpoint.metadata, label_counts),
        recorded=recorded,
        settings=loaded.settings,
        assumptions=tuple(assumptions),
        is_grayscale=loaded.is_grayscale,
    )


def _adapt_to_grayscale(defaults: InferenceDefaults) -> InferenceDefaults:
    """Give all channels one mean and std, since the network mixes them after normalizing."""
    original = defaults.normalization
    luma_weights = LUMA if original.channels == "rgb" else LUMA[::-1]
    mean, std = (
        float(np.dot(original.mean, luma_weights)),
        float(np.dot(original.std, luma_weights)),
    )
    normalization = Normalization(
        mean=(mean,) * 3, std=(std,) * 3, zero_padding=original.zero_padding
    )
    assumption = (
        "Its first convolution has one channel, so it reads grayscale, with the luma of the "
        "published mean and std. To override, give --mean and --std, each as one value three times."
    )
    return replace(
        defaults, normalization=normalization, assumptions=(*defaults.assumptions, assumption)
    )


def _load_peakbox_checkpoint(
    info: CheckpointInfo, tensors: Tensors, sha256: str, all_stacks: bool
) -> LoadedCheckpoint:
    """Load a checkpoint written by `peakbox train`."""
    architecture = find_architecture(info.architecture)
    network = load_known_architecture(architecture, tensors, info.settings, all_stacks)
    if network.num_classes != len(info.labels):
        raise ModelError(
            f"The checkpoint has {network.num_classes} classes, but {len(info.labels)} labels."
        )
    defaults = replace(
        architecture.get_defaults(network),
        input=info.input,
        normalization=info.normalisation,
        min_score=info.min_score,
        top_k=info.top_k or architecture.defaults.top_k,
        first_category_id=None,
    )
    return LoadedCheckpoint(
        network,
        info.architecture,
        defaults,
        "checkpoint",
        sha256,
        info.labels,
        settings=info.settings,
    )


def _find_architecture_by_format(checkpoint: Path, cfg: Path | None) -> Architecture | None:
    """Return the architecture with a custom weights format that the suffix or `cfg` implies."""
    for architecture in ARCHITECTURES.values():
        weights_format = architecture.weights_format
        if weights_format and (cfg or checkpoint.suffix.lower() == weights_format.suffix):
            return architecture
    return None


def _find_adjacent_cfg(weights: Path) -> Path:
    cfg = weights.with_suffix(".cfg")
    if not cfg.is_file():
        raise ModelError(f"{weights.name} needs the cfg that it was trained with: give --cfg.")
    return cfg


def _load_with_cfg(architecture: Architecture, weights: Path, cfg: Path) -> LoadedCheckpoint:
    assert architecture.weights_format
    settings = {"cfg": read_text(cfg, MAX_TEXT_BYTES)}
    network = architecture.create_network(lambda _, default: default, settings, every_stack=False)
    architecture.weights_format.load(network, weights)
    defaults = architecture.get_defaults(network)
    return LoadedCheckpoint(
        network.eval(),
        architecture.name,
        defaults,
        "cfg",
        compute_sha256(weights),
        settings=settings,
        assumptions=defaults.assumptions,
    )
