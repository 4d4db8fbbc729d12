"""Reading of a PyTorch checkpoint without executing pickled code."""

import pickle
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from peakbox.errors import ModelError
from peakbox_export.loading.legacy_format import is_legacy_checkpoint, load_legacy_checkpoint

_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "net")
# Not `ema_state_dict`: MMEngine swaps the two, and stores the non-EMA weights there.
_EMA_KEYS = ("ema", "model_ema", "state_dict_ema")
_MAX_STUBBED_GLOBALS = 100
# The `export` command of each YOLO toolkit, by the module of its pickled model class.
_YOLO_EXPORT_COMMANDS = {
    "ultralytics.": "yolo export model={path} format=onnx",
    "models.yolo.": "python export.py --weights {path} --include onnx",
}
# An Ultralytics state dict numbers its layers, and its first layer is a convolution.
_ULTRALYTICS_KEY = re.compile(r"(ema\.|model\.)*model\.0\.(stem1\.)?conv\.weight")


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # EMA weights have the prefix `ema.`
    metadata: Mapping[str, Any]  # the checkpoint's top-level mapping


def read_checkpoint(path: Path) -> Checkpoint:
    saved, stubbed_names = _load_with_stubs(path)
    if isinstance(saved, Mapping):
        tensors = _find_state_dict(saved, _STATE_DICT_KEYS) or _extract_tensors(saved)
        ema_tensors = {f"ema.{name}": t for name, t in _find_state_dict(saved, _EMA_KEYS).items()}
        if any(map(_ULTRALYTICS_KEY.fullmatch, tensors | ema_tensors)):
            raise ModelError(
                f"{path.name} is the state dict of an Ultralytics model, which lacks its layers' "
                "definitions. Run `yolo export model=best.pt format=onnx` on the checkpoint that "
                "training wrote, then `peakbox export` on the ONNX file."
            )
        if tensors or ema_tensors:
            return Checkpoint(tensors | ema_tensors, saved)
    if stubbed_names:
        raise _create_unsafe_pickle_error(path, stubbed_names)
    raise ModelError(
        f"{path.name} holds no state dict, either bare or under {', '.join(_STATE_DICT_KEYS)}. "
        "Save `model.state_dict()`."
    )


def _find_state_dict(saved: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Tensor]:
    states = (_extract_tensors(saved[key]) for key in keys if isinstance(saved.get(key), Mapping))
    return next(filter(None, states), {})


def _extract_tensors(saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors, without the name parts that DataParallel and torch.compile add."""
    return {
        re.sub(r"\b(module|_orig_mod)\.", "", str(name)): value
        for name, value in saved.items()
        if isinstance(value, Tensor) and not str(name).endswith("num_batches_tracked")
    }


class _GlobalStub:
    """A stub for any class or function in a pickle. It keeps only a mapping's items."""

    def __new__(cls, *_: object) -> Any:
        # Of the types that PyTorch's safe loader fills with items, this one can ignore a state.
        stub: Any = Counter()
        stub.__setstate__ = lambda _: None
        return stub


def _load_with_stubs(path: Path) -> tuple[object, list[str]]:
    """Return the saved object, and the names of the globals that were stubbed.

    Trainers save logs and settings as instances of their own classes. PyTorch's safe loader stops
    at the first one, so each is replaced with a stub in turn.
    """
    stubbed_names: list[str] = []
    while True:
        # PyTorch's message leaves `builtins.` out.
        names = [prefix + name for name in stubbed_names for prefix in ("", "builtins.")]
        stubs: list[Any] = [(_GlobalStub, name) for name in names]
        try:
            if path.suffix.lower() == ".safetensors":
                return safetensors.torch.load_file(path), []
            with torch.serialization.safe_globals(stubs):
                if is_legacy_checkpoint(path):
                    return load_legacy_checkpoint(path), stubbed_names
                return torch.load(path, map_location="cpu", weights_only=True), stubbed_names
        except Exception as error:  # a damaged pickle can raise anything
            blocked_global = re.search(r"GLOBAL ([\w.]+)", str(error))
            if (
                blocked_global
                and blocked_global[1] not in stubbed_names
                and len(stubbed_names) < _MAX_STUBBED_GLOBALS
            ):
                stubbed_names.append(blocked_global[1])
            elif blocked_global or (stubbed_names and isinstance(error, pickle.UnpicklingError)):
                raise _create_unsafe_pickle_error(path, stubbed_names[::-1]) from error
            else:
                raise ModelError(
                    f"{path.name} ({path.stat().st_size:,} bytes) is truncated, or is not a "
                    "PyTorch checkpoint. Copy it again; for Darknet weights, pass --cfg."
                ) from error


def _create_unsafe_pickle_error(path: Path, names: list[str]) -> ModelError:
    """Name the first of the pickled `names`, unless one identifies a YOLO toolkit."""
    for prefix, command in _YOLO_EXPORT_COMMANDS.items():
        if any(name.startswith(prefix) for name in names):
            return ModelError(
                f"{path.name} is a pickled YOLO model, which only its toolkit can load. There, run "
                f"`{command.format(path=shlex.quote(str(path)))}`, then `peakbox export` on the "
                "ONNX file."
            )
    name = names[0]
    return ModelError(
        f"{path.name} holds a pickled {name}, and loading that could run code. "
        "Where it was trained, save the tensors alone: torch.save(model.state_dict(), ...)."
    )
