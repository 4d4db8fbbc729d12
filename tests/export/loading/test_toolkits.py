"""Checkpoints as MMDetection, MMEngine and Lightning save them."""

import argparse
import re
import subprocess
from collections import OrderedDict, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from peakbox.errors import ModelError
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card, get_setting_sources
from peakbox_models.registry import ARCHITECTURES
from tests.support.exported import RESNET_18

NAMES = ("cat", "dog", "bird")
THREE_CLASSES = {
    "cls.weight": 3,
    "hm.out.weight": 3,
    "out.0.weight": 35,
    "pred.0.weight": 24,
    "conf.0.weight": 16,
}


def create_state_dict(name, widths=RESNET_18, **settings):
    """Return a state dict of broadcast scalars, distinct per tensor, so the file is small."""
    architecture = ARCHITECTURES[name]
    with torch.device("meta"):
        network = architecture.build((THREE_CLASSES | widths).get, **settings)
    return {
        architecture.to_checkpoint_key(key): torch.tensor(float(number)).expand(tensor.shape)
        for number, (key, tensor) in enumerate(network.state_dict().items())
    }


def add_prefix(prefix, tensors, offset=0):
    return {prefix + name: tensor + offset for name, tensor in tensors.items()}


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip(saved, arch=None, use_zip=True):
        torch.save(saved, tmp_path / "model.pth", _use_new_zipfile_serialization=use_zip)
        return load_checkpoint(tmp_path / "model.pth", arch)

    return round_trip


@pytest.fixture(scope="module")
def nanodet():
    return create_state_dict("nanodet_m")


class HistoryBuffer:
    """Like MMEngine's class: it holds arrays, and methods pickled through `getattr`."""

    def __init__(self):
        self.history, self.methods = np.arange(5.0), {"mean": HistoryBuffer.mean}

    def mean(self):
        raise NotImplementedError


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("use_zip", [True, False])
def test_mmengine_checkpoint_loads_weights_and_labels(save_and_load, nanodet, use_zip):
    saved = {
        "meta": {"dataset_meta": {"classes": NAMES}, "seed": np.int64(1), "v": torch.__version__},
        "state_dict": OrderedDict(nanodet),
        "message_hub": {"log_scalars": OrderedDict(loss=HistoryBuffer())},
        "optimizer": {"state": {0: {"momentum_buffer": torch.zeros(3)}}},
        # The non-EMA weights, after a swap.
        "ema_state_dict": add_prefix("module.", nanodet, offset=1),
    }
    loaded = save_and_load(saved, use_zip=use_zip)
    assert loaded.labels == NAMES
    assert loaded.network.out[0].bias.equal(nanodet["head.gfl_cls.0.bias"])


def test_lightning_checkpoint_loads_weights_and_labels(save_and_load, nanodet):
    settings = AttributeDict(class_names=list(NAMES), args=argparse.Namespace(data=Path("data")))
    saved = {
        "state_dict": add_prefix("detector.net.", nanodet) | {"loss.weights": torch.ones(3)},
        "hyper_parameters": settings,
        "callbacks": defaultdict(list, best=[torch.tensor(0.3)]),
    }
    loaded = save_and_load(saved)
    assert (loaded.architecture, loaded.labels) == ("nanodet_m", NAMES)


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: {"state_dict": add_prefix("model.", t) | add_prefix("avg_model.", t, 1)},
        lambda t: t | add_prefix("ema.module.", t, 1) | {"ema.n_averaged": torch.tensor(9)},
        lambda t: {"model": t, "model_ema": add_prefix("module.", t, 1)},
        lambda t: {
            "model": t,
            "ema": add_prefix("", {k: t[k] for k in t if "running" not in k}, 1),
        },
        lambda t: add_prefix("", t, 1) | {f"ema_{k.replace('.', '_')}": t[k] for k in t},
    ],
    ids=["NanoDet", "AveragedModel", "beside", "parameters alone", "mmcv"],
)
def test_ema_weights_are_preferred(save_and_load, nanodet, layout):
    assert (
        save_and_load(layout(nanodet)).network.out[0].bias.equal(nanodet["head.gfl_cls.0.bias"] + 1)
    )


