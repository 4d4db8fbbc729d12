"""The default model's template, and `pull` without PyTorch."""

import hashlib
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

from peakbox.card import FORMAT_VERSION, Card
from peakbox.cli.pull import pull
from peakbox.errors import ModelError
from peakbox.extras import format_install_command
from peakbox.store.locate import SHIPPED_DIRECTORY, get_pulled_model_path
from peakbox.store.model_file import read_model_file
from peakbox.store.template import fill_template, read_template
from peakbox.store.zoo import DEFAULT_MODEL, ZOO
from scripts.build_template import build_template, export_entry
from tests.support.server import run_peakbox

ENTRY = ZOO[DEFAULT_MODEL]
TEMPLATE_PATH = SHIPPED_DIRECTORY / ENTRY.template
EXPORT_PACKAGES = ["torch", "torchvision", "transformers", "timm", "onnxscript", "huggingface_hub"]
WITHOUT_EXPORT_EXTRA = (
    sys.executable,
    "-c",
    f"import sys; sys.modules.update(dict.fromkeys({EXPORT_PACKAGES}));"
    "from peakbox.cli import main; main()",
)


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path / "home"))


@pytest.fixture
def weights():
    random = np.random.default_rng(0)
    names = ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"]
    shapes = dict.fromkeys(names, 200) | {"fc.weight": (20, 30)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def build_model(*tensors):
    initializers = [numpy_helper.from_array(t, f"t{index}") for index, t in enumerate(tensors)]
    return helper.make_model(helper.make_graph([], "graph", [], [], initializers))


def test_fill_template_restores_model(weights, tmp_path):
    scale = weights["bn.weight"] * (1 / np.sqrt(weights["bn.running_var"] + np.float32(1e-5)))
    shift = weights["bn.bias"] - weights["bn.running_mean"] * scale
    matrix, constant = weights["fc.weight"], np.float32([0.5])
    model = build_model(matrix, matrix.T, scale.reshape(1, -1, 1, 1), shift, constant)
    expected = model.SerializeToString()
    template_path, weights_path = tmp_path / "template.xz", tmp_path / "weights.safetensors"
    template_path.write_bytes(build_template(model, weights))
    save_file(weights, weights_path)

    fill_template(template_path, weights_path, tmp_path / "model.onnx")

    assert (tmp_path / "model.onnx").read_bytes() == expected
    initializers = read_template(template_path).graph.initializer
    assert b"".join(tensor.raw_data for tensor in initializers) == constant.tobytes()


def test_weight_without_transform_is_rejected(weights):
    with pytest.raises(ValueError, match="t0 of shape"):
        build_template(build_model(2 * weights["fc.weight"]), weights)


def test_shipped_template_has_no_weights_and_current_card():
    template = read_template(TEMPLATE_PATH)
    assert TEMPLATE_PATH.stat().st_size < 50_000
    assert sum(len(tensor.raw_data) for tensor in template.graph.initializer) < 2000
    card = Card.model_validate_json(template.metadata_props[0].value)
    assert (card.format, card.checkpoint_sha256) == (FORMAT_VERSION, ENTRY.files[0].sha256)


def test_weights_with_another_hash_are_rejected(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_MIRROR", str(tmp_path))
    (tmp_path / DEFAULT_MODEL).mkdir()
    save_file(weights, tmp_path / ENTRY.files[0].path)
    with pytest.raises(ModelError, match=f"SHA-256 should start {ENTRY.files[0].sha256}"):
        pull(DEFAULT_MODEL)
    assert not get_pulled_model_path(DEFAULT_MODEL).exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "a.pth", "-o", "a.onnx"),
        ("train", ".", "-o", "run", "--arch", "centernet_small"),
        ("pull", "yolox-s"),
    ],
)
def test_commands_that_need_the_export_extra_print_its_install_command(arguments, tmp_path):
    env = {"PEAKBOX_MIRROR": str(tmp_path)}
    finished = run_peakbox(*arguments, command=WITHOUT_EXPORT_EXTRA, cwd=tmp_path, env=env)
    assert finished.returncode == 1
    assert finished.stderr.splitlines()[-1].strip() == format_install_command("export")


@pytest.mark.slow
def test_pull_without_pytorch_equals_fresh_export(tmp_path):
    """Compare with an export. After an intended change, run `python -m scripts.build_template`."""
    finished = run_peakbox("pull", DEFAULT_MODEL, command=WITHOUT_EXPORT_EXTRA)
    assert finished.returncode == 0, finished.stderr
    export_entry(ENTRY, tmp_path / "exported.onnx")

    paths = get_pulled_model_path(DEFAULT_MODEL), tmp_path / "exported.onnx"
    # The check's differences depend on the CPU.
    pulled_card, exported_card = (
        read_model_file(path).card.model_dump(exclude={"check"}) for path in paths
    )
    assert pulled_card == exported_card
    pulled_digest, exported_digest = map(compute_graph_digest, paths)
    assert pulled_digest == exported_digest


def compute_graph_digest(path):
    model = onnx.load(path)
    model.ClearField("metadata_props")  # the card
    model.ClearField("producer_version")  # which names PyTorch's build, such as +cpu
    return hashlib.sha256(model.SerializeToString()).hexdigest()
