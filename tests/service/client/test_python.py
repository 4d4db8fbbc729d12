"""`Detector`, `Client` and `AsyncClient`, and the result that they share."""

import asyncio
import io
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import supervision
from PIL import Image, ImageSequence

from peakbox import AsyncClient, Client, Detector, Result
from peakbox.errors import BadImage, BadParameter, NotReady, Overloaded, UnknownModel
from tests.support.blobs import assert_detections, build_indexed_scene, draw_scene, encode_image

BOXES = {"red": (20, 30, 120, 90), "blue": (150, 100, 250, 180)}
IMAGE = draw_scene(**BOXES)


@pytest.fixture(scope="module")
def detector(blobs_model):
    with Detector(blobs_model, device="cpu") as detector:
        yield detector


class SyncAdapter:
    """A blocking adapter for `AsyncClient`, with `Client`'s methods."""

    def __init__(self, url):
        self._url = url

    def detect(self, image, **options):
        return self._run(lambda client: client.detect(image, **options))

    def detect_many(self, images):
        async def collect(client):
            return [outcome async for outcome in client.detect_many(images)]

        return self._run(collect)

    def _run(self, call):
        async def main():
            async with AsyncClient(self._url) as client:
                return await call(client)

        return asyncio.run(main())


@pytest.fixture(scope="module", params=["detector", "client", "async client"])
def any_detector(request, detector, server):
    with Client(server.url) as client:
        yield {"detector": detector, "client": client}.get(request.param, SyncAdapter(server.url))


def create_exif_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.open(
        io.BytesIO(encode_image(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif))
    )


def test_all_input_types_give_the_same_result(any_detector, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    bgr = np.asarray(IMAGE)[..., ::-1].copy()
    sources = [
        *(
            tmp_path / "a.png",
            str(tmp_path / "a.png"),
            encode_image(IMAGE),
            memoryview(encode_image(IMAGE)),
        ),
        *(IMAGE, IMAGE.convert("RGBA"), IMAGE.quantize(), create_exif_rotated_image()),
        *(np.asarray(IMAGE), bgr[..., ::-1], np.asarray(IMAGE.convert("RGBA"))),
    ]
    results = [*any_detector.detect_many(sources), *map(any_detector.detect, sources)]
    assert_detections(results[0], **BOXES)
    assert results == [results[0]] * 2 * len(sources)
    assert_detections(any_detector.detect(IMAGE, classes="blue"), blue=BOXES["blue"])


@pytest.mark.parametrize("shape", [(5, 9), (5, 9, 1)])
def test_grayscale_array_is_accepted(any_detector, shape):
    result = any_detector.detect(np.zeros(shape, np.uint8))
    assert (result.width, result.height, result.detections) == (9, 5, [])


def test_invalid_input_of_any_type_fails_only_its_own_result(any_detector, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)
    truncated = Image.open(io.BytesIO(encode_image(Image.fromarray(noise), "JPEG")[:2000]))
    IMAGE.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as closed:
        pillow = [truncated, closed, Image.new("RGB", (0, 0))]
    arrays = [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 9, 3), np.uint8)]
    bad = [b"", b"text", tmp_path / "absent.png", *pillow, *arrays]

    first, *errors, last = any_detector.detect_many([IMAGE, *bad, IMAGE])

    assert [isinstance(error, BadImage) for error in errors] == [True] * len(bad)
    assert_detections(first, **BOXES)
    assert last == first


@pytest.mark.parametrize("image", ["a.png", IMAGE, np.asarray(IMAGE)])
def test_detect_many_rejects_single_image(any_detector, image):
    with pytest.raises(BadParameter, match="list of images"):
        list(any_detector.detect_many(image))


def test_frames_from_reused_buffer_get_their_own_results(any_detector):
    files, boxes = zip(*map(build_indexed_scene, range(40)), strict=True)
    first, *rest = frames = [Image.open(io.BytesIO(file)) for file in files]
    animation = Image.open(
        io.BytesIO(encode_image(first, "TIFF", save_all=True, append_images=rest))
    )

    def generate_into_shared_buffer():
        buffer = np.empty((192, 256, 3), np.uint8)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for images in (ImageSequence.Iterator(animation), generate_into_shared_buffer()):
        actual_boxes = [result.detections[0].box for result in any_detector.detect_many(images)]
        assert actual_boxes == list(boxes)


def test_async_client_does_not_block_event_loop_or_mix_results(server):
    files, boxes = zip(*map(build_indexed_scene, range(50)), strict=True)
    released = threading.Event()

    def generate_after_release():
        assert released.wait(60)
        yield files[0]

    async def main():
        async with AsyncClient(server.url) as client:
            blocked_task = asyncio.ensure_future(
                anext(client.detect_many(generate_after_release()))
            )
            results = await asyncio.gather(*map(client.detect, files))
            released.set()
            return [await blocked_task, *results], await client.info(), await client.models()

    results, info, models = asyncio.run(main())
    assert [result.detections[0].box for result in results] == [boxes[0], *boxes]
    assert (info.card.labels, models) == (("red", "green", "blue"), [info])


def test_threads_share_a_client_and_reuse_its_connections(server, monkeypatch):
    files, boxes = zip(*map(build_indexed_scene, range(50)), strict=True)
    connect, addresses = socket.socket.connect, []

    def record_connect(connection, address):
        addresses.append(address)
        return connect(connection, address)

    monkeypatch.setattr(socket.socket, "connect", record_connect)
    with Client(server.url) as client, ThreadPoolExecutor(8) as threads:
        results = list(threads.map(client.detect, files))

    assert tuple(result.detections[0].box for result in results) == boxes
    assert 1 <= len(addresses) <= 16
    with pytest.raises(NotReady, match="closed"):
        client.detect(IMAGE)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_async_client_works_across_event_loops_until_closed(server):
    client = AsyncClient(server.url)
    for _ in range(2):
        assert_detections(asyncio.run(client.detect(IMAGE)), **BOXES)
    asyncio.run(client.aclose())
    with pytest.raises(NotReady, match="closed"):
        asyncio.run(client.detect(IMAGE))


