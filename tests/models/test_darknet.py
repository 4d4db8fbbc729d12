"""Building a network from a cfg and its weights."""

import numpy as np
import pytest
import torch

from benchmarks.weights import create_random_darknet_weights
from peakbox.errors import ModelError
from peakbox.store.model_file import read_model_file
from peakbox_export.loading.loader import load_checkpoint
from peakbox_models.families.darknet.cfg import parse_cfg
from peakbox_models.families.darknet.defaults import build_defaults
from peakbox_models.families.darknet.network import Darknet
from peakbox_models.network import DecodeContext
from tests.support.boxes import candidates_to_rows
from tests.support.exported import export_checkpoint
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.shared import get_test_data_path

CFG = """[net]
width=64
height=32
[maxpool]
size=32
stride=32
[convolutional]
filters=7
activation=linear
[yolo]
mask=1
anchors=1,1, 10,20
num=2
classes=2
"""
BIASES = [0, 0, 0, np.log(2), 20, -20, 0]


@pytest.fixture
def load_darknet(tmp_path):
    def save_and_load(cfg=CFG, floats=(*BIASES, *[0] * 21), header=(0, 2, 0, 0, 0)):
        (tmp_path / "net.cfg").write_bytes(cfg.encode())
        header = np.array(header, "<i4").tobytes()
        (tmp_path / "net.weights").write_bytes(header + np.array(floats, "<f4").tobytes())
        return load_checkpoint(tmp_path / "net.weights")

    return save_and_load


def decode_top_two(loaded):
    maps = loaded.network.compute_heads(torch.zeros(1, 3, 32, 64))
    rows = loaded.network.decode(maps, DecodeContext(64, 32, None, 2))
    assert rows.classes.tolist() == [[1, 1]]
    return sorted(rows.boxes[0].round().tolist()), rows.scores[0].tolist()


@pytest.mark.parametrize(
    "cfg",
    [
        CFG,
        "\ufeff" + CFG.replace("\n", " \r\n\r\n"),
        CFG.upper().replace("=", " = "),
        "My detector\n" + CFG.replace("\n", " # a note\n; another\n"),
        CFG.replace("10,20", "10,20,") + "classes=80\n",
    ],
    ids=["clean", "windows", "upper case", "title and comments", "repeated key"],
)
def test_cfg_parsing_accepts_formatting_variants(load_darknet, cfg):
    assert decode_top_two(load_darknet(cfg)) == ([[11, -4, 21, 36], [43, -4, 53, 36]], [0.5, 0.5])


@pytest.mark.parametrize(
    ("old", "new", "expected_warning"),
    [
        ("10,20", "10,20, 24,24", "num=2 does not fit the 6 numbers"),
        ("num=2", "num=3", "num=3 does not fit the 4 numbers"),
        ("[yolo]", "[yolo]\nfirst head", "'first head' is not key=value"),
        ("filters=7", "filters=7 //(2+5)*1", "is read as 7"),
        ("stride=32", "stride=32.5", "32.5 in stride is read as 32"),
        ("size=32", "size=32,32", "size=32,32 is read as 32"),
        ("10,20", "10.f,20px", "20px in anchors is read as 20"),
    ],
)
def test_tolerated_cfg_error_matches_darknet_and_is_reported(
    load_darknet, old, new, expected_warning
):
    """Match Darknet's parser.c, which uses atoi and atof and reads at most `num` anchors."""
    loaded = load_darknet(CFG.replace(old, new))
    assert decode_top_two(loaded) == decode_top_two(load_darknet())
    assert any(expected_warning in assumption for assumption in loaded.assumptions)
    assert not any("as in Darknet" in assumption for assumption in load_darknet().assumptions)


def test_resize_assumption_is_reported_unless_cfg_sets_letter_box(load_darknet):
    assert "--resize letterbox" in load_darknet().assumptions[0]
    assert load_darknet(CFG.replace("[net]", "[net]\nletter_box=1")).assumptions == ()


def test_new_coords_squares_the_size(load_darknet):
    cfg = CFG.replace("linear", "logistic") + "new_coords=1\nscale_x_y=2"
    # The sigmoid of log 2 is 2/3, so the height is (4/3)**2 of the anchor's 20.
    assert decode_top_two(load_darknet(cfg)) == ([[11, -2, 21, 34], [43, -2, 53, 34]], [0.5, 0.5])


