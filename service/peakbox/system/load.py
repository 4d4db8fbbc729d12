"""Whether other processes are using the CPUs, which makes timings unreliable."""

import os
import time
from pathlib import Path

_MAX_IDLE_UTILIZATION = 0.2  # of all CPUs, by other processes
_PROC_STAT = Path("/proc/stat")


class LoadMeter:
    """Measures from its creation. Outside Linux, the CPUs always count as idle."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._initial_seconds = _read_other_cpu_seconds()

    def is_busy(self) -> bool:
        capacity_seconds = (time.monotonic() - self._start) * (os.cpu_count() or 1)
        used_seconds = _read_other_cpu_seconds() - self._initial_seconds
        return used_seconds > _MAX_IDLE_UTILIZATION * capacity_seconds


def _read_other_cpu_seconds() -> float:
    if not _PROC_STAT.exists():
        return 0
    user, nice, system, _, _, irq, softirq, steal = map(int, _PROC_STAT.read_text().split()[1:9])
    busy_seconds = (user + nice + system + irq + softirq + steal) / os.sysconf("SC_CLK_TCK")
    return busy_seconds - time.process_time()
