"""A job with an output: it resumes from the journal, and appends the pending results to it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from peakbox.jobs import rendering
from peakbox.jobs.camera_log import CameraLog
from peakbox.jobs.formats import FORMATS
from peakbox.jobs.formats.base import DirectoryFormat
from peakbox.jobs.inputs import Inputs, resolve_path
from peakbox.jobs.job import Job, JobConfig, ProgressReporter
from peakbox.jobs.layout import OutputLayout
from peakbox.jobs.output_writer import OutputWriter
from peakbox.jobs.pending import PendingInputs
from peakbox.jobs.resume.cameras import register_cameras
from peakbox.jobs.resume.crash_guard import CrashGuard
from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.resume.paths import follow_symlinked_root, register_inputs, resume_files
from peakbox.jobs.resume.versions import VersionTracker
from peakbox.records import ResultRecord, get_version_number, needs_retry
from peakbox.results import parse_options
from peakbox.video.camera_group import CameraGroup
from peakbox.video.events.recorder import EventRecorder
from peakbox.video.pipeline import DetectionTarget
from peakbox.video.tasks import Task

_WRITE_INTERVAL_FACTOR = 10  # in watch mode, a multiple of the previous write's duration


class ResumableJob(Job):
    def __init__(
        self,
        target: DetectionTarget,
        config: JobConfig,
        progress: ProgressReporter,
        path: Path,
        format: str,
        annotations: Path | None,
    ) -> None:
        super().__init__(target, config, progress)
        is_directory = isinstance(FORMATS[format], DirectoryFormat)
        options = parse_options(config.options).model_dump(mode="json", exclude_defaults=True)
        self._output = JobOutput(path, self._build_settings(format), is_directory, options)
        labels = self._pipeline.info.card.labels
        self._writer = OutputWriter(
            self._output, FORMATS[format], config, progress, labels, annotations, self._build_layout
        )
        self._versions: VersionTracker | None = None  # once the job was watched

    def process_files(self, inputs: Inputs, watched: Iterable[Inputs] | None = None) -> None:
        output, is_watching = self._output, watched is not None
        if (coco := self._writer.coco) is not None and not is_watching:
            coco.validate_inputs(map(inputs.get_name, inputs.files), inputs.working_directory)
        with output.lock_output(inputs, is_endless=is_watching), self._record_events():
            self._crash_guard = CrashGuard(output)
            resume_files(output, inputs, is_watching)
            self._register_inputs(inputs)
            self._writer.index_migrated_labels()
            if output.manifest.is_endless:
                self._versions = VersionTracker(output)
                self._pipeline.accepts_any_revision = True
                self._writer.update_labels(self.summary)
            if watched is None:
                self._process_inputs(inputs, is_watching=False, is_first=True)
            else:
                self._process_batches(watched)
            self._writer.write_outputs(self.summary)

    def process_cameras(self, cameras: CameraGroup) -> None:
        output = self._output
        self._add_camera_counters(cameras)
        with output.lock_output(Inputs(), is_endless=True), self._record_events():
            register_cameras(output, cameras.configs)
            log = CameraLog(output, self.summary)
            log.restore()
            self._pipeline.reserve_track_ids(self.summary.max_track_id)
            try:
                log.append(self._iter_camera_records(cameras, dict(log.last_records)))
            finally:  # also if the camera is off, so that a killed run's records are written
                self._writer.write_file(self.summary, OutputLayout("", ""), is_live=True)
                output.save_totals(self.summary.get_totals())

    def _register_inputs(self, inputs: Inputs) -> None:
        config = self._config
        directories = config.list_image_directories()
        register_inputs(self._output, inputs, config.draw, config.draw_style, directories)
        for output_path in self._writer.list_image_outputs():
            rendering.mark_as_output(output_path, inputs)

    @contextmanager
    def _record_events(self) -> Iterator[None]:
        self._events = EventRecorder(
            self._output.get_state_path("events.jsonl"), self._config.delivery
        )
        with closing(self._events):
            yield

    def _build_settings(self, format: str) -> dict[str, Any]:
        """Return the settings with model defaults applied, so equivalent options compare equal."""
        config = self._pipeline.postprocess_config
        return {
            "revision": self._pipeline.info.revision,
            "min_score": config.min_score,
            "iou": config.nms.iou,
            "max_detections": config.max_detections,
            "classes": sorted(set(config.class_ids)),
            "across_classes": config.across_classes,
            "tile": self._config.options.get("tile"),
            # None if unset, which equals a missing key in an earlier release's manifest.
            "roi": list(roi) if (roi := parse_options(self._config.options).roi) else None,
            "class_min_scores": {str(id): score for id, score in config.class_min_scores.items()}
            or None,
            "every": self._config.every,
            "track": self._config.track,
            "format": format,
            "continuous": self._config.is_continuous or None,  # absent in older jobs
        }

    def _process_inputs(self, inputs: Inputs, is_watching: bool, is_first: bool) -> None:
        output, versions = self._output, self._versions
        if versions is None:
            changed = output.signatures.find_changed_files(inputs, output.manifest.directory)
            self._process_pending(self._resume(inputs, changed, is_watching))
            return
        files = list(inputs.files)
        needs_journal = is_first or self._config.is_continuous
        needs_journal |= any(map(versions.is_unfinished, files))
        changed = versions.update_versions(inputs, self._writer.rename_superseded_outputs)
        if needs_journal or changed:
            pending = self._resume(inputs, changed, is_watching)
        else:
            pending = self._create_pending(inputs)
        for file in filter(versions.is_done, files):
            inputs.files.pop(file, None)
        self._process_pending(pending)
        if not self._config.stop.is_set():
            versions.finish_files(files)

    def _resume(self, inputs: Inputs, changed: set[str], is_watching: bool) -> PendingInputs:
        """Load the journal into the summary, remove stale records, and return the pending work."""
        journal, directory = self._output.journal, self._output.manifest.directory
        retryable_files = set(inputs.files) if is_watching else None
        edited_names = self._find_edited_names(changed)
        changed = changed - {resolve_path(name, directory) for name in edited_names}

        def is_stale(record: ResultRecord) -> bool:
            if not changed and not needs_retry(record):  # fast path for millions of records
                return False
            file = resolve_path(record["file"], directory)
            return (file in changed and self._is_latest(record, file)) or (
                needs_retry(record) and (retryable_files is None or file in retryable_files)
            )

        pending, summary = self._create_pending(inputs), self._create_summary()
        stale = set()
        for record in self._progress(journal.read(), len(inputs.files), "Resuming"):
            file = resolve_path(record["file"], directory)
            if is_stale(record):
                stale.add(file)
                continue
            summary.add_record(record)
            if self._is_latest(record, file):
                pending.mark_done(record, file)
                if self._versions is not None:
                    self._versions.add_record(record, file)
        summary.resumed_count = (
            self.summary.resumed_count if self.summary.image_count else summary.image_count
        )
        summary.changed_file_count = self.summary.changed_file_count + len(stale & changed)
        summary.stale_edited_labels = self.summary.stale_edited_labels | edited_names
        summary.unlisted_files = self.summary.unlisted_files
        self.summary = summary
        self._pipeline.reserve_track_ids(summary.max_track_id)

        journal.truncate_partial_line()
        if stale:
            self._writer.remove_stale_outputs(self.summary, filter(is_stale, journal.read()))
            journal.remove_records(is_stale, self._output.temporary_path)
        return pending

    def _is_latest(self, record: ResultRecord, file: str) -> bool:
        versions = self._versions
        return versions is None or get_version_number(record) == versions.get_latest_number(file)

    def _find_edited_names(self, changed: set[str]) -> set[str]:
        """Return the names of the `changed` files whose JSON Lines records the user corrected."""
        journal, directory = self._output.journal, self._output.manifest.directory
        if not changed or journal.checksums is None:
            return set()
        return journal.checksums.find_edited_names(
            record
            for record in journal.read()
            if (file := resolve_path(record["file"], directory)) in changed
            and self._is_latest(record, file)
        )

    def _process_pending(self, pending: PendingInputs) -> None:
        output, draw, versions = self._output, self._config.draw, self._versions
        with (
            output.signatures.open_for_append() as append_signature,
            self._crash_guard.guard_inference(),
        ):

            def start_file(file: str) -> str:
                name = output.manifest.get_record_name(file, pending.inputs)
                append_signature(name, file)
                if versions is not None:
                    versions.start_file(file)
                return name

            def run_inference() -> Iterator[Task]:
                return self._run_inference(pending, start_file)

            expected_count = pending.estimate_count()
            if self._config.is_continuous:  # its files cannot run separately
                tasks = run_inference()
            else:
                tasks = self._crash_guard.run_tasks(pending.inputs, run_inference, start_file)
            if draw is not None and self._renders_video and pending.inputs.files:
                draw.unlink(missing_ok=True)  # this job's own video, now stale
                if not pending.done_frame_count:  # render in the same pass
                    tasks = rendering.render_video(
                        tasks, draw, self._config.draw_style, output.record_digest
                    )
            if versions is not None:
                tasks = map(versions.tag_task, tasks)
            output.journal.append(self._count_records(tasks, expected_count))

    def _process_batches(self, batches: Iterable[Inputs]) -> None:
        is_first, is_dirty, next_write_time = True, True, 0.0
        for inputs in batches:
            for output_path in self._writer.list_image_outputs():
                inputs.exclude_output(str(output_path))
            follow_symlinked_root(self._output, inputs)
            self._exclude_unlisted_files(inputs)
            is_dirty |= bool(inputs.files)
            if is_first or inputs.files:
                self._process_inputs(inputs, is_watching=True, is_first=is_first)
            is_first = False

            if is_dirty and (start := time.monotonic()) >= next_write_time:
                self._writer.write_outputs(self.summary)
                is_dirty, now = False, time.monotonic()
                next_write_time = now + _WRITE_INTERVAL_FACTOR * (now - start)

    def _exclude_unlisted_files(self, inputs: Inputs) -> None:
        coco = self._writer.coco
        for file in list(inputs.files):
            name = inputs.get_name(file)
            if coco is not None and not coco.is_listed(name, inputs.working_directory):
                self.summary.unlisted_files.append(name)
                del inputs.files[file]

    def _build_layout(self) -> OutputLayout:
        manifest = self._output.manifest
        has_per_image_files = self._output.is_directory or manifest.draw_folders
        processed_files = (
            self._output.signatures.iter_files(manifest.directory) if has_per_image_files else ()
        )
        layout = OutputLayout(manifest.root, manifest.directory, processed_files)
        if self._versions is not None:
            layout.get_latest_version = self._versions.get_latest_number
            layout.is_modified = self._versions.is_modified
        return layout
