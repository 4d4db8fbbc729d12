"""Common checkpoint formats, and the errors for unusable ones."""

import os
import sys
from types import ModuleType

import pytest
import safetensors.torch
import torch

from peakbox.errors import ModelError
from peakbox_export.loading.loader import load_checkpoint
from peakbox_models.registry import ARCHITECTURES


@pytest.fixture(scope="module")
def tensors():
    """Create a CenterNet with three classes and heads 24 wide."""
    architecture = ARCHITECTURES["centernet_resdcn_18"]
    network = architecture.build(
        lambda name, default: {"hm.out.weight": 3}.get(name, default and 24)
    )
    return {architecture.to_checkpoint_key(name): t for name, t in network.state_dict().items()}


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip(saved, arch=None):
        torch.save(saved, tmp_path / "model.pth")
        return load_checkpoint(tmp_path / "model.pth", arch)

    return round_trip


LAYOUTS = {
    "bare": lambda t: t,
    "with an optimizer": lambda t: {"epoch": 3, "state_dict": t, "optimizer": {"state": {}}},
    "data parallel": lambda t: {"model": {f"module.{name}": v for name, v in t.items()}},
    "no counters": lambda t: {name: v for name, v in t.items() if "num_batches" not in name},
    "doubles": lambda t: {name: v.double() for name, v in t.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_class_count_and_head_widths_are_inferred_from_common_layouts(
    save_and_load, tensors, layout
):
    network = save_and_load(LAYOUTS[layout](tensors)).network
    assert (network.num_classes, network.wh.hidden.out_channels) == (3, 24)
    torch.testing.assert_close(network.hm.out.weight, tensors["hm.2.weight"])


def test_safetensors_loads(tensors, tmp_path):
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert load_checkpoint(tmp_path / "model.safetensors").architecture == "centernet_resdcn_18"


def test_pickled_code_is_not_run(save_and_load, tensors, tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ModelError, match=r"mkdir.*could run code"):
        save_and_load({"state_dict": tensors, "extra": DirectoryMaker()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("module_name", "command"),
    [
        ("ultralytics.nn.tasks", r"`yolo export model=\S+model.pth format=onnx`"),
        ("models.yolo", r"`python export.py --weights \S+model.pth --include onnx`"),
    ],
)
def test_pickled_yolo_error_names_export_command(module_name, command, save_and_load, monkeypatch):
    model_class = type("DetectionModel", (torch.nn.Module,), {"__module__": module_name})
    for name in (module_name.partition(".")[0], module_name):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules[module_name].DetectionModel = model_class
    model = model_class()
    model.model = torch.nn.Sequential(torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 4, 3)}))

    with pytest.raises(ModelError, match=command):
        save_and_load({"epoch": -1, "model": model, "ema": None, "train_args": {"task": "detect"}})
    with pytest.raises(ModelError, match=r"`yolo export model=best\.pt format=onnx`"):
        save_and_load(model.state_dict())


@pytest.mark.parametrize("use_zip", [True, False])
@pytest.mark.parametrize("length", [0, 100, 1_000_000])
def test_truncated_file_is_reported(tensors, tmp_path, use_zip, length):
    torch.save(tensors, tmp_path / "cut.pth", _use_new_zipfile_serialization=use_zip)
    os.truncate(tmp_path / "cut.pth", length)
    with pytest.raises(ModelError, match="truncated"):
        load_checkpoint(tmp_path / "cut.pth")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reg.0.bias": None}, r"missing \(1\): reg.0.bias"),
        ({"hps.0.bias": torch.zeros(1)}, r"extra \(1\): hps.0.bias"),
        ({"wh.2.bias": torch.zeros(6)}, r"wh.2.bias is \[6\], not \[2\]"),
    ],
)
def test_mismatch_error_names_tensor_and_nearest_architecture(
    save_and_load, tensors, change, message
):
    with pytest.raises(ModelError, match=rf"(?s)nearest is centernet_resdcn_18.*{message}"):
        save_and_load({name: t for name, t in (tensors | change).items() if t is not None})


@pytest.mark.parametrize(
    ("arch", "hint"),
    [("centernet_dla_34", "It fits centernet_resdcn_18"), ("dla_34", "mean centernet_dla_34")],
)
def test_wrong_arch_error_suggests_correct_one(save_and_load, tensors, arch, hint):
    with pytest.raises(ModelError, match=hint):
        save_and_load(tensors, arch)


def test_unrelated_files_are_rejected(save_and_load):
    with pytest.raises(ModelError, match=r"encoder.weight.*centernet_res_18"):
        save_and_load({"encoder.weight": torch.zeros(2)})
    with pytest.raises(ModelError, match="no state dict"):
        save_and_load([1, 2])


def test_nan_weights_are_rejected(save_and_load, tensors):
    with pytest.raises(ModelError, match="NaN"):
        save_and_load(tensors | {"wh.2.bias": torch.tensor([0, torch.nan])})
