"""Checkpoints in the format of PyTorch before 1.6."""

import os
import pickle

import pytest
import torch

from peakbox.errors import ModelError
from peakbox_export.loading.checkpoint import read_checkpoint


def save_legacy(saved, path):
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return path


def test_every_dtype_and_view_has_its_saved_values(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    dtypes = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool)
    expected = {str(dtype): base.to(dtype) for dtype in dtypes} | {
        "base": base,
        "strided": base[1:, ::2].T,
        "scalar": base[2, 3],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base + 1),
    }

    checkpoint = read_checkpoint(save_legacy({"model": expected, "epoch": 7}, tmp_path / "a.pth"))

    torch.testing.assert_close(checkpoint.tensors, expected, rtol=0, atol=0)
    assert checkpoint.metadata["epoch"] == 7


def test_pickled_code_is_not_run(tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(ModelError, match="could run code"):
        read_checkpoint(save_legacy({"hook": DirectoryMaker()}, tmp_path / "a.pth"))
    assert not (tmp_path / "created").exists()


def encode_integer(value):
    return pickle.dumps(value, protocol=2)[2:-1]


@pytest.mark.parametrize(
    ("occurrence_index", "element_count"),
    [(0, 2**40), (0, 299), (1, 301)],
    ids=["storage larger than the file", "storage smaller than its data", "tensor past storage"],
)
def test_inconsistent_sizes_are_rejected(tmp_path, occurrence_index, element_count):
    path = save_legacy({"weight": torch.ones(300)}, tmp_path / "a.pth")
    original = encode_integer(300)
    parts = path.read_bytes().split(original, 2)
    parts[occurrence_index] += encode_integer(element_count)
    parts[1 - occurrence_index] += original
    path.write_bytes(b"".join(parts))

    with pytest.raises(ModelError, match="truncated"):
        read_checkpoint(path)


def test_missing_last_byte_is_rejected(tmp_path):
    path = save_legacy({"weight": torch.ones(3)}, tmp_path / "a.pth")
    path.write_bytes(path.read_bytes()[:-1])

    with pytest.raises(ModelError, match="truncated"):
        read_checkpoint(path)
