"""The counts of a job, for each video or camera and in total."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from peakbox.records import ResultRecord, parse_detections
from peakbox.type_aliases import Size
from peakbox.video.tracking.counts import CountEvent, TrackCounter
from peakbox.video.tracking.regions import Line, Zone


class SourceCounters:
    """A `TrackCounter` for each `file` of the records, or one for all if `is_continuous`.

    To give a source its own lines and zones, add its counter to `counters` first.
    """

    def __init__(
        self, lines: Sequence[Line] = (), zones: Sequence[Zone] = (), is_continuous: bool = False
    ) -> None:
        self._lines, self._zones, self._is_continuous = lines, zones, is_continuous
        self.counters: dict[str, TrackCounter] = {}
        self.video_names: set[str] = set()  # the sources that are not cameras

    def get_counter(self, name: str) -> TrackCounter:
        if name not in self.counters:
            self.counters[name] = TrackCounter(self._lines, self._zones)
        return self.counters[name]

    def add_record(self, record: ResultRecord) -> list[CountEvent]:
        """Count a tracked frame's record, and return the events that it causes."""
        name = record["file"]
        if "version" in record:  # a watched file's name was reused
            name = f"{name} (version {record['version']})"
        if self._is_continuous:
            name = next(iter(self.counters), name)
        if "timestamp" not in record:
            self.video_names.add(name)
        size = (record["width"], record["height"])
        return self.get_counter(name).add_frame(parse_detections(record), record["time"], size)

    def get_totals(self) -> dict[str, Any]:
        """Return the sums over the sources, and each source's counts under `sources`."""
        sources = {
            name: counter.get_totals(has_ended=name in self.video_names)
            for name, counter in self.counters.items()
        }
        parts = list(sources.values()) or [TrackCounter(self._lines, self._zones).get_totals()]
        crossings: dict[str, dict[str, list[dict[str, int]]]] = {}
        for part in parts:
            for line, directions in part["lines"].items():
                for direction, counts in directions.items():
                    crossings.setdefault(line, {}).setdefault(direction, []).append(counts)
        zone_names = dict.fromkeys(zone for part in parts for zone in part["zones"])
        return {
            "objects": _sum_label_counts(part["objects"] for part in parts),
            "lines": {
                line: {key: _sum_label_counts(counts) for key, counts in directions.items()}
                for line, directions in crossings.items()
            },
            "zones": {
                zone: self._merge_zone(zone, sources) if sources else parts[0]["zones"][zone]
                for zone in zone_names
            },
            "sources": sources,
        }

    def find_regions_outside(self) -> dict[Size, list[str]]:
        """Return the lines and zones that lie outside their source's frames, by frame size."""
        outside: dict[Size, list[str]] = {}
        for counter in self.counters.values():
            if size := counter.timeline.size:
                names = [*outside.get(size, ()), *counter.find_regions_outside(*size)]
                outside[size] = list(dict.fromkeys(names))
        return outside

    def _merge_zone(self, zone: str, sources: dict[str, Any]) -> dict[str, Any]:
        parts = {
            name: part["zones"][zone] for name, part in sources.items() if zone in part["zones"]
        }
        frame_counts = {name: self.counters[name].timeline.frame_count for name in parts}
        total = sum(part["mean"] * frame_counts[name] for name, part in parts.items())
        fullest = max(parts.values(), key=lambda part: part["most"])
        # Cameras run at the same time, and videos one after another.
        current_counts = [part["now"] for part in parts.values()]
        return {
            "objects": _sum_label_counts(part["objects"] for part in parts.values()),
            "now": current_counts[-1] if self.video_names else sum(current_counts),
            "most": fullest["most"],
            "most_at": fullest["most_at"],
            "mean": round(total / max(sum(frame_counts.values()), 1), 3),
        }


def _sum_label_counts(parts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total.most_common())
