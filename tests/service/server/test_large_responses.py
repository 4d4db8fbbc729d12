"""Memory accounting and timeouts for large or unread responses."""

import base64
import json
import socket
from contextlib import contextmanager

import pytest
from PIL import Image

from tests.support.blobs import build_indexed_scene, encode_image, replace_card_fields
from tests.support.server import assert_problem, build_request_header, run_server, wait_until

FILE, _ = build_indexed_scene(7)
RESULT_MB = 0.5  # for each image, since the model's label is that long


@pytest.fixture(scope="module")
def long_label_model(blobs_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("wordy") / "wordy.onnx"
    path.write_bytes(
        replace_card_fields(blobs_model, labels=["r" * int(RESULT_MB * 1e6), "green", "blue"])
    )
    return path


@pytest.fixture(scope="module")
def server(long_label_model):
    """Serve with 100 MB for bodies and responses. A response counts 3x while built."""
    with run_server(long_label_model, "--no-rewrite", "--max-memory-mb", 400) as server:
        yield server


def build_batch_body(megabytes):
    images = [base64.b64encode(FILE).decode()] * int(megabytes / RESULT_MB)
    return json.dumps({"images": images}).encode()


@contextmanager
def open_unread_response(server, megabytes):
    """Yield a connection whose response has started and far exceeds the socket buffers."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", server.http.base_url.port))
        body = build_batch_body(megabytes)
        connection.sendall(build_request_header("/v1/detect/batch", len(body)) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        yield connection


def test_response_memory_is_reserved_until_sent(server):
    with open_unread_response(server, 30):
        assert server.get_metric("peakbox_reserved_bytes") == pytest.approx(30e6, rel=0.01)
        assert_problem(
            server.http.post("/v1/detect/batch", content=build_batch_body(30)), 429, "memory"
        )
        assert server.detect(FILE).status_code == 200
    wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)
    assert (
        len(server.http.post("/v1/detect/batch", content=build_batch_body(30)).json()["results"])
        == 60
    )
    wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)


def test_oversized_response_is_rejected_within_memory_limit(server):
    before = server.get_peak_memory_mb()
    assert_problem(
        server.http.post("/v1/detect/batch", content=build_batch_body(500)), 413, "min_score"
    )
    assert server.get_peak_memory_mb() - before < 100
    assert server.get_metric("peakbox_queue_depth") == 0


@pytest.mark.slow
def test_tile_detections_count_toward_memory_limit(blobs_model):
    # This takes 0.4 MB of the 0.75 for decoding, and then each of its 625 tiles finds a box.
    strip = encode_image(Image.new("RGB", (32_000, 1), "red"))
    with run_server(blobs_model, "--no-rewrite", "--max-memory-mb", 1) as server:
        assert_problem(server.detect(strip, tile=64), 413, "boxes in this image's tiles")
        assert server.detect(strip, tile=640).status_code == 200
        wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)


@pytest.mark.slow
def test_unread_response_times_out(long_label_model):
    with (
        run_server(long_label_model, "--no-rewrite", "--upload-timeout", 2) as server,
        open_unread_response(server, 30),
    ):
        wait_until(lambda: server.get_log_events("connections closed"))
        assert server.get_log_events("connections closed")[0]["causes"] == {
            "response write timeout": 1
        }
        wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)


@pytest.mark.slow
def test_unread_response_does_not_extend_stop_timeout(long_label_model):
    options = ("--no-rewrite", "--upload-timeout", 600, "--stop-timeout", 1)
    with run_server(long_label_model, *options) as server, open_unread_response(server, 30):
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "traceback" not in server.log_path.read_text().lower()
