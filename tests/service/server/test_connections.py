"""Connection limits and timeouts, which apply before authentication, over raw sockets."""

import json
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from peakbox.server.connections import MAX_HEADER_BYTES, MAX_HEADER_LINES, MAX_PIPELINED_REQUESTS
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import PEAKBOX, build_request_header, parse_result, run_server, wait_until

FILE, BOX = build_indexed_scene(7)
GET_HEADER = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED_HEADER = (
    b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
)
TWENTY_MB = 20_000_000


@pytest.fixture(scope="module")
def server(blobs_model):
    with run_server(blobs_model, "--no-rewrite", "--upload-timeout", 3) as server:
        yield server
        assert "traceback" not in server.log_path.read_text().lower()


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def count_closed_connections(server, cause):
    return sum(
        event["causes"].get(cause, 0) for event in server.get_log_events("connections closed")
    )


OVERSIZED_HEADERS = {
    "short header lines": (GET_HEADER, b"a:b\r\n"),
    "one endless header": (GET_HEADER + b"a:", b"b"),
    "an endless address": (b"GET /", b"a"),
    "blank lines": (b"", b"\r\n"),
    "trailers": (CHUNKED_HEADER + b"1\r\na\r\n0\r\n", b"a:b\r\n"),
    "a chunk's extension": (CHUNKED_HEADER + b"1;a=", b"b"),
}


@pytest.mark.parametrize("case", OVERSIZED_HEADERS)
def test_oversized_headers_get_431_with_bounded_memory(server, case):
    start, repeated = OVERSIZED_HEADERS[case]
    before = server.get_peak_memory_mb()
    with server.connect() as connection:
        with suppress(ConnectionError):  # on a slow machine, the server stops listening first
            connection.sendall(start + repeated * (TWENTY_MB // len(repeated)))
        status, problem = read_response(connection)
    assert (status, problem["status"]) == (431, 431)
    assert "64 KiB or 200 lines" in problem["detail"]
    assert server.get_peak_memory_mb() - before < 10
    wait_until(lambda: server.get_metric("peakbox_queue_depth") == 0)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (b"Cookie: " + b"a" * (MAX_HEADER_BYTES - 100) + b"\r\n", 200),
        (b"Cookie: " + b"a" * MAX_HEADER_BYTES + b"\r\n", 431),
        (b"a: b\r\n" * (MAX_HEADER_LINES - 1), 200),
        (b"a: b\r\n" * MAX_HEADER_LINES, 431),
    ],
    ids=["max bytes", "too many bytes", "max lines", "too many lines"],
)
def test_header_limits_are_exact_and_apply_per_request(server, headers, status):
    with server.connect() as connection:
        for _ in range(3 if status == 200 else 1):
            connection.sendall(GET_HEADER + headers + b"\r\n")
            assert read_response(connection)[0] == status


def test_idle_partial_and_slow_connections_are_closed_and_logged(server):
    cause = "request read timeout"
    before = count_closed_connections(server, cause)
    with ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(5)]
        _, half_sent, reused, trickling, rejected = connections
        half_sent.sendall(GET_HEADER)
        reused.sendall(GET_HEADER + b"\r\n")
        assert read_response(reused)[0] == 200
        reused.sendall(b"G")
        trickling.sendall(GET_HEADER + b"a:")
        rejected.sendall(build_request_header("/absent", 10**8))
        assert read_response(rejected)[0] == 404

        def are_all_closed():
            for connection in (trickling, rejected):
                with suppress(ConnectionError):
                    connection.sendall(b"a")
            return count_closed_connections(server, cause) >= before + len(connections)

        wait_until(are_all_closed)
        assert [read_until_closed(connection) for connection in connections] == [b""] * 5


def test_pipelined_responses_are_in_order(server):
    files, boxes = zip(*map(build_indexed_scene, range(MAX_PIPELINED_REQUESTS)), strict=True)
    requests = [build_request_header("/v1/detect", len(file)) + file for file in files]
    with server.connect() as connection:
        connection.sendall(b"".join(requests) + GET_HEADER + b"Connection: close\r\n\r\n")
        responses = read_until_closed(connection).split(b"HTTP/1.1 200")[1:-1]
    results = [json.loads(response.partition(b"\r\n\r\n")[2]) for response in responses]
    assert [tuple(result["detections"][0]["box"]) for result in results] == list(boxes)


def test_too_many_pipelined_requests_close_the_connection(server):
    before = server.get_peak_memory_mb()
    with server.connect() as connection, suppress(ConnectionError):
        connection.sendall((GET_HEADER + b"\r\n") * (TWENTY_MB // len(GET_HEADER)))
    wait_until(lambda: count_closed_connections(server, "too many pipelined requests") == 1)
    assert server.get_peak_memory_mb() - before < 10


def test_connection_eviction_preserves_probes_and_admitted_requests(blobs_model):
    # Of 128 descriptors, half are for connections, and three quarters of those for the queues.
    limited = ("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *PEAKBOX)
    options = ("--no-rewrite", "--upload-timeout", 600)
    with run_server(blobs_model, *options, command=limited) as server, ExitStack() as stack:
        unfinished = [
            stack.enter_context(server.open_request("/v1/detect", FILE[:9], len(FILE)))
            for _ in range(48)
        ]
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 48)
        assert server.detect(FILE).status_code == 429
        for _ in range(30):
            for _ in range(10):
                stack.enter_context(server.connect()).sendall(GET_HEADER)
            with server.connect() as probe:
                probe.sendall(GET_HEADER + b"\r\n")
                assert read_response(probe)[0] == 200

        for connection in unfinished:
            connection.sendall(FILE[9:])
            assert read_response(connection)[0] == 200
        assert_detections(parse_result(server.detect(FILE)), red=BOX)
        wait_until(lambda: count_closed_connections(server, "over --max-connections") >= 300 - 16)


def test_half_closed_connection_releases_queue_slot(server):
    with server.open_request("/v1/detect", b"", length=9) as connection:
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 1)
        connection.shutdown(socket.SHUT_WR)
        wait_until(lambda: server.get_metric("peakbox_queue_depth") == 0)
