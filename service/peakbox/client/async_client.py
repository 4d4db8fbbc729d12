"""`Client` for asyncio. Requests run on the event loop, and images are read on threads."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, Self, Unpack

from peakbox.client.api import Outcome
from peakbox.client.sync import DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT, Client
from peakbox.client.transports import AsyncioTransport
from peakbox.config import DEFAULT_URL
from peakbox.errors import PeakboxError
from peakbox.imaging.inputs import ImageSource
from peakbox.results import DetectKeywords, ModelInfo, Result
from peakbox.video.api import detect_video

if TYPE_CHECKING:
    from peakbox.video.results import FrameResult, FrameResults


class AsyncClient:
    """Asynchronous `Client`, with the same arguments. At most `concurrency` calls run."""

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        *,
        model: str | None = None,
        revision: str | None = None,
        api_key: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        reconnect: float = 0,
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> None:
        self._client = Client(
            url,
            model=model,
            revision=revision,
            api_key=api_key,
            timeout=timeout,
            reconnect=reconnect,
            concurrency=concurrency,
        )
        self._transport = AsyncioTransport(concurrency)
        self._api = self._client._api.replace_transport(self._transport)

    async def detect(self, image: ImageSource, **options: Unpack[DetectKeywords]) -> Result:
        """Detect objects in a path, an encoded image, a Pillow image or an RGB array."""
        async with self._transport.get_semaphore():
            return await self._api.detect_image(self._api.build_query(options), image)

    async def detect_many(
        self, images: Iterable[ImageSource], **options: Unpack[DetectKeywords]
    ) -> AsyncGenerator[Result | PeakboxError, None]:
        """Yield a result per image, in order and concurrently. A bad image yields its error."""
        query = self._api.build_query(options)
        semaphore = asyncio.Semaphore(self._api.max_batches_in_flight)

        async def detect_batch(batch: list[ImageSource]) -> list[Outcome]:
            async with semaphore:
                return await self._api.detect_batch(query, batch)

        tasks: deque[asyncio.Task[list[Outcome]]] = deque()
        try:
            async with aclosing(_iterate_on_thread(self._api.split_batches(images))) as batches:
                async for batch in batches:
                    tasks.append(asyncio.create_task(detect_batch(batch)))
                    if len(tasks) >= 2 * self._api.max_batches_in_flight:
                        for outcome in await tasks.popleft():
                            yield outcome
            while tasks:
                for outcome in await tasks.popleft():
                    yield outcome
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def detect_video(
        self,
        source: str | os.PathLike[str],
        *,
        every: int = 1,
        track: bool = False,
        keep_images: bool = False,
        **options: Unpack[DetectKeywords],
    ) -> AsyncGenerator["FrameResult | PeakboxError", None]:
        """Yield a result for every `every`th frame of a video, or a camera's latest frames.

        The arguments and errors are those of `Client.detect_video`.
        """
        stop = threading.Event()

        # The decoder and the tracker block, so the whole pipeline runs on threads, on a `Client`.
        def generate_results() -> "FrameResults":
            yield from detect_video(self._client, source, every, track, keep_images, options, stop)

        try:
            async with aclosing(_iterate_on_thread(generate_results())) as outcomes:
                async for outcome in outcomes:
                    yield outcome
        finally:
            stop.set()  # or a cancelled task would leave the thread waiting for a lost camera

    async def models(self) -> list[ModelInfo]:
        async with self._transport.get_semaphore():
            return await self._api.list_models()

    async def info(self) -> ModelInfo:
        """Return the metadata and card of this client's model."""
        async with self._transport.get_semaphore():
            return await self._api.get_info()

    async def aclose(self) -> None:
        self._client.close()
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def _iterate_on_thread[Item](
    items: Generator[Item, None, None],
) -> AsyncGenerator[Item, None]:
    # One thread, so that `close` runs after a step that a cancelled task left running.
    executor = ThreadPoolExecutor(1, thread_name_prefix="peakbox")
    try:
        while (item := await asyncio.wrap_future(executor.submit(next, items, None))) is not None:
            yield item
    finally:
        executor.submit(items.close)
        executor.shutdown(wait=False)
