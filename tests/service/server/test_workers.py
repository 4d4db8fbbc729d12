"""`peakbox serve --workers`: real processes over the CPU engine, under load and with kills."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from PIL import Image

from peakbox.server.workers import count
from tests.support.blobs import (
    assert_detections,
    build_indexed_scene,
    encode_image,
    replace_card_fields,
)
from tests.support.server import (
    compute_revision,
    connect_to_worker,
    get_process,
    have_exited,
    parse_result,
    run_peakbox,
    run_server,
    run_server_with_faults,
    wait_until,
)

SCENES = [build_indexed_scene(number) for number in range(40)]
BLOCKING_IMAGE = encode_image(Image.new("RGB", (64, 48), "yellow"))  # see fault_injection.py
TWO_WORKERS = ("--workers", 2, "--threads", 2)


def list_children(server):
    return psutil.Process(server.process.pid).children()


def assert_detects(client, number):
    file, box = SCENES[number % len(SCENES)]
    assert_detections(parse_result(client.post("/v1/detect", content=file)), red=box)


@contextmanager
def generate_load(clients):
    """Verify responses in the background. Yield a function that waits for more of them."""
    done, counts = threading.Event(), [0] * len(clients)

    def send_requests(index):
        for number in itertools.takewhile(lambda _: not done.is_set(), range(20_000)):
            assert_detects(clients[index], 7 * index + number)
            counts[index] += 1

    def wait_for_responses():
        before = list(counts)
        wait_until(
            lambda: (
                any(sender.done() for sender in senders)
                or all(now >= then + 5 for now, then in zip(counts, before, strict=True))
            ),
            120,
        )

    with ThreadPoolExecutor(len(clients)) as pool:
        senders = [pool.submit(send_requests, index) for index in range(len(clients))]
        try:
            wait_for_responses()
            yield wait_for_responses
            wait_for_responses()
        finally:
            done.set()
        for sender in senders:
            sender.result()


def list_shared_mappings(process):
    """Return the process's memory mappings of Peakbox's memfds and of /dev/shm."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return [line for line in lines if "memfd:peakbox" in line or "/dev/shm" in line]


def test_workers_aggregate_metrics_and_shut_down_together(blobs_model):
    with run_server(blobs_model, *TWO_WORKERS, "--no-rewrite") as server:
        children = list_children(server)
        clients = [connect_to_worker(server, name) for name in ("worker 0", "worker 1")]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda client: [assert_detects(client, n) for n in range(20)], clients))
        wait_until(lambda: server.get_metric('peakbox_requests_total{route="/v1/detect"') == 40)
        assert server.get_metric("peakbox_model_info") == 1
        assert server.log_path.read_text().count("Ready at") == 1

        # Docker's /dev/shm may be of any size, since nothing is kept there.
        assert len(list_shared_mappings(get_process(server, "engine 0"))) == 2
        assert not any(
            "/dev/shm" in line for child in children for line in list_shared_mappings(child)
        )
    assert server.process.returncode == 0
    wait_until(lambda: have_exited(children))


@pytest.mark.slow
def test_killed_worker_or_engine_is_restarted_without_failing_other_requests(blobs_model):
    with run_server(blobs_model, *TWO_WORKERS, "--max-batch", 4) as server:
        engine = get_process(server, "engine 0")
        survivors = [connect_to_worker(server, "worker 0") for _ in range(3)]
        killed_client = connect_to_worker(server, "worker 1")
        with generate_load(survivors) as wait_for_responses, ThreadPoolExecutor(1) as pool:
            form = [("images", file) for file, _ in SCENES * 20]
            lost = pool.submit(killed_client.post, "/v1/detect/batch", files=form)
            before = set(list_shared_mappings(engine))
            wait_for_responses()  # by when the other worker has images in the engine too
            get_process(server, "worker 1").kill()
            lost.exception()
            wait_until(lambda: len(before - set(list_shared_mappings(engine))) == 1)

        # The port stayed open, and the new worker accepts connections only when ready.
        wait_until(lambda: len(server.get_log_events("process started")) == 4)
        new_client = connect_to_worker(server, "worker 1")
        with generate_load([*survivors, new_client]):
            engine.kill()
            wait_until(lambda: len(server.get_log_events("process started")) == 5)

        exited = [event["process"] for event in server.get_log_events("process exited, restarting")]
        assert exited == ["worker 1", "engine 0"]
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 0)
        wait_until(lambda: len(list_shared_mappings(get_process(server, "worker 0"))) == 1)
    assert server.process.returncode == 0


