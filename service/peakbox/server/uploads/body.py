"""Reading of a request body, with size limits, timeouts and decompression."""

import asyncio
import io
import math
import time
import zlib
from collections.abc import Callable
from typing import cast

from fastapi import Request
from starlette.requests import ClientDisconnect

from peakbox.errors import BadImage, TooLarge, UploadStalled
from peakbox.server.admission import BodyMemoryTracker
from peakbox.server.config import ServerConfig
from peakbox.server.connections import ConnectionState

_MIN_UPLOAD_RATE = 5_000  # bytes/s, so that a slow client cannot hold a queue slot
_DECOMPRESS_CHUNK_BYTES = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BAD_ENCODING_MESSAGE = "The body is truncated, or does not match its Content-Encoding."


async def read_body(request: Request, tracker: BodyMemoryTracker, config: ServerConfig) -> bytes:
    headers = dict(request.scope["headers"])
    content_length = int(headers.get(b"content-length", 0))
    validate_body_size(content_length, config)
    tracker.validate_body_size(content_length)
    decompressor = None
    if headers.get(b"content-encoding", b"").lower() in (b"gzip", b"x-gzip", b"deflate"):
        decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    body = io.BytesIO()

    def append_data(data: bytes) -> None:
        size = body.tell() + len(data)
        validate_body_size(size, config)
        tracker.reserve_body(size)
        body.write(data)

    connection_state: ConnectionState = request.scope["state"]["connection"]
    start_time, received_bytes = time.monotonic(), 0
    connection_state.body_deadline = start_time + config.upload_timeout
    try:
        while True:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message["body"]
            received_bytes += len(chunk)
            if decompressor:
                # Empty deflate blocks produce no output.
                validate_body_size(received_bytes, config)
                await _decompress_chunk(decompressor, chunk, append_data)
            # One chunk: no copy needed.
            elif received_bytes == len(chunk) == content_length:
                tracker.reserve_body(received_bytes)
                return cast(bytes, chunk)
            else:
                append_data(chunk)
            if not message["more_body"]:
                break
            if chunk:
                connection_state.body_deadline = compute_upload_deadline(
                    start_time, received_bytes, config.upload_timeout
                )
            if time.monotonic() > connection_state.body_deadline:
                raise build_upload_timeout_error(config.upload_timeout)
    finally:
        connection_state.body_deadline = math.inf
    if decompressor and not decompressor.eof:
        raise BadImage(_BAD_ENCODING_MESSAGE)
    return body.getvalue()


def compute_upload_deadline(start_time: float, received_bytes: int, timeout: float) -> float:
    """Return the time by which more data must arrive, given that some has just arrived."""
    return min(time.monotonic(), start_time + received_bytes / _MIN_UPLOAD_RATE) + timeout


def build_upload_timeout_error(timeout: float) -> UploadStalled:
    return UploadStalled(
        f"Upload timed out: no data for {timeout:g} s (--upload-timeout), "
        f"or under {_MIN_UPLOAD_RATE:,} bytes/s. Retry the request."
    )


def validate_body_size(size: int, config: ServerConfig) -> None:
    if size > config.max_body_mb * 1_000_000:
        raise TooLarge(
            f"The request body exceeds the limit of {config.max_body_mb} MB. "
            "Send a smaller request, or raise --max-body-mb."
        )


async def _decompress_chunk(
    decompressor: "zlib._Decompress", chunk: bytes, append_data: Callable[[bytes], None]
) -> None:
    """Decompress incrementally, since a few kilobytes can expand to a gigabyte."""
    try:
        while data := decompressor.decompress(chunk, _DECOMPRESS_CHUNK_BYTES):
            append_data(data)
            chunk = decompressor.unconsumed_tail
            await asyncio.sleep(0)
    except zlib.error:
        raise BadImage(_BAD_ENCODING_MESSAGE) from None
    if decompressor.unused_data:
        raise BadImage(_BAD_ENCODING_MESSAGE)
