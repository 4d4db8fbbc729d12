"""Job options, and the base job, which prints its results to stdout."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from peakbox.config import DrawStyle
from peakbox.errors import BadParameter
from peakbox.jobs import rendering
from peakbox.jobs.inputs import Inputs, is_video
from peakbox.jobs.layout import OutputLayout
from peakbox.jobs.pending import PendingInputs
from peakbox.jobs.resume.output import validate_absent_or_empty
from peakbox.jobs.summary import Summary
from peakbox.records import ResultRecord
from peakbox.results import DetectKeywords
from peakbox.video.camera_group import CameraGroup
from peakbox.video.events.recorder import DeliveryConfig, EventRecorder
from peakbox.video.pipeline import DetectionPipeline, DetectionTarget
from peakbox.video.tasks import Task
from peakbox.video.tracking.counts import TrackCounter
from peakbox.video.tracking.regions import Line, Zone
from peakbox.video.tracking.totals import SourceCounters

# Wraps an iterable of records, given the expected count and the stage name.
ProgressReporter = Callable[[Iterable[ResultRecord], int, str], Iterable[ResultRecord]]


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """A job's options, other than its inputs and output."""

    options: DetectKeywords
    every: int = 1
    track: bool = False
    is_continuous: bool = False  # the videos, in order of name, are one recording
    lines: tuple[Line, ...] = ()
    zones: tuple[Zone, ...] = ()
    draw: Path | None = None
    draw_style: DrawStyle = "boxes"
    crops: Path | None = None
    delivery: DeliveryConfig | None = None  # of the events
    stop: threading.Event = field(default_factory=threading.Event)  # graceful shutdown

    def __post_init__(self) -> None:
        if self.draw is None and self.draw_style != "boxes":
            raise BadParameter(f"--draw-style {self.draw_style} requires --draw.")
        if self.draw and self.crops:
            paths = sorted([self.draw.resolve(), self.crops.resolve()])
            if paths[1].is_relative_to(paths[0]):
                raise BadParameter(
                    "--crops and --draw must be separate paths, not nested or equal."
                )

    def list_image_directories(self) -> dict[Path, rendering.ImageKind]:
        directories: dict[Path, rendering.ImageKind] = {self.crops: "crops"} if self.crops else {}
        if self.draw is not None and not rendering.is_video_output(self.draw):
            directories[self.draw] = self.draw_style
        return directories

    def validate_for_files(self, inputs: Inputs, is_watching: bool) -> None:
        video_count = sum(map(is_video, inputs.files))
        is_single_video = video_count == len(inputs.files) == 1 and not is_watching
        if rendering.is_video_output(self.draw) and not is_single_video:
            raise BadParameter(
                f"--draw {self.draw} requires exactly one video or camera. For other inputs, "
                "pass a directory."
            )
        if self.track and not video_count and not is_watching:
            raise BadParameter("--track requires a video or a camera, but all inputs are images.")

    def validate_for_cameras(self, camera_count: int) -> None:
        if self.is_continuous:
            raise BadParameter("--continuous joins video files, and does not apply to a camera.")
        if self.crops is not None:
            raise BadParameter(
                "--crops reads image or video files, and does not apply to a camera."
            )
        if self.draw is not None:
            if camera_count > 1:
                raise BadParameter(f"--draw requires exactly one camera, not {camera_count}.")
            if not rendering.is_video_output(self.draw):
                raise BadParameter("For a camera, --draw takes a video, such as out.mp4.")
            validate_absent_or_empty(self.draw)


class Job:
    _layout_class = OutputLayout

    def __init__(
        self, target: DetectionTarget, config: JobConfig, progress: ProgressReporter
    ) -> None:
        self._config, self._progress = config, progress
        self._renders_video = rendering.is_video_output(config.draw)
        self._pipeline = DetectionPipeline(
            target, config.options, config.track, self._renders_video
        )
        self.summary = self._create_summary()
        self._events: EventRecorder | None = None  # only with an output

    def process_files(self, inputs: Inputs, watched: Iterable[Inputs] | None = None) -> None:
        """Process `inputs`, or in watch mode each batch of new files from `watched`."""
        draw, directories = self._config.draw, self._config.list_image_directories()
        for path in filter(None, (draw, self._config.crops)):
            validate_absent_or_empty(path)
            rendering.mark_as_output(path, inputs)
        root = inputs.get_root()
        self._pipeline.accepts_any_revision = watched is not None
        for batch in [inputs] if watched is None else watched:
            pending = self._create_pending(batch)
            tasks = self._run_inference(pending, batch.get_name)
            if draw is not None and self._renders_video:
                tasks = rendering.render_video(tasks, draw, self._config.draw_style)
            records = map(_print_record, self._count_records(tasks, pending.estimate_count()))
            if directories:
                layout = self._layout_class(root, batch.working_directory)
                self.summary.render_errors += rendering.render_images(records, layout, directories)
            for _ in records:
                pass

    def process_cameras(self, cameras: CameraGroup) -> None:
        self._add_camera_counters(cameras)
        for record in self._iter_camera_records(cameras, {}):
            _print_record(record)

    def _add_camera_counters(self, cameras: CameraGroup) -> None:
        if self.summary.counts is not None:
            for camera_config in cameras.configs:
                self.summary.counts.counters[camera_config.camera.name] = TrackCounter(
                    self._config.lines + camera_config.lines,
                    self._config.zones + camera_config.zones,
                )

    def _create_summary(self) -> Summary:
        config = self._config
        counts = SourceCounters(config.lines, config.zones, config.is_continuous)
        return Summary(counts if config.track else None)

    def _create_pending(self, inputs: Inputs) -> PendingInputs:
        return PendingInputs(inputs, self._config.every, self._config.is_continuous)

    def _run_inference(
        self, pending: PendingInputs, on_file_start: Callable[[str], str]
    ) -> Iterator[Task]:
        tasks = takewhile(
            lambda _: not self._config.stop.is_set(), pending.iter_tasks(on_file_start)
        )
        return self._pipeline.run_concurrently(tasks)

    def _iter_camera_records(
        self, cameras: CameraGroup, last_records: Mapping[str, ResultRecord]
    ) -> Iterator[ResultRecord]:
        config = self._config
        self._pipeline.accepts_any_revision = True
        tasks = cameras.iter_tasks(self._pipeline, config.every, config.stop, last_records)
        if config.draw is not None:
            tasks = rendering.render_live_video(tasks, config.draw, config.draw_style)
        return self._count_records(tasks, expected_count=0)

    def _count_records(self, tasks: Iterable[Task], expected_count: int) -> Iterator[ResultRecord]:
        for record in self._progress((task.record for task in tasks), expected_count, "Detecting"):
            events, counts = self.summary.add_record(record), self.summary.counts
            if self._events and counts and "detections" in record and "frame" in record:
                # With --continuous, all videos share the first counter.
                name = record["file"] if record["file"] in counts.counters else min(counts.counters)
                self._events.add_frame(record, events, name, counts.counters[name])
            yield record


def _print_record(record: ResultRecord) -> ResultRecord:
    print(json.dumps(record), flush=True)  # stdout may be a pipe
    return record
