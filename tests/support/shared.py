"""The reference arrays, and the optional directory of third-party weights and images."""

import gzip
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

REPOSITORY = Path(__file__).parents[2]
REFERENCE_DIRECTORY = REPOSITORY / "tests" / "reference"
TEST_DATA_DIRECTORY = Path(os.environ.get("PEAKBOX_TEST_DATA") or REPOSITORY.parent / "shared")


def get_test_data_path(name):
    if not TEST_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the test data directory, at ../shared or $PEAKBOX_TEST_DATA")
    return TEST_DATA_DIRECTORY / name


def load_reference(name, case=None):
    """Return an archive's arrays, or those of one `case` in it."""
    prefix = f"{case}." if case else ""
    with np.load(REFERENCE_DIRECTORY / f"{name}.npz") as archive:
        return {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}


def load_manifest(name):
    return json.loads(gzip.decompress((REFERENCE_DIRECTORY / f"{name}.keys.json.gz").read_bytes()))


def generate_reference_weights(name):
    """Return the weights that an architecture's reference outputs were computed with."""
    tensors = {}
    for entry in load_manifest(name)["tensors"]:
        uniform = np.random.default_rng(zlib.crc32(entry["name"].encode())).random(entry["shape"])
        values = entry["low"] + (entry["high"] - entry["low"]) * uniform
        tensors[entry["name"]] = torch.from_numpy(np.asarray(values).astype(entry["dtype"]))
    return tensors


def save_checkpoint(name, path, tensors=None):
    """Save a checkpoint with the upstream key layout, in PyTorch's legacy format."""
    layout = load_manifest(name)
    saved = tensors or generate_reference_weights(name)
    if layout["state_dict_key"]:
        saved = {layout["state_dict_key"]: saved, **layout["other_keys"]}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return path


def save_darknet_case(case, directory):
    arrays = load_reference("darknet.decode", case)
    (directory / f"{case}.cfg").write_text(str(arrays["cfg"]))
    (directory / f"{case}.weights").write_bytes(arrays["weights"].tobytes())
    return directory / f"{case}.weights"
