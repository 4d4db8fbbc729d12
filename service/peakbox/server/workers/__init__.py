"""Multi-process serving, for when one interpreter's GIL is the bottleneck.

Workers share one listening socket. They parse and decode, and submit images to the engine
processes: one per GPU, or one for the CPU.
"""

from peakbox.server.workers.count import compute_default_worker_count
from peakbox.server.workers.supervisor import serve_with_workers

__all__ = ["compute_default_worker_count", "serve_with_workers"]
