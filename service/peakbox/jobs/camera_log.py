"""The storage of a camera job, whose start takes constant time because of checkpoints."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.summary import Summary
from peakbox.records import ResultRecord
from peakbox.video.tracking.counts import TrackCounter

CHECKPOINT_INTERVAL_SECONDS = 5
_POSITION_FIELDS = ("file", "frame", "time", "timestamp")
# The stored attributes of a Summary.
_INTEGER_FIELDS = ("image_count", "dropped_frame_count", "max_track_id")
_COUNTER_FIELDS = ("label_counts", "notes")


class CameraLog:
    """Appends the records of one or more cameras, and checkpoints `summary` with them.

    Totals and frame numbers come from the checkpoint, so they outlive a rotation of the journal.
    """

    def __init__(self, output: JobOutput, summary: Summary) -> None:
        self._output, self._summary = output, summary
        self.last_records: dict[str, ResultRecord] = {}  # `_POSITION_FIELDS`, by camera name

    def restore(self) -> None:
        """Load the checkpoint and the records after it into the summary."""
        journal, summary = self._output.journal, self._summary
        state, offset = self._output.load_checkpoint()
        recounted_names = self._load_state(state) if state else set()
        stored_frames = {name: record["frame"] for name, record in self.last_records.items()}
        for record in journal.read(0 if recounted_names else offset):
            if "timestamp" not in record:  # from a job on files
                raise self._output.build_input_mismatch_error()
            if record["frame"] > stored_frames.get(record["file"], -1):
                summary.add_record(record)
                self._set_last_record(record)
            elif summary.counts and record["file"] in recounted_names and "error" not in record:
                summary.counts.add_record(record)
        journal.truncate_partial_line()
        summary.resumed_count = summary.image_count
        if recounted_names:  # the previous counts may include rotated records
            self._output.archive.move_file(self._output.get_state_path("totals.json"))

    def append(self, records: Iterable[ResultRecord]) -> None:
        """Append `records`, each of which must be in the summary when it is yielded."""
        self._output.journal.append(self._save_periodically(records))
        self.save()

    def save(self) -> None:
        """Save the checkpoint and totals.json. Every record in the summary must be appended."""
        summary = self._summary
        counters = summary.counts.counters if summary.counts else {}
        state = {name: getattr(summary, name) for name in (*_INTEGER_FIELDS, *_COUNTER_FIELDS)}
        state["first_file_by_note"] = summary.first_file_by_note
        state["optional_fields"] = sorted(summary.optional_fields)
        state["last_records"] = self.last_records
        state["counters"] = {
            name: {"regions": _list_regions(counter), "state": counter.dump_state()}
            for name, counter in counters.items()
        }
        self._output.save_checkpoint(state)
        self._output.save_totals(summary.get_totals())

    def _save_periodically(self, records: Iterable[ResultRecord]) -> Iterator[ResultRecord]:
        next_save_time = 0.0
        for record in records:
            yield record
            self._set_last_record(record)
            if time.monotonic() >= next_save_time:
                self.save()
                next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def _set_last_record(self, record: ResultRecord) -> None:
        self.last_records[record["file"]] = {
            name: record[name] for name in _POSITION_FIELDS if name in record
        }

    def _load_state(self, state: dict[str, Any]) -> set[str]:
        """Load `state`, and return the cameras whose lines or zones have changed since."""
        summary = self._summary
        for name in _INTEGER_FIELDS:
            setattr(summary, name, state[name])
        for name in _COUNTER_FIELDS:
            setattr(summary, name, Counter(state[name]))
        summary.first_file_by_note = state["first_file_by_note"]
        summary.optional_fields = set(state["optional_fields"])
        self.last_records = state["last_records"]
        if summary.counts is None:
            return set()
        changed_names = set()
        for name, stored in state["counters"].items():
            counter = summary.counts.get_counter(name)
            if stored["regions"] == _list_regions(counter):
                counter.load_state(stored["state"])
            else:
                changed_names.add(name)
        return changed_names


def _list_regions(counter: TrackCounter) -> list[list[str]]:
    totals = counter.get_totals()
    return [sorted(totals["lines"]), sorted(totals["zones"])]
