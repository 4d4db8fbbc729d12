"""Several cameras that share one model."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from queue import Queue

from peakbox.errors import BadImage, BadParameter, TooLarge
from peakbox.records import ResultRecord
from peakbox.video.camera_config import CameraConfig
from peakbox.video.pipeline import DetectionPipeline
from peakbox.video.tasks import Task, iter_camera_tasks

_TaskStream = Generator[Task, None, None]
_ASSUMED_FRAME_RATE = 30  # the model loads before any camera connects
_MAX_TARGET_LATENCY_SECONDS = 0.1  # so that events stay prompt at any stride


@dataclass
class CameraGroup:
    """Runs each camera on its own thread and tracker, with at most one frame in flight.

    The engine's queue is FIFO, so under overload the cameras take turns, whatever their frame rate.
    """

    configs: Sequence[CameraConfig]
    on_status: Callable[[str], None]
    skip_still: bool = False
    errors: list[str] = field(default_factory=list)  # of cameras that are invalid or have stopped

    @property
    def has_regions(self) -> bool:
        return any(config.lines or config.zones for config in self.configs)

    def get_target_latency(self, every: int) -> float:
        """Return the seconds that one detection may take, so that no sampled frame is dropped."""
        min_stride = min(config.every or every for config in self.configs)
        return min(min_stride / _ASSUMED_FRAME_RATE, _MAX_TARGET_LATENCY_SECONDS)

    def iter_tasks(
        self,
        pipeline: DetectionPipeline,
        every: int,
        stop: threading.Event,
        last_records: Mapping[str, ResultRecord],
    ) -> Iterator[Task]:
        """Yield the completed tasks of all cameras, until `stop` is set."""

        def run_camera(config: CameraConfig) -> _TaskStream:
            camera = config.camera
            tasks = iter_camera_tasks(
                camera, config.every or every, stop, last_records.get(camera.name), self.skip_still
            )
            try:
                with closing(tasks):
                    yield from pipeline.fork(config.options).run_sequentially(tasks)
            except (BadImage, BadParameter, TooLarge) as error:  # specific to this camera
                if len(self.configs) == 1:
                    raise
                self.errors.append(f"Camera {camera.name} stopped: {error}")
                self.on_status(self.errors[-1])

        if len(self.configs) == 1:
            return run_camera(self.configs[0])
        return _merge_streams([partial(run_camera, config) for config in self.configs], stop)


def _merge_streams(
    streams: Sequence[Callable[[], _TaskStream]], stop: threading.Event
) -> Iterator[Task]:
    """Yield tasks as they complete. An exception in one stream stops all, and is then raised."""
    completed: Queue[Task | None] = Queue(len(streams))
    errors: list[Exception] = []

    def forward_tasks(stream: Callable[[], _TaskStream]) -> None:
        try:
            for task in stream():
                completed.put(task)
        except Exception as error:
            errors.append(error)
            stop.set()
        finally:
            completed.put(None)

    for stream in streams:
        threading.Thread(target=forward_tasks, args=(stream,), daemon=True).start()
    running_count = len(streams)
    try:
        while running_count:
            if (task := completed.get()) is None:
                running_count -= 1
            else:
                yield task
    except GeneratorExit:
        stop.set()
        while running_count:
            running_count -= completed.get() is None
        raise
    if errors:
        raise errors[0]
