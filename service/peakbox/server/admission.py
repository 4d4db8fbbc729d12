"""Admission control: per-model limits on in-flight requests and on the memory that they use."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from peakbox.errors import Overloaded, TooLarge
from peakbox.server.config import ServerConfig
from peakbox.server.connections import ConnectionState
from peakbox.system.memory import get_usable_memory

BODY_COPY_COUNT = 3  # alive simultaneously: the raw body, the parsed body, and the image files
SMALL_RESPONSE_BYTES = 64 * 1024  # responses up to this size are exempt from the memory limit
UNAUTHENTICATED_QUEUE = "(deepstack)"  # the `model` label of forms whose API key is not read yet

_REQUEST_MEMORY_FRACTION = 0.25  # of the memory limit; the rest is for decoding
_MAX_UNAUTHENTICATED_FRACTION = 0.5  # of request memory, while no other request needs it
_GUARANTEED_QUOTA_FRACTION = 0.1  # of a model's quota, even while another model uses the rest
_ADMITTED_CONNECTION_FRACTION = 0.75  # the rest are for health checks and rejections
_MEMORY_FULL_MESSAGE = (
    "In-flight requests have exhausted the server's memory (--max-memory-mb). Retry later."
)


def split_memory_limit(config: ServerConfig) -> tuple[float, float]:
    """Return a worker's separate limits, in bytes, for requests and for decoding."""
    total_bytes = config.max_memory_mb * 1e6 if config.max_memory_mb else get_usable_memory() / 2
    worker_bytes = total_bytes / config.workers
    return worker_bytes * _REQUEST_MEMORY_FRACTION, worker_bytes * (1 - _REQUEST_MEMORY_FRACTION)


class BodyMemoryTracker(Protocol):
    """Memory accounting for one request body. Both methods raise if it does not fit."""

    def validate_body_size(self, size: int) -> None:
        """Reject a body that would not fit. Reserve nothing: Content-Length is untrusted."""

    def reserve_body(self, size: int) -> None:
        """Reserve memory for the `size` bytes received so far."""


class AdmissionController:
    """Per-model request counts and memory quotas, so a slow model cannot starve others.

    Only the event loop uses this, so it needs no lock.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.max_bytes = split_memory_limit(config)[0]
        self.queue_depths: Counter[str] = Counter()
        self.reserved_bytes = 0
        self._max_queue = config.max_queue
        self._max_admitted = int(config.max_connections * _ADMITTED_CONNECTION_FRACTION)
        self._admitted_count = 0
        self._bytes_by_model: Counter[str] = Counter()
        self._unauthenticated_forms: dict[_UnauthenticatedForm, None] = {}  # oldest first

    def admit(
        self, model: str, model_count: int, connection_state: ConnectionState
    ) -> "AdmissionPermit":
        """Acquire a slot in the queue of `model`, one of `model_count` served models."""
        depth = self.queue_depths[model]
        capacity = min(self._max_queue, max(1, self._max_admitted // model_count))
        if depth >= capacity or self._admitted_count >= self._max_admitted:
            raise Overloaded(
                f"The queue for {model} is full: {depth} requests in flight (--max-queue). "
                "Retry later."
            )
        self.queue_depths[model] += 1
        self._admitted_count += 1
        return AdmissionPermit(self, model, self.max_bytes / model_count, connection_state)

    def release(self, permit: "AdmissionPermit") -> None:
        self.adjust_reservation(permit.model, -permit.reserved_bytes)
        self.queue_depths[permit.model] -= 1
        self._admitted_count -= 1

    def validate_capacity(self, permit: "AdmissionPermit", size: int) -> None:
        """Raise `Overloaded` unless `size` bytes fit. A model's only request may exceed quota."""
        other_bytes = self._bytes_by_model[permit.model] - permit.reserved_bytes
        if other_bytes + size <= permit.quota_bytes * _GUARANTEED_QUOTA_FRACTION:
            return
        authenticated_bytes = self.reserved_bytes - self._bytes_by_model[UNAUTHENTICATED_QUEUE]
        exceeds_limit = authenticated_bytes - permit.reserved_bytes + size > self.max_bytes
        exceeds_quota = other_bytes > 0 and other_bytes + size > permit.quota_bytes
        if exceeds_limit or exceeds_quota:
            raise Overloaded(_MEMORY_FULL_MESSAGE)

    def adjust_reservation(self, model: str, delta_bytes: int) -> None:
        self._bytes_by_model[model] += delta_bytes
        self.reserved_bytes += delta_bytes
        if delta_bytes > 0 and self._unauthenticated_forms:
            self._evict_unauthenticated_forms()

    @asynccontextmanager
    async def admit_unauthenticated(self) -> AsyncIterator[BodyMemoryTracker]:
        """Track a form that contains its own API key, and cancel the block upon eviction.

        The oldest form is evicted first, so stalled uploads cannot block active ones.
        """
        self.queue_depths[UNAUTHENTICATED_QUEUE] += 1
        try:
            async with asyncio.timeout(None) as cancel_scope:
                form = _UnauthenticatedForm(self, cancel_scope)
                self._unauthenticated_forms[form] = None
                try:
                    yield form
                finally:
                    self._release_form(form)
        except TimeoutError:
            raise Overloaded(_MEMORY_FULL_MESSAGE) from None
        finally:
            self.queue_depths[UNAUTHENTICATED_QUEUE] -= 1

    def _evict_unauthenticated_forms(self) -> None:
        max_form_bytes = self.max_bytes * _MAX_UNAUTHENTICATED_FRACTION
        while (
            self.reserved_bytes > self.max_bytes
            or self._bytes_by_model[UNAUTHENTICATED_QUEUE] > max_form_bytes
        ):
            evictable = (form for form in self._unauthenticated_forms if form.reserved_bytes)
            oldest = next(evictable, None)
            if oldest is None:
                return
            self._release_form(oldest)
            oldest.evict()

    def _release_form(self, form: "_UnauthenticatedForm") -> None:
        if form in self._unauthenticated_forms:
            del self._unauthenticated_forms[form]
            self.adjust_reservation(UNAUTHENTICATED_QUEUE, -form.reserved_bytes)