@pytest.mark.slow
def test_killed_supervisor_leaves_no_processes_or_files(blobs_model, tmp_path):
    with run_server(
        blobs_model, *TWO_WORKERS, "--no-rewrite", env={"TMPDIR": str(tmp_path)}
    ) as server:
        children = list_children(server)
        assert list(tmp_path.glob("peakbox-*"))
        server.process.kill()
        wait_until(lambda: have_exited(children))
    assert not list(tmp_path.glob("peakbox-*"))


@pytest.mark.slow
def test_sigterm_to_all_processes_loses_no_response(blobs_model, tmp_path):
    (tmp_path / "hold").touch()
    with (
        run_server_with_faults(tmp_path, blobs_model, *TWO_WORKERS) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        accepted = [pool.submit(server.detect, BLOCKING_IMAGE) for _ in range(2)]
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 2)
        for name in ("engine 0", "worker 0", "worker 1"):  # as systemd does
            get_process(server, name).terminate()
        server.process.terminate()
        (tmp_path / "hold").unlink()
        assert [future.result().status_code for future in accepted] == [200, 200]
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_hung_worker_does_not_block_shutdown(blobs_model):
    with run_server(blobs_model, *TWO_WORKERS, "--no-rewrite", "--stop-timeout", 1) as server:
        children = list_children(server)
        get_process(server, "worker 1").suspend()
        server.process.terminate()
        assert server.process.wait(40) == 0
        wait_until(lambda: have_exited(children))


@pytest.mark.slow
def test_device_failure_exits_every_process(blobs_model, tmp_path):
    with run_server_with_faults(tmp_path, blobs_model, *TWO_WORKERS) as server:
        children = list_children(server)
        (tmp_path / "broken").touch()
        failed = server.detect(SCENES[0][0])
        assert failed.status_code == 500
        assert server.process.wait(60) == 1
        event = server.wait_for_log_event(failed, "request failed")
        assert "the device reports an error" in event["traceback"]
        wait_until(lambda: have_exited(children))


@pytest.mark.slow
def test_restarted_processes_serve_same_revisions_after_files_change(blobs_model, tmp_path):
    (directory := tmp_path / "models").mkdir()
    original, reloaded, changed = (
        replace_card_fields(blobs_model, architecture=name) for name in "abc"
    )
    (named_file := tmp_path / "named.onnx").write_bytes(original)
    options = (named_file, directory, *TWO_WORKERS, "--no-rewrite")

    def assert_revisions(client):
        for query, data in (({}, original), ({"model": "added"}, reloaded)):  # the default stays
            result = parse_result(client.post("/v1/detect", content=SCENES[0][0], params=query))
            assert result.revision == compute_revision(data)

    with run_server(*options, env={"TMPDIR": str(tmp_path)}) as server:
        for index, data in enumerate((original, reloaded), 1):
            (directory / "added.onnx").write_bytes(data)
            wait_until(lambda n=index: len(server.get_log_events("model loaded")) == 2 * n)
        named_file.write_bytes(changed)
        (directory / "added.onnx").write_bytes(b"half")
        wait_until(lambda: len(server.get_log_events("model not loaded")) == 2)
        assert str(directory) in server.get_log_events("model not loaded")[0]["cause"]
        wait_until(lambda: len(list(tmp_path.glob("peakbox-*/model-*"))) == 2)
        survivor = connect_to_worker(server, "worker 0")

        for name in ("engine 0", "worker 1"):
            get_process(server, name).kill()
        wait_until(lambda: len(server.get_log_events("process started")) == 5)
        assert_revisions(survivor)
        assert_revisions(connect_to_worker(server, "worker 1"))
        for process in ("engine", "worker"):
            assert f'restarts_total{{process="{process}"}} 1.0' in survivor.get("/metrics").text
    assert server.process.returncode == 0


@pytest.mark.slow
def test_model_load_failure_stops_all_workers_with_one_message(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"a checkpoint, really")
    finished = run_peakbox("serve", tmp_path, "--port", 0, "--device", "cpu", *TWO_WORKERS)
    assert finished.returncode == 1
    assert finished.stderr.count("is not an ONNX file") == 1


@pytest.mark.parametrize(
    ("gpus", "cores", "memory_gb", "workers"),
    [(0, 2, 8, 1), (0, 15, 64, 1), (0, 64, 256, 8), (1, 2, 8, 1), (1, 16, 128, 8), (1, 64, 4, 2)],
)
def test_default_worker_count_depends_on_cores_and_memory(
    monkeypatch, gpus, cores, memory_gb, workers
):
    monkeypatch.setattr(count.sys, "platform", "linux")
    monkeypatch.setattr(count, "count_usable_cores", lambda: cores)
    monkeypatch.setattr(count, "get_usable_memory", lambda: memory_gb * 1e9)
    assert count.compute_default_worker_count(gpus, None, None) == workers
    assert count.compute_default_worker_count(gpus, 1, None) == 1
    assert count.compute_default_worker_count(gpus, None, 500) == 1
