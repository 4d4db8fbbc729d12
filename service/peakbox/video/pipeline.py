"""Inference on a stream of tasks, with optional tracking."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import count
from typing import Protocol, Unpack

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.postprocess import PostprocessConfig
from peakbox.errors import ModelError, PeakboxError
from peakbox.imaging.inputs import ImageSource
from peakbox.notes import NoteCode
from peakbox.records import ResultRecord, parse_detections, to_record_fields
from peakbox.results import DetectKeywords, ModelInfo, Result, parse_options, remove_notes
from peakbox.video.tasks import Task
from peakbox.video.tracking.tracker import LOW_SCORE_FRACTION, Tracker


class DetectionTarget(Protocol):
    """A `Detector` or a `Client`."""

    @property
    def info(self) -> ModelInfo: ...

    def detect(self, image: ImageSource, **options: Unpack[DetectKeywords]) -> Result: ...

    def detect_many(
        self, images: Iterable[ImageSource], **options: Unpack[DetectKeywords]
    ) -> Iterator[Result | PeakboxError]: ...


class DetectionPipeline:
    """Completes each task's record with its result. Images are retained only if `keep_images`."""

    def __init__(
        self, target: DetectionTarget, options: DetectKeywords, track: bool, keep_images: bool
    ) -> None:
        self.info = target.info
        self.postprocess_config = PostprocessConfig.from_options(
            self.info.card, parse_options(options)
        )
        self._target, self._options = target, options.copy()
        self._track, self._keep_images = track, keep_images
        if track:
            lowered = self.postprocess_config.scale_thresholds(LOW_SCORE_FRACTION)
            self._options["min_score"] = lowered.min_score
            self._options["class_min_scores"] = lowered.class_min_scores
        self.accepts_any_revision = False  # set by an endless job
        self._track_ids = count(1)
        self._tracker = self._create_tracker()

    def reserve_track_ids(self, max_track_id: int) -> None:
        self._track_ids = count(max(max_track_id + 1, next(self._track_ids)))

    def fork(self, options: DetectKeywords) -> "DetectionPipeline":
        """Return a pipeline for a concurrent source, which shares the target and the track IDs.

        `options` must not change a threshold. The source's first task creates its tracker.
        """
        pipeline = copy(self)
        pipeline._options = self._options | options
        return pipeline

    def run_concurrently(self, tasks: Iterable[Task]) -> Iterator[Task]:
        pending: deque[Task] = deque()

        def iter_images() -> Iterator[ImageSource]:
            for task in tasks:
                if task.is_replay and not self._track:
                    continue
                pending.append(task)
                image = task.image
                if not self._keep_images and not self._track:
                    task.image = None
                if image is not None:
                    yield image

        for outcome in self._target.detect_many(iter_images(), **self._options):
            while "error" in pending[0].record:
                yield self._complete_task(pending.popleft(), None)
            task = self._complete_task(pending.popleft(), outcome)
            if not task.is_replay:
                yield task
        yield from pending

    def run_sequentially(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Run one task at a time, so that queueing adds no latency to camera frames."""
        kept_image = None
        for task in tasks:
            if task.image is None:  # the record is marked as `reused`
                task.image = kept_image
            else:
                result = self._target.detect(task.image, **self._options)
                kept_image = task.image if self._keep_images else None
            yield self._complete_task(task, result.model_copy())

    def _create_tracker(self) -> Tracker:
        config = self.postprocess_config
        return Tracker(config.min_score, self._track_ids, config.class_min_scores)

    def _complete_task(self, task: Task, outcome: Result | PeakboxError | None) -> Task:
        if self._track and task.previous_records is not None:
            self._tracker = self._create_tracker()
            for record in task.previous_records:
                if "error" not in record:
                    self._tracker.replay(parse_detections(record), record["time"])
        image = task.image if isinstance(task.image, np.ndarray) else None
        if not self._keep_images:
            task.image = None
        if task.is_replay:
            detections = outcome.detections if isinstance(outcome, Result) else []
            tracked = parse_detections(task.record)
            self._tracker.replay(tracked, task.record["time"], image, detections)
            return task
        if isinstance(outcome, Result):
            self._validate_revision(outcome)
            if self._track:
                outcome = self._assign_track_ids(outcome, task.record, image)
            outcome.notes = [*task.notes, *outcome.notes]
        if outcome is not None:
            task.record |= to_record_fields(outcome)
        return task

    def _assign_track_ids(
        self, result: Result, record: ResultRecord, image: NDArray[np.uint8] | None
    ) -> Result:
        """Assign track IDs, and drop the low-score detections requested for the tracker."""
        detections = result.detections
        if "time" not in record:  # a still image
            result.detections = [
                detection
                for detection in detections
                if detection.score >= self.postprocess_config.get_min_score(detection.class_id)
            ]
        else:
            result.detections = self._tracker.update(
                detections, record["time"], image, is_repeat="reused" in record
            )
        if len(result.detections) < len(detections):  # only low-score boxes were truncated
            return remove_notes(result, NoteCode.CANDIDATE_LIMIT)
        return result

    def _validate_revision(self, result: Result) -> None:
        if result.revision != self.info.revision and not self.accepts_any_revision:
            raise ModelError(
                f"The model revision changed from {self.info.revision} to {result.revision} during "
                "the job. Serve the previous revision to resume, or choose a new --output."
            )
