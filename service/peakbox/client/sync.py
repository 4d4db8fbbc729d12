"""A client for a Peakbox server. It needs no extra."""

import os
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Self, Unpack

from peakbox.card import Card
from peakbox.client.api import Api, Outcome
from peakbox.client.balancer import Balancer
from peakbox.client.server import Server
from peakbox.client.transports import BlockingTransport, run_synchronously
from peakbox.config import DEFAULT_URL
from peakbox.errors import BadParameter, PeakboxError
from peakbox.imaging.inputs import ImageSource
from peakbox.results import DetectKeywords, ModelInfo, Result
from peakbox.streaming import iter_futures
from peakbox.video.api import detect_video

if TYPE_CHECKING:
    from peakbox.video.results import FrameResults

DEFAULT_TIMEOUT = 120
DEFAULT_CONCURRENCY = 16


class Client:
    """A thread-safe client for a Peakbox server.

    `url` may list several replicas. `model` is optional if they have one model or a default.
    With `revision`, detection raises `RevisionMismatch` unless a replica serves that revision.
    `api_key` defaults to PEAKBOX_API_KEY. `timeout` limits, in seconds, each request and the
    retries while a server is overloaded or loading. `reconnect` is how many seconds to retry when
    no server is reachable. `concurrency` is the number of images that `detect_many` keeps in flight
    per server.
    """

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
        key = os.environ.get("PEAKBOX_API_KEY", "") if api_key is None else api_key
        urls = [url] if isinstance(url, str) else url
        if not urls:
            raise BadParameter("url must list at least one server.")
        if concurrency < 1:
            raise BadParameter(f"concurrency must be at least 1, not {concurrency}.")
        servers = [Server(server_url, key.strip(), timeout) for server_url in urls]
        self._transport = BlockingTransport(servers)
        balancer = Balancer(servers, self._transport, timeout, reconnect)
        self._api = Api(balancer, model, concurrency, revision)

    def detect(self, image: ImageSource, **options: Unpack[DetectKeywords]) -> Result:
        """Detect objects in a path, an encoded image, a Pillow image or an RGB array."""
        return run_synchronously(self._api.detect_image(self._api.build_query(options), image))

    def detect_many(
        self, images: Iterable[ImageSource], **options: Unpack[DetectKeywords]
    ) -> Generator[Result | PeakboxError, None, None]:
        """Yield a result per image, in order and concurrently. A bad image yields its error."""
        query, batches = self._api.build_query(options), self._api.split_batches(images)

        def detect_batch(batch: list[ImageSource]) -> list[Outcome]:
            return run_synchronously(self._api.detect_batch(query, batch))

        thread_count = self._api.max_batches_in_flight
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix="peakbox")
        try:
            for future in iter_futures(
                lambda batch: pool.submit(detect_batch, batch), batches, 2 * thread_count
            ):
                yield from future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def detect_video(
        self,
        source: str | os.PathLike[str],
        *,
        every: int = 1,
        track: bool = False,
        keep_images: bool = False,
        **options: Unpack[DetectKeywords],
    ) -> "FrameResults":
        """Yield a result for every `every`th frame of a video, or a camera's latest frames.

        `track` adds a `track_id` to each detection, and `keep_images` an `image` to each result.
        Corrupt frames yield an error. A video with no valid frame raises it.
        """
        return detect_video(self, source, every, track, keep_images, options)

    def models(self) -> list[ModelInfo]:
        return run_synchronously(self._api.list_models())

    @property
    def info(self) -> ModelInfo:
        """The metadata and card of this client's model."""
        return run_synchronously(self._api.get_info())

    @property
    def card(self) -> Card:
        return self.info.card

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
