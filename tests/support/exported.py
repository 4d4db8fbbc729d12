"""Fixtures for exported models. Each is exported once in a run."""

import re
from functools import cache

import pytest

from benchmarks.weights import create_random_checkpoint
from peakbox_export.export import export_model
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.registry import ARCHITECTURES
from tests.support import blobs, shared

RESNET_18 = {"backbone.trunk.layer3.1.conv2.weight": 256}
PRETRAINED_CHECKPOINTS = {
    "nanodet_m": "nanodet/nanodet_m.pth",
    "ultraface_slim": "ultraface-ssd/version-slim-320.pth",
    "ultraface_rfb": "ultraface-ssd/version-RFB-320.pth",
}


def export_checkpoint(checkpoint, output, arch=None, **options):
    loaded, options = load_checkpoint(checkpoint, arch), ExportOptions(**options)
    # With no recorded cost, it runs in float32 on every CPU, so that tests may compare closely.
    card = build_draft_card(loaded, options).model_copy(update={"bf16_cost": None})
    export_model(loaded.network, card, output, options.images)
    return output


def truncate_classes(tensors, count):
    """Keep the first `count` classes, as after fine-tuning."""
    return {name: t[:count].clone() if t.shape[:1] == (80,) else t for name, t in tensors.items()}


def increase_corner_pairing(tensors):
    """Adjust random weights so that CornerNet groups corners: one class, closer embeddings."""
    embeddings = {
        name: t / 4 for name, t in tensors.items() if re.search(r"_(tags|emb)\.1\.1\.", name)
    }
    tensors = truncate_classes(tensors, 1) | embeddings
    # ExtremeNet's center scores must pass its threshold too.
    return tensors | {name: t + 3 for name, t in tensors.items() if "ct_heats.1.1.bias" in name}


@pytest.fixture(scope="session")
def blobs_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("blobs") / "blobs.onnx"
    export_model(blobs.Blobs(), blobs.CARD, path)
    return path


@pytest.fixture(scope="session")
def yolo_model(tmp_path_factory):
    weights = shared.get_test_data_path("data/weights/yolo-fastest/yolo-fastest-1.1-xl.weights")
    return export_checkpoint(weights, tmp_path_factory.mktemp("yolo") / "yolo.onnx", labels="coco")


@pytest.fixture(scope="session")
def reference_model(tmp_path_factory):
    """Return a function that exports an architecture or a Darknet case, once per run."""

    @cache
    def build(name, **options):
        directory = tmp_path_factory.mktemp(name)
        checkpoint, arch = get_checkpoint(name, directory), name if "fcos" in name else None
        return checkpoint, export_checkpoint(
            checkpoint, directory / f"{name}.onnx", arch, **options
        )

    return build


def get_checkpoint(name, directory):
    """Return a checkpoint for `name`. FPN models accept r18 for r50, which is faster."""
    if name in ("v1", "v2", "v3", "v4"):
        return shared.save_darknet_case(name, directory)
    if name in PRETRAINED_CHECKPOINTS:
        return shared.get_test_data_path(f"data/weights/{PRETRAINED_CHECKPOINTS[name]}")
    if name not in ARCHITECTURES:
        return create_random_checkpoint(name.replace("_r18", "_r50"), directory, RESNET_18)
    if name.startswith("tv_"):
        return create_random_checkpoint(name, directory)
    tensors = shared.generate_reference_weights(name)
    if "cornernet" in name or name == "extremenet":
        tensors = increase_corner_pairing(tensors)
    return shared.save_checkpoint(name, directory / f"{name}.pth", tensors)
