"""The Open Inference Protocol, with NVIDIA's own client."""

import base64
import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from peakbox.errors import PeakboxError
from peakbox.server.protocols.tensors import parse_infer_request
from tests.support.blobs import draw_scene, encode_image
from tests.support.server import run_server


def build_auth_headers():
    return {"Authorization": "Bearer key"}  # the client mutates the headers passed to it


BOXES = {"red": (20, 30, 120, 90), "green": (150, 100, 250, 180)}
TWO_OBJECTS = encode_image(draw_scene(**BOXES))
NO_OBJECTS = encode_image(draw_scene())
ONE_OBJECT = encode_image(draw_scene(blue=(1, 2, 30, 40)))


@pytest.fixture(scope="module")
def server(blobs_model):
    with run_server(blobs_model, "--api-key", "key", "--max-images", 5, "--no-rewrite") as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def build_image_input(files, shape=None, **options):
    array = np.array(files, object).reshape(shape or -1)
    return [triton.InferInput("image", array.shape, "BYTES").set_data_from_numpy(array, **options)]


def test_server_and_model_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("blobs", headers=build_auth_headers())
    assert not client.is_model_ready("other", headers=build_auth_headers())
    assert (
        "binary_tensor_data"
        in client.get_server_metadata(headers=build_auth_headers())["extensions"]
    )
    (listed,) = client.get_model_repository_index(headers=build_auth_headers())
    metadata = client.get_model_metadata("blobs", listed["version"], headers=build_auth_headers())
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    assert metadata["outputs"][0] == {"name": "boxes", "datatype": "FP32", "shape": [-1, 4]}
    assert (
        client.get_model_config("blobs", "1", headers=build_auth_headers())["input"][0]["data_type"]
        == "TYPE_STRING"
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate", "model_version": "1"},
        {"timeout": 60_000_000, "priority": 1},
    ],
)
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_detections_of_several_images_are_concatenated(client, options, shape):
    inputs = build_image_input([TWO_OBJECTS, NO_OBJECTS, ONE_OBJECT], shape)
    response = client.infer(
        "blobs", inputs, request_id="7", headers=build_auth_headers(), **options
    )

    assert response.get_response()["id"] == "7"
    assert response.as_numpy("count").tolist() == [2, 0, 1]
    assert response.as_numpy("boxes").tolist() == [*map(list, BOXES.values()), [1, 2, 30, 40]]
    assert response.as_numpy("scores") == pytest.approx([0.9, 0.8, 0.7])
    assert response.as_numpy("classes").tolist() == [0, 1, 2]
    assert response.as_numpy("labels").tolist() == [b"red", b"green", b"blue"]


def test_no_detections_are_empty_tensors(client):
    response = client.infer("blobs", build_image_input([NO_OBJECTS]), headers=build_auth_headers())
    assert (response.as_numpy("boxes").shape, response.as_numpy("labels").shape) == ((0, 4), (0,))


def test_json_base64_input_with_selected_outputs_and_parameters(client):
    outputs = [triton.InferRequestedOutput("labels", False), triton.InferRequestedOutput("boxes")]
    inputs = build_image_input([base64.b64encode(TWO_OBJECTS)], binary_data=False)
    parameters = {"classes": "green,blue", "min_score": 0.5}
    response = client.infer(
        "blobs", inputs, outputs=outputs, parameters=parameters, headers=build_auth_headers()
    )
    assert response.get_output("labels")["data"] == ["green"]
    assert response.as_numpy("boxes").tolist() == [list(BOXES["green"])]
    assert response.as_numpy("scores") is None


def test_class_ids_and_across_classes_parameters_and_notes(client):
    nested = encode_image(
        draw_scene(red=(20, 30, 120, 90), green=(22, 32, 118, 88), blue=(0, 0, 9, 9))
    )
    for parameters, classes in [
        ({"class_ids": 1}, [1]),
        ({"class_ids": "1,2"}, [1, 2]),
        ({"across_classes": True}, [0, 2]),
    ]:
        response = client.infer(
            "blobs",
            build_image_input([NO_OBJECTS, nested]),
            parameters=parameters,
            headers=build_auth_headers(),
        )
        assert response.as_numpy("classes").tolist() == classes
    assert response.get_response()["parameters"]["notes"].startswith("image[1]: All 3 of")


