"""The inference pipeline from image to detections, shared by HTTP, the CLI and Python."""

import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from peakbox.boxes.postprocess import Candidates, PostprocessConfig, build_truncation_notes
from peakbox.boxes.roi import offset_detections
from peakbox.boxes.scales import select_multiscale_detections
from peakbox.config import EngineConfig
from peakbox.engine.batcher import Outcome, unwrap_outcome
from peakbox.engine.health import RunMonitor
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.runner import LocalRunner, RunnerFactory
from peakbox.imaging.decode import DecodedImage, MinSizeCallback, Pixels
from peakbox.imaging.resize import PreprocessedImage
from peakbox.notes import Note, NoteCode
from peakbox.pipeline.decoder import TaskDecoder
from peakbox.pipeline.task import ImageTask, ResolvedOptions
from peakbox.pipeline.tiling import TiledDetector
from peakbox.results import Detection, ModelInfo, Options, Result
from peakbox.revisions import validate_revision
from peakbox.store.model_file import read_model_file
from peakbox.store.zoo import describe_legacy_defect
from peakbox.system.cores import count_usable_cores
from peakbox.system.memory import MemoryBudget, Reservation
from peakbox.type_aliases import Size

Output = TypeVar("Output")

log = logging.getLogger("peakbox")


def get_model_name(path: Path) -> str:
    """Return the stem of `path`, with bytes that are not UTF-8 backslash-escaped."""
    return os.fsencode(path.stem).decode(errors="backslashreplace")


@dataclass(frozen=True)
class SharedResources:
    """Resources shared by all models of one server."""

    memory: MemoryBudget = field(
        default_factory=lambda: MemoryBudget(math.inf)
    )  # for decoded images
    in_flight: InFlightCounter = field(default_factory=InFlightCounter)
    open_runner: RunnerFactory = LocalRunner  # a worker's models run in other processes


