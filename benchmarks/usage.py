"""A running server's CPU time and batch sizes."""

import re
from contextlib import closing

from benchmarks.servers import RunningServer


class UsageMeter:
    """A server's resource usage since this object was created."""

    def __init__(self, server: RunningServer) -> None:
        self._server = server
        self._initial_batch_totals = self._fetch_batch_totals()
        self._initial_cpu_seconds = server.get_cpu_seconds_by_pid()

    def get_cpu_seconds_by_role(self) -> dict[str, list[float]]:
        """Return CPU times by process role, descending. A peer's processes have role "other"."""
        roles = self._server.read_process_roles()
        by_role: dict[str, list[float]] = {}
        for pid, seconds in self._server.get_cpu_seconds_by_pid().items():
            used_seconds = seconds - self._initial_cpu_seconds.get(pid, 0)
            by_role.setdefault(roles.get(pid, "other"), []).append(used_seconds)
        return {role: sorted(seconds, reverse=True) for role, seconds in sorted(by_role.items())}

    def fetch_mean_batch_size(self) -> float | None:
        """Return the mean over images, not batches, or None if the server does not report it."""
        total, count = self._fetch_batch_totals()
        initial_total, initial_count = self._initial_batch_totals
        return (total - initial_total) / (count - initial_count) if count > initial_count else None

    def _fetch_batch_totals(self) -> list[float]:
        with closing(self._server.endpoint.connect()) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        patterns = [rf"^peakbox_batch_size_{suffix}\S* (\S+)" for suffix in ("sum", "count")]
        return [sum(map(float, re.findall(pattern, metrics, re.M))) for pattern in patterns]
