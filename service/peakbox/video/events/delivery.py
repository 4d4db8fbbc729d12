"""At-least-once delivery of an event log, on a thread that never blocks detection."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from peakbox.errors import BadParameter
from peakbox.extras import translate_import_errors
from peakbox.video.events.log import EventLog, EventRecord
from peakbox.video.urls import has_valid_address, redact_url

TIMEOUT_SECONDS = 10  # of each network operation
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 5.0
_IDLE_SECONDS = 1.0  # between checks of an idle connection

TotalsByCamera = Mapping[str, Mapping[str, Any]]


class Destination(Protocol):
    """Its methods raise OSError, with a message that has no credentials."""

    batch_size: int

    def send_events(self, events: Sequence[EventRecord]) -> None:
        """Return once the receiver has acknowledged all of `events`."""

    def send_totals(self, totals: TotalsByCamera) -> None: ...

    def close(self) -> None: ...


def create_destination(url: str, home_assistant: bool) -> Destination:
    scheme = url.partition("://")[0].lower()
    if scheme not in ("http", "https", "mqtt", "mqtts") or not has_valid_address(url):
        raise BadParameter(
            "Invalid --events: expected an http, https, mqtt or mqtts URL. In a password, "
            "percent-encode /, ?, # and @."
        )
    if scheme.startswith("mqtt"):
        with translate_import_errors("--events mqtt://", "video"):
            from peakbox.video.events.mqtt import MqttDestination
        return MqttDestination(url, TIMEOUT_SECONDS, home_assistant)
    if home_assistant:
        raise BadParameter(f"--home-assistant requires an MQTT broker, not {redact_url(url)}.")
    from peakbox.video.events.webhook import WebhookDestination

    return WebhookDestination(url, TIMEOUT_SECONDS)


class EventSender:
    """Sends a log's events in order, and retries each until it is acknowledged."""

    def __init__(
        self, log: EventLog, destination: Destination, on_status: Callable[[str], None]
    ) -> None:
        self._log, self._destination, self._on_status = log, destination, on_status
        log.create_outbox()
        self._totals: TotalsByCamera = {}
        self._wakeup, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="peakbox-events", daemon=True)
        self._thread.start()

    def notify(self, camera: str, totals: Mapping[str, Any]) -> None:
        """Send any new events, and the latest `totals` of `camera`."""
        self._totals = {**self._totals, camera: totals}
        self._wakeup.set()

    def close(self) -> None:
        """Send the remaining events, up to the first failure."""
        self._closing.set()
        self._wakeup.set()
        self._thread.join()
        if self._log.read_pending(1):
            self._on_status(
                f"Some events in {self._log.path} are undelivered. The next run sends them."
            )

    def _run(self) -> None:
        backoff_seconds = 0.0
        while True:
            is_last_attempt = self._closing.is_set()
            self._wakeup.clear()
            try:
                self._send_pending()
            except OSError as error:
                if self._closing.is_set():
                    break
                if not backoff_seconds:
                    self._on_status(f"Cannot deliver events: {error}. Retrying.")
                backoff_seconds = min(
                    2 * backoff_seconds or _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
                )
                self._closing.wait(backoff_seconds)
                continue
            if backoff_seconds:
                backoff_seconds = 0
                self._on_status("Event delivery resumed.")
            if is_last_attempt:
                break
            self._wakeup.wait(_IDLE_SECONDS)
        self._destination.close()

    def _send_pending(self) -> None:
        while events := self._log.read_pending(self._destination.batch_size):
            self._destination.send_events(events)
            self._log.acknowledge()
        self._destination.send_totals(self._totals)
