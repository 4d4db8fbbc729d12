"""`--cors-origins`, with `fetch` in Chromium."""

import asyncio
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from peakbox import Result
from peakbox.errors import BadParameter, Forbidden
from peakbox.server.access import OriginCheckMiddleware, normalize_origin
from peakbox.server.config import ServerConfig
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import run_server

FILE, BOX = build_indexed_scene(7)
CHROMIUM = shutil.which("chromium")
FETCH_SCRIPT = """async ([url, bytes, size, headers]) => {
    const body = new Uint8Array(size);
    body.set(bytes);
    try {
        const response = await fetch(url, {method: "POST", body, headers});
        const requestId = response.headers.get("x-request-id");
        return {status: response.status, requestId, body: await response.json()};
    } catch (error) {
        return error.name;
    }
}"""


@pytest.fixture(scope="module")
def page_port(tmp_path_factory):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM).new_page()


def fetch_in_page(page, url, headers, file=FILE, size=None):
    return page.evaluate(FETCH_SCRIPT, [url, list(file), size or len(file), headers])


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "secret"])
def test_only_listed_origin_reads_results_and_errors(blobs_model, page, page_port, key):
    options = ("--no-rewrite", "--max-body-mb", 1, *(("--api-key", key) if key else ()))
    env = {"PEAKBOX_CORS_ORIGINS": f"https://app.example, HTTP://LocalHost:{page_port}/"}
    headers = {"Content-Type": "image/png"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with run_server(blobs_model, *options, env=env) as server:
        url = f"{server.url}/v1/detect"
        page.goto(f"http://localhost:{page_port}")
        response = fetch_in_page(page, url, headers | {"X-Request-Id": "mine"})
        assert_detections(Result.model_validate(response["body"]), red=BOX)
        assert response["requestId"] == "mine"

        errors = {
            400: fetch_in_page(page, url, headers, b"text"),
            404: fetch_in_page(page, f"{server.url}/absent", headers),
            413: fetch_in_page(page, url, headers, size=3_000_000),
            422: fetch_in_page(page, f"{url}?min_score=7", headers),
        } | ({401: fetch_in_page(page, url, {"X-API-Key": "wrong"})} if key else {})
        for status, error in errors.items():
            assert error["status"] == error["body"]["status"] == status

        page.goto(f"http://127.0.0.1:{page_port}")
        assert fetch_in_page(page, url, headers) == "TypeError"
        assert fetch_in_page(page, url, {}) == "TypeError"  # sent without a preflight
        server.http.headers.update(headers)
        assert server.get_metric('peakbox_stage_seconds_count{model="blobs",stage="infer"') == 1


@pytest.mark.slow
def test_default_allows_no_origin(server, page, page_port):
    page.goto(f"http://localhost:{page_port}")
    for headers in ({}, {"Content-Type": "image/png"}):
        assert fetch_in_page(page, f"{server.url}/v1/detect", headers) == "TypeError"


@pytest.mark.parametrize("key", [None, "secret"])
def test_websocket_origin_is_checked_with_and_without_api_key(key):
    accepted_scopes = []

    async def app(scope, *_):
        accepted_scopes.append(scope)

    def connect(origin, cors_origins):
        config = ServerConfig(api_key=key, cors_origins=cors_origins)
        headers = [(b"host", b"localhost"), (b"origin", origin)]
        scope = {"state": {"websocket": None}, "headers": headers}
        asyncio.run(OriginCheckMiddleware(app, config, on_loopback=True)(scope, None, None))

    connect(b"http://localhost", ())
    connect(b"https://app.example", ("https://app.example",))
    connect(b"https://other.example", ("*",))
    with pytest.raises(Forbidden, match="--cors-origins"):
        connect(b"https://app.example:8443", ("https://app.example",))
    assert len(accepted_scopes) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("HTTPS://App.Example:443/", "https://app.example"),
        ("http://[::1]:5173", "http://[::1]:5173"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("capacitor://localhost", "capacitor://localhost"),
        ("*", "*"),
    ],
)
def test_origin_is_normalized_as_browsers_send_it(text, expected):
    assert normalize_origin(text) == expected


@pytest.mark.parametrize(
    "text",
    ["app.example", "localhost:3000", "https://a.example/app", "https://*.example", "http://a:x"],
)
def test_invalid_origin_is_rejected(text):
    with pytest.raises(BadParameter, match="--cors-origins"):
        normalize_origin(text)
