"""Models with dynamic input shapes, from export options to served detections."""

import pytest
import torch
from torch import nn

from peakbox import Detector
from peakbox.errors import BadParameter
from peakbox_export.export import export_model
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.families.extremenet import ExtremeNet
from peakbox_models.registry import ARCHITECTURES
from tests.support.blobs import Blobs, assert_detections, draw_scene, encode_image
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.server import run_server

BOXES = {"red": (10, 20, 90, 60), "blue": (40, 70, 60, 95)}


def build_card(arch, network=None, **options):
    loaded = LoadedCheckpoint(
        network or Blobs(), arch, ARCHITECTURES[arch].defaults, "published", ""
    )
    identity_options = {} if network else {"mean": (0, 0, 0), "std": (1, 1, 1), "channels": "rgb"}
    card = build_draft_card(loaded, ExportOptions(**identity_options, **options))
    return card if network else card.model_copy(update={"labels": ("red", "green", "blue")})


@pytest.fixture(scope="module")
def short_side_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("short") / "short.onnx"
    card = build_card("tv_fcos_r50", width=400, height=200, resize="short-side")
    spec = card.input.model_copy(update={"common": card.input.common[:2]})
    export_model(Blobs(), card.model_copy(update={"input": spec}), path)
    return path


@pytest.mark.parametrize("max_batch", [1, 4])
def test_common_and_rare_shapes_are_served_concurrently(short_side_model, max_batch):
    files = [
        encode_image(draw_scene(size, **BOXES)) for size in ((160, 120), (150, 100), (100, 177))
    ] * 4
    with Detector(short_side_model, device="cpu", max_batch=max_batch, rewrite=False) as detector:
        assert detector.card.input.common == ((288, 224), (320, 224))
        for result in detector.detect_many(files):
            assert_detections(result, px=0.6, **BOXES)


@pytest.mark.slow
def test_common_and_rare_shapes_are_served_on_cuda(short_side_model, mock_cuda, tmp_path):
    on_gpu = {
        "command": (*mock_cuda.python, "-m", "peakbox"),
        "env": mock_cuda.build_env(tmp_path / "log"),
    }
    with run_server(short_side_model, "--max-batch", 1, **on_gpu) as server:
        for size, replays in (((100, 177), 0), ((160, 120), 1)):
            (tmp_path / "log").write_text("")
            assert (
                server.http.post("/v1/detect", content=encode_image(draw_scene(size))).status_code
                == 200
            )
            assert (tmp_path / "log").read_text().count("replay") == replays


@pytest.mark.slow
def test_native_model_keeps_full_resolution_up_to_limit(tmp_path):
    export_model(Blobs(), build_card("cornernet", native=True), tmp_path / "native.onnx")
    with Detector(tmp_path / "native.onnx", device="cpu") as detector:
        one_pixel_box = {"green": (1001, 703, 1002, 704)}
        assert_detections(
            detector.detect(draw_scene((1920, 1080), **one_pixel_box)), **one_pixel_box
        )
        assert_detections(detector.detect(draw_scene((1, 1), red=(0, 0, 1, 1))), red=(0, 0, 1, 1))
        large = {"red": (1000, 2000, 2000, 3500)}
        assert_detections(detector.detect(draw_scene((3000, 4000), **large)), px=3, **large)


def test_common_shapes_come_from_images(tmp_path):
    for number, size in enumerate([(50, 50), (40, 50), (80, 100)]):
        draw_scene(size).save(tmp_path / f"{number}.png")
    assert build_card("fcos_r50", images=tmp_path).input.common == ((800, 1024), (800, 800))
    assert build_card("fcos_r50", aspect=False).input.common == ()


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("fcos_r50", {"native": True}, "does not support --size native"),
        ("fcos_r50", {"width": 1333, "height": 800}, "1344, or add --resize short-side"),
        ("cornernet", {"native": True, "resize": "fit"}, "Omit --resize"),
        ("nanodet_m", {"resize": "short-side"}, "trained with it"),
        ("ssd300", {"width": 512}, "only 300x300"),
        ("ssd300", {"flip": True}, "no flip augmentation"),
    ],
)
def test_unsupported_sizes_are_rejected(arch, options, message):
    with pytest.raises(BadParameter, match=message):
        build_card(arch, **options)


@pytest.mark.slow
def test_extremenet_decoder_exports_with_dynamic_shape(tmp_path, mock_cuda):
    torch.manual_seed(0)
    one_class = {"parts.ct_heat.out.weight": 1}
    network = ExtremeNet(lambda: nn.Conv2d(3, 256, 7, 8, 3), one_class.get)
    card = build_card("extremenet", network, native=True, top_k=50)
    assert export_model(network, card, tmp_path / "extreme.onnx").check.boxes > 0
    assert_no_cpu_fallback(mock_cuda, tmp_path / "extreme.onnx")
