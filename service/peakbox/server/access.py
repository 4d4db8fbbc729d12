"""Access control: API key authentication or, without a key, Host and Origin checks; CORS."""

import base64
import ipaddress
import secrets
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from peakbox.errors import BadParameter, Forbidden, Unauthorized
from peakbox.server.config import ServerConfig
from peakbox.server.playground import STATIC_FILES
from peakbox.server.problems import DEEPSTACK_PREFIX

# With an API key set, every path except these requires authentication.
PUBLIC_PATHS = (
    *STATIC_FILES,
    "/openapi.json",
    *("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/v1/status/updateavailable"),
)
ANY_HOST = ANY_ORIGIN = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_authenticated(key: str | None, headers: Headers, form_key: bytes = b"") -> bool:
    if not key:
        return True
    return any(
        secrets.compare_digest(candidate, key.encode())
        for candidate in _extract_api_keys(headers, form_key)
    )


def validate_api_key(key: str | None, headers: Headers, form_key: bytes = b"") -> None:
    if not is_authenticated(key, headers, form_key):
        state = "wrong" if any(_extract_api_keys(headers, form_key)) else "missing"
        raise Unauthorized(f"The API key is {state}. Send it as `Authorization: Bearer KEY`.")


def _extract_api_keys(headers: Headers, form_key: bytes) -> list[bytes]:
    candidates = [form_key, headers.get("x-api-key", "").encode("latin-1")]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        candidates.append(token.encode("latin-1").strip())
    # For clients configured by URL only: http://any:KEY@host.
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            candidates.append(base64.b64decode(token).partition(b":")[2])
    return candidates


class ApiKeyMiddleware:
    """ASGI middleware that rejects requests without the API key."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope["path"]
        # DeepStack clients send the key in the form, so those routes authenticate themselves.
        if path not in PUBLIC_PATHS and not path.startswith(DEEPSTACK_PREFIX):
            validate_api_key(self._key, Headers(scope=scope))
        return self._app(scope, receive, send)


class OriginCheckMiddleware:
    """ASGI middleware that rejects cross-origin requests to a server without an API key.

    The `Origin` check prevents cross-site request forgery, and the `Host` check prevents DNS
    rebinding. With a key, only a WebSocket's `Origin` is checked, since CORS does not cover it.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig, on_loopback: bool) -> None:
        self._app = app
        self._on_loopback = on_loopback
        self._bind_host = config.host.lower()
        self._allowed_hosts = {parse_hostname(host) for host in config.allowed_hosts}
        self._cors_origins = config.cors_origins
        self._has_api_key = bool(config.api_key)
        self._allows_any_host = (
            self._has_api_key
            or ANY_HOST in self._allowed_hosts
            or not (on_loopback or self._allowed_hosts)
        )
        self._validate_cached = lru_cache(maxsize=16)(self._validate_headers)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if not self._has_api_key or "websocket" in scope["state"]:
            headers = dict(scope["headers"])
            self._validate_cached(headers.get(b"host", b""), headers.get(b"origin", b""))
        return self._app(scope, receive, send)

    def _validate_headers(self, host_header: bytes, origin_header: bytes) -> None:
        host, origin = host_header.decode("latin-1"), origin_header.decode("latin-1")
        if host and not self._is_allowed_host(parse_hostname(host)):
            raise Forbidden(
                f"Host {host[:80]!r} is not allowed on a server without an API key. "
                "Add it to --allowed-hosts, or set an API key."
            )
        is_same_origin = origin.partition("://")[2].lower() == host.lower()
        if (
            origin
            and not is_same_origin
            and {origin, ANY_ORIGIN}.isdisjoint(self._cors_origins)
            and parse_hostname(origin) not in self._allowed_hosts - {ANY_HOST}
        ):
            raise Forbidden(
                f"Origin {origin[:80]!r} is not allowed. Add it to --cors-origins or, "
                "if it is your proxy, add its hostname to --allowed-hosts."
            )

    def _is_allowed_host(self, hostname: str) -> bool:
        if self._allows_any_host or hostname in self._allowed_hosts or hostname == self._bind_host:
            return True
        try:
            address = ipaddress.ip_address(hostname)
        except ValueError:
            return hostname == "localhost" or hostname.endswith(".localhost")
        # An IP address is not subject to DNS rebinding.
        return address.is_loopback or address.is_unspecified or not self._on_loopback


def add_cors_middleware(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Wrap the outermost `app`: preflights have no key, and error responses need the headers."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("*",),
        allow_private_network=True,
    )


def normalize_origin(text: str) -> str:
    """Return a `--cors-origins` value in the form of a browser's `Origin` header."""
    if text == ANY_ORIGIN:
        return text
    with suppress(ValueError):
        url = urlsplit(text)
        has_extra_parts = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        if url.scheme and url.hostname and "*" not in text and not has_extra_parts:
            host = url.hostname.encode("idna").decode()
            port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
            return f"{url.scheme}://{f'[{host}]' if ':' in host else host}{port}"
    raise BadParameter(
        f"--cors-origins takes scheme://host[:port], as in https://app.example, or * for any "
        f"origin, not {text}."
    )


def parse_hostname(text: str) -> str:
    """Return the lowercase hostname of `name`, `name:port` or a URL, or "" if invalid."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""
