"""Lookup of pulled and shipped models by name."""

import os
from pathlib import Path

from peakbox.errors import ModelError
from peakbox.files import get_home_directory
from peakbox.store.zoo import ZOO

SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")
SHIPPED_MODELS = {path.stem: path for path in sorted(SHIPPED_DIRECTORY.glob("*.onnx"))}


def get_pulled_model_path(name: str) -> Path:
    return get_home_directory() / "models" / f"{name}.onnx"


def resolve_model_path(model: str | os.PathLike[str]) -> Path:
    """Return the file for `model`: a path, or the name of a pulled or shipped model."""
    name = os.fspath(model)
    if Path(name).is_file():
        return Path(name)
    if get_pulled_model_path(name).is_file():
        return get_pulled_model_path(name)
    if name in SHIPPED_MODELS:
        return SHIPPED_MODELS[name]
    if name in ZOO:
        raise ModelError(f"{name} has not been pulled yet. Run `peakbox pull {name}`.")
    raise ModelError(f"There is no model file {name}, and `peakbox pull` lists no such name.")
