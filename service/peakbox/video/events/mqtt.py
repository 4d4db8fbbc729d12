"""Event delivery to an MQTT 5 broker, at QoS 1."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, error_string
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from peakbox.errors import BadParameter
from peakbox.video.events.log import EventRecord
from peakbox.video.events.topics import iter_discovery_messages, to_topic_level

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_DEFAULT_PREFIX = "peakbox"


class MqttDestination:
    """Runs paho's network loop in the calling thread, and reconnects at the call after a failure.

    Version 5 is required because a version 3 broker acknowledges a message that its ACL discards.
    """

    batch_size = 100

    def __init__(self, url: str, timeout: float, home_assistant: bool) -> None:
        self._url = urlsplit(url)
        self._prefix = unquote(self._url.path).strip("/") or _DEFAULT_PREFIX
        if self._url.fragment or url.endswith("#") or {"+", "#"} & set(self._prefix):
            raise BadParameter("The topic prefix in --events cannot contain the wildcards + or #.")
        self._status_topic = f"{self._prefix}/status"
        self._timeout, self._home_assistant = timeout, home_assistant
        self._client: Client | None = None
        self._reason_codes: list[ReasonCode] = []  # of the acknowledgments being awaited
        self._retained: dict[str, str] = {}  # payloads sent on this connection, by topic

    def send_events(self, events: Sequence[EventRecord]) -> None:
        topics = (f"{self._prefix}/{to_topic_level(event['camera'])}/events" for event in events)
        self._publish(zip(topics, map(json.dumps, events), strict=True), retain=False)

    def send_totals(self, totals: Mapping[str, Mapping[str, Any]]) -> None:
        """Publish the retained messages that changed. This also keeps the connection alive."""
        messages = {self._status_topic: "online"}
        for camera, camera_totals in totals.items():
            messages[f"{self._prefix}/{to_topic_level(camera)}/totals"] = json.dumps(camera_totals)
            if self._home_assistant:
                messages.update(iter_discovery_messages(self._prefix, camera, camera_totals))
        changed = [item for item in messages.items() if item not in self._retained.items()]
        self._publish(changed, retain=True)
        self._retained = messages

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._publish([(self._status_topic, "offline")], retain=True)
        self._disconnect()

    def _publish(self, messages: Iterable[tuple[str, str]], retain: bool) -> None:
        try:
            client = self._client or self._connect()
            sent = [client.publish(topic, payload, 1, retain) for topic, payload in messages]
            self._wait_for_acknowledgments(client, len(sent))
        except OSError:
            self._disconnect()
            raise

    def _connect(self) -> Client:
        url = self._url
        self._client = client = Client(
            CallbackAPIVersion.VERSION2,
            protocol=MQTTProtocolVersion.MQTTv5,
            reconnect_on_failure=False,
        )
        self._reason_codes = []
        on_acknowledgment: Callable[..., None] = self._add_reason_code
        client.on_connect = client.on_publish = on_acknowledgment
        client.connect_timeout = self._timeout
        client.will_set(self._status_topic, "offline", 1, retain=True)
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if url.scheme == "mqtts":
            client.tls_set()
        client.connect(url.hostname or "", url.port or _DEFAULT_PORTS[url.scheme])
        self._wait_for_acknowledgments(client, 1)
        return client

    def _add_reason_code(self, *arguments: Any) -> None:
        """Handle `on_connect` or `on_publish`, whose fourth argument is the reason code."""
        self._reason_codes.append(arguments[3])

    def _wait_for_acknowledgments(self, client: Client, count: int) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            status = client.loop(1 if count else 0)
            for reason_code in self._reason_codes:
                if reason_code.is_failure:
                    raise OSError(f"the broker returned {str(reason_code)!r}")
            if status:
                raise OSError(error_string(status).rstrip("."))
            if len(self._reason_codes) >= count:
                self._reason_codes = []
                return
            if time.monotonic() > deadline:
                raise OSError(f"no acknowledgment from the broker for {self._timeout} s")

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.disconnect()
        self._client, self._retained = None, {}
