"""Templates: exported model files without their weights, which `pull` fills without PyTorch.

A template is an xz-compressed ONNX model. Each initializer that comes from the checkpoint has no
data, and its metadata names a checkpoint tensor and the transform that computes it.
"""

import lzma
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

from peakbox.files import write_atomically
from peakbox.type_aliases import Float32Array

Weights = Mapping[str, Float32Array]

SOURCE_KEY, TRANSFORM_KEY = "source", "transform"
VARIANCE_SUFFIX = "running_var"  # a batch norm's transforms take this tensor as their source
_BATCH_NORM_EPSILON = np.float32(1e-5)


def _compute_batch_norm_scale(weights: Weights, source: str) -> Float32Array:
    # The exporter's operations in the exporter's order, so that the result has the same bits.
    inverse_std = np.reciprocal(np.sqrt(weights[source] + _BATCH_NORM_EPSILON))
    return weights[f"{source.removesuffix(VARIANCE_SUFFIX)}weight"] * inverse_std


def _compute_batch_norm_shift(weights: Weights, source: str) -> Float32Array:
    prefix, scale = source.removesuffix(VARIANCE_SUFFIX), _compute_batch_norm_scale(weights, source)
    return weights[f"{prefix}bias"] - weights[f"{prefix}running_mean"] * scale


TRANSFORMS: dict[str, Callable[[Weights, str], Float32Array]] = {
    "copy": lambda weights, source: weights[source],
    "transpose": lambda weights, source: weights[source].T,
    "batch_norm_scale": _compute_batch_norm_scale,
    "batch_norm_shift": _compute_batch_norm_shift,
}


def read_template(path: Path) -> onnx.ModelProto:
    return onnx.load_model_from_string(lzma.decompress(path.read_bytes()))


def fill_template(template_path: Path, weights_path: Path, output_path: Path) -> None:
    """Write the model file. The caller has verified the hash of the safetensors `weights_path`."""
    model, weights = read_template(template_path), load_file(weights_path)
    for initializer in model.graph.initializer:
        reference = {entry.key: entry.value for entry in initializer.metadata_props}
        if SOURCE_KEY in reference:
            tensor = TRANSFORMS[reference[TRANSFORM_KEY]](weights, reference[SOURCE_KEY])
            initializer.raw_data = onnx.numpy_helper.tobytes_little_endian(tensor)
            initializer.ClearField("metadata_props")
    del weights  # serializing takes as much memory again
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
