"""Request handling shared by all protocols: admission, body, inference and response."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from peakbox.errors import BadImage, DeadlinePassed
from peakbox.loaded_model import LoadedModel
from peakbox.pipeline.task import ImageTask, ResolvedOptions
from peakbox.results import Result
from peakbox.server.admission import SMALL_RESPONSE_BYTES, AdmissionController, AdmissionPermit
from peakbox.server.config import ServerConfig
from peakbox.server.connections import ConnectionState
from peakbox.server.metrics import Metrics, list_labels
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.observability import RequestTrace
from peakbox.server.pending import DeadlineTimer, PendingImage
from peakbox.server.problems import Problem
from peakbox.server.uploads.body import read_body
from peakbox.server.uploads.parsing import Upload
from peakbox.system.memory import MemoryBudget

# Converts one image's result to the form in which it is buffered until the response is written.
# Returns that, and its peak size in bytes. It does not run on the event loop.
type ResultConverter[Output, Converted] = Callable[[Output], tuple[Converted, int]]

_BYTES_PER_DETECTION = 1200  # as objects, plus the lists and JSON built from them


def pair_result_with_size(result: Result) -> tuple[Result, int]:
    return result, _BYTES_PER_DETECTION * len(result.detections)


class Service:
    """State shared by all routes."""

    def __init__(
        self, config: ServerConfig, models: ModelRegistry, decode_budget: MemoryBudget
    ) -> None:
        self.config = config
        self.models = models
        self.admission = AdmissionController(config)
        self.deadline_timer = DeadlineTimer()
        self.metrics = Metrics(models, self.admission, decode_budget, config.workers)

    async def admit_request(
        self, request: Request, name: str | None, revision: str | None = None
    ) -> "RequestContext":
        """Admit a request, and wait for its model to load. Use the result as a context manager."""
        state = request.scope["state"]
        name = state["trace"].model = self.models.resolve_name(name)
        permit = self.admission.admit(name, len(self.models), state["connection"])
        try:
            model = await self.models.acquire(name, revision, self.config.deadline)
        except BaseException:
            permit.release()
            raise
        return RequestContext(self, request, model, permit)


class RequestContext:
    """An admitted request, pinned to one model revision even across a hot reload."""

    def __init__(
        self, service: Service, request: Request, model: LoadedModel, permit: AdmissionPermit
    ) -> None:
        self.model = model
        self.permit = permit
        self.deadline = service.config.deadline
        self._service = service
        self._request = request
        self._connection_state: ConnectionState = request.scope["state"]["connection"]
        self._trace: RequestTrace = request.scope["state"]["trace"]
        self._pending_images: set[PendingImage[Any, Any]] = set()
        self._is_cancelled = self._connection_state.is_disconnected
        self._response_owns_permit = False

    def __enter__(self) -> Self:
        self._connection_state.on_disconnect = self._cancel
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        self._connection_state.on_disconnect = None
        self._service.models.release(self.model)
        if not self._response_owns_permit:
            self.permit.release()

    async def read_body(self) -> bytes:
        return await read_body(self._request, self.permit, self._service.config)

    async def detect_images[Converted](
        self,
        uploads: Sequence[Upload],
        options: ResolvedOptions,
        convert: ResultConverter[Result, Converted],
    ) -> list[Converted | Problem]:
        """Return a result or an error for each upload, in order."""
        if len(uploads) == 1:  # the common case, which needs no extra task
            return [await self.process_image(self.model.submit, uploads[0], options, convert)]
        outcomes: dict[int, Converted | Problem] = {}
        pending_uploads = enumerate(uploads)

        async def process_uploads() -> None:
            for index, upload in pending_uploads:
                outcomes[index] = await self.process_image(
                    self.model.submit, upload, options, convert
                )

        # Submit only a few images at a time, so that other requests are interleaved.
        task_count = min(len(uploads), 2 * self.model.concurrency)
        await asyncio.gather(*(process_uploads() for _ in range(task_count)))
        return [outcomes[index] for index in range(len(uploads))]

    async def process_image[Output, Converted](
        self,
        submit: Callable[[ImageTask], Future[Output]],
        upload: Upload,
        options: ResolvedOptions,
        convert: ResultConverter[Output, Converted],
    ) -> Converted | Problem:
        """Submit one image to the model's thread pool, and await its result."""
        if self._is_cancelled:
            raise ClientDisconnect
        if isinstance(upload, BadImage):
            return Problem.from_error(upload)

        def convert_output(output: Output) -> tuple[Converted, int, list[str]]:
            return *convert(output), list_labels(output) if isinstance(output, Result) else []

        task = ImageTask(upload, options)
        image = PendingImage(task, submit(task), convert_output)
        self._pending_images.add(image)
        self._service.deadline_timer.add(image, self.deadline)
        try:
            outcome = await image.completion
        finally:
            self._service.deadline_timer.remove(image)
        self._pending_images.remove(image)
        if self._is_cancelled:
            raise ClientDisconnect
        if outcome is None or task.is_cancelled:
            message = (
                f"Deadline exceeded: the image was queued for {self.deadline:g} s and was not run. "
                "Lower the request rate, add capacity, or raise --deadline."
            )
            return Problem.from_error(DeadlinePassed(message))
        if isinstance(outcome, BaseException):
            return Problem.from_error(outcome)
        converted, size, labels = outcome
        self._service.metrics.record_image(self.permit.model, task)
        self._service.metrics.record_detections(self.permit.model, labels)
        self._trace.record_image(task.stage_seconds)
        self.permit.reserve_response(size)
        return converted

    def build_response(
        self, content: bytes, media_type: str, headers: dict[str, str] | None = None
    ) -> Response:
        """Build the response. A large one holds the permit until it has been sent."""
        if len(content) <= SMALL_RESPONSE_BYTES:
            return Response(content, 200, headers, media_type)
        response = _LargeResponse(content, 200, headers, media_type)
        response.permit = self.permit
        self.permit.set_reservation(len(content))
        self._response_owns_permit = True
        return response

    def _cancel(self) -> None:
        self._is_cancelled = True
        for image in self._pending_images:
            image.cancel()


class _LargeResponse(Response):
    permit: AdmissionPermit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self.body, "more_body": True})
            # `send` returns immediately, but the next call waits for the write buffer to drain.
            await send({"type": "http.response.body", "body": b""})
        finally:
            self.permit.release()
