"""The outputs that are derived from a job's journal: its file or labels, and rendered images."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse, islice
from pathlib import Path

from peakbox.errors import BadParameter
from peakbox.jobs import rendering
from peakbox.jobs.formats.base import DirectoryFormat, FileFormat, JobResults
from peakbox.jobs.formats.coco_results import CocoResultsWriter
from peakbox.jobs.formats.label_directory import LabelDirectory
from peakbox.jobs.job import JobConfig, ProgressReporter
from peakbox.jobs.layout import OutputLayout
from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.summary import Summary
from peakbox.records import ResultRecord


class OutputWriter:
    """The methods take the job's current `summary`, which resuming replaces, and report to it."""

    def __init__(
        self,
        output: JobOutput,
        format: DirectoryFormat | FileFormat,
        config: JobConfig,
        progress: ProgressReporter,
        labels: Sequence[str],
        annotations: Path | None,
        build_layout: Callable[[], OutputLayout],
    ) -> None:
        self._output, self._format, self._config, self._progress = output, format, config, progress
        self._labels, self._build_layout = tuple(labels), build_layout
        self._renders_video = rendering.is_video_output(config.draw)
        self.coco = CocoResultsWriter(annotations, self._labels) if annotations else None

    def write_outputs(self, summary: Summary) -> None:
        output, draw = self._output, self._config.draw
        if not summary.image_count:  # a watched directory is still empty
            return
        layout = self._build_layout()
        summary.render_errors = []
        self.update_labels(summary)
        if (labels := self._open_label_directory(layout)) is not None:
            labels.write_files(self._build_results(summary, layout, is_live=False))
            summary.conflicting_files, summary.render_errors = labels.conflicts, labels.errors
            output.mark_written()
        self.write_file(summary, layout, is_live=False)
        if draw is not None and self._renders_video:
            self._render_video_if_stale(summary, draw, layout)
        if directories := self._config.list_image_directories():
            summary.render_errors += rendering.render_images(
                self._iter_records(summary, "Drawing"), layout, directories
            )
        output.save_totals(summary.get_totals())

    def write_file(self, summary: Summary, layout: OutputLayout, is_live: bool) -> None:
        output, coco, format = self._output, self.coco, self._format
        if coco is not None:
            summary.unmatched_labels = coco.unmatched_labels
            records = filterfalse(layout.is_superseded, self._iter_records(summary, "Writing"))
            output.replace_file(lambda path: coco.write(records, layout.working_directory, path))
        elif isinstance(format, FileFormat) and (write := format.write) and summary.image_count:
            results = self._build_results(summary, layout, is_live)
            output.replace_file(lambda path: write(results, path))
        summary.renamed_outputs = output.renamed_paths
        if output.archive.is_modified:
            summary.archive_directory = output.archive.directory

    def update_labels(self, summary: Summary) -> None:
        """Extend the class list with the labels of later revisions. No class ID ever changes."""
        manifest = self._output.manifest
        if manifest.is_endless and self._format.is_annotation_format:
            known = manifest.labels or list(self._labels)
            labels = dict.fromkeys([*self._labels, *summary.label_counts])
            self._labels = (*known, *(label for label in labels if label not in known))
            if manifest.labels != list(self._labels):
                manifest.labels = list(self._labels)
                self._output.save_manifest()
            if self.coco is not None:
                self.coco.set_labels(self._labels)

    def index_migrated_labels(self) -> None:
        manifest = self._output.manifest
        if manifest.unindexed_count and (
            labels := self._open_label_directory(self._build_layout())
        ):
            records = islice(self._output.journal.read(), manifest.unindexed_count)
            labels.mark_written(record for record in records if "error" not in record)
            manifest.unindexed_count = 0
            self._output.save_manifest()

    def remove_stale_outputs(self, summary: Summary, stale: Iterable[ResultRecord]) -> None:
        """Remove the files derived from `stale` records, so that they are regenerated."""
        layout = self._build_layout()
        labels = self._open_label_directory(layout)
        for record in stale:
            if "error" in record:
                continue
            if labels is not None and (edited_path := labels.remove_outputs(record)):
                summary.stale_edited_labels.add(str(edited_path))
            for directory, kind in self._output.manifest.list_image_directories().items():
                for path in rendering.list_image_files(record, layout, directory, kind):
                    self._output.archive.move_file(path, path.relative_to(directory.parent))

    def rename_superseded_outputs(self, versions: dict[str, int]) -> None:
        """Give the per-image files of each input's version a name with its number."""
        layout = self._build_layout()
        labels = self._open_label_directory(layout)
        for file, number in versions.items():
            record = {"file": file, "version": number}
            renames = labels.list_version_renames(record) if labels else []
            for directory in map(Path, self._output.manifest.draw_folders):
                renames += layout.list_version_renames(directory, record, rendering.IMAGE_SUFFIX)
            for old_path, new_path in renames:
                if os.path.lexists(old_path) and not os.path.lexists(new_path):
                    old_path.rename(new_path)

    def list_image_outputs(self) -> list[Path]:
        paths = [Path(directory) for directory in self._output.manifest.draw_folders]
        if self._config.draw is not None and self._renders_video:
            paths.append(self._config.draw)
        if isinstance(self._format, DirectoryFormat) and self._format.image_directory:
            paths.append(self._output.path)
        return paths

    def _open_label_directory(self, layout: OutputLayout) -> LabelDirectory | None:
        if isinstance(self._format, DirectoryFormat):
            return LabelDirectory(self._format, self._output, layout)
        return None

    def _render_video_if_stale(self, summary: Summary, draw: Path, layout: OutputLayout) -> None:
        # A run without --draw may have changed the results since.
        if (
            draw.exists()
            and draw.stat().st_mtime_ns >= self._output.journal.path.stat().st_mtime_ns
        ):
            return
        files = {layout.get_source_path(record) for record in self._output.journal.read()}
        if len(files) > 1:
            raise BadParameter(
                f"--draw {draw} requires a job with one video, but this has {len(files)} files."
            )
        records = (
            record for record in self._iter_records(summary, "Drawing") if "error" not in record
        )
        tasks, style = rendering.attach_frames(records, files.pop()), self._config.draw_style
        for task in rendering.render_video(tasks, draw, style, self._output.record_digest):
            if task.image is None:
                summary.render_errors.append(f"{task.record['file']}: frame {task.record['frame']}")

    def _build_results(self, summary: Summary, layout: OutputLayout, is_live: bool) -> JobResults:
        return JobResults(
            iter_records=lambda: self._iter_records(summary, "Writing"),
            layout=layout,
            labels=self._labels,
            is_tracked=self._config.track,
            is_live=is_live,
            has_notes=bool(summary.notes),
            optional_fields=sorted(summary.optional_fields),
        )

    def _iter_records(self, summary: Summary, stage: str) -> Iterable[ResultRecord]:
        records = self._output.journal.read()
        if labels := self._output.manifest.labels:
            records = (_map_class_ids(record, labels) for record in records)
        return self._progress(records, summary.image_count, stage)


def _map_class_ids(record: ResultRecord, labels: list[str]) -> ResultRecord:
    """Make the class IDs index `labels`, where the record's revision numbers them differently."""
    for detection in record.get("detections", ()):
        id = detection["class_id"]
        if labels[id : id + 1] != [detection["label"]]:
            detection["class_id"] = labels.index(detection["label"])
    return record
