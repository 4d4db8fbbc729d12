"""The server's HTTP API, as coroutines that `Client` and `AsyncClient` both run."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self
from urllib.parse import quote

from peakbox.client.balancer import Balancer
from peakbox.client.server import BUSY_STATUSES
from peakbox.client.transports import Transport
from peakbox.errors import (
    BadImage,
    BadParameter,
    ModelError,
    PeakboxError,
    TooLarge,
    build_error_from_status,
)
from peakbox.imaging.inputs import ImageSource, to_file_bytes
from peakbox.results import DetectKeywords, ModelInfo, Result, parse_options
from peakbox.revisions import matches_revision, validate_revision
from peakbox.streaming import iter_image_copies

type Query = dict[str, Any]
type Outcome = Result | PeakboxError


@dataclass(frozen=True)
class Api:
    balancer: Balancer
    model: str | None
    concurrency: int
    revision: str | None = None

    @property
    def batch_size(self) -> int:
        """Images per request, to amortize an overhead comparable to a small model's inference."""
        return max(1, min(self.concurrency // 4, 8))

    @property
    def max_batches_in_flight(self) -> int:
        """Several batches per server, so that none is idle."""
        return self.concurrency // self.batch_size * len(self.balancer.servers)

    def replace_transport(self, transport: Transport) -> Self:
        return replace(self, balancer=replace(self.balancer, transport=transport))

    def build_query(self, options: DetectKeywords) -> Query:
        query = parse_options(options).model_dump(exclude_defaults=True)
        target = {"model": self.model, "revision": self.revision}
        return query | {name: value for name, value in target.items() if value is not None}

    def split_batches(
        self, images: Iterable[ImageSource]
    ) -> Generator[list[ImageSource], None, None]:
        sources = iter_image_copies(images)
        while batch := list(islice(sources, self.batch_size)):
            yield batch

    async def list_models(self) -> list[ModelInfo]:
        return [ModelInfo.model_validate(entry) for entry in (await self._get_listing())["models"]]

    async def get_info(self) -> ModelInfo:
        name = self.model or (await self._get_listing())["default"]
        if name is None:
            names = ", ".join(info.name for info in await self.list_models())
            raise BadParameter(f"Several models are served. Set `model` to one of: {names}.")
        responses = await self.balancer.get_from_each(f"/v1/models/{quote(name, safe='')}")
        infos = {
            url: ModelInfo.model_validate_json(response.content)
            for url, response in responses.items()
        }
        if self.revision is not None:  # during a rollout, only some replicas serve it
            matching = (
                info for info in infos.values() if matches_revision(info.revision, self.revision)
            )
            info = next(matching, next(iter(infos.values())))
            validate_revision(name, info.revision, self.revision)
            return info
        if len({info.revision for info in infos.values()}) > 1:
            revisions = ", ".join(f"{info.revision} at {url}" for url, info in infos.items())
            raise ModelError(f"The servers have different revisions of {name}: {revisions}.")
        return next(iter(infos.values()))

    async def detect_image(self, query: Query, image: ImageSource) -> Result:
        if not isinstance(image, bytes):
            source = image
            image = await self.balancer.transport.run_blocking(lambda: to_file_bytes(source))
        response = await self.balancer.post("/v1/detect", params=query, content=image)
        return Result.model_validate_json(response.content)

    async def detect_batch(self, query: Query, images: list[ImageSource]) -> list[Outcome]:
        loaded = await self.balancer.transport.run_blocking(lambda: list(map(_load_file, images)))
        files = [file for file in loaded if isinstance(file, bytes)]
        outcomes = iter(await self._post_batch(query, files))
        return [next(outcomes) if isinstance(file, bytes) else file for file in loaded]

    async def _get_listing(self) -> Any:
        return next(iter((await self.balancer.get_from_each("/v1/models")).values())).json()

    async def _post_batch(self, query: Query, files: list[bytes]) -> list[Outcome]:
        if not files:
            return []
        form = [("images", ("image", file, "application/octet-stream")) for file in files]
        try:
            response = await self.balancer.post("/v1/detect/batch", params=query, files=form)
        except TooLarge as error:  # for the server's limits, or a proxy's
            if len(files) == 1:
                return [error]
            return [outcome for file in files for outcome in await self._post_batch(query, [file])]
        return [
            await self._resolve_entry(query, file, entry)
            for file, entry in zip(files, response.json()["results"], strict=True)
        ]

    async def _resolve_entry(self, query: Query, file: bytes, entry: Any) -> Outcome:
        if "error" not in entry:
            return Result.model_validate(entry)
        if entry["error"]["status"] not in BUSY_STATUSES:
            return build_error_from_status(entry["error"]["status"], entry["error"]["detail"])
        try:
            return await self.detect_image(query, file)  # which retries while the server is busy
        except (BadImage, BadParameter, TooLarge) as error:
            return error


def _load_file(image: ImageSource) -> bytes | PeakboxError:
    try:
        return to_file_bytes(image)
    except (BadImage, TooLarge) as error:
        return error