def test_checkpoint_with_two_networks_is_rejected(save_and_load, nanodet):
    with pytest.raises(ModelError, match=r"'teacher\.' and 'student\.'"):
        save_and_load(add_prefix("teacher.", nanodet) | add_prefix("student.", nanodet))


def test_pickled_function_is_not_called(save_and_load, nanodet, tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return subprocess.call, (["mkdir", str(tmp_path / "ran")],)

    assert (
        save_and_load({"state_dict": nanodet, "hook": DirectoryMaker()}).architecture == "nanodet_m"
    )
    assert not (tmp_path / "ran").exists()


def test_pickled_module_is_rejected_with_hint(save_and_load):
    with pytest.raises(ModelError, match=r"pickled torch.*Linear.*state_dict"):
        save_and_load({"model": torch.nn.Linear(1, 1)})


@pytest.mark.parametrize(
    ("metadata", "labels"),
    [
        ({"meta": {"CLASSES": NAMES}}, NAMES),
        ({"names": dict(enumerate(NAMES))}, NAMES),
        ({"meta": {"CLASSES": [*NAMES, "left over"]}}, None),
        ({"classes": 3}, None),
    ],
)
def test_recorded_labels_are_used_if_count_matches(save_and_load, nanodet, metadata, labels):
    assert save_and_load({"state_dict": nanodet, **metadata}).labels == labels


def test_ambiguous_fcos_variants_require_arch(save_and_load):
    tensors = create_state_dict("fcos_r50")
    with pytest.raises(ModelError, match=r"fcos_r18 and fcos_imprv_r18.*--arch"):
        save_and_load(tensors)
    assert save_and_load(tensors, "fcos_imprv_r18").network.variant.in_strides
    assert not save_and_load(tensors, "fcos_r50").network.variant.in_strides


@pytest.mark.parametrize(
    ("name", "block", "expected"),
    [
        ("centernet_resdcn_18", "22.conv3", "centernet_resdcn_101"),
        ("mmdet_centernet_r18", "5.conv2", "mmdet_centernet_r34"),
        ("tv_retinanet_r50_v2", "35.conv3", "tv_retinanet_r152_v2"),
    ],
)
def test_resnet_depth_is_inferred(save_and_load, name, block, expected):
    tensors = create_state_dict(
        name, {f"backbone.trunk.layer3.{block}.weight": 1, "cls.weight": 27}
    )
    loaded = save_and_load(tensors)
    assert (loaded.architecture, loaded.network.num_classes) == (expected, 3)


def test_only_architectures_with_matching_marker_are_built(save_and_load, nanodet, monkeypatch):
    for name in set(ARCHITECTURES) - {"nanodet_m"}:
        monkeypatch.setitem(ARCHITECTURES, name, replace(ARCHITECTURES[name], build=None))
    assert save_and_load(nanodet).architecture == "nanodet_m"


@pytest.mark.parametrize(
    "name", [name for name, architecture in ARCHITECTURES.items() if architecture.marker_key]
)
def test_each_marker_is_a_tensor_of_its_architecture(name):
    assert ARCHITECTURES[name].marker_key in create_state_dict(name)


def to_pre_neck_name(name):
    """Return the tensor name in MMDetection's SSD before 2.13."""
    extra = r"neck\.extra_layers\.(\d)\.(\d)\.conv"
    name = re.sub(extra, lambda m: f"backbone.extra.{2 * int(m[1]) + int(m[2])}", name)
    return re.sub(r"(_convs\.\d)\.0", r"\1", name.replace("neck.l2", "backbone.l2"))


@pytest.mark.parametrize(
    ("name", "to_legacy_name"),
    [
        ("mmdet_fcos_r50", lambda name: name.replace("head.conv_", "head.fcos_")),
        ("mmdet_fovea_r50", lambda name: name.replace("head.conv_", "head.fovea_")),
        ("mmdet_centernet_r18_dcn", lambda name: name.replace("conv.conv_offset", "conv_offset")),
        ("mmdet_ssd300", to_pre_neck_name),
    ],
)
def test_legacy_mmdetection_names_load_same_network(save_and_load, name, to_legacy_name):
    tensors = create_state_dict(name)
    renamed = {to_legacy_name(key): tensor for key, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    old, new = (save_and_load(side).network.parameters() for side in (renamed, tensors))
    assert [p.flatten()[0] for p in old] == [p.flatten()[0] for p in new]


MMDET_2 = """
model = dict(
    backbone=dict(type='ResNet', style='pytorch', frozen_stages=-1),
    bbox_head=dict(norm_on_bbox=True, centerness_on_reg=True, conv_bias=True))
data = dict(test=dict(pipeline=[
    dict(type='LoadImageFromFile'),
    dict(type='MultiScaleFlipAug', img_scale=[(1000, 600)], flip=False, transforms=[
        dict(type='Resize', keep_ratio=True),
        dict(type='Normalize', mean=[51, 102, 153], std=[255, 255, 255], to_rgb=True)])]))
"""
MMDET_3 = """
model = dict(
    backbone=dict(style='pytorch'),
    bbox_head=dict(centerness_on_reg=True, conv_bias=True, norm_on_bbox=True),
    data_preprocessor=dict(bgr_to_rgb=True, mean=[51.0, 102.0, 153.0], std=[255, 255, 255]))
test_dataloader = dict(dataset=dict(pipeline=[
    dict(keep_ratio=True, scale=(1000, 600), type='Resize')]))
work_dir = exit(1)
"""


@pytest.mark.parametrize("meta", [{"config": MMDET_2}, {"cfg": MMDET_3}], ids=["2.x", "3.x"])
def test_recorded_config_sets_variant_and_input(save_and_load, meta):
    tensors = create_state_dict("mmdet_fcos_r50", {}, bias=True)
    loaded = save_and_load({"meta": meta, "state_dict": tensors})

    card, network = build_draft_card(loaded, ExportOptions()), loaded.network
    assert (card.input.width, card.input.height, card.input.is_dynamic) == (1000, 600, True)
    assert (card.normalisation.channels, card.normalisation.mean) == ("rgb", (0.2, 0.4, 0.6))
    assert (network.variant.in_strides, network.variant.centerness_on_box) == (True, True)
    assert network.backbone.trunk.layer2[0].conv2.stride == (2, 2)
    sources = get_setting_sources(loaded, ExportOptions(std=(1, 1, 1)))
    assert [sources[key] for key in ("size", "std", "resize")] == [
        "checkpoint",
        "option",
        "published",
    ]


def test_recorded_anchors_and_priors_are_used(save_and_load):
    def load_network(name, generator):
        source = f"model = dict(bbox_head=dict(anchor_generator=dict({generator})))"
        return save_and_load(
            {"meta": {"cfg": source}, "state_dict": create_state_dict(name)}
        ).network

    yolo = load_network("mmdet_yolov3_d53", f"base_sizes={[[(1, 2), (3, 4), (5, 6)]] * 3}")
    assert yolo.decoders["pred3"].anchors == [(1, 2), (3, 4), (5, 6)]
    ssd = load_network("mmdet_ssd300", "basesize_ratio_range=(0.2, 0.9)")
    assert ssd.decoder.priors.sizes[0][0] == (30, 30)
    with pytest.raises(ModelError, match="basesize_ratio_range"):
        load_network("mmdet_ssd300", "basesize_ratio_range=(0.1, 0.5)")


def test_ssd_from_mmdetection_1_is_rejected(save_and_load):
    with pytest.raises(ModelError, match=r"MMDetection 1\.1\.0"):
        save_and_load(
            {"meta": {"mmdet_version": "1.1.0"}, "state_dict": create_state_dict("mmdet_ssd300")}
        )
