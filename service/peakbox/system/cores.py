"""The number of CPU cores available to this process."""

import math
import os
from pathlib import Path

from peakbox.system import cgroups


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the minimum of the CPU affinity and the CPU quota of every ancestor cgroup."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    quotas = cgroups.read_limits(root, "cpu", "cpu.max", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min(
        [len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)]
    )
