"""Conversion of a counter's events to records, which are logged and then sent."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from peakbox.records import ResultRecord
from peakbox.video.events.delivery import Destination, EventSender
from peakbox.video.events.log import EventLog, EventRecord
from peakbox.video.tracking.counts import CountEvent, TrackCounter

_TOTALS_INTERVAL_SECONDS = 5  # without an event


@dataclass(frozen=True)
class DeliveryConfig:
    destination: Destination
    on_status: Callable[[str], None]


class EventRecorder:
    def __init__(self, path: Path, delivery: DeliveryConfig | None) -> None:
        self._log = EventLog(path)
        self._sender = (
            EventSender(self._log, delivery.destination, delivery.on_status) if delivery else None
        )
        self._totals_deadlines: dict[str, float] = {}

    def add_frame(
        self, record: ResultRecord, events: Sequence[CountEvent], name: str, counter: TrackCounter
    ) -> None:
        """Log the events of a frame. Call this before journaling it, so that a kill loses none."""
        if events:
            self._log.append([_to_event_record(record, *item) for item in enumerate(events)])
        if self._sender and (events or time.monotonic() >= self._totals_deadlines.get(name, 0)):
            self._totals_deadlines[name] = time.monotonic() + _TOTALS_INTERVAL_SECONDS
            self._sender.notify(name, counter.get_totals())

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()


def _to_event_record(record: ResultRecord, index: int, event: CountEvent) -> EventRecord:
    fields = {
        "type": event.type,
        "camera": record["file"],
        "timestamp": record.get("timestamp"),
        "time": record["time"],
        "frame": record["frame"],
        "region": event.region,
        "direction": event.direction,
        "track_id": event.track_id,
        "label": event.label,
        "box": event.box,
        "dwell_seconds": event.dwell_seconds,
    }
    # Derived from the content, so that a video frame that is processed twice repeats its IDs.
    digest = hashlib.sha256(json.dumps([index, fields]).encode())
    return {"id": digest.hexdigest()[:32]} | fields
