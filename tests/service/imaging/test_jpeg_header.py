import io

import numpy as np
import pytest
from PIL import Image

from peakbox.imaging.formats.jpeg_header import JpegImageFile
from peakbox.imaging.formats.raw import BoundedReader


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("pixel_limit", [100, 2000, None])
def test_pillow_pixel_limit_does_not_affect_result(monkeypatch, pixel_limit, progressive):
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", progressive=progressive)
    expected = np.array(Image.open(file))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pixel_limit)

    with JpegImageFile(BoundedReader(file.getvalue())) as image:
        np.testing.assert_array_equal(np.array(image), expected)
