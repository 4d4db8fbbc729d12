"""Inference errors, device failures and graceful shutdown, on a real server process."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from tests.support.blobs import assert_detections, build_indexed_scene, encode_image
from tests.support.server import (
    assert_problem,
    have_exited,
    parse_result,
    run_server,
    run_server_with_faults,
    wait_until,
)

pytestmark = pytest.mark.slow

FILE, BOX = build_indexed_scene(7)
FAILING_IMAGE, BLOCKING_IMAGE = (
    encode_image(Image.new("RGB", (64, 48), color)) for color in ("magenta", "yellow")
)


def test_inference_error_fails_only_its_own_request(blobs_model, tmp_path):
    with run_server_with_faults(tmp_path, blobs_model) as server:
        failed = server.detect(FAILING_IMAGE)
        form = [("images", file) for file in (FILE, FAILING_IMAGE, FILE)]
        results = server.http.post("/v1/detect/batch", files=form).json()["results"]

        assert_problem(failed, 500, "log")
        assert ["error" in result for result in results] == [False, True, False]
        event = server.wait_for_log_event(failed, "request failed")
        assert "the device reports an error" in event["traceback"]
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(server.process.pid).wait(2)
        assert_detections(parse_result(server.detect(FILE)), red=BOX)


def test_device_failure_exits_the_process(blobs_model, tmp_path):
    with run_server_with_faults(tmp_path, blobs_model) as server:
        (tmp_path / "broken").touch()
        assert server.detect(FILE).status_code == 500
        assert server.process.wait(30) == 1
        (event,) = server.get_log_events("device failed, shutting down")
        assert "blobs on cpu: even a blank image fails" in event["cause"]


def test_hung_device_exits_the_process_during_shutdown(blobs_model, tmp_path):
    (tmp_path / "hold").touch()
    with (
        run_server_with_faults(tmp_path, blobs_model, "--run-timeout", 2) as server,
        server.open_request("/v1/detect", BLOCKING_IMAGE),
    ):
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 1)
        server.process.terminate()
        assert server.process.wait(30) == 1
        assert "over 2 seconds" in server.log_path.read_text()


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_fails_readiness_and_drains_accepted_requests(blobs_model, tmp_path, workers):
    (tmp_path / "hold").touch()
    options = ("--drain-delay", 5, "--workers", workers)
    with (
        run_server_with_faults(tmp_path, blobs_model, *options) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        children = psutil.Process(server.process.pid).children()
        accepted = [pool.submit(server.detect, BLOCKING_IMAGE) for _ in range(6)]
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 6)

        server.process.terminate()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        # Still routed by a load balancer.
        with server.open_request("/v1/detect", FILE) as late_connection:
            wait_until(lambda: is_port_closed(server))
            assert not any(future.done() for future in accepted)
            (tmp_path / "hold").unlink()
            assert late_connection.recv(99).startswith(b"HTTP/1.1 200")

        assert [future.result().status_code for future in accepted] == [200] * 6
        assert server.process.wait(30) == 0
        wait_until(lambda: have_exited(children))


# No real file hangs the decoder, so this script patches in one that does.
HANGING_DECODER_SCRIPT = """
import os, threading
from peakbox import cli
from peakbox.pipeline import decoder

original = decoder.load_image

def load_image(image, *arguments):
    if image == b"hang":
        os.write(1, b"decoding\\n")
        threading.Event().wait()
    return original(image, *arguments)

decoder.load_image = load_image
cli.main()
"""


def run_server_with_hanging_decoder(*arguments):
    command = (sys.executable, "-c", HANGING_DECODER_SCRIPT)
    return run_server(*arguments, "--no-rewrite", "--workers", 1, command=command)


def test_shutdown_does_not_wait_for_decode_of_disconnected_client(blobs_model):
    with run_server_with_hanging_decoder(blobs_model, "--stop-timeout", 600) as server:
        with server.open_request("/v1/detect", b"hang"):
            wait_until(lambda: "decoding" in server.log_path.read_text())
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_second_sigint_exits_immediately(blobs_model):
    with (
        run_server_with_hanging_decoder(blobs_model, "--stop-timeout", 600) as server,
        server.open_request("/v1/detect", b"hang"),
    ):
        wait_until(lambda: "decoding" in server.log_path.read_text())
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: is_port_closed(server))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "traceback" not in server.log_path.read_text().lower()


def test_shutdown_drains_requests_and_returns_503_at_stop_timeout(blobs_model):
    options = ("--stop-timeout", 5, "--upload-timeout", 600, "--deadline", 600, "--threads", 2)
    with (
        run_server_with_hanging_decoder(blobs_model, *options) as server,
        server.open_request("/v1/detect", b"hang") as decoding,
        server.open_request("/v1/detect", b"", length=10**6) as trickling,
        server.open_request("/v1/detect", FILE[:9], len(FILE)) as finishing,
        server.connect() as idle,
    ):
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 3)
        server.process.terminate()
        assert idle.recv(12) == b""
        trickling.sendall(b"a")
        finishing.sendall(FILE[9:])

        statuses = [connection.recv(12)[-3:] for connection in (finishing, decoding, trickling)]
        assert statuses == [b"200", b"503", b"503"]
        assert server.process.wait(30) == 0
        assert "traceback" not in server.log_path.read_text().lower()


def is_port_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.http.base_url.port)) != 0