class LoadedModel:
    """A model that is loaded and warmed up on its device, with its thread pools."""

    def __init__(
        self,
        path: Path,
        config: EngineConfig,
        resources: SharedResources,
        revision: str | None = None,
    ) -> None:
        file = read_model_file(path)
        validate_revision(file.name, file.revision, revision)
        if warning := describe_legacy_defect(file.name, file.card):
            log.warning("%s Run `peakbox pull %s` to update it.", warning, file.name)
        core_count = config.threads or count_usable_cores()
        self._runner = resources.open_runner(file, config, core_count, resources.in_flight)
        self.monitor = RunMonitor(self._runner, file.card.input)
        self.card = file.card
        self._info = ModelInfo(
            name=get_model_name(path),
            revision=file.revision,
            device=self._runner.device,
            **self._runner.status._asdict(),
            card=file.card,
        )
        self.concurrency = self._runner.concurrency
        self._last_resolved: tuple[Options, ResolvedOptions] | None = None
        self._in_flight = resources.in_flight
        self._decoder = TaskDecoder(core_count, config.max_pixels, resources.memory)
        self._tiled_detector = TiledDetector(
            self.monitor, file.card.input, self.concurrency, resources.memory, resources.in_flight
        )
        self._pool = ThreadPoolExecutor(self.concurrency, thread_name_prefix="peakbox")
        # With a remote engine, an image occupies one of these threads only until it is sent.
        self._send_pool = ThreadPoolExecutor(core_count, thread_name_prefix="peakbox-send")
        self._is_pipelined = self._runner.is_remote and len(file.card.input.scales) <= 1

    @property
    def info(self) -> ModelInfo:
        if self._runner.status.graph != self._info.graph:  # background autotuning has ended
            self._info = self._info.model_copy(update=self._runner.status._asdict())
        return self._info

    def resolve_options(self, options: Options) -> ResolvedOptions:
        last = self._last_resolved  # a server's requests mostly share one cached `options`
        if last is None or last[0] is not options:
            config = PostprocessConfig.from_options(self.card, options)
            resolved = ResolvedOptions(config, options.tile, options.roi, options.page)
            last = self._last_resolved = options, resolved
        return last[1]

    def submit(self, task: ImageTask) -> Future[Result]:
        if self._is_pipelined and not task.options.tile:
            future: Future[Result] = Future()
            self._send_pool.submit(self._send_image, task, future)
            return future
        future = self._pool.submit(
            self._decode_and_detect_tiles if task.options.tile else self._detect, task
        )
        self._in_flight.track_future(future)
        return future

    def submit_decode(
        self,
        task: ImageTask,
        get_min_size: MinSizeCallback,
        convert: Callable[[DecodedImage], Output],
    ) -> Future[Output]:
        """Decode an image within the usual limits, and return `convert(image)`. No inference."""
        return self._pool.submit(self._decoder.convert_image, task, get_min_size, convert)

    def submit_render(
        self, task: ImageTask, render: Callable[[Pixels, Result], Output]
    ) -> Future[Output]:
        """Decode once at full resolution, detect, and return `render(pixels, result)`."""

        def detect_and_render() -> Output:
            with self._decoder.open_full_image(task) as (image, reservation):
                if task.options.tile:
                    result = self._detect_tiles(task, image, reservation)
                else:
                    task.decoded_image = image
                    try:
                        result = self._detect(task)
                    finally:
                        task.decoded_image = None
                with self._decoder.semaphore:
                    output = render(image.pixels, result)
            task.finish_stage("render")
            return output

        future = self._pool.submit(detect_and_render)
        self._in_flight.track_future(future)
        return future

    def close(self) -> None:
        """Finish the requests in flight, and release the threads and the device."""
        self._send_pool.shutdown()
        self._pool.shutdown()
        self._tiled_detector.close()
        self._runner.close()

    def _detect(self, task: ImageTask) -> Result:
        inputs, notes = self._decoder.preprocess_image(task, self.card.input)
        outputs = task.run_inference(self.monitor, inputs)
        return self._build_result(task, inputs, outputs, notes)

    def _send_image(self, task: ImageTask, future: Future[Result]) -> None:
        """Run `_detect` asynchronously, finishing on the thread that receives the candidates."""

        def finish_detection(outcome: Outcome[Candidates]) -> None:
            try:
                candidates, task.batch_size = unwrap_outcome(outcome)
                future.set_result(self._build_result(task, inputs, [candidates], notes))
            except Exception as error:
                future.set_exception(error)

        if not future.set_running_or_notify_cancel():
            return
        try:
            inputs, notes = self._decoder.preprocess_image(task, self.card.input)
            task.raise_if_cancelled()
        except Exception as error:
            future.set_exception(error)
        else:
            self.monitor.submit(inputs[0], finish_detection)

    def _build_result(
        self,
        task: ImageTask,
        inputs: list[PreprocessedImage],
        outputs: list[Candidates],
        notes: tuple[Note, ...],
    ) -> Result:
        task.finish_stage("infer")
        detections = select_multiscale_detections(outputs, inputs, task.options.postprocess)
        limit_notes = build_truncation_notes(outputs, detections, task.options.postprocess)
        task.finish_stage("nms")
        return self._create_result(
            task, inputs[0].transform.image_size, detections, [*notes, *limit_notes]
        )

    def _decode_and_detect_tiles(self, task: ImageTask) -> Result:
        with self._decoder.open_full_image(task) as (image, reservation):
            return self._detect_tiles(task, image, reservation)

    def _detect_tiles(
        self, task: ImageTask, image: DecodedImage, reservation: Reservation
    ) -> Result:
        detections, notes = self._tiled_detector.detect_objects(
            task, task.crop_to_roi(image), reservation
        )
        return self._create_result(task, image.size, detections, notes)

    def _create_result(
        self, task: ImageTask, size: Size, detections: list[Detection], notes: list[Note]
    ) -> Result:
        if roi := task.options.roi:
            size, detections = task.image_size or size, offset_detections(detections, roi)
        is_multipage = task.page_count > 1
        if is_multipage and task.options.page is None:
            text = f"Only the first of {task.page_count} pages was read. `page` selects another."
            notes = [*notes, Note(NoteCode.FIRST_PAGE_ONLY, text)]
        return Result(
            model=self.info.name,
            revision=self.info.revision,
            width=size[0],
            height=size[1],
            page=(task.options.page or 0) if is_multipage else None,
            page_count=task.page_count,
            detections=detections,
            notes=[note.text for note in notes],
            note_codes=[str(note.code) for note in notes],
        )
