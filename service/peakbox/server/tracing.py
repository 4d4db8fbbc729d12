"""OpenTelemetry tracing, configured by the standard `OTEL_*` variables.

When it is off, the SDK is not imported and no middleware is installed.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from opentelemetry.propagate import extract
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from peakbox import __version__
from peakbox.errors import SetupError
from peakbox.extras import translate_import_errors
from peakbox.server.logs import log, request_id
from peakbox.server.observability import RequestTrace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_MAX_TRACED_IMAGES = 32  # per request, so that one batch cannot fill the exporter's queue
_FLUSH_TIMEOUT_SECONDS = 2


@contextmanager
def open_tracer() -> Iterator[Tracer | None]:
    """Yield a tracer, or None if tracing is off, and flush its spans at exit."""
    provider = None
    if _is_tracing_requested():
        try:
            provider = _create_provider()
        # Not fatal: a platform may set the variables for every process.
        except (SetupError, ValueError) as error:
            log.error("tracing disabled", extra={"fields": {"cause": str(error)}})
    yield provider.get_tracer("peakbox", __version__) if provider else None
    if provider:
        # An unreachable collector must not delay the exit.
        flush_thread = threading.Thread(target=provider.shutdown, daemon=True)
        flush_thread.start()
        flush_thread.join(_FLUSH_TIMEOUT_SECONDS)


def _get_otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )


def _get_exporter_name() -> str:
    default = "otlp" if _get_otlp_setting("ENDPOINT") else "none"
    return (os.environ.get("OTEL_TRACES_EXPORTER") or default).lower()


def _is_tracing_requested() -> bool:
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not is_disabled and _get_exporter_name() != "none"


@translate_import_errors("Tracing", "tracing")
def _create_provider() -> "TracerProvider":
    if (exporter_name := _get_exporter_name()) != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter_name}.")
    if (protocol := _get_otlp_setting("PROTOCOL")) not in (None, "http/protobuf"):
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not {protocol}.")

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = Resource.create({"service.name": "peakbox", "service.version": __version__})
    resource = defaults.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


class TracingMiddleware:
    """ASGI middleware that records a span for each POST, and one for each stage of its images.

    It wraps `ObservabilityMiddleware`, whose timings it reports. Like the log, a span has the
    route template, never the client-supplied path or query.
    """

    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        span = self._tracer.start_span("POST", extract(Headers(scope=scope)), SpanKind.SERVER)
        if span.is_recording():
            scope["state"]["on_image"] = partial(self._record_stages, span)
        try:
            await self._app(scope, receive, send)
        finally:
            _describe_request(span, scope)
            span.end()

    def _record_stages(self, parent: Span, image_index: int, stages: dict[str, float]) -> None:
        """Record an image's consecutive stages, of which the last has just ended."""
        if image_index >= _MAX_TRACED_IMAGES:
            return
        context = set_span_in_context(parent)
        durations_ns = {stage: round(seconds * 1e9) for stage, seconds in stages.items()}
        start_ns = time.time_ns() - sum(durations_ns.values())
        for stage, duration_ns in durations_ns.items():
            self._tracer.start_span(stage, context, start_time=start_ns).end(start_ns + duration_ns)
            start_ns += duration_ns


def _describe_request(span: Span, scope: Scope) -> None:
    trace: RequestTrace = scope["state"]["trace"]
    if route := getattr(scope.get("route"), "path", None):
        span.update_name(f"POST {route}")
    attributes = {
        "http.request.method": "POST",
        "http.route": route,
        "http.response.status_code": trace.status,
        "peakbox.request_id": request_id.get(),
        "peakbox.model": trace.model,
        "peakbox.image_count": trace.image_count,
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if trace.status and trace.status >= 500:
        span.set_status(StatusCode.ERROR)
