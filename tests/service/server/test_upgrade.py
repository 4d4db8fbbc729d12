"""Requests that offer `Upgrade: h2c`, as `curl --http2` and Java's HttpClient do."""

import http.client
import shutil
import socket
import subprocess
import time

import pytest

from peakbox import Result
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import build_request_header

FILE, BOX = build_indexed_scene(7)
UPGRADE_HEADERS = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMA\r\n"
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;
import java.nio.file.*;

class Detect {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var file = Files.readAllBytes(Path.of(args[1]));
        var sized = BodyPublishers.ofByteArray(file);
        var chunked = BodyPublishers.ofInputStream(() -> new java.io.ByteArrayInputStream(file));
        for (var body : java.util.List.of(sized, chunked, sized)) {
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.fixture
def image_path(tmp_path):
    """Return an image that is padded to span many reads."""
    (path := tmp_path / "image").write_bytes(FILE + bytes(2_000_000))
    return path


def run_client(*command):
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return output.stdout.splitlines()


def assert_results(bodies, expected_count):
    assert len(bodies) == expected_count
    for body in bodies:
        assert_detections(Result.model_validate_json(body), red=BOX)


def read_response_body(reader):
    assert reader.readline().startswith(b"HTTP/1.1 200")
    return reader.read(int(http.client.parse_headers(reader)["content-length"]))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "header", ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"]
)
def test_curl_http2_is_served_on_one_connection(server, image_path, header):
    lines = run_client(
        *("curl", "--silent", "--noproxy", "*", "--http2", "--header", header),
        *("--data-binary", f"@{image_path}", "--write-out", r"\n%{num_connects}\n"),
        *[f"{server.url}/v1/detect"] * 3,
    )
    assert_results(lines[::2], 3)
    assert lines[1::2] == ["1", "0", "0"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_default_java_http_client_is_served(server, image_path, tmp_path):
    (source := tmp_path / "Detect.java").write_text(JAVA_CLIENT)
    assert_results(run_client("java", source, f"{server.url}/v1/detect", image_path), 3)


@pytest.mark.parametrize("offset", [-20, -1, 0, 1, len(FILE), len(FILE) + 30])
def test_pipelined_upgrade_requests_are_served_wherever_they_are_split(server, offset):
    header = build_request_header("/v1/detect", len(FILE), UPGRADE_HEADERS)
    last_header = header.replace(b"Connection: Upgrade", b"Connection: close, Upgrade")
    data = header + FILE + header + FILE + last_header + FILE
    with server.connect() as connection, connection.makefile("rb") as reader:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(data[: len(header) + offset])
        time.sleep(0.02)
        connection.sendall(data[len(header) + offset :])
        assert_results([read_response_body(reader) for _ in range(3)], 3)
        assert reader.read() == b""


def test_connect_request_is_rejected_and_its_connection_closed(server):
    with server.connect() as connection, connection.makefile("rb") as reader:
        connection.sendall(b"CONNECT /healthz HTTP/1.1\r\nHost: localhost\r\n\r\nextra")
        assert reader.read().startswith(b"HTTP/1.1 405")
