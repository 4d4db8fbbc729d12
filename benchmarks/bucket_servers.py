"""Read-only S3 endpoints on loopback that add latency and use little CPU, like a remote store."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from multiprocessing import Process
from urllib.parse import parse_qsl, urlsplit

from benchmarks.ports import find_free_port

LATENCY_SECONDS = 0.03
_PAGE_SIZE = 1000

# Maps a request with no body to its whole response.
Handler = Callable[[bytes], Awaitable[bytes]]


class CachingProxy:
    """Requests each URL and range from a real store once, and then replays the response."""

    def __init__(self, endpoint: str) -> None:
        self._address = urlsplit(endpoint).netloc
        self._responses: dict[tuple[str, str | None], bytes] = {}

    async def __call__(self, request: bytes) -> bytes:
        target, headers = _parse_request(request)
        key = target, headers.get("range")
        if key not in self._responses:
            self._responses[key] = await asyncio.to_thread(self._fetch_response, target, headers)
        return self._responses[key]

    def _fetch_response(self, target: str, headers: dict[str, str]) -> bytes:
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("GET", target, headers=headers)
            response = connection.getresponse()
            del response.headers["Content-Length"], response.headers["Transfer-Encoding"]
            return _build_response(response.status, response.getheaders(), response.read())


class SyntheticBucket:
    """A bucket in which the prefix `N/` has N objects, each with the content `image`."""

    def __init__(self, image: bytes) -> None:
        self._image = image

    async def __call__(self, request: bytes) -> bytes:
        query = dict(parse_qsl(urlsplit(_parse_request(request)[0]).query))
        body = self._image
        if "list-type" in query:
            body = self._build_page(query["prefix"], int(query.get("continuation-token", 0)))
        return _build_response(200, [], body)

    def _build_page(self, prefix: str, start: int) -> bytes:
        count, end = int(prefix.rstrip("/")), start + _PAGE_SIZE
        elements = [
            f"<Contents><Key>{prefix}{index:09}.jpg</Key><Size>{len(self._image)}</Size>"
            f"<ETag>{index:032}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for index in range(start, min(end, count))
        ]
        if end < count:
            elements.append(f"<NextContinuationToken>{end}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode()


@contextmanager
def run_slow_server(handler: Handler) -> Iterator[str]:
    """Yield the endpoint of a process that answers each request after `LATENCY_SECONDS`."""
    port = find_free_port()
    process = Process(target=_serve, args=(port, handler))
    process.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()


def _parse_request(request: bytes) -> tuple[str, dict[str, str]]:
    """Return the target and the headers."""
    request_line, *lines = request.decode().strip().split("\r\n")
    return request_line.split()[1], dict(line.split(": ", 1) for line in lines)


def _build_response(status: int, headers: list[tuple[str, str]], body: bytes) -> bytes:
    lines = [f"{name}: {value}" for name, value in [*headers, ("Content-Length", len(body))]]
    return "\r\n".join([f"HTTP/1.1 {status} ", *lines, "", ""]).encode() + body


def _serve(port: int, handler: Handler) -> None:
    async def handle_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                await asyncio.sleep(LATENCY_SECONDS)
                writer.write(await handler(request))
                await writer.drain()

    async def serve() -> None:
        server = await asyncio.start_server(handle_client, "127.0.0.1", port, backlog=256)
        await server.serve_forever()

    asyncio.run(serve())
