"""API key authentication, and the privacy of keys and images."""

import base64
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psutil
import pytest

from peakbox.server.access import PUBLIC_PATHS
from peakbox.server.app import create_routes
from peakbox.server.config import ServerConfig
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.request_context import Service
from peakbox.system.memory import MemoryBudget
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import assert_problem, parse_result, run_server, wait_until

KEY = "s3cret-käy"
BEARER = {"Authorization": f"Bearer {KEY}".encode()}
FILE, BOX = build_indexed_scene(7)


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def server(blobs_model, server_directory):
    env = {
        "PEAKBOX_API_KEY": f"{KEY}\n",
        "TMPDIR": str(server_directory),
        "HOME": str(server_directory),
    }
    options = ("--no-rewrite", "--max-memory-mb", 240, "--max-queue", 4)
    with run_server(blobs_model, *options, env=env, cwd=server_directory) as server:
        yield server


def list_routes():
    app = create_routes(Service(ServerConfig(), ModelRegistry(), MemoryBudget(1)))
    for route in app.routes:
        for method in route.methods - {"HEAD"}:
            yield method, re.sub(r"\{\w+\}", "blobs", route.path.replace("{version}", "1"))


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer wrong"},
        {"Authorization": b"Basic \xff"},
        {"X-API-Key": b"\xff"},
    ],
)
def test_unauthenticated_requests_are_rejected_without_revealing_model_names(server, headers):
    assert ("POST", "/v2/models/blobs/infer") in list_routes()
    for method, path in list_routes():
        response = server.http.request(method, path, headers=headers, files={"image": FILE})
        assert response.status_code == (200 if path in PUBLIC_PATHS else 401), path
        assert "blobs" not in response.text, path


def test_401_response_describes_authentication(server):
    response = server.detect(FILE)
    assert_problem(response, 401, "missing. Send it as `Authorization: Bearer")
    assert response.headers["www-authenticate"] == "Bearer"
    assert server.http.get("/openapi.json").json()["security"] == [{"key": []}]


@pytest.mark.parametrize(
    "headers",
    [
        BEARER,
        {"authorization": f"bearer  {KEY}".encode()},
        {"X-API-Key": KEY.encode()},
        {"Authorization": b"Basic " + base64.b64encode(f"anyone:{KEY}".encode())},
        BEARER | {"Host": "any.example", "Origin": "https://other.example"},
    ],
)
def test_valid_api_key_is_accepted(server, headers):
    assert_detections(
        parse_result(server.http.post("/v1/detect", content=FILE, headers=headers)), red=BOX
    )


def get_reserved_bytes(server):
    lines = server.http.get("/metrics", headers=BEARER).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("peakbox_reserved"))


def post_form_with_key(server, image):
    return server.http.post("/v1/vision/detection", data={"api_key": KEY}, files={"image": image})


def test_content_length_alone_reserves_no_memory(server):
    with ExitStack() as stalled_uploads:
        for _ in range(40):
            stalled_uploads.enter_context(
                server.open_request("/v1/vision/detection", b"a", length=10_000_000)
            )
        wait_until(lambda: get_reserved_bytes(server) == 40 * 3)
        assert post_form_with_key(server, FILE + bytes(9_000_000)).json()["count"] == 1
    wait_until(lambda: get_reserved_bytes(server) == 0)


@pytest.mark.parametrize("key_location", ["form", "header"])
def test_unauthenticated_forms_are_evicted_for_authenticated_requests(server, key_location):
    # Bodies are limited to 20 MB in total, and unauthenticated forms to half of that.
    with server.open_request(
        "/v1/vision/detection", bytes(9_900_000), length=10_000_000
    ) as large_upload:
        wait_until(lambda: get_reserved_bytes(server) == 3 * 9_900_000)
        if key_location == "form":
            response = post_form_with_key(server, FILE + bytes(1_000_000))
        else:
            response = server.http.post(
                "/v1/detect", content=FILE + bytes(19_000_000), headers=BEARER
            )
        assert response.status_code == 200
        assert large_upload.recv(12) == b"HTTP/1.1 429"
    assert get_reserved_bytes(server) == 0
    with server.open_request("/v1/vision/detection", b"", length=10_000_001) as too_large:
        assert too_large.recv(12) == b"HTTP/1.1 413"


def test_other_origins_get_no_cors_headers(server):
    headers = BEARER | {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    for method in ("OPTIONS", "POST"):
        response = server.http.request(method, "/v1/detect", headers=headers, content=FILE)
        assert not [name for name in response.headers if name.startswith("access-control")]


def test_server_listens_on_loopback_and_opens_no_connection(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr for connection in sockets} == {
        ("127.0.0.1", httpx.URL(server.url).port)
    }


def test_keys_and_images_are_neither_logged_nor_stored(server, server_directory):
    large = FILE + b"PRIVATE" * 500_000  # Starlette would spool this one to disk
    written_bytes = psutil.Process(server.process.pid).io_counters().write_chars
    for request in (
        {"files": {"image": ("PRIVATE.png", large)}},
        {"json": {"image": base64.b64encode(large).decode(), "PRIVATE": 1}},
        {"content": b"PRIVATE", "params": {"api_key": KEY}},
        {"content": b"PRIVATE", "headers": {"content-type": "multipart/form-data; boundary=x"}},
    ):
        server.http.post("/v1/detect", **request | {"headers": BEARER | request.get("headers", {})})
    server.wait_for_log_event(server.http.post(f"/{KEY}"))

    assert not re.search("PRIVATE|s3cret", server.log_path.read_text())
    assert psutil.Process(server.process.pid).io_counters().write_chars - written_bytes < 100_000
    assert not list(server_directory.iterdir())


def test_telemetry_is_off_before_the_libraries_load():
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = (
        "import os, sys, peakbox; assert 'onnxruntime' not in sys.modules;"
        "from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY as off;"
        "print(off, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"True 1\n"