class AdmissionPermit:
    """An admitted request's queue slot, and the memory reserved for its body and response."""

    def __init__(
        self,
        admission: AdmissionController,
        model: str,
        quota_bytes: float,
        connection_state: ConnectionState,
    ) -> None:
        self.model = model
        self.quota_bytes = quota_bytes
        self.reserved_bytes = 0
        self._admission = admission
        self._connection_state = connection_state
        self._body_bytes = 0
        self._response_bytes = 0
        connection_state.is_admitted = True

    def validate_body_size(self, size: int) -> None:
        _validate_body_fits(size, self._admission.max_bytes)
        self._admission.validate_capacity(self, size * BODY_COPY_COUNT)

    def reserve_body(self, size: int) -> None:
        self.validate_body_size(size)
        self._body_bytes = size
        self.set_reservation(size * BODY_COPY_COUNT)

    def reserve_response(self, size: int) -> None:
        """Reserve `size` more bytes for one image's result. One copy of the body remains."""
        self._response_bytes += size
        required_bytes = max(self.reserved_bytes, self._body_bytes + self._response_bytes)
        if self._response_bytes > SMALL_RESPONSE_BYTES:
            if required_bytes > self._admission.max_bytes:
                raise TooLarge(
                    "The response exceeds the server's memory limit. Raise min_score, lower "
                    "max_detections, send fewer images per request, or raise --max-memory-mb."
                )
            self._admission.validate_capacity(self, required_bytes)
        self.set_reservation(required_bytes)

    def set_reservation(self, size: int) -> None:
        self._admission.adjust_reservation(self.model, size - self.reserved_bytes)
        self.reserved_bytes = size

    def release(self) -> None:
        self._admission.release(self)
        self._connection_state.is_admitted = False


class _UnauthenticatedForm:
    def __init__(self, admission: AdmissionController, cancel_scope: asyncio.Timeout) -> None:
        self.reserved_bytes = 0
        self._admission = admission
        self._cancel_scope = cancel_scope
        self._is_evicted = False

    def validate_body_size(self, size: int) -> None:
        _validate_body_fits(size, self._admission.max_bytes * _MAX_UNAUTHENTICATED_FRACTION)

    def reserve_body(self, size: int) -> None:
        self.validate_body_size(size)
        if not self._is_evicted:
            delta_bytes = size * BODY_COPY_COUNT - self.reserved_bytes
            self.reserved_bytes += delta_bytes
            self._admission.adjust_reservation(UNAUTHENTICATED_QUEUE, delta_bytes)
        if self._is_evicted:  # possibly by the reservation above
            raise Overloaded(_MEMORY_FULL_MESSAGE)

    def evict(self) -> None:
        self._is_evicted = True
        self._cancel_scope.reschedule(0)


def _validate_body_fits(size: int, max_bytes: float) -> None:
    if size * BODY_COPY_COUNT > max_bytes:
        max_body_mb = max_bytes / BODY_COPY_COUNT / 1e6
        raise TooLarge(
            f"The request body exceeds the {max_body_mb:.3g} MB that fit in the server's memory "
            "limit. Send a smaller request, or raise --max-memory-mb."
        )
