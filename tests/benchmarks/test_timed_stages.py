"""What the timed stages of the GPU check count, accept and report. No test asserts on a time."""

import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.graph import format_kernels
from benchmarks.gpu_check.options import parse_options, select_jobs
from benchmarks.gpu_check.throughput import Measurement, compare_servers
from benchmarks.gpu_check.workload import Workload
from benchmarks.load import Endpoint
from benchmarks.wrk import WrkResult, run_wrk
from peakbox.results import Detection


def create_measurement(valid_count=1000, error_count=0, p50_ms=1, agreement=1):
    result = WrkResult(valid_count, error_count, 1, p50_ms, 10)
    return Measurement(result, result, agreement, "")


def create_detection(x, score):
    return Detection(label="cat", class_id=0, score=score, box=(x, 0, x + 10, 10))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_wrk_counts_only_responses_with_status_200_and_detections(tmp_path):
    responses = {
        b"valid": (200, b'{"detections": []}'),
        b"overloaded": (429, b'{"detections": []}'),
        b"empty": (200, b"{}"),
    }

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = responses[self.rfile.read(int(self.headers["Content-Length"]))]
            head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n"
            self.wfile.write(head.encode() + body)
            self.close_connection = False

    paths = [tmp_path / name.decode() for name in responses]
    for path in paths:
        path.write_text(path.name)
    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = run_wrk(Endpoint(server.server_port, "/", {}), paths, 1, 1)
        server.shutdown()

    assert result.valid_count > 0
    assert result.error_count == pytest.approx(2 * result.valid_count, abs=2)


@pytest.mark.parametrize(
    ("positions", "expected"), [((0, 20), 1), ((0,), 0.5), ((), 0), ((0, 20, 60, 80), 0.5)]
)
def test_missing_and_wrong_boxes_lower_the_agreement(positions, expected):
    reference = [create_detection(0, 0.9), create_detection(20, 0.9), create_detection(40, 0.1)]
    workload = Workload([Path("a.jpg")], 0.5, [reference])
    assert workload.compute_agreement([[create_detection(x, 0.9) for x in positions]]) == expected


@pytest.mark.parametrize("overrides", [{"valid_count": 0}, {"error_count": 10}, {"agreement": 0.4}])
def test_measurement_with_errors_or_wrong_boxes_is_rejected(overrides):
    create_measurement(error_count=9).validate()
    with pytest.raises(MismatchError):
        create_measurement(**overrides).validate()


def test_default_peakbox_is_compared_with_best_peer_per_metric():
    measurements = {
        "peakbox": create_measurement(4000, p50_ms=3),
        "peakbox --workers 12": create_measurement(9000, p50_ms=1),
        "fastapi": create_measurement(1000, p50_ms=4),
        "mosec": create_measurement(2000, p50_ms=8),
    }
    assert compare_servers(measurements) == (
        "throughput 2.00 times that of mosec; 1 client p50 0.75 times that of fastapi"
    )


def test_kernels_are_sorted_by_fraction_of_batch_time():
    lines = format_kernels([(2.0, 10, "void add"), (6.0, 4, "conv")], run_count=2)
    assert lines == ["4.00 ms a batch", "75.0% x2 conv", "25.0% x5 add"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--stage prepare detr", ["detr"]),
        ("--stage prepare --stage throughput", ["centernet_res_18"]),
        ("--stage prepare --stage reload", ["cells-centernet", "cells-cornernet"]),
        ("--stage engine", []),
    ],
)
def test_only_models_of_selected_stages_are_prepared(monkeypatch, arguments, expected):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments.split()])
    preparing, _, _ = select_jobs(parse_options())
    assert [model for _, model in preparing] == expected
