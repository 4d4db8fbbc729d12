import re
import subprocess
from datetime import UTC, datetime

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from peakbox.cli.serve import print_network_exposure
from tests.support.blobs import build_indexed_scene, draw_scene, encode_image
from tests.support.server import PEAKBOX, run_server
from tests.support.shared import REPOSITORY

FILE, _ = build_indexed_scene(7)
STAGES = ["queue", "decode", "infer", "nms", "total"]


@pytest.fixture(scope="module")
def server(blobs_model, tmp_path_factory):
    unusual_path = tmp_path_factory.mktemp("odd") / 'a "b"\n{"level": 1}.onnx'
    unusual_path.write_bytes(blobs_model.read_bytes())
    with run_server(
        blobs_model, unusual_path, "--default-model", "blobs", "--no-rewrite"
    ) as server:
        yield server


def test_request_is_logged_with_its_id_and_timings(server):
    response = server.http.post("/v1/detect/batch", files=[("a", FILE), ("b", FILE)])
    timings = {
        n: float(ms)
        for n, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"])
    }
    event = server.wait_for_log_event(response)

    assert list(timings) == STAGES
    assert abs(datetime.fromisoformat(event.pop("time")) - datetime.now(UTC)).seconds < 60
    assert event == {
        "level": "info",
        "message": "request",
        "request_id": response.headers["x-request-id"],
        "method": "POST",
        "route": "/v1/detect/batch",
        "status": 200,
        "model": "blobs",
        "images": 2,
        "ms": timings,
    }


@pytest.mark.parametrize(
    ("request_id", "is_preserved"), [("job-7.a", True), ('a"b c', False), ("x" * 129, False)]
)
def test_client_request_id_is_preserved_if_valid(server, request_id, is_preserved):
    response = server.http.post("/v1/detect", headers={"X-Request-Id": request_id})
    assert (response.headers["x-request-id"] == request_id) is is_preserved
    assert server.wait_for_log_event(response)["status"] == 400


def test_model_name_is_escaped_and_every_metric_is_documented(server):
    name = 'a "b"\n{"level": 1}'
    assert server.wait_for_log_event(server.detect(FILE, model=name))["model"] == name

    families = {
        family.name: family
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
    }
    stages = families["peakbox_stage_seconds"].samples
    counts = [
        sample
        for sample in stages
        if sample.name.endswith("_count") and sample.labels["model"] == name
    ]
    assert {sample.labels["stage"]: sample.value for sample in counts} == dict.fromkeys(
        STAGES[:-1], 1
    )
    page = (REPOSITORY / "docs/operations.md").read_text()
    peakbox_metrics = [
        n for n in families if n.startswith("peakbox_") and not n.endswith("_created")
    ]
    assert [metric for metric in peakbox_metrics if f"`{metric}" not in page] == []


@pytest.mark.slow
def test_log_requests_off_logs_only_failures(blobs_model):
    with run_server(blobs_model, "--no-rewrite", env={"PEAKBOX_LOG_REQUESTS": "0"}) as server:
        server.detect(FILE)
        server.wait_for_log_event(server.detect(b""))
        assert [event["status"] for event in server.get_log_events("request")] == [400]


@pytest.mark.slow
def test_blocked_stdout_does_not_block_the_server(blobs_model):
    command = [*PEAKBOX, "serve", blobs_model, "--port", "0", "--device", "cpu", "--no-rewrite"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith(b"Ready at"))
            with httpx.Client(base_url=ready.split()[2].decode()[:-1], trust_env=False) as http:
                for _ in range(600):  # a pipe holds 64 kB
                    assert http.get("/absent").status_code == 404
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_requests_are_counted_by_model_and_detections_by_class(server):
    series = [
        'peakbox_detections_total{model="blobs",label="red"}',
        'peakbox_detections_total{model="blobs",label="green"}',
        'peakbox_requests_total{model="blobs",route="/v1/detect",status="200"}',
        'peakbox_requests_total{model="",route="/v1/detect",status="404"}',
    ]
    before = list(map(server.get_metric, series))
    scene = encode_image(draw_scene(red=(0, 0, 50, 50), green=(90, 90, 150, 150)))
    for query in ({}, {"classes": "red"}, {"model": "absent"}):
        server.detect(scene, **query)
    after = list(map(server.get_metric, series))
    assert [new - old for new, old in zip(after, before, strict=True)] == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("address", "has_key", "expected_url", "has_warning"),
    [
        ("127.0.0.1", False, None, False),
        ("0.0.0.0", False, "http://0.0.0.0:80", True),
        ("::", True, "http://[::]:80", False),
        ("192.0.2.1", False, "http://192.0.2.1:80", True),
    ],
)
def test_network_address_and_missing_key_are_printed(
    capsys, address, has_key, expected_url, has_warning
):
    """Call the function directly, since tests listen on loopback only."""
    print_network_exposure(address, 80, has_key)
    output = capsys.readouterr().err
    assert f"Listening on {expected_url}" in output if expected_url else not output
    assert ("no API key" in output) == has_warning
