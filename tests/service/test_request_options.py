"""`page`, `roi` and `class_min_scores`, through every interface."""

import asyncio
import io
import json

import numpy as np
import pytest
import tifffile

from peakbox import AsyncClient, Client, Detector
from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
from peakbox.card import Nms
from peakbox.errors import BadImage, BadParameter
from peakbox.imaging.decode import decode_image
from peakbox.imaging.resize import ResizeTransform
from peakbox.results import parse_options
from peakbox.store.model_file import read_model_file
from tests.support.blobs import CARD, assert_detections, draw_scene, encode_image
from tests.support.server import assert_problem, parse_result, run_peakbox

BOXES = {"red": (10, 20, 60, 70), "green": (100, 20, 150, 70), "blue": (180, 100, 230, 150)}
SCENE = encode_image(draw_scene(**BOXES))  # the scores are 0.9, 0.8 and 0.7
PAGES = [draw_scene(**{color: box}) for color, box in BOXES.items()]


def encode_pages(pages=PAGES, **options):
    return encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:], **options)


@pytest.fixture(scope="module")
def detector(blobs_model):
    with Detector(blobs_model, device="cpu", rewrite=False) as detector:
        yield detector


@pytest.fixture(params=["Detector", "Client", "AsyncClient"])
def detect(request, detector, server):
    async def detect_async(image, **options):
        async with AsyncClient(server.url) as client:
            return await client.detect(image, **options)

    with Client(server.url) as client:
        yield {
            "Detector": detector.detect,
            "Client": client.detect,
            "AsyncClient": lambda image, **options: asyncio.run(detect_async(image, **options)),
        }[request.param]


def test_page_selects_a_page_and_reports_the_count(detect):
    file = encode_pages()
    for page, (color, box) in enumerate(BOXES.items()):
        result = detect(file, page=page)
        assert_detections(result, **{color: box})
        assert (result.page, result.page_count, result.notes) == (page, 3, [])
        assert result.draw(file).getpixel((box[0] + 25, box[1] + 25)) == PAGES[page].getpixel(
            box[:2]
        )
    assert detect(file).note_codes == ["first_page_only"]
    assert "page" not in detect(SCENE, page=0).model_dump_json()
    with pytest.raises(BadParameter, match=r"page: .* no page 3\. Its page count is 3"):
        detect(file, page=3)
    with pytest.raises(BadParameter, match=r"page: .* no page 1"):
        detect(SCENE, page=1)


@pytest.mark.parametrize("mode", ["P", "CMYK", "1"])
def test_pages_that_pillow_decodes_may_differ_in_size(mode):
    pages = [page.resize((64 + 8 * i, 48)).convert(mode) for i, page in enumerate(PAGES)]
    file = encode_pages(pages, compression="tiff_lzw")
    for index, page in enumerate(pages):
        pixels = decode_image(file, 10**6, page=index).pixels
        np.testing.assert_array_equal(pixels, page.convert("RGB"))


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("byteorder", ["<", ">"])
def test_overviews_are_not_pages(bigtiff, byteorder):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=byteorder) as writer:
        for page in PAGES:
            writer.write(np.asarray(page))
            writer.write(np.asarray(page)[::4, ::4], subfiletype=1)
    image = decode_image(file.getvalue(), 10**6, page=2)
    assert image.page_count == 3
    np.testing.assert_array_equal(image.pixels, PAGES[2])


def test_truncated_page_is_an_error_and_earlier_pages_are_read():
    file = encode_pages(compression="tiff_lzw")
    with tifffile.TiffFile(io.BytesIO(file)) as tiff:
        truncated = file[: tiff.pages[2].offset - 10]
    assert decode_image(truncated, 10**6, page=1).page_count == 3
    with pytest.raises(BadImage, match="truncated or corrupt"):
        decode_image(truncated, 10**6, page=2)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_roi_finds_a_small_object_in_image_coordinates(detect, format):
    box = (2103, 1503, 2109, 1509)
    scene = draw_scene((3072, 2304), red=box, green=(0, 0, 400, 400))
    file = encode_image(scene, format, quality=100, subsampling=0, compress_level=1)
    assert [detection.label for detection in detect(file).detections] == ["green"]
    result = detect(file, roi=(2000, 1400, 2256, 1592))
    assert_detections(result, red=box)
    assert (result.width, result.height) == scene.size


def test_roi_combines_with_tile_and_is_clipped_to_the_image(detect):
    box = (700, 500, 740, 530)
    scene = draw_scene((1024, 768), red=box, green=(0, 0, 400, 300))
    assert_detections(detect(scene, roi="500,380,5000,5000", tile=192), px=1, red=box)