def test_region_layer_ignores_yolo_options(load_darknet):
    """Match Darknet's `parse_region`, which ignores them: the anchor is the first, in cells."""
    cfg = CFG.replace("[yolo]", "[region]\nsoftmax=1").replace("num=2", "num=1")
    loaded = load_darknet(cfg + "new_coords=1\nscale_x_y=2")
    assert decode_top_two(loaded)[0] == [[0, -16, 32, 48], [32, -16, 64, 48]]
    assert any("mask is for [yolo]" in assumption for assumption in loaded.assumptions)


def test_cbn_enables_batch_norm(load_darknet):
    """Match Darknet's `parse_convolutional`."""
    floats = [10] * 7 + [6] * 7 + [1] * 7 + [4] * 7 + [1] * 21  # so 10 + 6 * (3 - 1) / 2
    network = load_darknet(CFG.replace("filters=7", "filters=7\ncbn=1"), floats).network
    np.testing.assert_allclose(network(torch.ones(1, 3, 32, 64))["layer2"].detach(), 16, rtol=1e-5)


def test_single_channel_network_receives_luma(load_darknet):
    network = load_darknet(CFG.replace("[net]", "[net]\nchannels=1"), [0] * 7 + [1] * 7).network
    green = torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1).expand(1, 3, 32, 64)
    np.testing.assert_allclose(network(green)["layer2"].detach(), 0.587)


def test_shortcut_adds_common_channels(load_darknet):
    network = load_darknet(CFG.replace("[yolo]", "[shortcut]\nfrom=0\n[yolo]"), [0] * 28).network
    assert network(torch.ones(1, 3, 32, 64))["layer3"][0, :, 0, 0].tolist() == [1, 1, 1, 0, 0, 0, 0]


def test_squeeze_and_excitation_scales_by_channel_mean(load_darknet):
    cfg = CFG.replace("[yolo]", "[avgpool]\n[scale_channels]\nfrom=-2\n[yolo]")
    network = load_darknet(cfg, [0] * 7 + [1, 0, 0] * 7).network
    image = torch.tensor([1.0, 3]).repeat_interleave(32).expand(1, 3, 32, 64)
    assert network(image)["layer4"][0, 0, 0].tolist() == [2, 6]


GRID_CFG = """[net]
width=1
height=1
[connected]
output=7
activation=linear
[detection]
side=1
classes=2
"""


@pytest.mark.parametrize("header", [(0, 1, 0, 0), (2000, 0, 0, 0)])
def test_legacy_weights_store_connected_matrix_transposed(load_darknet, header):
    matrix = np.arange(21).reshape(7, 3)
    floats = [0] * 7 + (matrix.T if header[0] else matrix).ravel().tolist()
    green = torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1)
    values = load_darknet(GRID_CFG, floats, header).network(green)["layer1"]
    assert values.flatten().tolist() == matrix[:, 1].tolist()


def test_connected_batch_norm_is_stored_after_matrix(load_darknet):
    cfg = GRID_CFG.replace("output", "batch_normalize=1\noutput")
    floats = [10] * 7 + [1] * 21 + [6] * 7 + [1] * 7 + [4] * 7  # so 10 + 6 * (3 - 1) / 2
    values = load_darknet(cfg, floats).network(torch.ones(1, 3, 1, 1))["layer1"]
    np.testing.assert_allclose(values.detach(), 16, rtol=1e-5)


