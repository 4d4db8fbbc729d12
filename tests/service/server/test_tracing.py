"""OpenTelemetry spans, as an OTLP/HTTP collector on loopback receives them."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from peakbox.server.logs import log
from peakbox.server.tracing import open_tracer
from tests.support.blobs import build_indexed_scene
from tests.support.server import run_server

FILE, _ = build_indexed_scene(7)
PARENT_ID = "b7ad6b7169203331"


@pytest.fixture
def collector():
    """Yield the collector's URL, and the list to which it appends each `ResourceSpans`."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def get_attributes(message):
    return {
        item.key: getattr(item.value, item.value.WhichOneof("value")) for item in message.attributes
    }


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_stage_spans_join_callers_trace_and_are_flushed_at_exit(blobs_model, collector, workers):
    url, received = collector
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_SERVICE_NAME": "boxes", "no_proxy": "*"}
    with run_server(blobs_model, "--no-rewrite", "--workers", workers, env=env) as server:

        def post(trace_number, path, flags="01", **arguments):
            headers = {"traceparent": f"00-{trace_number:032x}-{PARENT_ID}-{flags}"}
            return server.http.post(path, headers=headers, **arguments)

        response = post(1, "/v1/detect", content=FILE)
        post(2, "/v1/detect", content=b"text")
        post(3, "/v1/detect", flags="00", content=FILE)  # not sampled
        post(4, "/v1/detect/batch", files=[("images", FILE)] * 40)
        server.http.get("/healthz")

    assert {get_attributes(item.resource)["service.name"] for item in received} == {"boxes"}
    traces = {}
    for span in (span for item in received for scope in item.scope_spans for span in scope.spans):
        traces.setdefault(int.from_bytes(span.trace_id), []).append(span)
    assert {number: len(spans) for number, spans in traces.items()} == {1: 5, 2: 1, 4: 1 + 4 * 32}
    assert get_attributes(traces[2][0])["http.response.status_code"] == 400

    *stages, request = traces[1]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/detect", PARENT_ID)
    assert get_attributes(request) == {
        "http.request.method": "POST",
        "http.route": "/v1/detect",
        "http.response.status_code": 200,
        "peakbox.request_id": response.headers["x-request-id"],
        "peakbox.model": "blobs",
        "peakbox.image_count": 1,
    }
    timings = dict(item.split(";dur=") for item in response.headers["server-timing"].split(", "))
    assert [span.name for span in stages] == ["queue", "decode", "infer", "nms"]
    for span in stages:
        assert span.parent_span_id == request.span_id
        assert request.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= request.end_time_unix_nano
        duration_ms = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6
        assert duration_ms == pytest.approx(float(timings[span.name]), abs=0.01)


@pytest.mark.parametrize(
    ("name", "value", "is_error"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", False),
        ("OTEL_SDK_DISABLED", "TRUE", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_TRACES_EXPORTER", "zipkin", True),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", True),
    ],
)
def test_tracing_is_off_unless_configured(monkeypatch, collector, name, value, is_error):
    for variable in [variable for variable in os.environ if variable.startswith("OTEL_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(log, "error", log_error := Mock())
    with open_tracer() as tracer:
        assert tracer is None
    assert (name in str(log_error.call_args)) == is_error
