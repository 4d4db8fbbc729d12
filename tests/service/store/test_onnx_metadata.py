"""The metadata reader against the `onnx` package."""

from pathlib import Path

import onnx
import pytest

from peakbox.store.onnx_metadata import read_metadata

STORED_MODELS = sorted((Path(__file__).parents[2] / "stored").glob("*.onnx"))


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: path.name)
def test_metadata_matches_onnx(path):
    model = onnx.load(path)
    model.model_version = -1  # the longest varint
    model.metadata_props.add(key="größe", value="")
    expected = {entry.key: entry.value for entry in model.metadata_props}
    assert len(expected) > 1
    assert read_metadata(model.SerializeToString()) == expected


def test_truncated_or_foreign_file_is_rejected():
    data = STORED_MODELS[0].read_bytes()
    for invalid in (
        data[:-1],
        data[: len(data) // 2],
        b"<html>",
        bytes(64),
        b"\x08" + b"\xff" * 64,
    ):
        with pytest.raises(ValueError, match=r"truncated|invalid"):
            read_metadata(invalid)
