"""Shape buckets for wide and tall images."""

import numpy as np
import pytest

from peakbox import Detector
from peakbox.card import InputSpec, Resize
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_image
from peakbox_export.export import export_model
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_export.verify.shape_buckets import compute_shape_buckets
from tests.service.engine.configs import assert_all_configs_match_baseline
from tests.support import shared
from tests.support.blobs import CARD, Blobs, assert_detections, draw_scene, encode_image
from tests.support.exported import increase_corner_pairing
from tests.support.mock_cuda import assert_no_cpu_fallback


def add_shape_buckets(spec, size_multiple=32):
    return spec.model_copy(update={"smaller": compute_shape_buckets(spec, size_multiple)})


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((640, 480), (512, 384)),
        ((1920, 1080), (512, 320)),
        ((300, 450), (384, 512)),
        ((640, 481), (512, 512)),
    ],
)
def test_image_gets_smallest_bucket_that_keeps_scale(size, shape):
    full = InputSpec(width=512, height=512, resize=Resize(mode="fit"))
    image = DecodedImage.from_pixels(np.zeros((size[1], size[0], 3), np.uint8))
    padded, bucketed = (
        preprocess_image(image, full),
        preprocess_image(image, add_shape_buckets(full)),
    )
    assert bucketed.shape == shape
    assert bucketed.transform.resolution == padded.transform.resolution
    assert (padded.transform.left - bucketed.transform.left) % 32 == 0
    assert (padded.transform.top - bucketed.transform.top) % 32 == 0


def test_stretched_input_has_no_buckets():
    assert (
        compute_shape_buckets(InputSpec(width=512, height=512, resize=Resize(mode="stretch")), 32)
        == ()
    )


class PaddingDependentNetwork(Blobs):
    def decode(self, maps, context):
        rows = super().decode(maps, context)
        return rows._replace(boxes=rows.boxes + (256 - context.height) / 16)


BOXES = {"red": (10, 20, 200, 100), "green": (300, 20, 400, 100), "blue": (10, 150, 60, 250)}
SQUARE_CARD = CARD.model_copy(
    update={"input": add_shape_buckets(InputSpec(width=256, height=256, resize=Resize(mode="fit")))}
)


def export_with_images(network, count, directory):
    for number in range(count):
        draw_scene((512, 288), **BOXES).save(directory / f"{number}.png")
    return export_model(network, SQUARE_CARD, directory / "model.onnx", images=directory)


def test_buckets_without_ap_drop_are_served(tmp_path):
    card = export_with_images(Blobs(), 7, tmp_path)
    assert (card.input.smaller, card.check.shape_cost) == (((192, 256), (256, 192)), 0)
    files = [
        encode_image(draw_scene(size, **BOXES)) for size in ((512, 288), (512, 512), (400, 1024))
    ] * 5
    for max_batch in (1, 4):
        options = {"device": "cpu", "max_batch": max_batch, "rewrite": False}
        with Detector(tmp_path / "model.onnx", **options) as detector:
            for result in detector.detect_many(files):
                assert_detections(result, px=2, **BOXES)


@pytest.mark.slow
@pytest.mark.parametrize(("network", "image_count"), [(PaddingDependentNetwork, 7), (Blobs, 2)])
def test_buckets_are_dropped_unless_ap_drop_is_verified(network, image_count, tmp_path):
    card = export_with_images(network(), image_count, tmp_path)
    assert card.input.smaller == ()
    assert card.check.shape_cost > 1 if image_count == 7 else card.check.shape_cost is None


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("v2", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=pytest.mark.heavy)
            for name in ("v3", "centernet_res_18", "centernet_dla_34", "cornernet_squeeze")
        ),
    ],
)
def test_each_family_exports_with_several_shapes(name, tmp_path, mock_cuda):
    if name.startswith("v"):
        checkpoint = shared.save_darknet_case(name, tmp_path)
    else:
        tensors = increase_corner_pairing(shared.generate_reference_weights(name))
        checkpoint = shared.save_checkpoint(name, tmp_path / "model.pth", tensors)
    loaded, side = load_checkpoint(checkpoint), 511 if "corner" in name else 256
    card = build_draft_card(loaded, ExportOptions(width=side, height=side, resize="fit"))
    card = card.model_copy(
        update={"input": add_shape_buckets(card.input, loaded.defaults.size_multiple)}
    )

    # Without images the buckets are kept, and the check compares each with PyTorch.
    card = export_model(loaded.network, card, tmp_path / "shapes.onnx")

    assert card.check.images == 6 + len(card.input.smaller)
    assert card.input.smaller
    assert_no_cpu_fallback(mock_cuda, tmp_path / "shapes.onnx")
    assert_all_configs_match_baseline(tmp_path / "shapes.onnx", variant=-1)