# As MLServer 1.7's `InferenceRequest` and codecs write them, with and without its nulls.
MLSERVER_REQUESTS = [
    """{"id": null, "parameters": null, "outputs": null, "inputs": [{"name": "image",
    "shape": [1, 1], "datatype": "BYTES", "data": ["%s"],
    "parameters": {"content_type": "base64", "headers": null}}]}""",
    """{"parameters": {"content_type": "str"}, "inputs": [{"name": "input-1", "shape": [1, 1],
    "datatype": "BYTES", "parameters": {"content_type": "str"}, "data": ["%s"]}]}""",
    """{"id": null, "parameters": {"content_type": "base64", "headers": null, "min_score": 0.5},
    "inputs": [{"name": "image", "shape": [1, 1], "datatype": "BYTES", "data": ["%s"],
    "parameters": {"content_type": "base64", "headers": null}}],
    "outputs": [{"name": "boxes", "parameters": null}, {"name": "labels", "parameters": null}]}""",
]


@pytest.mark.parametrize("template", MLSERVER_REQUESTS, ids=["nulls", "request codec", "outputs"])
def test_mlserver_requests_are_accepted(server, template):
    request = template % base64.b64encode(TWO_OBJECTS).decode()
    response = server.http.post(
        "/v2/models/blobs/infer", content=request, headers=build_auth_headers()
    )
    assert response.json()["outputs"][0]["data"] == [*BOXES["red"], *BOXES["green"]]


def test_raw_body_is_one_image(server):
    headers = build_auth_headers() | {"Inference-Header-Content-Length": "0"}
    response = server.http.post("/v2/models/blobs/infer", content=TWO_OBJECTS, headers=headers)
    length = int(response.headers["Inference-Header-Content-Length"])
    parsed = triton.InferenceServerClient.parse_response_body(
        response.content, header_length=length
    )
    assert parsed.as_numpy("count").tolist() == [2]


@pytest.mark.parametrize(
    ("overrides", "status", "cause"),
    [
        ({"headers": {}}, "401", "API key"),
        ({"model_name": "other"}, "404", "The models are: blobs"),
        ({"model_version": "2"}, "404", "Unknown version"),
        (
            {"inputs": build_image_input([TWO_OBJECTS, b"text"])},
            "400",
            r"image\[1\]: The data is not an image",
        ),
        ({"inputs": build_image_input([ONE_OBJECT] * 6)}, "413", "5 images"),
        ({"outputs": [triton.InferRequestedOutput("masks")]}, "400", "no output 'masks'"),
        ({"parameters": {"threshold": 0.5}}, "422", "The parameters are min_score"),
    ],
)
def test_triton_client_raises_error_with_cause(client, overrides, status, cause):
    arguments = {
        "model_name": "blobs",
        "inputs": build_image_input([TWO_OBJECTS]),
        "headers": build_auth_headers(),
    } | overrides
    with pytest.raises(InferenceServerException, match=cause) as raised:
        client.infer(**arguments)
    assert raised.value.status() == status


def build_request_body(shape=(1,), binary=b"", size=None, **extra_fields):
    tensor = {"name": "image", "datatype": "BYTES", "shape": shape, **extra_fields}
    tensor["parameters"] = {"binary_data_size": len(binary) if size is None else size}
    json_header = json.dumps({"inputs": [tensor]}).encode()
    return json_header + binary, str(len(json_header))


ELEMENT = struct.pack("<I", len(ONE_OBJECT)) + ONE_OBJECT


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (build_request_body([-1], ELEMENT), "greater than or equal to 0"),
        (build_request_body([0]), "has 0 images"),
        (build_request_body([2], ELEMENT), "has 1 images"),
        (build_request_body([1], ELEMENT * 2), "does not match the shape"),
        (build_request_body([1], ELEMENT[:-1]), "does not match the shape"),
        (build_request_body([1], ELEMENT, size=2**62), "binary_data_size"),
        (build_request_body([1], ELEMENT, datatype="UINT8"), "encoded image file"),
        (build_request_body([1], data=[[7]]), "encoded image file"),
        ((build_request_body()[0], "-5"), "JSON's length"),
        ((build_request_body()[0], "9999"), "JSON's length"),
    ],
)
def test_invalid_tensor_header_is_rejected(server, request_, cause):
    headers = build_auth_headers() | {"Inference-Header-Content-Length": request_[1]}
    response = server.http.post("/v2/models/blobs/infer", content=request_[0], headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5), st.data())
def test_elements_round_trip_and_truncated_body_is_rejected(files, data):
    binary = b"".join(struct.pack("<I", len(file)) + file for file in files)
    assert parse_infer_request(*build_request_body([len(files)], binary), 5)[1] == files
    with pytest.raises(PeakboxError):
        parse_infer_request(
            *build_request_body([len(files)], binary[: data.draw(st.integers(0, len(binary) - 1))]),
            5,
        )
