"""Hot reload of the files in a served directory, under load."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

from tests.support.blobs import assert_detections, build_indexed_scene, replace_card_fields
from tests.support.server import (
    assert_problem,
    compute_revision,
    parse_result,
    run_server,
    wait_until,
)

pytestmark = pytest.mark.slow

FILE, BOX = build_indexed_scene(7)


def get_served_revisions(server):
    models = server.http.get("/v1/models").json().get("models", [])
    return {model["name"]: model["revision"] for model in models}


@contextmanager
def generate_load(server):
    """Send requests in the background, and assert that each returns its own image's box."""
    stop = threading.Event()

    def send_requests(first):
        for index in count(first):
            file, box = build_indexed_scene(index % 1000)
            assert_detections(parse_result(server.detect(file)), red=box)
            if stop.wait(0.01):
                return

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(send_requests, first) for first in (0, 300, 600)]
        try:
            yield
        finally:
            stop.set()
        for future in clients:
            future.result()


@pytest.mark.parametrize("workers", [1, 2])
def test_models_are_added_replaced_and_removed_with_no_failed_request(
    blobs_model, tmp_path, workers
):
    first, second = (replace_card_fields(blobs_model, architecture=name) for name in "ab")
    (tmp_path / "main.onnx").write_bytes(first)
    with (
        run_server(tmp_path, "--no-rewrite", "--workers", workers) as server,
        generate_load(server),
    ):
        (tmp_path / "main.onnx").write_bytes(second)
        (tmp_path / "Added.ONNX").write_bytes(first)
        wait_until(lambda: len(server.get_log_events("model loaded")) == 2 * workers)
        wait_until(
            lambda: (
                get_served_revisions(server)
                == {"main": compute_revision(second), "Added": compute_revision(first)}
            )
        )
        wait_until(lambda: "only until a restart" in server.log_path.read_text())

        (tmp_path / "Added.ONNX").unlink()
        wait_until(lambda: len(server.get_log_events("model removed")) == workers)
        wait_until(lambda: server.detect(FILE, model="Added").status_code == 404)
        assert server.get_metric("peakbox_model_info") == 1


def test_invalid_file_is_reported_while_previous_revision_serves(blobs_model, tmp_path):
    old, new = blobs_model.read_bytes(), replace_card_fields(blobs_model, architecture="new")
    model = tmp_path / "main.onnx"
    model.write_bytes(old)
    with run_server(tmp_path, "--no-rewrite") as server, generate_load(server):
        bad_files = [new[: len(new) // 2], b"", replace_card_fields(blobs_model, format=99)]
        for index, bad in enumerate(bad_files, 1):
            model.write_bytes(bad)
            wait_until(lambda n=index: len(server.get_log_events("model not loaded")) == n)
            assert get_served_revisions(server) == {"main": compute_revision(old)}
            assert server.get_metric('peakbox_model_load_failed{model="main"}') == 1
        assert "is truncated" in server.get_log_events("model not loaded")[0]["cause"]

        model.write_bytes(new)
        wait_until(lambda: get_served_revisions(server) == {"main": compute_revision(new)})
        assert server.get_metric("peakbox_model_load_failed") == 0


def test_missing_directory_is_reported_and_its_models_stay_loaded(blobs_model, tmp_path):
    (directory := tmp_path / "models").mkdir()
    shutil.copy(blobs_model, directory)
    with run_server(directory, "--no-rewrite") as server, generate_load(server):
        directory.rename(tmp_path / "away")
        wait_until(lambda: server.get_metric("peakbox_model_load_failed") == 1)
        (tmp_path / "away").rename(directory)
        wait_until(lambda: server.get_metric("peakbox_model_load_failed") == 0)


def test_in_flight_request_survives_model_removal_and_readiness_fails(blobs_model, tmp_path):
    shutil.copy(blobs_model, tmp_path)
    with (
        run_server(tmp_path, "--no-rewrite") as server,
        server.open_request("/v1/detect", FILE[:9], len(FILE)) as slow,
    ):
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 1)
        (tmp_path / "blobs.onnx").unlink()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        assert_problem(server.detect(FILE), 503, "no model")
        shutil.copy(blobs_model, tmp_path / "next.onnx")
        wait_until(lambda: server.detect(FILE).status_code == 200)

        slow.sendall(FILE[9:])
        assert slow.recv(99).startswith(b"HTTP/1.1 200")


def test_fallback_model_serves_while_directory_has_no_valid_model(blobs_model, tmp_path):
    (tmp_path / "mine.onnx").write_bytes(b"half")
    with (
        run_server(tmp_path, "--no-rewrite", "--fallback-model", blobs_model) as server,
        generate_load(server),
    ):
        assert list(get_served_revisions(server)) == ["blobs"]
        wait_until(lambda: server.get_log_events("model not loaded"))
        shutil.copy(blobs_model, tmp_path / "mine.onnx")
        wait_until(lambda: list(get_served_revisions(server)) == ["mine"])
        (tmp_path / "mine.onnx").unlink()
        wait_until(lambda: list(get_served_revisions(server)) == ["blobs"])


def test_broken_file_at_startup_does_not_stop_other_models(blobs_model, tmp_path):
    shutil.copy(blobs_model, tmp_path)
    (tmp_path / "a.onnx").write_bytes(b"half")
    with run_server(tmp_path, "--no-rewrite") as server:
        assert_detections(parse_result(server.detect(FILE)), red=BOX)
        assert_problem(server.detect(FILE, model="a"), 404, "failed to load")
        assert server.get_metric('peakbox_model_load_failed{model="a"}') == 1
        assert "Not serving a: " in server.log_path.read_text()
        shutil.copy(blobs_model, tmp_path / "a.onnx")
        wait_until(lambda: server.detect(FILE, model="a").status_code == 200)
