"""A model's engines, one for each input shape, each behind a batching queue."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from peakbox.boxes.postprocess import Candidates
from peakbox.config import EngineConfig
from peakbox.engine import start_engine
from peakbox.engine.batcher import Batcher, Callback
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.status import EngineStatus
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.model_file import ModelFile
from peakbox.type_aliases import Size

if TYPE_CHECKING:
    from peakbox.engine.session import Engine


class ModelRunner(Protocol):
    """Runs one model's images, in this process or in another."""

    device: str
    concurrency: int  # the number of images in flight that saturates it
    is_remote: bool  # if so, `submit` blocks while `concurrency` images are in flight

    @property
    def status(self) -> EngineStatus:
        """The graph that is currently running."""

    def run(self, image: PreprocessedImage) -> tuple[Candidates, int]: ...

    def submit(self, image: PreprocessedImage, on_done: Callback[Candidates]) -> None: ...

    def close(self) -> None: ...


# The int is the number of cores that this process has for decoding and inference.
RunnerFactory = Callable[[ModelFile, EngineConfig, int, InFlightCounter], ModelRunner]


class LocalRunner:
    """Runs a model in this process."""

    is_remote = False

    def __init__(
        self, file: ModelFile, config: EngineConfig, core_count: int, in_flight: InFlightCounter
    ) -> None:
        # The engine with the key None takes every shape that has no engine of its own.
        self._engines: dict[Size | None, Engine] = {}
        with ExitStack() as on_failure:
            for variant in file.list_variants():
                spec = variant.card.input
                shape = None if spec.is_dynamic else (spec.width, spec.height)
                self._engines[shape] = start_engine(variant, config, core_count, in_flight)
                on_failure.callback(self._engines[shape].close)
            on_failure.pop_all()
        self._batchers = {
            shape: Batcher(engine.execution_slots) for shape, engine in self._engines.items()
        }
        engine = next(iter(self._engines.values()))
        self.device = engine.device
        self._statuses = {
            shape: (engine.status, engine.final_status) for shape, engine in self._engines.items()
        }
        self._final_statuses = [final for _, final in self._statuses.values() if final]
        self._status_lock = threading.Lock()  # each shape finishes autotuning in its own thread
        self.status = self._compute_status()
        self.add_status_callback(lambda: None)
        self.pin_memory = engine.pin_memory
        # Each image occupies a thread, so full batches need `capacity` threads, plus some to decode
        # the next images meanwhile.
        capacity = sum(slot.max_batch for slot in engine.execution_slots)
        is_batching = capacity > len(engine.execution_slots)
        self.concurrency = capacity + core_count if is_batching else max(capacity, core_count)
        self._executor = ThreadPoolExecutor(self.concurrency, thread_name_prefix="peakbox-batch")

    def add_status_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` after each change of `status`, and at once for each earlier change."""

        def update_status(_: object) -> None:
            with self._status_lock:
                self.status = self._compute_status()
            callback()

        for final in self._final_statuses:
            final.add_done_callback(update_status)

    def run(self, image: PreprocessedImage) -> tuple[Candidates, int]:
        """Wait for an image's candidates, and return them with the size of its batch."""
        return self._get_batcher(image).run(image)

    def submit(
        self,
        image: PreprocessedImage,
        on_done: Callback[Candidates],
        flush: Callable[[], object] | None = None,
    ) -> None:
        """Queue an image without blocking. See `Batcher.submit`."""
        self._get_batcher(image).submit(image, on_done, self._executor, flush)

    def wait_if_backlogged(self, image: PreprocessedImage) -> None:
        """Wait for the next batch of the shape of `image` to start, if it is already full."""
        self._get_batcher(image).wait_if_backlogged()

    def close(self) -> None:
        self._executor.shutdown()
        for engine in self._engines.values():
            engine.close()
        self._engines, self._batchers = {}, {}

    def _compute_status(self) -> EngineStatus:
        """Return the first input shape's status, or each shape's while only some are autotuned."""
        is_autotuning = not all(final.done() for final in self._final_statuses)
        statuses = {
            shape: final.result() if final and final.done() else initial
            for shape, (initial, final) in self._statuses.items()
        }
        first = next(iter(statuses.values()))
        if not is_autotuning or len(set(statuses.values())) == 1:
            return first
        graphs = [
            f"{'x'.join(map(str, shape or ['any']))}: {status.graph}"
            for shape, status in statuses.items()
        ]
        return first._replace(graph="; ".join(graphs))

    def _get_batcher(self, image: PreprocessedImage) -> Batcher[PreprocessedImage, Candidates]:
        return self._batchers[image.shape if image.shape in self._batchers else None]
