"""Host and Origin checks on a server without an API key."""

import asyncio

import pytest

from peakbox.errors import Forbidden
from peakbox.server.access import OriginCheckMiddleware
from peakbox.server.config import ServerConfig
from tests.support.blobs import build_indexed_scene
from tests.support.server import assert_problem, run_server

FILE, _ = build_indexed_scene(7)


@pytest.fixture(scope="module")
def proxied_server(blobs_model):
    env = {"PEAKBOX_ALLOWED_HOSTS": "Boxes.example, other.example:8443"}
    with run_server(blobs_model, "--no-rewrite", env=env) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "evil.example:8000", "Origin": "http://evil.example:8000"},
        {"Host": "localhost.evil.example"},
        {"Host": "192.0.2.1"},
        {"Host": "[broken"},
        {"Origin": "https://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_foreign_host_or_origin_is_rejected_on_every_protocol(server, headers):
    response = server.http.post("/v1/detect", content=FILE, headers=headers)
    assert_problem(response, 403, "--allowed-hosts")
    for path in ("/v1/vision/detection", "/v2/models/blobs/infer", "/playground/picture"):
        assert server.http.post(path, files={"image": FILE}, headers=headers).status_code == 403
    assert server.http.get("/v1/models", headers=headers).status_code == 403


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:9000", "a.localhost", "[::1]:8000"])
def test_loopback_hosts_and_same_origin_requests_are_allowed(server, host):
    for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
        assert server.http.post("/v1/detect", content=FILE, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "boxes.example", "Origin": "https://boxes.example"}, 200),
        ({"Origin": "https://other.example:8443"}, 200),  # from a proxy that rewrites Host
        ({"Host": "boxes.example", "Origin": "https://evil.example"}, 403),
        ({"Host": "evil.boxes.example"}, 403),
    ],
    ids=str,
)
def test_allowed_hosts_accepts_only_listed_hostnames(proxied_server, headers, status):
    assert (
        proxied_server.http.post("/v1/detect", content=FILE, headers=headers).status_code == status
    )


@pytest.mark.parametrize(
    ("allowed_hosts", "host", "origin", "is_allowed"),
    [
        ((), "nas.lan:8000", "", True),
        ((), "nas.lan:8000", "http://nas.lan:8000", True),
        ((), "nas.lan:8000", "http://evil.example", False),
        (("peakbox",), "peakbox:8000", "", True),
        (("peakbox",), "192.0.2.1:8000", "", True),
        (("peakbox",), "evil.example:8000", "http://evil.example:8000", False),
        (("*",), "any.example", "", True),
        (("*",), "any.example", "http://evil.example", False),
    ],
)
def test_host_and_origin_checks_on_non_loopback_listener(allowed_hosts, host, origin, is_allowed):
    """Call the middleware directly, since tests listen on loopback only."""

    async def app(*_):
        pass

    config = ServerConfig(host="0.0.0.0", allowed_hosts=allowed_hosts)
    scope = {"headers": [(b"host", host.encode()), (b"origin", origin.encode())]}
    try:
        asyncio.run(OriginCheckMiddleware(app, config, on_loopback=False)(scope, None, None))
    except Forbidden:
        assert not is_allowed
    else:
        assert is_allowed