def test_detection_layer_supports_softmax_and_linear_sizes(load_darknet):
    values = [0, np.log(3), 0.8, 0.5, 0.5, 0.5, 0.25]
    network = load_darknet(GRID_CFG + "softmax=1", values + [0] * 21).network
    rows = network.decode(
        network.compute_heads(torch.zeros(1, 3, 1, 1)), DecodeContext(8, 8, None, 1)
    )
    np.testing.assert_allclose(candidates_to_rows(rows), [[2, 3, 6, 5, 0.6, 1]], atol=1e-6)
    with pytest.raises(ModelError, match="need output=8"):
        load_darknet(GRID_CFG.replace("classes=2", "classes=3"))


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ("classes=2", "classes=3", "line 10.*needs filters=8"),
        ("filters=7", "filters=seven", "line 7.*filters=seven"),
        ("filters=7", "filters 7", "needs filters=7"),
        ("[yolo]", "[yolo", "Line 10.*malformed"),
        ("filters=7", "filters=7\nantialiasing=1", "antialiasing is unsupported"),
        ("filters=7", f"filters={10**400}", "out of range"),
        ("filters=7", f"filters={-(10**400)}", "out of range"),
        ("linear", "gelu", "activation=gelu"),
        ("[maxpool]", "[lstm]", r"\[lstm\] at line 4"),
        ("[yolo]", "[route]\nlayers=5\n[yolo]", "layers=5"),
        ("[yolo]", "[dropout]", r"no \[yolo\]"),
        ("mask=1", "mask=2", "mask"),
        ("1,1, 10,20", "1;1;10;20", "with commas"),
        ("1,1, 10,20", "1,1", "needs 4 numbers"),
        ("stride=32", "stride=0", "at least 1"),
        ("[net]", "", "Darknet cfg"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_cfg_is_rejected_with_line_and_cause(load_darknet, old, new, expected_error):
    with pytest.raises(ModelError, match=expected_error):
        load_darknet(CFG.replace(old, new))


@pytest.mark.parametrize(
    ("count", "expected_error"), [(27, "128 bytes.*132.*truncated"), (29, "136 bytes")]
)
def test_weights_of_wrong_size_are_rejected(load_darknet, count, expected_error):
    with pytest.raises(ModelError, match=expected_error):
        load_darknet(floats=[0] * count)


def test_oversized_cfg_is_rejected_before_allocation(load_darknet):
    with pytest.raises(ModelError, match=r"needs 40,0\d\d,\d\d\d,\d\d\d"):
        load_darknet(
            CFG.replace("[maxpool]", "[convolutional]\nfilters=100000\n" * 2 + "[maxpool]")
        )


def build_published_network(name):
    return Darknet(
        parse_cfg(get_test_data_path(f"data/weights/darknet-cfg/{name}.cfg").read_text())
    )


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [("yolov2", 194), ("yolov3", 236), ("yolov3-tiny", 33), ("yolov4", 245), ("yolov4-tiny", 23)],
)
def test_published_cfg_matches_published_weights_size(name, mebibytes):
    floats = [
        t for t in build_published_network(name).state_dict().values() if t.is_floating_point()
    ]
    assert sum(tensor.nbytes for tensor in floats) >> 20 == mebibytes


def test_mismatched_yolov3_tiny_mask_is_reported():
    published_cfg = get_test_data_path("data/weights/darknet-cfg/yolov3-tiny.cfg").read_text()
    corrected_cfg = published_cfg.replace("mask = 0,1,2", "mask = 1,2,3")
    assumptions = [
        " ".join(build_defaults(Darknet(parse_cfg(cfg))).assumptions)
        for cfg in (published_cfg, corrected_cfg)
    ]
    assert ["mask=1,2,3" in text for text in assumptions] == [True, False]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    ["yolov2", "yolov2-tiny", "yolov3", "yolov3-spp", "yolov3-tiny", "yolov4", "yolov4-tiny"],
)
def test_published_cfg_exports_for_cpu_and_cuda(name, tmp_path, mock_cuda):
    weights = create_random_darknet_weights(
        get_test_data_path(f"data/weights/darknet-cfg/{name}.cfg"), tmp_path
    )
    model = export_checkpoint(weights, tmp_path / "model.onnx", width=416, height=320)
    assert read_model_file(model).card.check.boxes > 100
    assert_no_cpu_fallback(mock_cuda, model)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["yolov1-tiny", "yolov1"])
def test_published_yolov1_exports_for_cpu_and_cuda(name, tmp_path, mock_cuda):
    weights = create_random_darknet_weights(
        get_test_data_path(f"data/weights/darknet-cfg/{name}.cfg"), tmp_path
    )
    model = export_checkpoint(weights, tmp_path / "model.onnx", labels="voc")
    assert read_model_file(model).card.check.boxes > 100
    assert_no_cpu_fallback(mock_cuda, model)
