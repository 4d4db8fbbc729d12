"""The shipped nginx.conf in real nginx, with real servers, and dnsmasq in place of Docker's DNS."""

import getpass
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from PIL import Image

from benchmarks.ports import find_free_port
from tests.deploy.tools import (
    DOCKER_DIRECTORY,
    apply_replacements,
    find_program,
    run_daemon,
    run_program,
)
from tests.support.blobs import assert_detections, build_indexed_scene, draw_scene, encode_image
from tests.support.server import (
    assert_problem,
    create_http_client,
    parse_result,
    run_server,
    run_server_with_faults,
    wait_until,
)

pytestmark = pytest.mark.slow

# Containers differ in address, and share a port.
FIRST_HOST, SECOND_HOST = "127.0.0.2", "127.0.0.3"
SUCCESS_METRIC = 'peakbox_requests_total{route="/v1/detect",status="200"}'


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def dns(tmp_path):
    """Yield the DNS port, and a function that sets the addresses of `servers`."""
    hosts, port = tmp_path / "hosts", find_free_port()
    hosts.write_text(f"{FIRST_HOST} servers\n")
    options = ["--no-daemon", "--conf-file=", "--no-resolv", "--no-hosts", f"--addn-hosts={hosts}"]
    address = ["--bind-interfaces", "--listen-address=127.0.0.1", f"--port={port}"]
    with run_daemon("dnsmasq", *options, *address, port=port) as process:

        def set_addresses(*addresses):
            hosts.write_text("".join(f"{address} servers\n" for address in addresses))
            process.send_signal(signal.SIGHUP)

        yield port, set_addresses


@pytest.fixture
def proxy(dns, port, tmp_path):
    version = re.search(
        r"(\d+)\.(\d+)\.(\d+)", run_program("sh", "-c", f"'{find_program('nginx')}' -v 2>&1")
    )
    if tuple(map(int, version.groups())) < (1, 27, 3):
        pytest.skip("needs nginx 1.27.3 or newer")
    proxy_port, config = find_free_port(), tmp_path / "nginx.conf"
    replacements = {
        " /tmp/": f" {tmp_path}/",
        "127.0.0.11:53": f"127.0.0.1:{dns[0]}",
        "servers:8000": f"servers:{port}",
        "listen 8080": f"listen 127.0.0.1:{proxy_port}",
    }
    config.write_text(
        apply_replacements((DOCKER_DIRECTORY / "nginx.conf").read_text(), replacements)
    )
    settings = f"daemon off; user {getpass.getuser()};"
    with (
        run_daemon("nginx", "-e", "stderr", "-c", config, "-g", settings, port=proxy_port),
        create_http_client(f"http://127.0.0.1:{proxy_port}") as http,
    ):
        yield http


@contextmanager
def generate_load(http, client_count=4, max_requests=5000):
    """Send requests without retries, and assert that each returns its own image's box."""
    done, completed = threading.Event(), []

    def send_requests(first):
        for index in range(first, max_requests, client_count):
            image, box = build_indexed_scene(index)
            assert_detections(parse_result(http.post("/v1/detect", content=image)), red=box)
            completed.append(index)
            if done.wait(0.02):
                return

    def wait_for_responses(count):
        target = len(completed) + count
        wait_until(
            lambda: len(completed) >= target or any(sender.done() for sender in senders), 120
        )

    with ThreadPoolExecutor(client_count) as pool:
        senders = [pool.submit(send_requests, first) for first in range(client_count)]
        try:
            yield wait_for_responses
        finally:
            done.set()
        for sender in senders:
            sender.result()


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name
)
def test_no_request_fails_when_one_server_joins_and_another_stops(
    blobs_model, dns, port, proxy, stop_signal
):
    _, set_addresses = dns
    with (
        run_server(blobs_model, "--host", FIRST_HOST, "--port", port) as first,
        run_server(blobs_model, "--host", SECOND_HOST, "--port", port) as second,
    ):
        wait_until(lambda: proxy.get("/readyz").is_success)
        with generate_load(proxy) as wait_for_responses:
            set_addresses(FIRST_HOST, SECOND_HOST)
            wait_until(
                lambda: (
                    min(first.get_metric(SUCCESS_METRIC), second.get_metric(SUCCESS_METRIC)) >= 10
                )
            )

            first.process.send_signal(stop_signal)
            first.process.wait(60)
            before = second.get_metric(SUCCESS_METRIC)
            wait_for_responses(40)  # while the stopped server's address is still listed
            set_addresses(SECOND_HOST)
            wait_for_responses(40)

        assert second.get_metric(SUCCESS_METRIC) >= before + 40


def test_request_is_retried_after_upstream_list_changes(blobs_model, dns, port, proxy, tmp_path):
    _, set_addresses = dns
    blocking_image = encode_image(Image.new("RGB", (64, 48), "yellow"))  # see fault_injection.py
    (tmp_path / "hold").touch()
    with (
        ThreadPoolExecutor(1) as pool,
        run_server_with_faults(
            tmp_path, blobs_model, "--host", FIRST_HOST, "--port", port
        ) as first,
        run_server(blobs_model, "--host", SECOND_HOST, "--port", port, "--no-rewrite") as second,
    ):
        wait_until(lambda: proxy.get("/readyz").is_success)
        response = pool.submit(proxy.post, "/v1/detect", content=blocking_image)
        wait_until(lambda: first.get_metric("peakbox_queue_depth") == 1)
        set_addresses(SECOND_HOST)
        probes = 'peakbox_requests_total{route="/healthz"'
        wait_until(lambda: proxy.get("/healthz").is_success and second.get_metric(probes))
        first.process.kill()
        assert parse_result(response.result()).width == 64


def test_proxy_forwards_api_keys_request_ids_and_large_bodies(blobs_model, port, proxy):
    image = encode_image(draw_scene((2560, 1920), red=(100, 100, 900, 500)), "BMP")  # 15 MB
    env = {"PEAKBOX_API_KEY": "secret"}
    with run_server(blobs_model, "--host", FIRST_HOST, "--port", port, env=env):
        wait_until(lambda: proxy.get("/readyz").is_success)
        rejected = proxy.post("/v1/detect", content=image)
        headers = {"X-API-Key": "secret", "X-Request-Id": "mine"}
        response = proxy.post("/v1/detect", content=image, headers=headers)

    assert rejected.status_code == 401
    assert response.headers["X-Request-Id"] == "mine"
    assert_detections(parse_result(response), px=10, red=(100, 100, 900, 500))


def test_proxy_errors_are_problem_documents(proxy):
    unavailable = proxy.post("/v1/detect", content=b"image")
    assert_problem(unavailable, 503, "no Peakbox server")
    assert unavailable.headers["Retry-After"] == "1"

    with closing(HTTPConnection("127.0.0.1", proxy.base_url.port)) as connection:
        connection.request("POST", "/v1/detect", headers={"Content-Length": 201 << 20})
        response = connection.getresponse()
        assert (response.status, response.headers["Content-Type"]) == (
            413,
            "application/problem+json",
        )
        assert "client_max_body_size" in json.load(response)["detail"]
