"""Event delivery to a webhook: one POST request with a JSON body for each event."""

import json
from collections.abc import Sequence

import httpx2

from peakbox.config import LOOPBACK_HOSTS
from peakbox.errors import BadParameter
from peakbox.video.events.log import EventRecord


class WebhookDestination:
    batch_size = 1  # so that a failure repeats no acknowledged event

    def __init__(self, url: str, timeout: float) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL:
            raise BadParameter("Invalid --events: the URL has an illegal character.") from None
        self._client = httpx2.Client(
            timeout=timeout,
            headers={"Content-Type": "application/json"},
            trust_env=self._url.host not in LOOPBACK_HOSTS,  # which bypass the proxy
        )

    def send_events(self, events: Sequence[EventRecord]) -> None:
        for event in events:
            try:
                response = self._client.post(self._url, content=json.dumps(event))
            except httpx2.HTTPError as error:  # its message may contain the URL
                raise OSError(f"the webhook request failed with {type(error).__name__}") from None
            if not response.is_success:
                raise OSError(f"the webhook returned status {response.status_code}")

    def send_totals(self, totals: object) -> None:
        """Do nothing, since a webhook receives only events."""

    def close(self) -> None:
        self._client.close()
