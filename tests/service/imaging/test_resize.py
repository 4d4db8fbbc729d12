import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peakbox.card import InputSpec, Resize
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import compute_transform, preprocess_image, select_input_shape

STATIC_RESIZES = st.builds(
    Resize,
    mode=st.sampled_from(["stretch", "fit"]),
    filter=st.sampled_from(["linear", "antialias", "corners", "warp"]),
    rounding=st.sampled_from(["nearest", "floor"]),
    anchor=st.sampled_from(["center", "top-left"]),
)


@given(
    STATIC_RESIZES,
    st.integers(1, 900),
    st.integers(1, 900),
    st.integers(16, 130),
    st.integers(16, 130),
)
def test_resized_image_fits_inside_input(resize, width, height, input_width, input_height):
    spec = InputSpec(width=input_width, height=input_height, resize=resize)

    preprocessed = preprocess_image(
        DecodedImage.from_pixels(np.zeros((height, width, 3), np.uint8)), spec
    )

    assert preprocessed.pixels.shape == (input_height, input_width, 3)
    x1, y1, x2, y2 = preprocessed.transform.region
    assert 0 <= x1 <= x2 <= input_width
    assert 0 <= y1 <= y2 <= input_height
    assert x2 - x1 == input_width or y2 - y1 == input_height


@given(STATIC_RESIZES, st.integers(150, 900), st.integers(150, 900))
def test_box_round_trips_through_transform(resize, width, height):
    pixels = np.zeros((height, width, 3), np.uint8)
    box = np.array([width // 4, height // 3, width // 2, height - 20])
    pixels[box[1] : box[3], box[0] : box[2]] = 255

    preprocessed = preprocess_image(
        DecodedImage.from_pixels(pixels), InputSpec(width=127, height=96, resize=resize)
    )

    ys, xs = np.nonzero(preprocessed.pixels[..., 0] > 127)
    mapped = preprocessed.transform.map_boxes_to_image(
        np.array([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1.0]])
    )
    one_input_pixel = max(width / 127, height / 96) * 1.05
    np.testing.assert_allclose(mapped[0], box, atol=one_input_pixel)


def test_moderate_downscale_matches_opencv():
    pixels = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    spec = InputSpec(width=320, height=320, resize=Resize(mode="stretch"))
    np.testing.assert_array_equal(
        preprocess_image(DecodedImage.from_pixels(pixels), spec).pixels,
        cv2.resize(pixels, (320, 320)),
    )


@pytest.mark.parametrize("filter", ["linear", "antialias", "corners", "warp"])
def test_large_downscale_does_not_alias(filter):
    stripes = np.zeros((2000, 3000, 3), np.uint8)
    stripes[:, ::2] = 200
    spec = InputSpec(width=128, height=128, resize=Resize(mode="stretch", filter=filter))
    np.testing.assert_allclose(
        preprocess_image(DecodedImage.from_pixels(stripes), spec).pixels, 100, atol=2
    )


DYNAMIC_RESIZES = st.builds(
    Resize,
    mode=st.sampled_from(["short-side", "native"]),
    rounding=st.sampled_from(["nearest", "floor", "short-first"]),
    anchor=st.sampled_from(["center", "top-left"]),
    step=st.sampled_from([8, 32]),
)
ANY_SIDE = st.integers(1, 300) | st.integers(1, 60_000)


@given(DYNAMIC_RESIZES, ANY_SIDE, ANY_SIDE)
def test_dynamic_shape_contains_image_within_limits(resize, width, height):
    spec = InputSpec(width=200, height=120, resize=resize)
    shape, (x1, y1, x2, y2) = (
        select_input_shape((width, height), spec),
        compute_transform((width, height), spec).region,
    )
    assert 0 <= x1 < x2 <= shape[0]
    assert 0 <= y1 < y2 <= shape[1]
    assert shape[0] % resize.step == shape[1] % resize.step == 0
    assert min(shape) <= 120 + resize.step
    assert max(shape) <= 200 + 2 * resize.step
