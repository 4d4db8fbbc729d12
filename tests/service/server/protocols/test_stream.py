"""`/v1/stream`, with the `websockets` client."""

import base64
import json
import threading
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from peakbox import Result
from tests.support.blobs import (
    assert_detections,
    build_indexed_scene,
    draw_scene,
    encode_image,
    replace_card_fields,
)
from tests.support.server import assert_problem, run_server, wait_until

KEY = "s3cret/+ key"
SCENE, BOX = build_indexed_scene(0)


@pytest.fixture(scope="module")
def model_path(blobs_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "blobs.onnx"
    path.write_bytes(blobs_model.read_bytes())
    return path


@pytest.fixture(scope="module")
def limited_server(model_path):
    limits = ("--max-queue", 2, "--max-body-mb", 1, "--upload-timeout", 2)
    with run_server(model_path.parent, "--api-key", KEY, "--no-rewrite", *limits) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture
def open_limited(limited_server):
    wait_until(lambda: limited_server.get_metric("peakbox_queue_depth") == 0)
    return lambda **options: open_stream(
        limited_server, additional_headers={"X-API-Key": KEY}, **options
    )


def open_stream(server, query="", **options):
    return connect(f"{server.url.replace('http', 'ws')}/v1/stream?{query}", proxy=None, **options)


def receive_result(stream):
    return Result.model_validate_json(stream.recv(60))


def assert_rejected(open_connection, status, cause):
    with pytest.raises(InvalidStatus) as error:
        open_connection().close()
    assert error.value.response.status_code == status
    assert cause in json.loads(error.value.response.body)["detail"]


def assert_closed(stream, status, cause):
    assert cause in json.loads(stream.recv(60))["error"]["detail"]
    with pytest.raises(ConnectionClosed) as error:
        stream.recv(60)
    assert error.value.rcvd.code == 4000 + status


def test_results_are_in_order_and_equal_those_of_http(server):
    scenes = [build_indexed_scene(index) for index in range(40)]
    with open_stream(server, "min_score=0.5") as stream:
        for file, _ in scenes:
            stream.send(file)
        for _, box in scenes:
            assert_detections(receive_result(stream), red=box)
        stream.send([SCENE[:100], SCENE[100:]])  # fragmented
        assert stream.recv(60) == server.detect(SCENE, min_score=0.5).text


def test_bad_frame_gets_an_error_and_the_stream_continues(server):
    with open_stream(server) as stream:
        for message, cause in [(b"abc", "not an image"), (b"", "empty"), ("é", "binary message")]:
            stream.send(message)
            assert cause in json.loads(stream.recv(60))["error"]["detail"]
        stream.send(SCENE)
        assert_detections(receive_result(stream), red=BOX)


def test_tracks_keep_their_ids_and_thresholds(server):
    with open_stream(server, "track=true&fps=10&class_min_scores=blue:0.75") as stream:
        for x in range(0, 60, 6):
            boxes = {"red": (x, 10, x + 50, 60), "green": (200 - x, 70, 250 - x, 120)}
            stream.send(encode_image(draw_scene(**boxes, blue=(0, 150, 30, 180))))
            result = receive_result(stream)
            assert_detections(result, **boxes)
            assert [detection.track_id for detection in result.detections] == [1, 2]


def test_track_follows_the_pixels_further_than_its_box(server):
    with open_stream(server, "track=true&fps=25") as stream:
        for x in range(40, 160, 28):
            stream.send(encode_image(draw_scene(red=(x, 80, x + 24, 104))))
            assert [detection.track_id for detection in receive_result(stream).detections] == [1]


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("track=maybe", 422, "track"),
        ("fps=0", 422, "fps"),
        ("confidence=1", 422, "confidence"),
        ("classes=cat", 422, "classes"),
        ("model=other", 404, "other"),
        ("revision=0123456789ab", 409, "revision"),
    ],
)
def test_invalid_query_fails_the_handshake(server, query, status, cause):
    assert_rejected(lambda: open_stream(server, query), status, cause)
    assert_problem(server.http.get(f"/v1/stream?{query}"), status, cause)


def test_plain_request_is_told_to_upgrade(server):
    assert_problem(server.http.get("/v1/stream"), 426, "WebSocket")


def test_foreign_origin_is_rejected(server):
    assert_rejected(lambda: open_stream(server, origin="http://other.example"), 403, "Origin")
    with open_stream(server, origin=server.url) as stream:
        assert stream.response.headers["x-request-id"]


def test_key_is_required_and_may_be_a_subprotocol(limited_server):
    def open_with_key(key):
        encoded = base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
        return open_stream(limited_server, subprotocols=["peakbox", f"peakbox.key.{encoded}"])

    assert_rejected(lambda: open_stream(limited_server), 401, "missing")
    assert_rejected(lambda: open_with_key("other"), 401, "wrong")
    with open_with_key(KEY) as stream:
        assert stream.subprotocol == "peakbox"
        stream.send(SCENE)
        assert_detections(receive_result(stream), red=BOX)


def test_foreign_origin_is_rejected_with_a_key_too(open_limited):
    assert_rejected(lambda: open_limited(origin="http://other.example"), 403, "--cors-origins")


def test_stream_holds_a_queue_slot_until_its_idle_timeout(limited_server, open_limited):
    with open_limited() as first, open_limited() as second:
        assert_rejected(open_limited, 429, "--max-queue")
        assert_closed(first, 408, "--upload-timeout")
        assert_closed(second, 408, "--upload-timeout")
        assert limited_server.detect(SCENE).status_code == 200


def test_oversized_frame_closes_the_stream(open_limited):
    with open_limited() as stream:
        with suppress(ConnectionClosed):
            stream.send(bytes(1_100_000))
        assert_closed(stream, 413, "--max-body-mb")


def test_client_that_is_too_fast_cannot_grow_the_memory(limited_server, open_limited):
    frame, frame_count = SCENE + bytes(900_000), 150
    with open_limited(max_queue=None) as stream:
        stream.send(frame)
        receive_result(stream)
        peak_mb = limited_server.get_peak_memory_mb()
        for _ in range(frame_count):
            stream.send(frame)
        for _ in range(frame_count):
            assert_detections(receive_result(stream), red=BOX)
    assert limited_server.get_peak_memory_mb() < peak_mb + 20


@pytest.mark.slow
def test_client_that_does_not_read_is_disconnected(limited_server, open_limited):
    def send_frames():
        with suppress(ConnectionClosed):
            for _ in range(200_000):
                stream.send(bytes(200))  # each gets an error message

    with open_limited(max_queue=1, ping_interval=None, close_timeout=0) as stream:
        threading.Thread(target=send_frames, daemon=True).start()
        wait_until(lambda: "response write timeout" in limited_server.log_path.read_text(), 120)
    wait_until(lambda: limited_server.get_metric("peakbox_queue_depth") == 0)


@pytest.mark.slow
def test_reloaded_model_takes_over_an_open_stream(model_path, blobs_model, open_limited):
    def detect_label():
        stream.send(SCENE)
        return receive_result(stream).detections[0].label

    with open_limited() as stream:
        assert detect_label() == "red"
        model_path.write_bytes(replace_card_fields(blobs_model, labels=["r", "g", "b"]))
        wait_until(lambda: detect_label() == "r", 40)
