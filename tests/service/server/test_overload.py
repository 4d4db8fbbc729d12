"""Backpressure, deadlines and cancellation."""

import asyncio
import base64
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from PIL import Image

from peakbox import AsyncClient, Client
from tests.support.blobs import assert_detections, build_indexed_scene, draw_scene, encode_image
from tests.support.server import (
    assert_problem,
    parse_result,
    run_server,
    run_server_with_faults,
    wait_until,
)

FILE, BOX = build_indexed_scene(7)
BLOCKING_IMAGE = encode_image(Image.new("RGB", (64, 48), "yellow"))
SLOW_MODEL_PATH = "/v1/detect?model=slow"


@pytest.fixture(scope="module")
def fault_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(blobs_model, fault_directory):
    for name in ("slow", "other"):
        shutil.copy(blobs_model, fault_directory / f"{name}.onnx")
    limits = ("--max-queue", 4, "--max-memory-mb", 120, "--deadline", 3, "--upload-timeout", 3)
    with run_server_with_faults(
        fault_directory, fault_directory, "--threads", 1, *limits
    ) as server:
        yield server
        assert "traceback" not in server.log_path.read_text().lower()


def count_inferences(fault_directory):
    return (fault_directory / "runs").stat().st_size if (fault_directory / "runs").exists() else 0


def wait_for_queue_depth(server, depth):
    wait_until(lambda: server.get_metric("peakbox_queue_depth") == depth)


@contextmanager
def block_slow_model(server, fault_directory):
    """Block the slow model's only thread in an inference until the context exits."""
    (fault_directory / "hold").touch()
    before = count_inferences(fault_directory)
    with server.open_request(SLOW_MODEL_PATH, BLOCKING_IMAGE) as connection:
        wait_until(lambda: count_inferences(fault_directory) > before)
        try:
            yield
        finally:
            (fault_directory / "hold").unlink()
        assert connection.recv(99).startswith(b"HTTP/1.1 200")
    wait_for_queue_depth(server, 0)
    wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)


def test_full_queue_returns_429_without_affecting_other_models_or_probes(server, fault_directory):
    with block_slow_model(server, fault_directory), ExitStack() as waiting:
        for _ in range(3):
            waiting.enter_context(server.open_request(SLOW_MODEL_PATH, FILE))
        wait_for_queue_depth(server, 4)
        rejected = server.detect(FILE, model="slow")
        assert_problem(rejected, 429, "queue for slow is full")
        assert rejected.headers["retry-after"] == "1"
        assert_detections(parse_result(server.detect(FILE, model="other")), red=BOX)
        assert [server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200] * 2
    assert_detections(parse_result(server.detect(FILE, model="slow")), red=BOX)


def test_memory_quota_is_per_model_and_counts_received_bytes(server):
    # A quarter of 120 MB is for bodies, at three bytes for each: 10 MB, or 5 for each model.
    padded = FILE + bytes(2_000_000)
    with server.open_request(SLOW_MODEL_PATH, bytes(4_000_000), length=9_000_000):
        wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 12_000_000)
        assert_problem(server.detect(padded, model="slow"), 429, "memory")
        assert_problem(server.detect(iter([padded]), model="slow"), 429, "memory")
        assert_detections(parse_result(server.detect(padded, model="other")), red=BOX)
    wait_for_queue_depth(server, 0)
    assert_detections(parse_result(server.detect(padded, model="slow")), red=BOX)
    assert_problem(server.detect(bytes(10_000_001), model="slow"), 413, "--max-memory-mb")


def test_request_filling_memory_leaves_other_models_guaranteed_quota(server):
    with server.open_request(SLOW_MODEL_PATH, bytes(9_999_999), length=10_000_000):
        wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 3 * 9_999_999)
        assert_detections(parse_result(server.detect(FILE, model="other")), red=BOX)
    wait_for_queue_depth(server, 0)


def test_image_exceeding_memory_limit_is_rejected_from_its_header(server):
    header_only = encode_image(Image.new("1", (9000, 9000)))[:100]
    assert_problem(server.detect(header_only, model="slow"), 413, "--max-memory-mb")


def test_100_megapixel_jpeg_decodes_within_90_mb(server):
    image = Image.new("L", (12_000, 8_400), 120)
    result = parse_result(server.detect(encode_image(image, "JPEG"), model="slow"))
    assert (result.width, result.height) == image.size


def test_image_past_deadline_is_not_run(server, fault_directory):
    before = count_inferences(fault_directory)
    with block_slow_model(server, fault_directory):
        assert_problem(server.detect(FILE, model="slow"), 504, "queued for 3 s")
    assert count_inferences(fault_directory) == before + 1


