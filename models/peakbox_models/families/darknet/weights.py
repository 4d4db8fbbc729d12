"""Darknet's weights file: a short header, then floats without names or shapes."""

from pathlib import Path

import numpy as np
import torch

from peakbox.errors import ModelError
from peakbox_models.families.darknet.layers import Connected, WeightedLayer
from peakbox_models.families.darknet.network import Darknet


def load_weights(network: Darknet, path: Path) -> None:
    """Load `path` into `network`. Unlike Darknet, require the exact size that the cfg implies."""
    layers = [layer for layer in network.layers if isinstance(layer, WeightedLayer)]
    value_count = sum(
        tensor.numel() for layer in layers for tensor in layer.get_serialized_tensors()
    )
    header_size, transposed = _read_header(path)
    expected_size, actual_size = header_size + 4 * value_count, path.stat().st_size
    if actual_size != expected_size:
        cause = "The file is truncated, or" if actual_size < expected_size else "So"
        raise ModelError(
            f"{path.name} has {actual_size:,} bytes, and this cfg ({network.num_classes} classes) "
            f"needs {expected_size:,}. {cause} it was trained with another cfg: compare classes "
            "and filters."
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", offset=header_size))
    network.to_empty(device="cpu")
    tensors = [tensor for layer in layers for tensor in layer.get_serialized_tensors()]
    with torch.no_grad():
        for tensor, chunk in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(chunk.view_as(tensor))
        for layer in layers:
            if transposed and isinstance(layer, Connected):
                matrix = layer.linear.weight
                matrix.copy_(matrix.view(matrix.shape[::-1]).T.clone())


def _read_header(path: Path) -> tuple[int, bool]:
    """Return the header size in bytes, and whether [connected] matrices are transposed."""
    version: list[int] = np.fromfile(path, "<i4", count=2).tolist()
    major, minor = version if len(version) == 2 else (0, 2)
    # Since version 0.2, the `seen` image count has 64 bits. The oldest files have no version.
    has_64_bit_count = major * 10 + minor >= 2 and max(major, minor) < 1000
    return 20 if has_64_bit_count else 16, max(major, minor) > 1000
