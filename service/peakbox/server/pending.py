"""Images that are in a model's thread pool, as the event loop awaits them."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from peakbox.pipeline.task import ImageTask


class PendingImage[Output, Converted]:
    """A submitted image. `completion` gets its converted output, its error, or None if cancelled.

    `convert` runs on the thread that computed the output, which has it in its CPU cache.
    """

    def __init__(
        self, task: ImageTask, future: Future[Output], convert: Callable[[Output], Converted]
    ) -> None:
        self.task = task
        self._loop = asyncio.get_running_loop()
        self.completion: asyncio.Future[Converted | BaseException | None]
        self.completion = self._loop.create_future()
        self._future: Future[Output] | None = future
        self._convert = convert
        future.add_done_callback(self._complete_threadsafe)

    def cancel(self) -> None:
        """Cancel the task. A stage that is already running finishes, but is not awaited."""
        self.task.cancel()
        if future := self._future:
            future.cancel()
        self._complete(None)

    def _complete_threadsafe(self, future: Future[Output]) -> None:
        self._future = None  # breaks the cycle through its callback, which would retain the image
        if future.cancelled():
            return
        outcome: Converted | BaseException
        try:
            outcome = future.exception() or self._convert(future.result())
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the event loop is closed after shutdown
            self._loop.call_soon_threadsafe(self._complete, outcome)

    def _complete(self, outcome: Converted | BaseException | None) -> None:
        if not self.completion.done():
            self.completion.set_result(outcome)


class DeadlineTimer:
    """Cancels images that have not started in time. A timer for each would cost more."""

    def __init__(self) -> None:
        self._deadlines: dict[PendingImage[Any, Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    def add(self, image: PendingImage[Any, Any], seconds: float) -> None:
        deadline = self._deadlines[image] = time.monotonic() + seconds
        if deadline < self._timer_deadline:
            self._set_timer(deadline)

    def remove(self, image: PendingImage[Any, Any]) -> None:
        self._deadlines.pop(image, None)

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_deadline, delay = deadline, deadline - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(delay, self._cancel_overdue_images)

    def _cancel_overdue_images(self) -> None:
        self._timer_deadline, now = math.inf, time.monotonic()
        for image in [image for image, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[image]
            if not image.task.is_started:
                image.cancel()
        if self._deadlines:
            self._set_timer(min(self._deadlines.values()))
