"""In-process inference."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from peakbox.card import Card
from peakbox.config import BackendChoice, DeviceChoice, EngineConfig
from peakbox.errors import PeakboxError, SetupError
from peakbox.imaging.inputs import ImageSource
from peakbox.loaded_model import LoadedModel, SharedResources
from peakbox.pipeline.task import ImageTask, ResolvedOptions
from peakbox.ray_batches import Columns, detect_columns
from peakbox.results import DetectKeywords, ModelInfo, Result, parse_options
from peakbox.store.locate import resolve_model_path
from peakbox.streaming import iter_results
from peakbox.system.forks import keep_after_fork
from peakbox.video.api import detect_video

if TYPE_CHECKING:
    from peakbox.video.results import FrameResults


class Detector:
    """A model that is loaded and warmed up in this process. It is thread-safe.

    `model` is a file written by `peakbox export`, or the name of a pulled or shipped model.
    With `revision`, it raises `RevisionMismatch` unless the file has that revision.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: DeviceChoice = EngineConfig.device,
        backend: BackendChoice = EngineConfig.backend,
        threads: int | None = EngineConfig.threads,
        target_latency: float = EngineConfig.target_latency,
        max_batch: int | None = EngineConfig.max_batch,
        tf32: bool = EngineConfig.tf32,
        bf16: bool = EngineConfig.bf16,
        fp16: bool = EngineConfig.fp16,
        rewrite: bool = EngineConfig.rewrite,
        max_pixels: int = EngineConfig.max_pixels,
    ) -> None:
        config = EngineConfig(
            device=device,
            backend=backend,
            threads=threads,
            target_latency=target_latency,
            max_batch=max_batch,
            tf32=tf32,
            bf16=bf16,
            fp16=fp16,
            rewrite=rewrite,
            max_pixels=max_pixels,
        )
        self._pid = os.getpid()
        self._model = LoadedModel(resolve_model_path(model), config, SharedResources(), revision)
        keep_after_fork(self._model)

    @property
    def info(self) -> ModelInfo:
        return self._model.info

    @property
    def card(self) -> Card:
        return self._model.card

    def detect(self, image: ImageSource, **options: Unpack[DetectKeywords]) -> Result:
        """Detect objects in `image`: a path, file bytes, a Pillow image or an RGB array."""
        resolved_options = self._resolve_options(options)
        return self._model.submit(ImageTask(image, resolved_options)).result()

    def detect_many(
        self, images: Iterable[ImageSource], **options: Unpack[DetectKeywords]
    ) -> Iterator[Result | PeakboxError]:
        """Yield a result per image, in order, using all cores. A bad image yields its error."""
        resolved_options = self._resolve_options(options)

        def submit_image(image: ImageSource) -> Future[Result]:
            return self._model.submit(ImageTask(image, resolved_options))

        return iter_results(submit_image, images, 2 * self._model.concurrency)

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

    def __call__(self, batch: Columns, **options: Unpack[DetectKeywords]) -> Columns:
        """Run detection on a column batch, as an actor for Ray Data's `map_batches`."""
        return detect_columns(partial(self.detect_many, **options), batch)

    def close(self) -> None:
        """Finish the requests in flight, and release the threads and the device."""
        if self._pid == os.getpid():
            self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resolve_options(self, options: DetectKeywords) -> ResolvedOptions:
        if self._pid != os.getpid():
            raise SetupError(
                "This Detector was created before the process forked, and threads do not survive a "
                "fork. Create it in each child process, e.g. in a pool's initializer, a "
                "DataLoader's worker_init_fn or gunicorn's post_fork."
            )
        return self._model.resolve_options(parse_options(options))
