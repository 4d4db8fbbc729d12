"""Matching of a checkpoint's tensor names and shapes to an architecture."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peakbox.errors import ModelError
from peakbox_export.loading.metadata import get_recorded_settings, validate_config
from peakbox_export.loading.settings import parse_settings
from peakbox_models.architecture import Architecture, Settings, rename_key
from peakbox_models.backbones.resnet import ResNet
from peakbox_models.network import Network
from peakbox_models.ops import LUMA
from peakbox_models.registry import ARCHITECTURE_CHOICES_MESSAGE, ARCHITECTURES, find_architecture

Tensors = dict[str, Tensor]

# Names such as `ema.`, `model_ema.` and `avg_model.`, and mmcv's `ema_backbone_conv1_weight`.
_EMA_NAME_PATTERN = re.compile(r"(^|[._])(ema|avg|averaged|swa)([._]|$)")


@dataclass(frozen=True)
class _Match:
    architecture: Architecture
    network: Network  # on the meta device
    settings: Settings
    tensors: Tensors  # keyed by the network's names
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]
    is_grayscale: bool  # its first convolution was saved with one channel

    @property
    def name(self) -> str:
        depths = [part.depth for part in self.network.modules() if isinstance(part, ResNet)]
        return self.architecture.get_name_for_depth(depths[0]) if depths else self.architecture.name

    @property
    def match_fraction(self) -> float:
        """The fraction of tensors that match: 1 for an exact match."""
        error_count = len(self.missing) + len(self.unexpected) + len(self.mismatched)
        return len(self.tensors) / (len(self.tensors) + error_count)

    def format_errors(self) -> str:
        kinds = {"wrong shape": self.mismatched, "missing": self.missing, "extra": self.unexpected}
        return "".join(
            f"\n  {kind} ({len(names)}): {'; '.join(names[:3])}{'; ...' * (len(names) > 3)}"
            for kind, names in kinds.items()
            if names
        )


class LoadedNetwork(NamedTuple):
    architecture: Architecture
    name: str  # the architecture's, with the checkpoint's own ResNet in it
    network: Network
    settings: Settings
    is_grayscale: bool


def load_network(
    tensors: Tensors,
    name: str | None,
    config: Mapping[str, Any],
    user_settings: Mapping[str, str],
    all_stacks: bool = False,
) -> LoadedNetwork:
    """Load the network that matches every tensor; a partial load would give wrong boxes.

    Settings come from `user_settings`, else the recorded `config`, else the reference
    implementation's defaults.
    """

    def match_with_settings(architecture: Architecture) -> _Match:
        settings = get_recorded_settings(architecture, config) | parse_settings(
            architecture, user_settings
        )
        return _match_architecture(architecture, tensors, settings, all_stacks)

    def load_with_defaults(match: _Match) -> LoadedNetwork:
        architecture = match.architecture
        validate_config(architecture, config)
        # Defaults may depend on the class count, which needs a built network.
        default_settings = architecture.get_default_settings(match.network)
        if default_settings.keys() - match.settings.keys():
            match = _match_architecture(
                architecture, tensors, {**default_settings, **match.settings}, all_stacks
            )
        return _load_matched_tensors(match)

    requested = find_architecture(name) if name is not None else None
    if requested and requested.is_peakbox_only:
        raise ModelError(f"A checkpoint of {name} comes from `peakbox train`, and this does not.")
    if requested and requested.weights_format:
        suffix = requested.weights_format.suffix
        raise ModelError(f"A checkpoint of {name} is a {suffix} file with a cfg, and this is not.")
    requested_match = match_with_settings(requested) if requested else None
    if requested_match and requested_match.match_fraction == 1:
        return load_with_defaults(requested_match)
    # Building a network is slow, so all are tried only to explain a failure.
    published = [arch for arch in ARCHITECTURES.values() if arch.marker_key]
    marked = [
        arch for arch in published if _find_prefixes(arch, _rename_legacy_tensors(arch, tensors))
    ]
    matches = [match_with_settings(arch) for arch in marked or published]
    exact = [candidate for candidate in matches if candidate.match_fraction == 1]
    if requested_match or not exact:
        raise ModelError(_describe_mismatch(requested_match, matches, tensors))
    if len(exact) > 1:
        names = " and ".join(match.name for match in exact)
        raise ModelError(
            f"The checkpoint fits {names}, which have the same "
            "tensors and give different boxes. Name the one that it was trained as with --arch."
        )
    return load_with_defaults(exact[0])


def load_known_architecture(
    architecture: Architecture, tensors: Tensors, settings: Settings, all_stacks: bool
) -> Network:
    """Load a checkpoint that records its architecture."""
    match = _match_architecture(architecture, tensors, settings, all_stacks)
    if match.match_fraction < 1:
        raise ModelError(
            f"The checkpoint does not match its recorded {match.name}:{match.format_errors()}"
        )
    return _load_matched_tensors(match).network


def _load_matched_tensors(match: _Match) -> LoadedNetwork:
    state = {key: tensor.float() for key, tensor in match.tensors.items()}
    counters = {key: torch.tensor(0) for key in match.network.state_dict().keys() - state.keys()}
    match.network.load_state_dict(state | counters, assign=True)
    return LoadedNetwork(
        match.architecture, match.name, match.network.eval(), match.settings, match.is_grayscale
    )


def _rename_legacy_tensors(architecture: Architecture, tensors: Tensors) -> Tensors:
    return {
        rename_key(name, architecture.legacy_rename_rules): tensor
        for name, tensor in tensors.items()
    }


def _find_prefixes(architecture: Architecture, names: Iterable[str]) -> list[str]:
    """Return the network's name prefixes, such as the attribute name that Lightning adds."""
    marker = architecture.marker_key
    return [name.removesuffix(marker) for name in names if f".{name}".endswith(f".{marker}")]


