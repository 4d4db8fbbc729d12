"""Client-side state of one server: its URL, its load, and its response-to-error mapping."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from peakbox import __version__
from peakbox.config import LOOPBACK_HOSTS
from peakbox.errors import BadParameter, NotReady, build_error_from_status

BUSY_STATUSES = (429, 503, 504)
_AVOID_SECONDS = 30  # other servers are preferred for this long after one was unreachable


class UnreachableError(NotReady):
    """No Peakbox server responded."""


class Server:
    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise BadParameter("The API key must contain only printable ASCII characters.")
        self.url = url if "://" in url else f"http://{url}"
        try:
            # Requests to loopback must bypass any proxy set in the environment.
            trust_env = httpx2.URL(self.url).host not in LOOPBACK_HOSTS
        except httpx2.InvalidURL as error:
            raise BadParameter(f"Invalid URL {url}: {error}") from error
        self.http_options: dict[str, Any] = {
            "timeout": httpx2.Timeout(timeout, connect=min(timeout, 10)),
            "trust_env": trust_env,
            "verify": httpx2.create_ssl_context(trust_env=trust_env),  # once, as it is slow
            # The caller's threads or tasks bound the number of connections.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        }
        self._headers = {"User-Agent": f"peakbox/{__version__}", "Accept-Encoding": "gzip"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.retry_after = 1.0
        self.avoid_until = 0.0
        self.request_count = 0  # in flight
        self._lock = threading.Lock()

    def build_request(self, method: str, path: str, **arguments: Any) -> httpx2.Request:
        """Build a request without cookies, which could pin all requests to one replica."""
        url = self.url.rstrip("/") + path
        request = httpx2.Request(method, url, headers=self._headers, **arguments)
        request.read()  # a form is then sent in one write, not three for each file
        return request

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Count an in-flight request, and convert transport errors to `UnreachableError`."""
        with self._lock:
            self.request_count += 1
        try:
            yield
        except httpx2.TransportError as error:
            raise self._mark_unreachable(str(error) or type(error).__name__) from error
        finally:
            with self._lock:
                self.request_count -= 1

    def check_response(self, response: httpx2.Response) -> None:
        """Raise the corresponding error for any response but a successful one in JSON."""
        if response.status_code == 502:  # from a proxy with no upstream
            raise self._mark_unreachable("502 Bad Gateway")
        if response.status_code in BUSY_STATUSES:
            seconds = response.headers.get("retry-after", "")
            self.retry_after = max(float(seconds), 0.1) if seconds.isdecimal() else 1
            self.avoid_until = time.monotonic() + self.retry_after
        content_type = response.headers.get("content-type", "")
        if content_type == "application/problem+json":
            raise build_error_from_status(response.status_code, response.json()["detail"])
        if not response.is_success or content_type != "application/json":
            raise build_error_from_status(
                response.status_code,
                f"{self.url} returned {response.status_code} {response.reason_phrase}, which is "
                "not a Peakbox response. Check the URL and any proxy in between.",
            )

    def _mark_unreachable(self, cause: str) -> UnreachableError:
        self.retry_after, self.avoid_until = 0.5, time.monotonic() + _AVOID_SECONDS
        return UnreachableError(
            f"No response from {self.url} ({cause}). Is `peakbox serve` running there?"
        )
