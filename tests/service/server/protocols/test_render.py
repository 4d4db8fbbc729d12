"""`/v1/render`, and `Result.draw`, which shares its styles."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from peakbox import Detection, Result
from peakbox.errors import BadParameter
from tests.support.blobs import draw_scene, encode_image
from tests.support.server import assert_problem, parse_result

BOX = (64, 48, 160, 128)
INSIDE = np.s_[52:124, 68:156]


def build_striped_scene(size=(256, 192), **boxes):
    """Return a scene with detail to redact: dark stripes inside the red box."""
    pixels = np.array(draw_scene(size, red=BOX, **boxes))
    pixels[56:120:4, 72:152] = 0
    return Image.fromarray(pixels)


def render(server, file, **query):
    response = server.http.post("/v1/render", content=file, params=query)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "image/jpeg"
    return np.asarray(Image.open(io.BytesIO(response.content)), int), response


def measure_detail(pixels):
    """Return the largest difference between vertically adjacent pixels."""
    return np.abs(np.diff(np.asarray(pixels, int), axis=0)).max()


def test_boxes_match_the_drawing_of_the_detect_result(server):
    file = encode_image(draw_scene(red=BOX))
    pixels, response = render(server, file)
    result = parse_result(server.detect(file))
    assert np.abs(pixels - result.draw(file)).mean() < 2
    assert np.abs(pixels - draw_scene(red=BOX)).mean() > 2
    assert response.headers["x-detection-count"] == "1"
    assert response.headers["x-revision"] == result.revision


@pytest.mark.parametrize("query", [{}, {"roi": "32,16,256,192"}, {"tile": 192}])
def test_blur_destroys_the_detail_inside_boxes_only(server, query):
    scene = build_striped_scene(green=(200, 150, 240, 180))
    pixels, _ = render(server, encode_image(scene), style="blur", classes="red", **query)
    assert measure_detail(np.asarray(scene)[INSIDE]) == 255
    assert measure_detail(pixels[INSIDE]) < 20
    assert np.abs(pixels - scene)[140:].mean() < 2


def test_output_is_upright_and_has_no_metadata(server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "secret"
    stored = build_striped_scene().rotate(90, expand=True)
    file = encode_image(stored, "JPEG", exif=exif, comment=b"secret", quality=98, subsampling=0)
    pixels, response = render(server, file, style="blur")
    assert pixels.shape == (192, 256, 3)
    assert measure_detail(pixels[INSIDE]) < 20
    assert b"secret" not in response.content
    assert [name for name, _ in Image.open(io.BytesIO(response.content)).applist] == ["APP0"]


def test_blur_covers_the_whole_image_if_boxes_may_be_missing(server):
    # All three of the model's candidates pass.
    file = encode_image(build_striped_scene(green=(0, 0, 30, 30), blue=(200, 150, 240, 180)))
    pixels, response = render(server, file, style="blur")
    assert response.headers["x-note-codes"] == "candidate_limit"
    assert measure_detail(pixels) < 20
    # A job's records have no codes.
    record = parse_result(server.detect(file)).model_dump(exclude={"note_codes"})
    assert measure_detail(Result(**record).draw(file, style="blur")) < 20


def test_page_selects_the_rendered_page(server):
    file = encode_image(draw_scene(), "TIFF", save_all=True, append_images=[build_striped_scene()])
    pixels, response = render(server, file, style="blur", page=1)
    assert response.headers["x-page-count"] == "2"
    assert pixels[INSIDE][..., 0].min() > 150


def test_error_returns_no_image(server):
    def post(file, **query):
        return server.http.post("/v1/render", content=file, params={"style": "blur"} | query)

    file = encode_image(build_striped_scene())
    assert_problem(post(file[:-200]), 400, "truncated")
    assert_problem(post(file, style="blurr"), 422, "style")
    assert_problem(post(file, classes="face"), 422, "classes")
    assert_problem(post(file, roi="900,900,999,999"), 422, "roi")
    assert_problem(post(file, roi=["0,0,99,99", "99,0,199,99"]), 422, "roi is given with several")
    form = server.http.post("/v1/render", files={"image": file}, data={"style": "blur"})
    assert_problem(form, 422, "style belongs in the query string")
    assert_problem(post(encode_image(draw_scene((66_000, 2)))), 413, "65,500")


def test_draw_blurs_a_copy_and_covers_partial_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    original = pixels.copy()
    detection = Detection(label="a", class_id=0, score=1, box=(4.9, 2.9, 10.1, 8.1))
    result = Result(model="m", revision="r", width=30, height=20, detections=[detection])
    expected = pixels.copy()
    expected[2:9, 4:11] = pixels[2:9, 4:11].mean((0, 1)).round()
    np.testing.assert_array_equal(result.draw(pixels, style="blur"), expected)
    np.testing.assert_array_equal(pixels, original)
    with pytest.raises(BadParameter, match="style"):
        result.draw(pixels, style="blurr")


@pytest.mark.parametrize("route", ["/v1/detect", "/v1/detect/batch", "/v1/render"])
def test_form_field_is_rejected_by_name(server, route):
    files = {"image": encode_image(draw_scene())}
    for name in ("confidence", "style", "roi"):
        assert_problem(server.http.post(route, files=files, data={name: "0.95"}), 422, name)
    # A browser sends these for the inputs that the user left empty.
    assert server.http.post(route, files=files, data={"note": ""}).status_code == 200
