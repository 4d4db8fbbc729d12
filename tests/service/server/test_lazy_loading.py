"""`--max-loaded-models`, with one process and with workers."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from peakbox.errors import NotReady
from peakbox.results import ModelInfo
from peakbox.server.models.leases import LeaseTable
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.models.shared_state import StateStore
from tests.support.blobs import CARD, assert_detections, build_indexed_scene, replace_card_fields
from tests.support.server import (
    assert_problem,
    compute_revision,
    connect_to_worker,
    get_process,
    parse_result,
    run_server,
    wait_until,
)

FILE, BOX = build_indexed_scene(7)


def write_models(blobs_model, directory, count):
    """Write distinct models, and return their revisions by name."""
    directory.mkdir(exist_ok=True)
    files = {f"m{i}": replace_card_fields(blobs_model, architecture=str(i)) for i in range(count)}
    for name, data in files.items():
        (directory / f"{name}.onnx").write_bytes(data)
    return {name: compute_revision(data) for name, data in files.items()}


def list_loaded_names(client):
    models = client.get("/v1/models").json()["models"]
    return {model["name"] for model in models if model["device"] != "none"}


def detect_with_model(client, name):
    result = parse_result(client.post("/v1/detect", content=FILE, params={"model": name}))
    assert_detections(result, red=BOX)
    return result.revision


@pytest.mark.slow
def test_models_load_once_on_demand_and_least_recently_used_is_unloaded(blobs_model, tmp_path):
    revisions = write_models(blobs_model, tmp_path, 200)
    (tmp_path / "broken.onnx").write_bytes(b"half")
    options = ("--no-rewrite", "--max-loaded-models", 2)
    with run_server(tmp_path, *options) as server, ThreadPoolExecutor(8) as pool:
        listing = server.http.get("/v1/models").json()["models"]
        assert {model["name"]: model["revision"] for model in listing} == revisions
        assert_problem(server.detect(FILE, model="m9", revision=revisions["m0"]), 409, "revision")
        assert list_loaded_names(server.http) == set()

        results = pool.map(lambda _: detect_with_model(server.http, "m0"), range(8))
        assert set(results) == {revisions["m0"]}
        for name in ("m1", "m0", "m2"):
            assert detect_with_model(server.http, name) == revisions[name]
        assert list_loaded_names(server.http) == {"m0", "m2"}
        wait_until(lambda: len(server.get_log_events("model loaded")) == 3)
        assert [event["model"] for event in server.get_log_events("model loaded")] == [
            "m0",
            "m1",
            "m2",
        ]

        # An idle model is evicted before one with a request. With none idle, a new model waits.
        with server.open_request("/v1/detect?model=m0", FILE[:9], len(FILE)) as first:
            wait_until(lambda: server.get_metric("peakbox_queue_depth") == 1)
            for name in ("m2", "m3"):
                detect_with_model(server.http, name)
            assert list_loaded_names(server.http) == {"m0", "m3"}
            with server.open_request("/v1/detect?model=m3", FILE[:9], len(FILE)) as second:
                wait_until(lambda: server.get_metric("peakbox_queue_depth") == 2)
                waiting = pool.submit(detect_with_model, server.http, "m4")
                wait_until(lambda: len(list_loaded_names(server.http)) == 1)
                with pytest.raises(TimeoutError):
                    waiting.result(0.5)
                for connection in (first, second):
                    connection.sendall(FILE[9:])
                    assert connection.recv(99).startswith(b"HTTP/1.1 200")
        assert waiting.result() == revisions["m4"]

        # Hot reload applies to loaded and unloaded models.
        new_file = replace_card_fields(blobs_model, architecture="new")
        for name in ("m4", "m5"):
            (tmp_path / f"{name}.onnx").write_bytes(new_file)
        (tmp_path / "m6.onnx").write_bytes(b"half")
        (tmp_path / "m7.onnx").unlink()
        wait_until(lambda: server.http.get("/v1/models/m7").status_code == 404)
        for name in ("m4", "m5"):
            assert detect_with_model(server.http, name) == compute_revision(new_file)
        assert_problem(server.detect(FILE, model="m6"), 500, "failed to load")
        assert_problem(server.detect(FILE, model="broken"), 404, "failed to load")
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 0)


@pytest.mark.slow
def test_limit_applies_to_all_workers_together(blobs_model, tmp_path):
    revisions = write_models(blobs_model, tmp_path / "models", 4)
    options = ("--workers", 2, "--threads", 2, "--max-loaded-models", 2)
    with run_server(
        tmp_path / "models", *options, "--no-rewrite", env={"TMPDIR": str(tmp_path)}
    ) as server:
        clients = [connect_to_worker(server, name) for name in ("worker 0", "worker 1") * 2]

        def send_requests(index):
            for name in random.Random(index).choices(list(revisions), k=6):
                assert detect_with_model(clients[index], name) == revisions[name]
                (state_directory,) = tmp_path.glob("peakbox-*")
                # A snapshot has a user for as long as that worker has its model open.
                snapshots = StateStore(state_directory).read().snapshots.values()
                assert sum(bool(snapshot.worker_indexes) for snapshot in snapshots) <= 2

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send_requests, range(4)))
        for client, name in zip(clients, revisions, strict=True):
            detect_with_model(client, name)
        wait_until(lambda: [list_loaded_names(c) for c in clients[:2]] == [{"m2"}, {"m3"}])
        wait_until(lambda: sorted(p.stem for p in tmp_path.glob("*/model-*/*")) == ["m2", "m3"])

        # A dead worker's lease is released, so that its model need not be evicted.
        get_process(server, "worker 1").kill()
        wait_until(lambda: server.get_log_events("process exited, restarting"))
        detect_with_model(clients[0], "m0")
        assert list_loaded_names(clients[0]) == {"m0", "m2"}


def test_evicted_leases_become_active_in_order():
    table = LeaseTable()
    first, second, third = (
        table.acquire(name, index, 1, index) for index, name in enumerate("aba")
    )
    assert table.acquire("a", 3, 1, 3) == third
    assert [lease.is_evicted for lease in table.leases.values()] == [True, True, False]
    for worker_index, expected_id in enumerate([first, second, third, third]):
        assert table.list_active_ids(1) == [expected_id]
        table.release_except(worker_index, set())
    assert table.leases == {}


def test_request_times_out_with_503_while_its_model_stays_requested():
    models = ModelRegistry(max_loaded_models=1)
    models.replace({}, {"a": ModelInfo(name="a", revision="0", device="none", graph="", card=CARD)})
    with pytest.raises(NotReady, match="--max-loaded-models"):
        asyncio.run(models.acquire("a", None, timeout=0.01))
    assert models.list_requested_names() == ["a"]