def test_detect_many_raises_errors_unrelated_to_an_image(server):
    with Client(server.url, model="other") as client, pytest.raises(UnknownModel):
        list(client.detect_many([IMAGE]))


def test_result_converts_to_arrays_and_supervision(detector):
    result = detector.detect(IMAGE)
    converted = result.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, list(BOXES.values()))
    np.testing.assert_allclose(converted.confidence, [0.9, 0.7])
    assert (list(converted.class_id), list(converted["class_name"])) == ([0, 2], list(BOXES))
    assert list(result.labels[result.scores > 0.8]) == ["red"]
    annotated = supervision.BoxAnnotator().annotate(np.array(IMAGE), converted)
    assert (annotated[30, 70] != np.asarray(IMAGE)[30, 70]).any()
    assert set(json.loads(result.model_dump_json())) == set(Result.model_fields) - {
        "page",
        "page_count",
        "notes",
        "note_codes",
    }

    empty_result = detector.detect(draw_scene())
    assert (empty_result.boxes.shape, len(empty_result.to_supervision())) == ((0, 4), 0)


def test_draw_returns_oriented_copy_with_boxes(detector):
    result, pixels = detector.detect(IMAGE), np.array(IMAGE)

    annotated_pixels = np.asarray(result.draw(pixels))

    changed = (annotated_pixels != pixels).any(2)
    for x1, y1, x2, y2 in BOXES.values():
        assert changed[y1:y2, [x1, x2 - 1]].all()
        assert changed[[y1, y2 - 1], x1:x2].all()
        assert not changed[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].any()
        assert (
            annotated_pixels[y1 - 14 : y1, x1 : x1 + 40].max(2) < 100
        ).any()  # its label, in black
    np.testing.assert_array_equal(pixels, IMAGE)
    np.testing.assert_array_equal(result.draw(create_exif_rotated_image()), annotated_pixels)
    with pytest.raises(BadParameter, match="256x192"):
        result.draw(draw_scene((9, 9)))


@pytest.mark.parametrize("column", ["bytes", "rgb", "path"])
def test_detector_maps_columnar_batch(detector, column, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    images = {
        "bytes": np.array([encode_image(IMAGE)], object),
        "rgb": np.asarray(IMAGE)[None],
        "path": np.array([str(tmp_path / "a.png")]),
    }
    mapped = detector({"id": np.array([7]), column: images[column]}, classes="red")
    assert set(mapped) - {"path"} == {"id", "result", "error"}
    assert_detections(Result.model_validate_json(mapped["result"][0]), red=BOXES["red"])


@contextmanager
def run_mock_server(*responses):
    """Serve `responses` in order. Yield the URL and the list of request times."""
    request_times = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, headers, body = responses[len(request_times)]
            request_times.append(time.monotonic())
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{mock.server_port}", request_times
        finally:
            mock.shutdown()


JSON_HEADERS = {"Content-Type": "application/json"}
EMPTY_RESULT = {"model": "m", "revision": "r", "width": 1, "height": 1, "detections": []}


def test_retry_after_is_honored_up_to_the_timeout():
    overloaded = (429, {"Retry-After": "2"}, "")
    with run_mock_server(overloaded, (200, JSON_HEADERS, EMPTY_RESULT), overloaded) as (
        url,
        request_times,
    ):
        assert Client(url).detect(b"file") == Result(**EMPTY_RESULT)
        assert request_times[1] - request_times[0] >= 2
        with pytest.raises(Overloaded):
            Client(url, timeout=1.9).detect(b"file")


def test_async_client_retries_overloaded_server_and_fails_over():
    async def detect(urls):
        async with AsyncClient(urls) as client:
            return await client.detect(b"file")

    with (
        run_mock_server((502, {}, "")) as (failed_url, failed_request_times),
        run_mock_server((503, {"Retry-After": "0"}, ""), (200, JSON_HEADERS, EMPTY_RESULT)) as (
            url,
            request_times,
        ),
    ):
        assert asyncio.run(detect([failed_url, url])) == Result(**EMPTY_RESULT)
    assert (len(failed_request_times), len(request_times)) == (1, 2)


def test_bad_gateway_counts_as_unreachable():
    with run_mock_server((502, {}, ""), (502, {}, ""), (200, JSON_HEADERS, EMPTY_RESULT)) as (
        url,
        _,
    ):
        with pytest.raises(NotReady, match="502"):
            Client(url).detect(b"file")
        assert Client(url, reconnect=60).detect(b"file") == Result(**EMPTY_RESULT)


def test_batch_entry_is_retried_on_504_and_yielded_on_500():
    timed_out, failed = ({"error": {"status": status, "detail": "Why."}} for status in (504, 500))
    with run_mock_server(
        (200, JSON_HEADERS, {"results": [timed_out, failed]}), (200, JSON_HEADERS, EMPTY_RESULT)
    ) as (url, _):
        first, second = Client(url).detect_many([b"one", b"two"])
    assert (first, second.status, str(second)) == (Result(**EMPTY_RESULT), 500, "Why.")


def test_invalid_api_key_is_rejected_without_being_echoed():
    with pytest.raises(BadParameter, match="API key") as raised:
        Client(api_key="secret\r\nX-Other: 1")
    assert "secret" not in str(raised.value)
