"""Dynamic batching with no fixed delay: an idle execution slot starts with the queued items."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Protocol

# An item's result and the size of its batch, or the batch's error.
type Outcome[Result] = tuple[Result, int] | Exception
# Called once for each item, on the thread that ran its batch. It must not block or raise.
type Callback[Result] = Callable[[Outcome[Result]], object]
type _RunBatch = Callable[[], None]


class ExecutionSlot[Item, Result](Protocol):
    """Runs one batch at a time, and returns the results in the order of the items."""

    max_batch: int

    def run(self, items: Sequence[Item]) -> Sequence[Result]: ...


def unwrap_outcome[Result](outcome: Outcome[Result]) -> tuple[Result, int]:
    """Return the result and the batch size, or raise the error."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Request[Item, Result](NamedTuple):
    item: Item
    on_done: Callback[Result]
    schedule: Callable[[_RunBatch], object]  # called if this request is the first of its batch
    flush: Callable[[], object] | None = None


class Batcher[Item, Result]:
    """A queue with no threads of its own: the first caller in a batch runs it for the others.

    With an execution slot for each caller, as on a CPU, an image never changes threads.
    """

    def __init__(self, slots: Sequence[ExecutionSlot[Item, Result]]) -> None:
        self._idle_slots = deque(slots)
        self._waiting: deque[_Request[Item, Result]] = deque()
        self._lock = threading.Lock()
        self._max_batch = max(slot.max_batch for slot in slots)
        self._batch_started = threading.Condition(self._lock)

    def run(self, item: Item) -> tuple[Result, int]:
        """Wait for the item's result, and return it with the size of its batch."""
        inbox: SimpleQueue[_RunBatch | Outcome[Result]] = SimpleQueue()
        self._enqueue(_Request(item, inbox.put, inbox.put))
        while not isinstance(message := inbox.get(), tuple | Exception):
            message()
        return unwrap_outcome(message)

    def submit(
        self,
        item: Item,
        on_done: Callback[Result],
        executor: Executor,
        flush: Callable[[], object] | None = None,
    ) -> None:
        """Queue the item without waiting. If it is the first of its batch, `executor` runs that.

        Each distinct `flush` of a batch is called once, after the batch's last `on_done`.
        """
        self._enqueue(_Request(item, on_done, executor.submit, flush))

    def wait_if_backlogged(self) -> None:
        """Wait until the next batch starts, if enough items to fill it are already queued."""
        with self._lock:
            if len(self._waiting) >= self._max_batch:
                self._batch_started.wait()

    def _enqueue(self, request: _Request[Item, Result]) -> None:
        with self._lock:
            self._waiting.append(request)
            self._dispatch_batch()

    def _dispatch_batch(self) -> None:
        if self._idle_slots and self._waiting:
            slot = self._idle_slots.popleft()
            batch_size = min(slot.max_batch, len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(batch_size)]
            batch[0].schedule(partial(self._run_batch, slot, batch))
            self._batch_started.notify_all()

    def _run_batch(
        self, slot: ExecutionSlot[Item, Result], batch: list[_Request[Item, Result]]
    ) -> None:
        try:
            results = slot.run([request.item for request in batch])
            completed = list(zip(batch, results, strict=True))
        except BaseException as error:
            self._release_slot(slot, failed=True)
            is_interrupt = not isinstance(error, Exception)
            for request in batch:
                request.on_done(error if isinstance(error, Exception) else RuntimeError(error))
            if is_interrupt:
                raise
        else:
            self._release_slot(slot, failed=False)
            for request, result in completed:
                request.on_done((result, len(batch)))
        finally:
            for flush in {request.flush for request in batch if request.flush}:
                flush()

    def _release_slot(self, slot: ExecutionSlot[Item, Result], failed: bool) -> None:
        with self._lock:
            if failed:  # it runs next, so that the health probe after a failure tests it
                self._idle_slots.appendleft(slot)
            else:
                self._idle_slots.append(slot)
            self._dispatch_batch()
