"""Per-request observability: request ID, stage timings, metrics and the access log."""

import asyncio
import random
import re
import time
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from peakbox.errors import NotReady
from peakbox.server.logs import log_request, request_id
from peakbox.server.metrics import Metrics
from peakbox.server.problems import CLIENT_CLOSED_REQUEST, Problem

_VALID_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_SHUTDOWN_ERROR = NotReady("The server shut down before the request completed. Retry the request.")


class RequestTrace:
    """A request's model and timings, stored as `scope["state"]["trace"]`."""

    def __init__(self, on_image: Callable[[int, dict[str, float]], None] | None = None) -> None:
        self._on_image = on_image  # called with an image's index and its stage timings
        self.model: str | None = None
        self.status: int | None = None
        self.image_count = 0
        self._stage_seconds: dict[str, float] = {}
        self._start_time = time.perf_counter()

    def record_image(self, stages: dict[str, float]) -> None:
        if self._on_image:
            self._on_image(self.image_count, stages)
        self.image_count += 1
        if self.image_count == 1:
            self._stage_seconds.update(stages)
        else:
            for stage, seconds in stages.items():
                self._stage_seconds[stage] += seconds

    def get_timings_ms(self) -> dict[str, float]:
        timings_ms = self._stage_seconds | {"total": time.perf_counter() - self._start_time}
        return {stage: round(seconds * 100_000) / 100 for stage, seconds in timings_ms.items()}


class ObservabilityMiddleware:
    """ASGI middleware that logs and counts requests, and converts exceptions to responses.

    It records the route template, never the client-supplied path or query.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, log_requests: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._log_requests = log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id_bytes = dict(scope["headers"]).get(b"x-request-id", b"")
        if not _VALID_REQUEST_ID.fullmatch(id_bytes):
            id_bytes = b"%016x" % random.getrandbits(64)
        request_id.set(id_bytes.decode())
        trace = scope["state"]["trace"] = RequestTrace(scope["state"].get("on_image"))
        response_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                timings_ms = trace.get_timings_ms()
                server_timing = ", ".join([f"{stage};dur={ms}" for stage, ms in timings_ms.items()])
                extra_headers = [
                    (b"x-request-id", id_bytes),
                    (b"server-timing", server_timing.encode()),
                ]
                message["headers"] = [*message["headers"], *extra_headers]
                self._record_request(scope, message["status"], trace, timings_ms)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except ClientDisconnect:
            self._record_request(scope, CLIENT_CLOSED_REQUEST, trace, trace.get_timings_ms())
        except asyncio.CancelledError:  # --stop-timeout expired
            if not response_started:
                await Problem.from_error(_SHUTDOWN_ERROR).to_response(scope["path"])(
                    scope, receive, send_and_record
                )
        except Exception as error:
            await Problem.from_error(error).to_response(scope["path"])(
                scope, receive, send_and_record
            )

    def _record_request(
        self, scope: Scope, status: int, trace: RequestTrace, timings_ms: dict[str, float]
    ) -> None:
        trace.status = status
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.record_request(trace.model, route, status)
        # Successful probes and scrapes are not logged: they would flood the log.
        if status >= 400 or (self._log_requests and scope["method"] == "POST"):
            fields = {
                "method": scope["method"],
                "route": route,
                "status": status,
                "model": trace.model,
                "images": trace.image_count,
                "ms": timings_ms,
            }
            log_request(status >= 400, fields)
