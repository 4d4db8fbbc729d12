"""100,000 mixed requests across 50 reloads."""

import base64
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import psutil
import pytest

from tests.support.blobs import draw_scene, encode_image, replace_card_fields
from tests.support.server import run_server, wait_until

REQUEST_COUNT, RELOAD_COUNT = 100_000, 50


def generate_mixed_requests():
    """Yield each request's path, body, headers, expected status and expected boxes."""
    boxes = [[n % 100, n // 100, 110 + n % 100, 60 + n // 100] for n in range(0, 2000, 7)]
    for index, box in enumerate(boxes):
        file = encode_image(draw_scene(red=tuple(box)), ["PNG", "BMP", "GIF", "TIFF"][index % 4])
        text = base64.b64encode(file).decode()
        form = (
            b'--x\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n%b\r\n--x--'
            % file
        )
        yield [
            ("/v1/detect", file, {}, 200, [box]),
            ("/v1/detect", json.dumps({"image": text}), {}, 200, [box]),
            ("/v1/detect", form, {"Content-Type": "multipart/form-data; boundary=x"}, 200, [box]),
            ("/v1/detect/batch", json.dumps({"images": [text, "", text]}), {}, 200, [box, box]),
            ("/v1/detect", file[:60], {}, 400, []),
            ("/v1/detect?model=absent", file, {}, 404, []),
            ("/v1/detect?classes=blue", file, {}, 200, []),
        ][index % 7]


@pytest.mark.heavy
def test_no_response_is_lost_or_swapped_and_memory_is_stable(blobs_model, tmp_path):
    requests, request_indices, revisions = list(generate_mixed_requests()), count(), set()
    (tmp_path / "model.onnx").write_bytes(blobs_model.read_bytes())

    def run_client(seed):
        connection = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=120)
        choose = random.Random(seed).choice
        for index in takewhile(lambda n: n < REQUEST_COUNT, request_indices):
            path, body, headers, status, boxes = choose(requests)
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            document = json.loads(response.read())
            actual_boxes = [
                detection["box"]
                for result in document.get("results", [document])
                for detection in result.get("detections", [])
            ]
            assert (response.status, actual_boxes) == (status, boxes)
            revisions.add(document.get("revision"))
            if index % (REQUEST_COUNT // RELOAD_COUNT) == 0:
                reloads.append(reloader.submit(reload_model, index))

    def reload_model(index):
        (tmp_path / "model.onnx").write_bytes(
            replace_card_fields(blobs_model, architecture=str(index))
        )
        wait_until(
            lambda: server.http.get("/v1/models/model").json()["card"]["architecture"] == str(index)
        )
        process = psutil.Process(server.process.pid)
        return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()

    reloads = []
    with (
        run_server(tmp_path, "--no-rewrite", "--no-log-requests") as server,
        ThreadPoolExecutor(1) as reloader,
        ThreadPoolExecutor(8) as clients,
    ):
        list(clients.map(run_client, range(8)))
        memory_mb, thread_counts, descriptor_counts = zip(
            *(future.result() for future in reloads), strict=True
        )

    print(f"MB after each reload: {[round(mb) for mb in memory_mb]}")
    assert len(revisions - {None}) >= RELOAD_COUNT
    assert max(memory_mb[-10:]) < 1.1 * max(memory_mb[5:15])
    assert max(thread_counts[-10:]) <= max(thread_counts[5:15]) + 4
    assert max(descriptor_counts[-10:]) <= max(descriptor_counts[5:15]) + 4
