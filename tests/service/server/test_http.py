"""The HTTP API, on a real server process."""

import base64
import gzip
import hashlib
import shutil
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from peakbox import Client, Detector, Result
from peakbox.errors import BadImage, NotReady, UnknownModel
from tests.support.blobs import assert_detections, build_indexed_scene, draw_scene, encode_image
from tests.support.server import assert_problem, parse_result, run_server

BOXES = {"red": (20, 30, 120, 90), "green": (150, 100, 250, 180)}
PNG = encode_image(draw_scene(**BOXES))
BASE64 = base64.b64encode(PNG).decode()
DATA_URI = f"data:image/png;base64,{BASE64}"


@pytest.fixture(scope="module")
def server(blobs_model):
    limits = ("--max-body-mb", 2, "--max-images", 200, "--max-pixels", 4_000_000)
    with run_server(blobs_model, "--no-rewrite", "--max-batch", 8, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def two_models(blobs_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name in ("first", "second one"):
        shutil.copy(blobs_model, directory / f"{name}.onnx")
    return directory


def test_response_matches_documented_json(server, blobs_model):
    assert server.http.post("/v1/detect", content=PNG).json() == {
        "model": "blobs",
        "revision": hashlib.sha256(blobs_model.read_bytes()).hexdigest()[:12],
        "width": 256,
        "height": 192,
        "detections": [
            {"label": "red", "class_id": 0, "score": 0.9, "box": [20, 30, 120, 90]},
            {"label": "green", "class_id": 1, "score": 0.8, "box": [150, 100, 250, 180]},
        ],
    }


UPLOADS = {
    "raw": {"content": PNG},
    "as curl labels it": {
        "content": PNG,
        "headers": {"content-type": "application/x-www-form-urlencoded"},
    },
    "mislabelled as json": {"content": PNG, "headers": {"content-type": "application/json"}},
    "multipart": {"files": {"any name": ("a.png", PNG)}, "data": {"note": ""}},
    "multipart with no file name": {"files": {"image": (None, PNG)}},
    "no file name, beside text": {"files": {"image": (None, PNG)}, "data": {"camera": ""}},
    "multipart with an unfilled input": {
        "content": b'--x\r\nContent-Disposition: form-data; name="a"; filename=""\r\n\r\n\r\n'
        b'--x\r\nContent-Disposition: form-data; name="b"; filename="b"\r\n\r\n%b\r\n--x--' % PNG,
        "headers": {"content-type": "multipart/form-data; boundary=x"},
    },
    "base64": {"json": {"image": BASE64}},
    "base64 in lines": {"json": {"image": base64.encodebytes(PNG).decode()}},
    "url-safe base64": {"json": {"image": base64.urlsafe_b64encode(PNG).decode().rstrip("=")}},
    "data uri": {"json": {"image": DATA_URI}},
    "gzip": {"content": gzip.compress(PNG), "headers": {"content-encoding": "gzip"}},
    "deflate": {"content": zlib.compress(PNG), "headers": {"content-encoding": "deflate"}},
    "unlabelled json": {"content": f'\ufeff {{"image": "{BASE64}"}}'},
}


@pytest.mark.parametrize("upload", UPLOADS)
def test_all_upload_encodings_give_the_same_boxes(server, upload):
    single = parse_result(server.http.post("/v1/detect", **UPLOADS[upload]))
    assert_detections(single, **BOXES)
    (batched,) = server.http.post("/v1/detect/batch", **UPLOADS[upload]).json()["results"]
    assert Result(**batched) == single


@pytest.mark.parametrize("size", [(256, 192), (2048, 1536)], ids=["small", "reduced decode"])
def test_all_eight_orientations_give_the_same_boxes(server, size):
    box = tuple(n * size[0] // 256 for n in (32, 16, 128, 64))
    original, transpose = draw_scene(size, red=box), Image.Transpose
    stored = {
        1: original,
        2: original.transpose(transpose.FLIP_LEFT_RIGHT),
        3: original.transpose(transpose.ROTATE_180),
        4: original.transpose(transpose.FLIP_TOP_BOTTOM),
        5: original.transpose(transpose.TRANSPOSE),
        6: original.transpose(transpose.ROTATE_90),
        7: original.transpose(transpose.TRANSVERSE),
        8: original.transpose(transpose.ROTATE_270),
    }
    for orientation, image in stored.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        result = parse_result(
            server.http.post("/v1/detect", content=encode_image(image, "JPEG", exif=exif))
        )
        assert (result.width, result.height) == size
        assert_detections(result, red=box)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(1, 1), (1, 60_000), (60_000, 1), (3, 2)])
def test_tiny_and_thin_images_are_accepted(server, size, format):
    result = parse_result(server.detect(encode_image(Image.new("RGB", size, "red"), format)))
    assert_detections(result, red=(0, 0, *size))


def test_dynamic_batching_keeps_results_with_their_requests(server):
    files, boxes = zip(*map(build_indexed_scene, range(200)), strict=True)

    def count_batched_images():
        single = server.get_metric('peakbox_batch_size_bucket{le="1.0"')
        return server.get_metric("peakbox_batch_size_count") - single

    before = count_batched_images()
    with ThreadPoolExecutor(24) as pool:
        responses = pool.map(lambda file: server.http.post("/v1/detect", content=file), files)
        for response, box in zip(responses, boxes, strict=True):
            assert_detections(parse_result(response), red=box)
    assert count_batched_images() > before


def test_batch_results_are_in_order_with_per_image_errors(server):
    files, boxes = map(list, zip(*map(build_indexed_scene, range(150)), strict=True))
    files[5] = b"not an image"
    forms = {
        "files": [("images", (f"{i}.png", file)) for i, file in enumerate(files)],
        "json": {"images": [base64.b64encode(file).decode() for file in files]},
    }
    for form, body in forms.items():
        results = server.http.post("/v1/detect/batch", **{form: body}).json()["results"]
        assert results.pop(5)["error"]["status"] == 400
        for result, box in zip(results, boxes[:5] + boxes[6:], strict=True):
            assert_detections(Result(**result), red=box)


@pytest.mark.parametrize(
    ("query", "label"),
    [
        ("min_score=0.85", "red"),
        ("max_detections=1", "red"),
        ("classes=green&classes=2", "green"),
        ("class_ids=1,2", "green"),
        ("class_ids=2&class_ids=0&classes=", "red"),
    ],
)
def test_query_parameters_filter_detections(server, query, label):
    result = parse_result(server.http.post(f"/v1/detect?{query}", content=PNG))
    assert_detections(result, **{label: BOXES[label]})


def test_across_classes_keeps_one_box_of_two_on_one_object(server):
    file = encode_image(draw_scene(red=(20, 30, 120, 90), green=(22, 32, 118, 88)))
    assert len(parse_result(server.detect(file)).detections) == 2
    assert_detections(
        parse_result(server.detect(file, across_classes="true")), red=(20, 30, 120, 90)
    )


FORM_HEADERS = {"content-type": "multipart/form-data; boundary=x"}
GZIP_HEADERS = {"content-encoding": "gzip"}
INVALID_REQUESTS = {
    "not gzip": ("", {"content": PNG, "headers": GZIP_HEADERS}, 400, "Content-Encoding"),
    "short gzip": (
        "",
        {"content": gzip.compress(PNG)[:-9], "headers": GZIP_HEADERS},
        400,
        "truncated",
    ),
    "gzip bomb": (
        "",
        {"content": gzip.compress(bytes(9**8)), "headers": GZIP_HEADERS},
        413,
        "2 MB",
    ),
    "tiny tiles": ("?tile=8", {"content": PNG}, 422, "tile"),
    "empty": ("", {}, 400, "empty"),
    "truncated": ("", {"content": PNG[:200]}, 400, "truncated"),
    "broken json": ("", {"content": '{"image": '}, 400, "JSON"),
    "no image": ("", {"json": {}}, 400, "no image"),
    "broken base64": ("", {"json": {"image": "é"}}, 400, "base64"),
    "bare base64": ("", {"content": BASE64}, 400, "goes in JSON"),
    "bare data uri": ("", {"content": DATA_URI}, 400, "goes in JSON"),
    "url-encoded base64": ("", {"data": {"camera": "a", "image": BASE64}}, 400, "goes in JSON"),
    "url-encoded data uri": ("", {"data": {"image": DATA_URI}}, 400, "goes in JSON"),
    "base64 in a field": (
        "",
        {"files": {"image": (None, DATA_URI)}, "data": {"camera": ""}},
        400,
        "goes in JSON",
    ),
    "only text fields": ("", {"files": {"camera": (None, "door")}}, 400, "no image"),
    "a url": ("", {"json": {"image": "http://127.0.0.1:1/a.jpg"}}, 400, "does not fetch"),
    "option in json": ("", {"json": {"image": BASE64, "iou": 1}}, 400, "query string"),
    "wrong boundary": ("", {"content": PNG, "headers": FORM_HEADERS}, 400, "boundary"),
    "truncated form": (
        "",
        {"content": b"--x\r\n\r\n" + PNG, "headers": FORM_HEADERS},
        400,
        "truncated",
    ),
    "unknown model": ("?model=yolo", {"content": PNG}, 404, "blobs"),
    "unknown route": ("/all", {}, 404, "/docs"),
    "many bytes": ("", {"content": bytes(2_000_001)}, 413, "2 MB"),
    "many pixels": ("", {"content": encode_image(Image.new("1", (2001, 2000)))}, 413, "2001x2000"),
    "many in json": ("/batch", {"json": {"images": [""] * 201}}, 413, "200 images"),
    "many in a form": ("/batch", {"files": [("f", b"")] * 201}, 413, "200 images"),
    "two images": ("", {"files": [("a", PNG), ("b", PNG)]}, 422, "/v1/detect/batch"),
    "option in form": ("", {"files": {"a": PNG}, "data": {"iou": 1}}, 422, "query string"),
    "score in percent": ("?min_score=30", {"content": PNG}, 422, "min_score"),
    "score not a number": ("?min_score=nan", {"content": PNG}, 422, "min_score"),
    "misspelled option": ("?min_scor=0.1", {"content": PNG}, 422, "Unknown parameter 'min_scor'"),
    "unknown class": ("?classes=dog", {"content": PNG}, 422, "'dog'"),
}


@pytest.mark.parametrize("case", INVALID_REQUESTS)
def test_invalid_request_returns_problem_document_with_cause(server, case):
    path, request, status, cause = INVALID_REQUESTS[case]
    assert_problem(server.http.post(f"/v1/detect{path}", **request), status, cause)


def test_jpeg_with_too_many_scans_is_rejected_before_decoding(server):
    file = encode_image(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    many_scans = file[:-2] + last_scan * 5000 + file[-2:]
    process = psutil.Process(server.process.pid)
    before = process.cpu_times().user
    for _ in range(4):
        assert_problem(server.detect(many_scans), 400, "scans")
    assert process.cpu_times().user - before < 2  # to decode one takes many times that
    assert server.detect(file).status_code == 200


def test_body_size_limit_applies_to_chunked_encoding(server):
    chunks = (bytes(100_000) for _ in range(21))
    assert_problem(server.http.post("/v1/detect", content=chunks), 413, "2 MB")


def test_metadata_health_and_openapi_routes(server):
    (listed,) = server.http.get("/v1/models").json()["models"]
    assert (listed["name"], listed["device"]) == ("blobs", "cpu")
    assert listed["card"]["labels"] == ["red", "green", "blue"]
    assert server.http.get("/v1/models/blobs").json() == listed
    for path in ("/healthz", "/readyz", "/docs", "/"):
        assert server.http.get(path, follow_redirects=True).status_code == 200
    route = server.http.get("/openapi.json").json()["paths"]["/v1/detect"]["post"]
    assert "multipart/form-data" in route["requestBody"]["content"]
    assert "min_score" in [parameter["name"] for parameter in route["parameters"]]
    assert server.get_metric('peakbox_requests_total{route="/v1/models/{name}",status="200"}') == 1


def test_client_matches_in_process_detector(server, blobs_model):
    with Client(server.url) as client, Detector(blobs_model, device="cpu") as detector:
        assert client.card == detector.card
        assert client.detect(PNG, classes=["green"]) == detector.detect(PNG, classes=["green"])
        good, bad = client.detect_many([PNG, b"text"])
    assert_detections(good, **BOXES)
    assert isinstance(bad, BadImage)
    with Client(server.url, model="other") as client, pytest.raises(UnknownModel, match="blobs"):
        client.detect(PNG)


def test_client_reports_unreachable_server():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{closed.getsockname()[1]}")
        with client, pytest.raises(NotReady, match="peakbox serve"):
            client.detect(PNG)


@pytest.mark.slow
def test_several_models_need_a_name_or_a_default(two_models):
    with run_server(two_models) as server:
        assert_problem(server.http.post("/v1/detect", content=PNG), 422, "first, second one")
        with Client(server.url, model="second one") as client:
            assert client.detect(PNG).model == "second one"
    with run_server(two_models, env={"PEAKBOX_DEFAULT_MODEL": "first"}) as server:
        assert parse_result(server.http.post("/v1/detect", content=PNG)).model == "first"
