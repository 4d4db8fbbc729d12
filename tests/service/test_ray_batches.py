"""`Detector` as a `map_batches` actor, given the columns that Ray's readers produce."""

import numpy as np
import pytest
from PIL import Image

from peakbox import Detector, Result
from peakbox.errors import BadParameter
from tests.support.blobs import assert_detections, draw_scene

BOX = (16, 32, 128, 96)


@pytest.fixture(scope="module")
def detector(blobs_model):
    with Detector(blobs_model, device="cpu") as detector:
        yield detector


@pytest.mark.parametrize("kind", ["cmyk", "palette", "rotated"])
def test_read_images_batch_is_decoded_from_its_path(detector, tmp_path, kind):
    scene, exif = draw_scene(red=BOX), Image.Exif()
    path = tmp_path / ("a.tif" if kind == "cmyk" else "a.png")
    if kind == "rotated":
        exif[0x0112] = 3
        scene.rotate(180).save(path, exif=exif)
    else:
        (scene.convert("CMYK") if kind == "cmyk" else scene.quantize()).save(path)
    pixels = np.asarray(Image.open(path))[None]

    columns = detector({"image": pixels, "path": np.array([str(path)], object)})

    assert list(columns) == ["path", "result", "error"]
    assert_detections(Result.model_validate_json(columns["result"][0]), red=BOX)


def test_arrays_are_accepted_only_in_rgb_column(detector):
    pixels = np.asarray(draw_scene(red=BOX))[None]
    with pytest.raises(BadParameter, match="include_paths=True"):
        detector({"image": pixels})
    columns = detector({"rgb": pixels, "path": np.array(["uncropped.png"], object)})
    assert_detections(Result.model_validate_json(columns["result"][0]), red=BOX)
