"""A job's totals, including previous runs."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peakbox.records import ResultRecord
from peakbox.video.tracking.counts import CountEvent
from peakbox.video.tracking.totals import SourceCounters

_MAX_DISTINCT_NOTES = _MAX_LISTED_FAILURES = 1000
_OPTIONAL_FIELDS = ("page", "version", "reused")


@dataclass
class Summary:
    counts: SourceCounters | None = None  # of tracked objects
    image_count: int = 0  # including video frames
    resumed_count: int = 0  # results from previous runs
    changed_file_count: int = 0
    dropped_frame_count: int = 0
    max_track_id: int = 0
    label_counts: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    first_file_by_note: dict[str, str] = field(default_factory=dict)
    failure_count: int = 0
    failures: list[str] = field(default_factory=list)  # the first `_MAX_LISTED_FAILURES`
    render_errors: list[str] = field(default_factory=list)
    conflicting_files: list[str] = field(default_factory=list)  # differ from the results
    stale_edited_labels: set[str] = field(default_factory=set)  # their images changed
    unmatched_labels: list[str] = field(default_factory=list)  # no COCO category
    unlisted_files: list[str] = field(default_factory=list)  # watched, and not in --annotations
    optional_fields: set[str] = field(default_factory=set)  # of `_OPTIONAL_FIELDS`, in some record
    archive_directory: Path | None = None  # if this run added to it
    renamed_outputs: list[Path] = field(default_factory=list)  # the user had edited them

    def add_record(self, record: ResultRecord) -> list[CountEvent]:
        """Add `record` to the totals, and return the events that it causes."""
        self.image_count += 1
        self.optional_fields |= record.keys() & _OPTIONAL_FIELDS
        if "error" in record:
            self.failure_count += 1
            if len(self.failures) < _MAX_LISTED_FAILURES:
                self.failures.append(f"{record['file']}: {record['error']['detail']}")
            return []
        self.dropped_frame_count += record.get("dropped", 0)
        for detection in record["detections"]:
            self.label_counts[detection["label"]] += 1
        for note in record.get("notes", ()):
            if note in self.notes or len(self.notes) < _MAX_DISTINCT_NOTES:
                self.notes[note] += 1
                self.first_file_by_note.setdefault(note, record["file"])
        if self.counts is not None and "frame" in record:
            self.max_track_id = max(
                [self.max_track_id, *(item.get("track_id", 0) for item in record["detections"])]
            )
            return self.counts.add_record(record)
        return []

    def get_totals(self) -> dict[str, Any]:
        totals = {
            "images": self.image_count,
            "failed": self.failure_count,
            "dropped": self.dropped_frame_count,
            "boxes": dict(self.label_counts.most_common()),
            "notes": dict(self.notes.most_common()),
        }
        return totals | (self.counts.get_totals() if self.counts else {})