@pytest.mark.parametrize("target", ["Detector", "Client"])
def test_roi_outside_one_image_fails_only_that_image(target, detector, server):
    images = [SCENE, draw_scene((600, 192), red=(310, 20, 350, 60))]
    with Client(server.url) as client:
        detect_many = (client if target == "Client" else detector).detect_many
        error, result = detect_many(images, roi=(300, 0, 556, 192))
    assert str(error) == "roi: 300,0,556,192 is outside the image of 256x192."
    assert_detections(result, red=(310, 20, 350, 60))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"class_min_scores": {"red": 0.95}}, ["green", "blue"]),
        ({"class_min_scores": {2: 0.5}, "min_score": 0.85}, ["red", "blue"]),
        ({"class_min_scores": "red:0.95, 1:0.85", "max_detections": 1}, ["blue"]),
    ],
)
def test_class_min_scores_override_min_score(detect, options, expected):
    assert list(detect(SCENE, **options).labels) == expected


def select_labels(card, rows, **options):
    boxes, scores, classes = zip(*rows, strict=True)
    candidates = Candidates(np.float32(boxes), np.float32(scores), np.int64(classes))
    config = PostprocessConfig.from_options(card, parse_options(options))
    transform = ResizeTransform((100, 100), 0, 0, 100, 100)
    return [detection.label for detection in select_detections(candidates, transform, config)]


def test_box_below_its_class_threshold_suppresses_no_other():
    rows = [((0, 0, 50, 50), 0.8, 0), ((0, 0, 50, 50), 0.7, 1)]
    scores = {"red": 0.9, "green": 0.7}
    assert select_labels(CARD, rows, class_min_scores=scores, across_classes=True) == ["green"]


def test_class_thresholds_apply_to_the_scores_after_soft_nms():
    card = CARD.model_copy(update={"nms": Nms(kind="linear", iou=0.3)})
    rows = [((0, 0, 50, 50), 0.9, 0), ((0, 0, 50, 25), 0.8, 0)]  # the second decays to 0.4
    assert select_labels(card, rows) == ["red", "red"]
    assert select_labels(card, rows, class_min_scores="red:0.5") == ["red"]


def test_class_min_scores_distinguish_ids_from_numeric_and_punctuated_labels():
    card = CARD.model_copy(update={"labels": ("1", "0", "tv, 16:9")})
    rows = [((0, 0, 9, 9), 0.8, class_id) for class_id in range(3)]
    for scores, expected in [({0: 0.9}, ["0"]), ({"0": 0.9}, ["1"])]:
        query = parse_options({"class_min_scores": scores | {"tv, 16:9": 0.9}}).model_dump()
        assert select_labels(card, rows, class_min_scores=query["class_min_scores"]) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("roi", value) for value in ("1,2,3", "9,0,5,5", "-1,0,5,5", "0,0,inf,5", "0,0,.9,.9")],
        *[("class_min_scores", value) for value in ("red", "red:2", "rad:0.5", "7:0.5", "red:x")],
        ("page", "-1"),
    ],
)
def test_invalid_value_names_its_parameter(server, name, value):
    assert_problem(server.detect(SCENE, **{name: value}), 422, name)


def test_class_min_scores_may_be_repeated(server):
    result = parse_result(server.detect(SCENE, class_min_scores=["red:0.95", "blue:0.95"]))
    assert list(result.labels) == ["green"]


@pytest.mark.slow
def test_export_stores_class_thresholds_in_a_format_that_older_releases_reject(
    blobs_model, tmp_path
):
    model = tmp_path / "model.onnx"
    process = run_peakbox("export", blobs_model, "--class-min-scores", "red:0.95", "-o", model)
    assert "0.3, red:0.95" in process.stdout + process.stderr
    assert read_model_file(model).card.format == 4
    with Detector(model, device="cpu", rewrite=False) as detector:
        assert list(detector.detect(SCENE).labels) == ["green", "blue"]
        assert list(detector.detect(SCENE, class_min_scores={"blue": 0.9}).labels) == ["green"]
        assert list(detector.detect(SCENE, min_score=0.75).labels) == ["red", "green"]
    run_peakbox("export", model, "--class-min-scores", "", "-o", model)
    assert read_model_file(model).card == read_model_file(blobs_model).card


@pytest.mark.slow
def test_job_applies_the_options_and_resumes_only_with_the_same_values(server, tmp_path):
    (tmp_path / "scene.png").write_bytes(SCENE)

    def run_job(roi, scores):
        arguments = ("--url", server.url, "--roi", roi, "--class-min-scores", scores)
        return run_peakbox("detect", "scene.png", "-o", "out.jsonl", *arguments, cwd=tmp_path)

    assert run_job("80,0,256,192", "blue:0.9").returncode == 0
    assert run_job("80,0,256,192", "2:0.9").returncode == 0
    (detection,) = json.loads((tmp_path / "out.jsonl").read_text())["detections"]
    assert (detection["label"], tuple(detection["box"])) == ("green", BOXES["green"])
    message = " ".join(run_job("0,0,256,192", "blue:0.8").stderr.split())
    assert "roi was" in message
    assert "class_min_scores was" in message
