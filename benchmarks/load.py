"""A closed-loop load generator on loopback: each client sends its next image after a response."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import count, takewhile
from pathlib import Path

from PIL import Image, ImageOps

from peakbox.results import Detection


@dataclass(frozen=True)
class RequestImage:
    data: bytes
    size: tuple[int, int]

    @classmethod
    def read(cls, path: Path) -> "RequestImage":
        with Image.open(path) as opened:
            return cls(path.read_bytes(), ImageOps.exif_transpose(opened).size)


@dataclass(frozen=True)
class Endpoint:
    port: int
    path: str
    headers: dict[str, str]
    # The multipart envelope, for a server that accepts only forms.
    prefix: bytes = b""
    suffix: bytes = b""
    timeout_seconds: float = 600

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=self.timeout_seconds)

    def post(self, connection: HTTPConnection, image: RequestImage) -> bytes:
        connection.request("POST", self.path, self.prefix + image.data + self.suffix, self.headers)
        response = connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise ConnectionError(f"{self.path} returned {response.status}: {body[:300]!r}")
        return body


@dataclass(frozen=True)
class LoadResult:
    throughput: float  # images/s
    latencies: list[float]
    detections: list[list[Detection]]  # in the order sent


def run_load(
    endpoint: Endpoint, images: Sequence[RequestImage], clients: int, requests: int
) -> LoadResult:
    """Send `requests` requests from `clients` threads. Raise on a failed or mismatched response."""
    indices = count()
    responses: dict[int, tuple[float, bytes]] = {}

    def run_client(_: int) -> None:
        connection = endpoint.connect()
        for index in takewhile(lambda n: n < requests, indices):
            send_time = time.perf_counter()
            body = endpoint.post(connection, images[index % len(images)])
            responses[index] = (time.perf_counter() - send_time, body)
        connection.close()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(run_client, range(clients)))
    throughput = requests / (time.perf_counter() - start)
    detections = [
        _parse_detections(responses[n][1], images[n % len(images)]) for n in range(requests)
    ]
    return LoadResult(throughput, [latency for latency, _ in responses.values()], detections)


def _parse_detections(body: bytes, image: RequestImage) -> list[Detection]:
    response = json.loads(body[body.rindex(b'{"width"') :] if b'{"width"' in body else body)
    # A peer that decodes at 1/8 scale reports the size only to within eight pixels.
    if max(abs(response["width"] - image.size[0]), abs(response["height"] - image.size[1])) >= 8:
        raise ValueError(f"The response's width and height do not match image size {image.size}.")
    return [Detection(**detection) for detection in response["detections"]]
