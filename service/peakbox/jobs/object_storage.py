"""S3-compatible object storage: listing, reading and writing, with retries.

obstore sends the requests. botocore only resolves credentials, region and endpoint, since obstore's
own lookup ignores profiles and AWS_EC2_METADATA_DISABLED.
"""

import io
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from peakbox.errors import BadParameter, SetupError
from peakbox.extras import translate_import_errors
from peakbox.files import UnreadableFileError
from peakbox.streaming import iter_futures

if TYPE_CHECKING:
    from obstore.store import S3Store

SCHEME = "s3://"
RETRY_TIMEOUT_SECONDS = 120
_PAGE_SIZE = 1000
_BLOCK_BYTES = 4 * 2**20
_PREFETCHED_BLOCK_COUNT = 4
_CREDENTIAL_ERROR_CODES = frozenset(
    {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
    | {"TokenRefreshRequired", "RequestTimeTooSkewed", "AuthorizationHeaderMalformed"}
)


class StorageUnavailableError(UnreadableFileError):
    """The retries of a request are exhausted."""


class ObjectNotFoundError(UnreadableFileError):
    pass


class ObjectInfo(NamedTuple):
    url: str
    size: int
    etag: str


def is_object_url(text: str) -> bool:
    return text.startswith(SCHEME)


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return bucket, key


def validate_url(url: str) -> None:
    bucket, key = split_url(url)
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"\?[\w-]+=", key):
        raise BadParameter(  # omit the URL: it may contain a secret
            "An object URL must be s3://BUCKET/KEY, with no credentials or query. Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )


def get_endpoint(url: str) -> str:
    return _open_bucket(split_url(url)[0]).config["endpoint"]


def list_objects(prefix_url: str) -> Iterator[ObjectInfo]:
    """Yield the objects under a directory-like prefix, requesting one page ahead."""
    bucket, prefix = split_url(prefix_url)
    with _translate_errors("list", prefix_url), ThreadPoolExecutor(1) as pool:
        pages = _open_bucket(bucket).list(prefix.rstrip("/") or None, chunk_size=_PAGE_SIZE)
        for future in iter_futures(lambda _: pool.submit(next, pages, None), count(), 2):
            if (page := future.result()) is None:
                return
            for item in page:
                yield ObjectInfo(
                    f"{SCHEME}{bucket}/{item['path']}", item["size"], item["e_tag"] or ""
                )


def fetch_object_info(url: str) -> tuple[ObjectInfo, dict[str, str]]:
    """Return an object's size and ETag, and its metadata."""
    bucket, key = split_url(url)
    with _translate_errors("read", url):
        response = _open_bucket(bucket).get(key)  # a failed HEAD has no body, so no error code
        meta = response.meta
        return ObjectInfo(url, meta["size"], meta["e_tag"] or ""), response.attributes


def read_object(url: str, options: Any = None) -> bytes:
    bucket, key = split_url(url)
    with _translate_errors("read", url):
        return _open_bucket(bucket).get(key, options=options).bytes().to_bytes()


def upload_file(path: Path, url: str, metadata: dict[str, str] | None = None) -> None:
    """Create or replace an object atomically."""
    bucket, key = split_url(url)
    with _translate_errors("write", url):
        _open_bucket(bucket).put(key, path, attributes=metadata)


def open_object(info: ObjectInfo) -> io.BufferedReader:
    """Return a seekable file. Reading fails if the object no longer has the ETag of `info`."""
    return io.BufferedReader(_ObjectReader(info))


class _ObjectReader(io.RawIOBase):
    """Reads an object in blocks, requesting the following ones in advance."""

    def __init__(self, info: ObjectInfo) -> None:
        self._info, self._offset = info, 0
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(_PREFETCHED_BLOCK_COUNT)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self._info.size)[whence]
        if offset < 0:
            raise OSError("negative seek offset")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        if self._offset >= self._info.size:
            return 0
        start = self._offset - self._offset % _BLOCK_BYTES
        end = min(self._info.size, start + _PREFETCHED_BLOCK_COUNT * _BLOCK_BYTES)
        self._blocks = {
            offset: self._blocks.get(offset) or self._pool.submit(self._read_block, offset)
            for offset in range(start, end, _BLOCK_BYTES)
        }
        data = memoryview(self._blocks[start].result())[self._offset - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _read_block(self, offset: int) -> bytes:
        url, size, etag = self._info
        options = {"range": (offset, min(size, offset + _BLOCK_BYTES))}
        return read_object(url, options | ({"if_match": etag} if etag else {}))


@cache
def _open_bucket(bucket: str) -> "S3Store":
    with translate_import_errors("Object storage", "s3"):
        import botocore.exceptions
        import botocore.session
        from obstore.store import S3Store

    try:
        session = botocore.session.Session()
        credentials = session.get_credentials()
        client = session.create_client("s3")
        if credentials is not None:
            credentials.get_frozen_credentials()  # report an expired login now
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise SetupError(f"Cannot load the AWS configuration or credentials: {error}") from None

    def get_credentials() -> Any:
        frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            # obstore asks again 5 minutes before this, and botocore refreshes 10 before expiry.
            "expires_at": datetime.now(UTC) + timedelta(minutes=6),
        }

    region = client.meta.region_name
    return S3Store(
        bucket,
        endpoint=client.meta.endpoint_url,
        region="us-east-1" if region == "aws-global" else region,
        skip_signature=credentials is None,
        credential_provider=get_credentials,  # always set, which disables obstore's own lookup
        client_options={"allow_http": True, "timeout": "600s", "read_timeout": "30s"},
        retry_config={"max_retries": 30, "retry_timeout": timedelta(seconds=RETRY_TIMEOUT_SECONDS)},
    )


@contextmanager
def _translate_errors(operation: str, url: str) -> Iterator[None]:
    """Raise UnreadableFileError for one object's fault, and SetupError for bad credentials.

    Only the error code is kept: the response may repeat the access key and the session token.
    """
    with translate_import_errors("Object storage", "s3"):
        from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        text, context = str(error), f"Cannot {operation} {url}"
        code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else ""
        status = int(match[1]) if (match := re.search(r"status code: (\d{3})", text)) else 0
        if code in _CREDENTIAL_ERROR_CODES or status == 401:
            raise SetupError(
                f"{context}: the credentials were rejected ({code or status})."
            ) from None
        summary = re.sub(r"https?://\S+", "the endpoint", text.partition("\n")[0].partition("<")[0])
        cause = f"HTTP {status} {code}".rstrip() if status else summary.rstrip(". ")
        if status == 404:
            raise ObjectNotFoundError(f"{context}: {cause}.") from None
        if status == 403:
            cause += ". Check the credentials and their permissions"
        is_outage = status >= 500 or status == 429 or (not status and "HTTP error" in text)
        error_class = StorageUnavailableError if is_outage else UnreadableFileError
        raise error_class(f"{context}: {cause}.") from None