@pytest.mark.parametrize("route", ["detect", "detect/batch"])
def test_client_disconnect_cancels_queued_images(server, fault_directory, route):
    images = [base64.b64encode(FILE).decode()] * (9 if "batch" in route else 1)
    before = count_inferences(fault_directory)
    aborted_metric = f'peakbox_requests_total{{route="/v1/{route}",status="499"}}'
    aborted_count = server.get_metric(aborted_metric)
    with block_slow_model(server, fault_directory):
        with server.open_request(
            f"/v1/{route}?model=slow", json.dumps({"images": images}).encode()
        ):
            wait_for_queue_depth(server, 2)
        wait_until(lambda: server.get_metric(aborted_metric) == aborted_count + 1)
    assert count_inferences(fault_directory) == before + 1


def test_client_disconnect_cancels_queued_tiles(server, fault_directory):
    (fault_directory / "hold").touch()
    before = count_inferences(fault_directory)
    with server.open_request(
        f"{SLOW_MODEL_PATH}&tile=64", encode_image(Image.new("RGB", (640, 480), "yellow"))
    ):
        wait_until(lambda: count_inferences(fault_directory) > before)
    wait_for_queue_depth(server, 0)
    (fault_directory / "hold").unlink()
    wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)
    assert count_inferences(fault_directory) == before + 1


@pytest.mark.parametrize("trickling", [False, True])
def test_stalled_upload_times_out(server, trickling):
    with server.open_request(SLOW_MODEL_PATH, b"", length=10_000) as connection:
        wait_for_queue_depth(server, 1)
        for _ in range(200 * trickling):
            if server.get_metric("peakbox_queue_depth") == 0:
                break
            connection.sendall(b"x")
            time.sleep(0.4)
        else:
            assert not trickling
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_client_retries_until_queue_has_capacity(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")  # not for a server on this machine
    rejected_metric = 'peakbox_requests_total{route="/v1/detect",status="429"}'
    before = server.get_metric(rejected_metric)
    with ExitStack() as stalled, Client(server.url, model="slow") as client:
        for _ in range(4):
            stalled.enter_context(server.open_request(SLOW_MODEL_PATH, b"", length=9))
        wait_for_queue_depth(server, 4)
        assert_detections(client.detect(FILE), red=BOX)
    assert server.get_metric(rejected_metric) > before


@pytest.mark.slow
def test_tiled_images_filling_memory_do_not_starve_other_models(blobs_model, tmp_path):
    for name in ("slow", "other"):
        shutil.copy(blobs_model, tmp_path / f"{name}.onnx")
    # PNG preserves the exact color
    image = encode_image(Image.new("RGB", (4000, 3000), "yellow"))
    # There are 300 MB for decoding, and each image needs most of them.
    options = ("--threads", 2, "--max-memory-mb", 400, "--deadline", 5)
    (tmp_path / "hold").touch()
    with (
        run_server_with_faults(tmp_path, tmp_path, *options) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        first = pool.submit(server.detect, image, model="slow", tile=2000)
        wait_until(lambda: count_inferences(tmp_path) > 0)
        second = pool.submit(server.detect, image, model="slow", tile=2000)
        wait_for_queue_depth(server, 2)
        while not second.done():
            assert_detections(parse_result(server.detect(FILE, model="other")), red=BOX)
            time.sleep(0.2)
        assert_problem(second.result(), 504, "queued for 5 s")  # it had a thread, but no memory
        assert not first.done()
        (tmp_path / "hold").unlink()
        assert first.result().status_code == 200
        wait_until(lambda: server.get_metric("peakbox_reserved_bytes") == 0)


@pytest.mark.slow
def test_concurrent_decodes_stay_within_memory_limit(blobs_model):
    box = (0, 0, 2000, 1500)
    file = encode_image(draw_scene((4000, 3000), red=box).convert("RGBA"), compress_level=1)
    options = ("--threads", 8, "--max-memory-mb", 360, "--no-rewrite")
    with run_server(blobs_model, *options) as server, ThreadPoolExecutor(8) as pool:
        before = server.get_peak_memory_mb()
        for response in pool.map(server.detect, [file] * 8):
            assert_detections(parse_result(response), red=box)
        assert server.get_peak_memory_mb() - before < 360  # all eight at once would take 700


@pytest.mark.parametrize("route", ["detect", "detect/batch"])
def test_cancelling_an_async_client_call_aborts_its_request(server, fault_directory, route):
    aborted = f'peakbox_requests_total{{route="/v1/{route}",status="499"}}'
    run_count, aborted_count = count_inferences(fault_directory), server.get_metric(aborted)

    async def cancel_queued_request():
        async with AsyncClient(server.url, model="slow") as client:
            call = anext(client.detect_many([FILE])) if "batch" in route else client.detect(FILE)
            task = asyncio.ensure_future(call)
            await asyncio.to_thread(wait_for_queue_depth, server, 2)
            task.cancel()
            # The client is still open, so only the cancellation can have closed the connection.
            await asyncio.to_thread(
                wait_until, lambda: server.get_metric(aborted) == aborted_count + 1
            )
            assert task.cancelled()
            assert len(await client.models()) == 2

    with block_slow_model(server, fault_directory):
        asyncio.run(cancel_queued_request())
    assert count_inferences(fault_directory) == run_count + 1
