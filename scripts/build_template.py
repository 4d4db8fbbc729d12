"""Regenerates the default model's template: python -m scripts.build_template

Run it after a change to export, to the card or to the pinned PyTorch. It needs the `export` extra.
"""

import hashlib
import lzma
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

from peakbox.store.downloads import fetch_files
from peakbox.store.locate import SHIPPED_DIRECTORY
from peakbox.store.template import SOURCE_KEY, TRANSFORM_KEY, TRANSFORMS, VARIANCE_SUFFIX, Weights
from peakbox.store.zoo import DEFAULT_MODEL, ZOO, ZooEntry

# Normalization and position-encoding constants are this small. A layer's weights are not.
MAX_CONSTANT_SIZE = 128


def export_entry(entry: ZooEntry, output_path: Path) -> None:
    from peakbox_export.export import export_model
    from peakbox_export.load import load_zoo_entry
    from peakbox_export.options import ExportOptions, build_draft_card

    checkpoint = load_zoo_entry(entry)
    export_model(checkpoint.network, build_draft_card(checkpoint, ExportOptions()), output_path)


def build_template(model: onnx.ModelProto, weights: Weights) -> bytes:
    """Replace the data of each of `model`'s weights by a reference to its source, and compress."""
    references = _index_references(weights)
    for initializer in model.graph.initializer:
        tensor = onnx.numpy_helper.to_array(initializer)
        if tensor.dtype != np.float32:
            continue
        if reference := references.get(hashlib.sha256(tensor.tobytes()).digest()):
            initializer.ClearField("raw_data")
            for key, value in reference.items():
                initializer.metadata_props.add(key=key, value=value)
        elif tensor.size > MAX_CONSTANT_SIZE:
            raise ValueError(
                f"No transform in TRANSFORMS computes initializer {initializer.name} of shape "
                f"{tensor.shape}, so the template would contain its weights."
            )
    return lzma.compress(model.SerializeToString())


def _index_references(weights: Weights) -> dict[bytes, dict[str, str]]:
    """Map the SHA-256 of each tensor that a transform can compute to its reference."""
    references: dict[bytes, dict[str, str]] = {}
    for source in sorted(weights):
        for name, transform in TRANSFORMS.items():
            if source.endswith(VARIANCE_SUFFIX) or not name.startswith("batch_norm"):
                digest = hashlib.sha256(transform(weights, source).tobytes()).digest()
                references.setdefault(digest, {SOURCE_KEY: source, TRANSFORM_KEY: name})
    return references


def main() -> None:
    entry = ZOO[DEFAULT_MODEL]
    assert entry.template is not None
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        export_entry(entry, model_path)
        template = build_template(onnx.load(model_path), load_file(fetch_files(entry)[0]))
    output_path = SHIPPED_DIRECTORY / entry.template
    output_path.write_bytes(template)
    print(f"Wrote {output_path} ({len(template):,} bytes).")


if __name__ == "__main__":
    main()
