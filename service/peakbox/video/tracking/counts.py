"""Counts and events of tracked objects: distinct tracks, line crossings and zone occupancy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from peakbox.results import Detection
from peakbox.type_aliases import Point, Size
from peakbox.video.tracking.regions import Line, Zone
from peakbox.video.tracking.timeline import Timeline
from peakbox.video.tracking.trajectory import Box, Trajectory

# Hysteresis against jitter: the distance past a line or out of a zone, as a fraction of the box's
# shorter side.
_CROSSING_MARGIN = 0.1
# Large, because unreported low-score detections can keep a track alive for a long time.
_EVICT_AFTER_FRAMES = 2000
_OBJECT_KEY = "object"

EventType = Literal["crossing", "zone_entry", "zone_exit"]


@dataclass(frozen=True)
class CountEvent:
    type: EventType
    region: str  # the name of the line or zone
    track_id: int
    label: str  # the track's most frequent label so far
    box: Box  # the track's latest detection
    direction: str | None = None  # of a crossing
    dwell_seconds: float | None = None  # of a zone exit: between the crossings of its boundary


@dataclass
class _LineState:
    first_side: bool | None = None  # the first and the latest side beyond the margin
    side: bool | None = None
    # Whether the latest side change intersected the segment rather than its extension.
    has_crossed_segment: bool = False


@dataclass
class _TrackState:
    id: int
    trajectory: Trajectory
    box: Box  # as detected; the trajectory is in the first frame's pixels
    last_frame: int
    last_time: float
    first_center: Point
    labels: Counter[str] = field(default_factory=Counter)
    lines: dict[str, _LineState] = field(default_factory=dict)
    entry_times: dict[str, float] = field(default_factory=dict)  # of the zones that it is in
    # Of the zones whose boundary it has crossed outward, but not yet by the margin.
    exit_times: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # by key: see `_get_key`

    @property
    def is_confirmed(self) -> bool:
        """A single-frame track is a false positive."""
        return self.labels.total() > 1

    @property
    def margin(self) -> float:
        x1, y1, x2, y2 = self.trajectory.box
        return _CROSSING_MARGIN * min(x2 - x1, y2 - y1)

    def get_label(self) -> str:
        return self.labels.most_common(1)[0][0]

    def record_event(
        self,
        type: EventType,
        region: str,
        direction: str | None = None,
        dwell_seconds: float | None = None,
    ) -> CountEvent:
        if type == "crossing":
            self.counts[_get_key(region, direction)] += 1
        else:
            self.counts[_get_key(region)] = 1
        if dwell_seconds is not None:
            dwell_seconds = round(dwell_seconds, 3)
        return CountEvent(
            type, region, self.id, self.get_label(), self.box, direction, dwell_seconds
        )

    def exit_zone(self, name: str) -> CountEvent:
        dwell_seconds = self.exit_times.pop(name, self.last_time) - self.entry_times.pop(name)
        return self.record_event("zone_exit", name, dwell_seconds=dwell_seconds)


@dataclass
class _Occupancy:
    current: int = 0
    peak: int = 0
    peak_time: float = 0
    total: int = 0


@dataclass
class _CounterState:
    timeline: Timeline = field(default_factory=Timeline)
    active_tracks: dict[int, _TrackState] = field(default_factory=dict)
    expired_tracks: dict[int, _TrackState] = field(default_factory=dict)  # oldest first
    occupancies: dict[str, _Occupancy] = field(default_factory=dict)
    evicted_counts: dict[str, Counter[str]] = field(default_factory=dict)  # by key, then label


class TrackCounter:
    """Counts the tracks of one recording by their box center and their most frequent label.

    Lines and zones are in the pixels of the first frame. The same frames give the same events.
    """

    def __init__(self, lines: Sequence[Line] = (), zones: Sequence[Zone] = ()) -> None:
        self._lines = list(dict.fromkeys(lines))
        self._zones = list(dict.fromkeys(zones))
        self._state = _CounterState()

    @property
    def timeline(self) -> Timeline:
        return self._state.timeline

    def dump_state(self) -> Any:
        """Return a JSON-compatible snapshot for `load_state`."""
        return TypeAdapter(_CounterState).dump_python(self._state, mode="json")

    def load_state(self, state: Any) -> None:
        self._state = TypeAdapter(_CounterState).validate_python(state)

    def add_frame(
        self, tracked: Sequence[Detection], time: float, size: Size | None = None
    ) -> list[CountEvent]:
        """Count the next frame's tracked detections, and return the events that they cause."""
        state, timeline = self._state, self.timeline
        timeline.add_frame(time, size)
        events: list[CountEvent] = []
        centers = []
        # Duplicates of one object share a track ID, and the highest score comes first.
        by_id = {detection.track_id or 0: detection for detection in reversed(tracked)}
        for id, detection in reversed(by_id.items()):
            events += self._update_track(id, detection)
            centers.append(state.active_tracks[id].trajectory.center)
        for zone in self._zones:
            occupancy = state.occupancies.setdefault(zone.name, _Occupancy())
            occupancy.current = sum(map(zone.contains, centers))
            occupancy.total += occupancy.current
            if occupancy.current > occupancy.peak:
                occupancy.peak, occupancy.peak_time = occupancy.current, round(timeline.time, 3)
        for track in list(state.active_tracks.values()):
            if timeline.is_expired(track.last_frame, track.last_time):
                events += self._end_track(track)
                state.expired_tracks[track.id] = state.active_tracks.pop(track.id)
        self._evict_old_tracks()
        return events

    def get_totals(self, has_ended: bool = False) -> dict[str, Any]:
        """Return the counts. If the recording `has_ended`, the missing objects have left."""
        state = self._state
        counts = defaultdict(Counter, deepcopy(state.evicted_counts))
        for track in state.expired_tracks.values():
            _accumulate_counts(track, counts)
        for track in state.active_tracks.values():
            if has_ended and track.last_frame < self.timeline.frame_count:
                self._end_track(ended_track := deepcopy(track))
                _accumulate_counts(ended_track, counts)
            else:
                _accumulate_counts(track, counts)

        def count_by_label(key: str) -> dict[str, int]:
            return dict(counts[key].most_common())

        lines = {
            line.name: {
                direction: count_by_label(_get_key(line.name, direction))
                for direction in sorted(line.directions)
            }
            for line in self._lines
        }
        zones = {}
        for zone in self._zones:
            occupancy = state.occupancies.get(zone.name, _Occupancy())
            zones[zone.name] = {
                "objects": count_by_label(_get_key(zone.name)),
                "now": occupancy.current,
                "most": occupancy.peak,
                "most_at": occupancy.peak_time,
                "mean": round(occupancy.total / max(self.timeline.frame_count, 1), 3),
            }
        return {"objects": count_by_label(_OBJECT_KEY), "lines": lines, "zones": zones}

    def find_regions_outside(self, width: int, height: int) -> list[str]:
        """Return the lines and zones that are entirely beyond one edge of the frame."""
        regions = {f"line {line.name}": (line.start, line.end) for line in self._lines}
        points_by_region = regions | {f"zone {zone.name}": zone.vertices for zone in self._zones}
        outside = []
        for name, points in points_by_region.items():
            xs, ys = zip(*points, strict=True)
            if min(xs) >= width or min(ys) >= height or max(xs) <= 0 or max(ys) <= 0:
                outside.append(name)
        return outside

    def _update_track(self, id: int, detection: Detection) -> list[CountEvent]:
        state, timeline = self._state, self.timeline
        x_scale, y_scale = timeline.scale[:2]
        x1, y1, x2, y2 = detection.box
        box = (x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale)
        track = state.active_tracks.get(id) or state.expired_tracks.pop(id, None)
        if track is None:
            trajectory = Trajectory.from_box(box, timeline.frame_count == 1)
            track = state.active_tracks[id] = _TrackState(
                id,
                trajectory,
                detection.box,
                timeline.frame_count,
                timeline.time,
                trajectory.center,
            )
            track.labels[detection.label] += 1
            return []

        state.active_tracks[id] = track
        track.box = detection.box
        trajectory, before = track.trajectory, track.trajectory.center
        was_confirmed = track.is_confirmed
        track.labels[detection.label] += 1
        events = []
        if not was_confirmed:
            track.counts[_OBJECT_KEY] = 1
            events += self._move_track(track, before, before, track.last_time)
        if self._lines or self._zones:
            trajectory.add_box(box, timeline.frame_count - track.last_frame, timeline.size)
            events += self._move_track(track, before, trajectory.center, timeline.time)
            if timeline.size and (origin := trajectory.pop_origin(timeline.size)):
                events += self._count_entry_path(track, origin)
        track.last_frame, track.last_time = timeline.frame_count, timeline.time
        return events

    def _move_track(
        self, track: _TrackState, before: Point, after: Point, time: float
    ) -> list[CountEvent]:
        """Count a straight step that starts at `track.last_time` and ends at `time`."""
        events = []
        for line in self._lines:
            events += _update_crossing(track, line, before, after)
        for zone in self._zones:
            events += _update_zone_visit(track, zone, before, after, time)
        return events

    def _count_entry_path(self, track: _TrackState, origin: Point) -> list[CountEvent]:
        """Count the step from `origin`, which only becomes known after the first detections."""
        events = []
        for line in self._lines:
            line_state = track.lines[line.name]
            offset = line.compute_signed_distance(origin)
            side = offset > 0
            if abs(offset) <= track.margin or line_state.first_side == side:
                continue
            intersects = line.intersects_step(origin, track.trajectory.center)
            if line_state.first_side is None:  # still within the margin
                line_state.side, line_state.has_crossed_segment = side, intersects
            elif intersects:
                events.append(track.record_event("crossing", line.name, line.directions[side]))
        for zone in self._zones:
            if _get_key(zone.name) not in track.counts and zone.find_intersections(
                origin, track.first_center
            ):
                events.append(track.record_event("zone_entry", zone.name))
                events.append(track.record_event("zone_exit", zone.name, dwell_seconds=0))
        return events

    def _end_track(self, track: _TrackState) -> list[CountEvent]:
        """Move the track out of the frame if it was leaving, and out of its zones."""
        events = []
        trajectory, size = track.trajectory, self.timeline.size
        if size and (destination := trajectory.find_destination(size)):
            events += self._move_track(track, trajectory.center, destination, track.last_time)
            trajectory.center = destination
        return events + [track.exit_zone(name) for name in list(track.entry_times)]

    def _evict_old_tracks(self) -> None:
        """Fold inactive tracks into the totals, to bound memory use on a live stream."""
        tracks = self._state.expired_tracks
        while tracks:
            oldest = next(iter(tracks.values()))
            if self.timeline.frame_count - oldest.last_frame <= _EVICT_AFTER_FRAMES:
                break
            _accumulate_counts(tracks.pop(oldest.id), self._state.evicted_counts)


