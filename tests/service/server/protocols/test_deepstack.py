"""The DeepStack routes, with Home Assistant's client and Frigate and Blue Iris requests."""

import onnx
import pytest
import requests
from deepstack.core import DeepstackException, DeepstackObject

from tests.support.blobs import draw_scene, encode_image, replace_card_fields
from tests.support.server import run_server
from tests.support.shared import get_test_data_path

BOXES = {"red": (20, 30, 120, 90), "green": (150, 100, 250, 180)}
FILE = encode_image(draw_scene(**BOXES))


@pytest.fixture(scope="module")
def server(blobs_model, tmp_path_factory):
    darknet = tmp_path_factory.mktemp("darknet") / "darknet.onnx"
    darknet.write_bytes(
        replace_card_fields(blobs_model, labels=["motorbike", "tvmonitor", "Own_Label"])
    )
    options = ("--default-model", "blobs", "--api-key", "key", "--no-rewrite")
    with run_server(blobs_model, darknet, *options) as server:
        yield server


def create_client(server, **options):
    return DeepstackObject("127.0.0.1", server.http.base_url.port, **{"api_key": "key"} | options)


def post_like_frigate(server, image, api_key="key"):
    url = f"{server.url}/v1/vision/detection"
    return requests.post(url, data={"api_key": api_key}, files={"image": image}, timeout=60)


def test_predictions_have_integer_coordinates_and_descending_confidence(server):
    assert create_client(server).detect(FILE) == [
        {"label": "red", "confidence": 0.9, "x_min": 20, "y_min": 30, "x_max": 120, "y_max": 90},
        {
            "label": "green",
            "confidence": 0.8,
            "x_min": 150,
            "y_min": 100,
            "x_max": 250,
            "y_max": 180,
        },
    ]
    assert [
        prediction["label"]
        for prediction in create_client(server, min_confidence=0.85).detect(FILE)
    ] == ["red"]
    assert create_client(server).detect(encode_image(draw_scene())) == []


@pytest.mark.parametrize(
    ("query", "fields", "expected"),
    [
        ("roi=140,95,256,192&camera=porch", {}, ["green"]),
        ("class_min_scores=red:0.95", {}, ["green"]),
        ("min_score=0.85", {}, ["red"]),
        ("min_score=0.85", {"min_confidence": "0.5"}, ["red", "green"]),
    ],
)
def test_query_parameters_apply(server, query, fields, expected):
    url, data = f"{server.url}/v1/vision/detection?{query}", {"api_key": "key", **fields}
    response = requests.post(url, data=data, files={"image": FILE}, timeout=60)
    assert [prediction["label"] for prediction in response.json()["predictions"]] == expected


def test_custom_model_labels_use_coco_spelling(server):
    file = encode_image(draw_scene(**BOXES, blue=(0, 0, 9, 9)))
    predictions = create_client(server, custom_model="darknet").detect(file)
    assert [prediction["label"] for prediction in predictions] == ["motorcycle", "tv", "Own_Label"]


@pytest.mark.parametrize(
    ("options", "file", "cause"),
    [
        ({"api_key": ""}, FILE, "401"),
        ({"api_key": "wrong", "custom_model": "absent"}, FILE, "401"),
        ({"custom_model": "absent"}, FILE, "404"),
        ({"min_confidence": 45}, FILE, "422"),
        ({}, b"text", "400"),
    ],
)
def test_deepstack_python_raises_its_own_exception(server, options, file, cause):
    with pytest.raises(DeepstackException, match=cause):
        create_client(server, **options).detect(file)


@pytest.mark.parametrize(("image", "key"), [(b"", "key"), (b"text", "key"), (FILE, "")])
def test_errors_use_deepstack_format(server, image, key):
    response = post_like_frigate(server, image, key).json()
    assert (response.keys(), response["success"]) == ({"success", "error"}, False)


def test_api_key_is_accepted_in_url_credentials(server):
    for key, status in (("key", 200), ("wrong", 401)):
        url = server.url.replace("//", f"//frigate:{key}@") + "/v1/vision/detection"
        response = requests.post(url, data={"api_key": ""}, files={"image": FILE}, timeout=60)
        assert response.status_code == status


def test_response_includes_notes(server):
    assert "notes" not in post_like_frigate(server, FILE).json()
    (note,) = post_like_frigate(
        server, encode_image(draw_scene(**BOXES, blue=(0, 0, 9, 9)))
    ).json()["notes"]
    assert "boxes may be missing" in note


@pytest.mark.slow
def test_min_confidence_defaults_to_0_4(yolo_model):
    images = [
        file.read_bytes() for file in sorted(get_test_data_path("data/coco/images").iterdir())[:5]
    ]
    with run_server(yolo_model, "--no-rewrite") as server:
        for image in images:
            native = server.detect(image, min_score=0.4).json()["detections"]
            predictions = post_like_frigate(server, image, "").json()["predictions"]
            assert [prediction["confidence"] for prediction in predictions] == [
                prediction["score"] for prediction in native
            ]
        form = {"data": {"min_confidence": "0,001"}, "files": {"image": image}}
        assert server.http.post("/v1/vision/detection", **form).json()["count"] > 20


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 22])
def test_only_frigate_is_limited_unless_deepstack_limit_is_set(blobs_model, tmp_path, limit):
    # Repeat each candidate 15 times, and disable NMS, for 30 boxes.
    model = onnx.load_from_string(replace_card_fields(blobs_model, top_k=45, nms={"iou": 1}))
    outputs = list(model.graph.output)
    model = onnx.compose.add_prefix(model, "blobs/", rename_inputs=False)
    for output, prefixed in zip(outputs, model.graph.output, strict=True):
        node = onnx.helper.make_node("Concat", [prefixed.name] * 15, [output.name], axis=1)
        model.graph.node.append(node)
        prefixed.name = output.name
        prefixed.type.tensor_type.shape.dim[1].dim_value = 45
    onnx.save(model, tmp_path / "crowd.onnx")

    options = ("--no-rewrite", *(("--deepstack-limit", limit) if limit else ()))
    with run_server(tmp_path, *options) as server:
        assert len(create_client(server).detect(FILE)) == (limit or 30)
        response = server.http.post("/v1/vision/detection", files={"image": FILE})
        assert response.json()["count"] == (limit or 30)
        assert post_like_frigate(server, FILE).json()["count"] == (limit or 20)


def test_blue_iris_routes_return_content_length_models_and_version(server):
    responses = [
        post_like_frigate(server, FILE),
        requests.post(f"{server.url}/v1/vision/custom/list", data={"api_key": "key"}, timeout=60),
        requests.get(f"{server.url}/v1/status/updateavailable", timeout=60),
    ]
    for response in responses:
        assert response.json()["success"] is True
        assert int(response.headers["content-length"]) == len(response.content)
    assert responses[1].json()["models"] == ["blobs", "darknet"]
    assert responses[2].json()["updateAvailable"] is False
