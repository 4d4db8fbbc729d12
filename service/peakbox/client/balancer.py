"""Load balancing and retries across replicas that serve the same model."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx2

from peakbox.client.server import BUSY_STATUSES, Server, UnreachableError
from peakbox.client.transports import ClientClosedError, Transport
from peakbox.errors import PeakboxError, RevisionMismatch


@dataclass(frozen=True)
class Balancer:
    """A least-requests load balancer, safe to share between threads or tasks."""

    servers: Sequence[Server]
    transport: Transport
    timeout: float
    reconnect: float

    async def get_from_each(self, path: str) -> dict[str, httpx2.Response]:
        """GET `path` from every server, by URL. Fail fast if one is unreachable."""
        return {
            server.url: await self._send_with_retries([server], 0, "GET", path)
            for server in self.servers
        }

    async def post(self, path: str, **arguments: Any) -> httpx2.Response:
        return await self._send_with_retries(
            self.servers, self.reconnect, "POST", path, **arguments
        )

    async def _send_with_retries(
        self, servers: Sequence[Server], reconnect: float, method: str, path: str, **arguments: Any
    ) -> httpx2.Response:
        busy_deadline, reconnect_deadline = time.monotonic() + self.timeout, math.inf
        unreachable: set[Server] = set()
        server = _choose_server(servers)
        while True:
            try:
                with server.track_request():
                    request = server.build_request(method, path, **arguments)
                    response = await self.transport.send_request(server, request)
                server.check_response(response)
                return response
            except ClientClosedError:
                raise
            except UnreachableError:
                unreachable.add(server)
                reconnect_deadline = min(reconnect_deadline, time.monotonic() + reconnect)
                if unreachable.issuperset(servers) and time.monotonic() >= reconnect_deadline:
                    raise
            except RevisionMismatch:  # during a rollout, another replica may serve the revision
                servers = [candidate for candidate in servers if candidate is not server]
                if not servers:
                    raise
            except PeakboxError as error:
                retry_time = time.monotonic() + server.retry_after
                if error.status not in BUSY_STATUSES or retry_time > busy_deadline:
                    raise
            server = _choose_server(
                [candidate for candidate in servers if candidate not in unreachable] or servers
            )
            if server.avoid_until > time.monotonic():
                await self.transport.sleep(server.retry_after * random.uniform(1, 1.5))


def _choose_server(servers: Sequence[Server]) -> Server:
    """Return the server with the fewest in-flight requests and no recent failure."""
    now = time.monotonic()
    return min(servers, key=lambda server: (max(server.avoid_until, now), server.request_count))
