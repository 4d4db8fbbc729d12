"""Jobs against multiple, overloaded, restarted or updated servers."""

import asyncio
import socket
from contextlib import ExitStack

import onnx
import pytest

from peakbox import AsyncClient, Client
from peakbox.errors import Unauthorized
from tests.support.jobs import (
    assert_one_record_per_image,
    make_image_names,
    read_records,
    run_detect,
    save_images,
    start_blocked_job,
    start_job,
)
from tests.support.server import run_server, wait_until

pytestmark = pytest.mark.slow

IMAGE_COUNT_METRIC = "peakbox_batch_size_count"


@pytest.fixture(scope="module")
def retrained_model(blobs_model, tmp_path_factory):
    model, path = onnx.load(blobs_model), tmp_path_factory.mktemp("retrained") / "blobs.onnx"
    model.doc_string = "another revision"
    onnx.save(model, path)
    return path


@pytest.fixture
def boxes(tmp_path):
    return save_images(tmp_path, make_image_names(120))


@pytest.fixture
def start_job_and_kill_server(blobs_model, boxes, tmp_path):
    """Yield a function that starts a job, kills its server, and returns the process and port."""

    def start(*options):
        with run_server(blobs_model) as first_server:
            job = (*boxes, "-o", "out.jsonl", "--url", first_server.url, *options)
            process, unblock = stack.enter_context(
                start_blocked_job(tmp_path, "photos/020.png", "out.jsonl", *job)
            )
            first_server.process.kill()
        unblock()
        return process, first_server.http.base_url.port

    with ExitStack() as stack:
        yield start


def test_job_survives_server_restart(start_job_and_kill_server, blobs_model, boxes, tmp_path):
    process, port = start_job_and_kill_server()
    with run_server(blobs_model, "--port", port):
        assert process.wait(120) == 0, process.stderr.read()
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_job_exits_when_server_stays_down(start_job_and_kill_server, server, boxes, tmp_path):
    process, _ = start_job_and_kill_server("--wait", 1)
    assert process.wait(120) == 1
    assert "No response from" in process.stderr.read()
    assert not any("error" in record for record in read_records(tmp_path / "out.jsonl"))

    run_detect(server, tmp_path, "photos", "-o", "out.jsonl")
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_model_revisions_are_never_mixed(
    start_job_and_kill_server, retrained_model, server, tmp_path
):
    process, port = start_job_and_kill_server()
    with run_server(retrained_model, "--port", port) as changed:
        assert process.wait(120) == 1
        assert "revision changed" in process.stderr.read()
        assert "revision was" in run_detect(changed, tmp_path, "photos", "-o", "out.jsonl").stderr
        both = run_detect(changed, tmp_path, "photos", "--url", server.url)
    assert "different revisions" in both.stderr
    assert len({record["revision"] for record in read_records(tmp_path / "out.jsonl")}) == 1


def test_job_balances_across_servers_and_fails_over(server, blobs_model, tmp_path):
    boxes, before = (
        save_images(tmp_path, make_image_names(200)),
        server.get_metric(IMAGE_COUNT_METRIC),
    )
    with run_server(blobs_model) as second:
        job = (*boxes, "-o", "out.jsonl", "--url", second.url, "--url", server.url, "--wait", 0)
        with start_blocked_job(tmp_path, "photos/060.png", "out.jsonl", *job) as (process, unblock):
            wait_until(
                lambda: (
                    second.get_metric(IMAGE_COUNT_METRIC) > 0
                    and server.get_metric(IMAGE_COUNT_METRIC) > before
                )
            )
            second.process.kill()
            unblock()
            assert process.wait(120) == 0, process.stderr.read()
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


@pytest.fixture(scope="module")
def limited_server(blobs_model):
    with run_server(blobs_model, "--max-queue", 1, "--max-images", 2, "--max-body-mb", 1) as server:
        yield server


def test_job_backs_off_on_429(limited_server, tmp_path):
    boxes = save_images(tmp_path, make_image_names(2))
    rejection_metric = 'peakbox_requests_total{route="/v1/detect/batch",status="429"}'
    before = limited_server.get_metric(rejection_metric)
    with socket.create_connection(
        ("127.0.0.1", limited_server.http.base_url.port)
    ) as blocking_client:
        blocking_client.sendall(
            b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        wait_until(lambda: limited_server.get_metric("peakbox_queue_depth") == 1)
        with start_job(
            tmp_path, "photos", "-o", "out.jsonl", "--url", limited_server.url
        ) as process:
            wait_until(lambda: limited_server.get_metric(rejection_metric) > before)
            blocking_client.close()
            assert process.wait(120) == 0, process.stderr.read()
    assert_one_record_per_image(read_records(tmp_path / "out.jsonl"), boxes)


def test_oversized_batch_is_split_and_oversized_file_fails_alone(limited_server, tmp_path):
    boxes = save_images(tmp_path, make_image_names(7))
    (tmp_path / "photos/huge.png").write_bytes(bytes(30_000_000))
    run_detect(limited_server, tmp_path, "photos", "-o", "out.jsonl", "--wait", 0)
    *records, huge = read_records(tmp_path / "out.jsonl")
    assert_one_record_per_image(records, boxes)
    assert huge["error"]["status"] == 413


def test_api_key_is_read_from_option_or_environment(blobs_model, tmp_path, monkeypatch):
    key, (name,) = "a-long-enough-secret", save_images(tmp_path, ["a.png"])
    with run_server(blobs_model, "--api-key", key) as authenticated_server:
        with Client(authenticated_server.url) as client, pytest.raises(Unauthorized):
            client.detect(tmp_path / name)
        assert (
            run_detect(authenticated_server, tmp_path, name, "--api-key", "wrong").returncode == 1
        )
        assert (
            run_detect(
                authenticated_server, tmp_path, name, "--api-key", key, "-o", "out"
            ).returncode
            == 0
        )
        assert key not in (tmp_path / "out.peakbox/job.json").read_text()
        assert asyncio.run(
            AsyncClient(authenticated_server.url, api_key=key).detect(tmp_path / name)
        ).detections
        monkeypatch.setenv("PEAKBOX_API_KEY", key)
        with Client(authenticated_server.url) as client:
            assert client.detect(tmp_path / name).detections
