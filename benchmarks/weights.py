"""Seeded random checkpoints in their authors' formats, for networks without trained weights.

A network's speed does not depend on its weights, as long as they have typical magnitudes.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from peakbox.imaging.resize import create_dummy_input
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.families.darknet.cfg import parse_cfg
from peakbox_models.families.darknet.defaults import build_defaults
from peakbox_models.families.darknet.layers import Local, WeightedLayer
from peakbox_models.families.darknet.network import Darknet
from peakbox_models.families.fcos import Fcos
from peakbox_models.families.towers import TowerNetwork
from peakbox_models.heads import Head
from peakbox_models.network import Network
from peakbox_models.ops import DeformConv
from peakbox_models.registry import ARCHITECTURES

# Squeeze pairs only 20 corners, and with some seeds none of them make a box.
_SEEDS = {"cornernet_squeeze": 1}
_WIDE_HEADS = {f"{head}.hidden.weight": 256 for head in ("hm", "wh", "reg")}


def create_random_checkpoint(name: str, directory: Path, widths: Mapping[str, int] = {}) -> Path:
    """Save a random checkpoint. `widths` overrides the first dimension of tensors by name."""
    architecture = ARCHITECTURES[name]
    torch.manual_seed(_SEEDS.get(name, 0))
    if architecture.depth is None:
        widths = {**_WIDE_HEADS, **widths}
    network = architecture.build(lambda tensor, default: widths.get(tensor, default))
    for module in network.modules():
        if isinstance(module, DeformConv):  # its offsets start at zero, which cannot be scaled
            module.conv_offset_mask.reset_parameters()
    _normalize_activations(network, architecture.defaults)
    _initialize_heads(network)
    tensors = {architecture.to_checkpoint_key(key): t for key, t in network.state_dict().items()}
    torch.save(tensors, directory / f"{name}.pth")
    return directory / f"{name}.pth"


@torch.no_grad()
def _initialize_heads(network: Network) -> None:
    """Bias the heads so that few cells score high and boxes have nonzero size."""
    for name, head in network.named_modules():
        if isinstance(head, Head) and head.out.bias is not None:
            kind = name.replace("_", ".").split(".")[-1]
            head.out.bias.fill_({"hm": -2.19, "heat": -2.19, "wh": 20}.get(kind, 0.5))
            head.out.weight *= {"wh": 10, "tag": 0.1}.get(kind, 1)
            # Keypoints are grouped per class, so one class must dominate.
            if kind == "heat":
                head.out.bias[1:] -= 20
            if name.endswith("ct_heat"):  # ExtremeNet needs a center above its threshold
                head.out.bias[0] = 0
        # Large offsets on random features amplify rounding.
        elif isinstance(head, DeformConv):
            head.conv_offset_mask.weight *= 0.2
    if isinstance(network, TowerNetwork) and network.cls.bias is not None:
        network.cls.bias.fill_(-3.5)
    if isinstance(network, Fcos) and network.box.bias is not None:
        network.box.bias.fill_(3)


def create_random_darknet_weights(cfg: Path, directory: Path) -> Path:
    """Save random weights for `cfg`, and copy `cfg` beside them."""
    torch.manual_seed(0)
    network = Darknet(parse_cfg(cfg.read_text())).to_empty(device="cpu")
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
            module.reset_parameters()
        elif isinstance(module, Local):
            for parameter in module.parameters():
                nn.init.uniform_(parameter, -1, 1)
    _normalize_activations(network, build_defaults(network))
    path = Path(shutil.copyfile(cfg, directory / cfg.name)).with_suffix(".weights")
    with path.open("wb") as file:
        np.array([0, 2, 0, 0, 0], "<i4").tofile(file)
        for layer in network.layers:
            for tensor in (
                layer.get_serialized_tensors() if isinstance(layer, WeightedLayer) else ()
            ):
                tensor.detach().numpy().tofile(file)
    return path


@torch.no_grad()
def _normalize_activations(network: Network, defaults: InferenceDefaults) -> None:
    """Scale each layer's output to about 1, so that activations neither vanish nor explode."""

    def rescale(layer: Any, _: object, output: Tensor) -> Tensor:
        hooks.pop(layer).remove()  # a tower runs on every level
        scale = output.square().mean().sqrt() * 1.5
        if not scale > 0:
            raise ValueError(f"{layer} outputs only zeros or NaNs; change its initialization.")
        for parameter in layer.parameters(recurse=False):
            parameter.div_(scale)
        return output / scale

    layer_types = nn.Conv2d | nn.ConvTranspose2d | nn.Linear | Local
    hooks = {
        m: m.register_forward_hook(rescale) for m in network.modules() if isinstance(m, layer_types)
    }
    # A smooth, full-size input, like a real image: noise or a small input would give other scales.
    size = create_dummy_input(defaults.input).shape[::-1] if defaults.fixed_size else 512
    amplitude = 1 if min(defaults.normalization.std) > 0.1 else 60  # of pixels from 0 to 255
    smooth = nn.functional.interpolate(torch.randn(1, 3, 32, 32), size, mode="bilinear")
    network.eval()(smooth * amplitude)
    for hook in hooks.values():
        hook.remove()