def _get_key(region: str, direction: str | None = None) -> str:
    """Return the key of a line's direction, or of a zone."""
    return f"{direction or 'zone'} {region}"


def _update_crossing(
    track: _TrackState, line: Line, before: Point, after: Point
) -> list[CountEvent]:
    state = track.lines.get(line.name) or track.lines.setdefault(line.name, _LineState())
    offset = line.compute_signed_distance(after)
    side = offset > 0
    if (line.compute_signed_distance(before) > 0) != side:
        state.has_crossed_segment = line.intersects_step(before, after)
    if abs(offset) <= track.margin:
        return []
    previous_side, state.side = state.side, side
    if state.first_side is None:
        state.first_side = side
    if previous_side in (None, side) or not state.has_crossed_segment:
        return []
    return [track.record_event("crossing", line.name, line.directions[not side])]


def _update_zone_visit(
    track: _TrackState, zone: Zone, before: Point, after: Point, time: float
) -> list[CountEvent]:
    """Enter and exit `zone`. One step can do both, if the zone is narrower than the step."""
    is_inside = zone.contains(after)
    if is_inside and zone.name in track.entry_times:
        track.exit_times.pop(zone.name, None)
        return []
    times = [
        track.last_time + fraction * (time - track.last_time)
        for fraction in zone.find_intersections(before, after)
    ]
    events = []
    if zone.name not in track.entry_times:
        if not is_inside and not times:
            return []
        track.entry_times[zone.name] = times[0] if times else track.last_time
        events.append(track.record_event("zone_entry", zone.name))
    if not is_inside and times:
        track.exit_times[zone.name] = times[-1]
    if not is_inside and zone.compute_boundary_distance(after) > track.margin:
        events.append(track.exit_zone(zone.name))
    return events


def _accumulate_counts(track: _TrackState, counts: dict[str, Counter[str]]) -> None:
    for key, count in track.counts.items():
        counts.setdefault(key, Counter())[track.get_label()] += count
