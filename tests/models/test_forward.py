"""Each network against the raw heads of its reference implementation, for the same weights."""

import numpy as np
import pytest
import torch

from peakbox_export.loading.loader import load_checkpoint
from peakbox_models.families import foveabox
from peakbox_models.heads import HeadOutput
from peakbox_models.ops import corner_pool, deform_conv
from tests.support.boxes import assert_same_map
from tests.support.shared import load_reference, save_checkpoint

QUICK = ["centernet_res_18", "centernet_resdcn_18", "mmdet_centernet_r18"]
SLOW = [
    *("centernet_dla_34", "centernet_hourglass", "cornernet", "cornernet_squeeze"),
    *("fcos_r50", "fcos_imprv_r50", "ssd300", "mmdet_centernet_r18_dcn", "mmdet_fcos_r50"),
    *("mmdet_fovea_r50", "mmdet_ssd300", "mmdet_yolov3_d53"),
]
HEAVY = ["cornernet_2018", "extremenet", "mmdet_cornernet_hg104"]
NAMES = [
    *QUICK,
    *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
    *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY),
]
SSD_CHANNELS = {"ssd300": [0, 1, 7, 15, 20], "mmdet_ssd300": [0, 1, 37, 79, 80]}


def to_reference_format(name, network, heads):
    if name in SSD_CHANNELS:
        maps = {key: HeadOutput(head) for key, head in heads.items()}
        loc, conf = (network.decoder.flatten_head(maps, key) for key in ("loc", "conf"))
        return {"loc": loc, "conf": conf[..., SSD_CHANNELS[name]]}
    if name.startswith("mmdet_centernet"):
        heads["hm_prob"] = heads.pop("hm").sigmoid()
    for level, base in enumerate(foveabox.BASES if "fovea" in name else (), 3):
        heads[f"box{level}"] = (heads[f"box{level}"] / base).log()
    return heads


def subsample_head(head):
    """Subsample `head` in the same way as the stored reference arrays."""
    if head.dim() == 3:
        return head[:, ::7]
    return head[:, :, ::2, ::2] if head.shape[2] > 8 else head


@pytest.mark.parametrize("name", NAMES)
def test_official_checkpoint_is_recognized_and_matches_reference_heads(name, tmp_path):
    expected = load_reference(f"{name}.forward")
    checkpoint = save_checkpoint(name, tmp_path / "model.pth")
    loaded = load_checkpoint(checkpoint, name if name.startswith("fcos") else None)
    checkpoint.unlink()  # up to 800 MB

    with torch.no_grad():
        heads = loaded.network(torch.from_numpy(expected["input"]))

    heads = to_reference_format(name, loaded.network, heads)
    assert loaded.architecture == name
    assert {f"out.{head}" for head in heads} == {key for key in expected if key.startswith("out.")}
    for head, actual in heads.items():
        channels = expected["class_channels"] if actual.shape[1] == 80 else slice(None)
        assert_same_map(subsample_head(actual[:, channels]), expected[f"out.{head}"])


def test_deformable_convolution_matches_the_original_kernel():
    case = load_reference("dcnv2.op")
    inputs = (torch.from_numpy(case[key]) for key in ("input", "offset_mask", "weight", "bias"))
    assert_same_map(deform_conv(*inputs), case["output"])


def test_corner_pool_direction_follows_step():
    row = torch.tensor([[[[1.0, 3, 2, 5, 0]]]])
    np.testing.assert_array_equal(corner_pool(row, 3, 1).flatten(), [5, 5, 5, 5, 0])
    np.testing.assert_array_equal(corner_pool(row, 3, -1).flatten(), [1, 3, 3, 5, 5])
