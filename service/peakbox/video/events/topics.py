"""MQTT topic names, and the retained messages of Home Assistant's MQTT discovery."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from peakbox import __version__

_DISCOVERY_PREFIX = "homeassistant"


def to_topic_level(name: str) -> str:
    """Return `name` if it is a valid discovery ID, and otherwise a unique one derived from it."""
    level = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    if level == name:
        return name
    return f"{level[-60:]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def iter_discovery_messages(
    prefix: str, camera: str, totals: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield the topic and payload of the configuration and state of each of a camera's sensors."""
    camera_topic = f"{prefix}/{to_topic_level(camera)}"
    device_id = to_topic_level(camera_topic)
    for name, state_class, value in _iter_sensors(totals):
        sensor_id = to_topic_level(name)
        state_topic = f"{camera_topic}/sensors/{sensor_id}"
        config = {
            "name": name,
            "unique_id": f"{device_id}_{sensor_id}",
            "state_topic": state_topic,
            "state_class": state_class,
            "availability_topic": f"{prefix}/status",
            "device": {"identifiers": [device_id], "name": camera},
            "origin": {"name": "Peakbox", "sw_version": __version__},
        }
        yield f"{_DISCOVERY_PREFIX}/sensor/{device_id}/{sensor_id}/config", json.dumps(config)
        yield state_topic, str(value)


def _iter_sensors(totals: Mapping[str, Any]) -> Iterator[tuple[str, str, int]]:
    for name, directions in totals["lines"].items():
        for direction, counts in directions.items():
            yield f"{name} {direction}", "total_increasing", sum(counts.values())
    for name, zone in totals["zones"].items():
        yield f"{name} objects", "total_increasing", sum(zone["objects"].values())
        yield f"{name} occupancy", "measurement", zone["now"]
