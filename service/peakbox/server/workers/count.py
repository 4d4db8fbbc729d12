"""The default number of worker processes."""

import sys

from peakbox.system.cores import count_usable_cores
from peakbox.system.memory import get_usable_memory

_CORES_PER_WORKER_ON_GPU = 2
_CORES_PER_WORKER_ON_CPU = 8  # inference uses most of the cores
_BYTES_PER_WORKER = 1e9  # of --max-memory-mb, which is divided among the workers


def compute_default_worker_count(
    gpu_count: int, threads: int | None, max_memory_mb: int | None
) -> int:
    """Return the largest worker count that both the cores and the memory support."""
    if sys.platform != "linux":
        return 1
    core_count = threads or count_usable_cores()
    max_for_cores = core_count // (
        _CORES_PER_WORKER_ON_GPU if gpu_count else _CORES_PER_WORKER_ON_CPU
    )
    memory_bytes = max_memory_mb * 1e6 if max_memory_mb else get_usable_memory() / 2
    return max(1, min(max_for_cores, int(memory_bytes / _BYTES_PER_WORKER)))