def _select_network_tensors(architecture: Architecture, tensors: Tensors) -> Tensors:
    """Return the network's tensors, preferring EMA weights."""
    tensors = _rename_legacy_tensors(architecture, tensors)
    prefixes = _find_prefixes(architecture, tensors) or [""]
    network_tensors: Tensors = {}
    for is_ema in (False, True):
        selected = [
            prefix for prefix in prefixes if bool(_EMA_NAME_PATTERN.search(prefix)) == is_ema
        ]
        if len(selected) > 1:
            quoted_prefixes = " and ".join(map(repr, selected))
            raise ModelError(
                f"The checkpoint holds several networks, under {quoted_prefixes}. "
                "Save the state dict of only one."
            )
        for prefix in selected:
            names = {name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
            network_tensors |= {
                name: tensors[prefix + name]
                for name in sorted(names)
                if not _EMA_NAME_PATTERN.search(name)
            }
    return network_tensors


def _match_architecture(
    architecture: Architecture, tensors: Tensors, settings: Settings, all_stacks: bool
) -> _Match:
    remaining = _select_network_tensors(architecture, tensors)

    def get_width(name: str, default: int) -> int:
        tensor = remaining.get(architecture.to_checkpoint_key(name))
        return len(tensor) if tensor is not None and tensor.dim() and len(tensor) else default

    try:
        with torch.device("meta"):
            network = architecture.create_network(get_width, settings, all_stacks)
    except (TypeError, ValueError, LookupError) as error:
        raise ModelError(
            f"As {architecture.name}, the checkpoint's configuration is unsupported: {error}."
        ) from error
    matched, missing, mismatched, is_grayscale = {}, [], [], False
    for name, expected in network.state_dict().items():
        if name.endswith("num_batches_tracked"):
            continue
        saved_name = architecture.to_checkpoint_key(name)
        saved = remaining.pop(saved_name, None)
        if saved is None:
            missing.append(saved_name)
        elif _is_grayscale_stem(saved, expected):
            # On RGB input, this equals the saved convolution on grayscale input.
            matched[name], is_grayscale = saved.float() * torch.tensor(LUMA).view(1, 3, 1, 1), True
        elif saved.shape != expected.shape:
            mismatched.append(f"{saved_name} is {list(saved.shape)}, not {list(expected.shape)}")
        else:
            matched[name] = saved
    unused = architecture.unused_key_pattern
    unexpected = [name for name in remaining if not (unused and re.match(unused, name))]
    return _Match(
        architecture, network, settings, matched, missing, unexpected, mismatched, is_grayscale
    )


def _is_grayscale_stem(saved: Tensor, expected: Tensor) -> bool:
    takes_rgb = expected.dim() == 4 and expected.shape[1] == 3
    return takes_rgb and saved.shape == expected[:, :1].shape


def _describe_mismatch(requested: _Match | None, matches: list[_Match], tensors: Tensors) -> str:
    nearest = max(
        [requested, *matches] if requested else matches, key=lambda match: match.match_fraction
    )
    if nearest.match_fraction == 0:
        return (
            "The checkpoint shares no tensor with any known architecture; its names start "
            f"{', '.join(list(tensors)[:3])}. {ARCHITECTURE_CHOICES_MESSAGE}"
        )
    if requested is None or requested is nearest:
        errors = nearest.format_errors()
        return f"The checkpoint fits no architecture. The nearest is {nearest.name}:{errors}"
    exact = " and ".join(match.name for match in matches if match.match_fraction == 1)
    hint = f"It fits {exact}" if exact else f"The nearest is {nearest.name}"
    return f"The checkpoint is not {requested.name}:{requested.format_errors()}\n{hint}."
