"""Process-wide allocator and thread settings, for the CLI only and not for library use."""

import ctypes
import gc
import platform
from importlib import metadata

import cv2

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # malloc.h


def tune_process() -> None:
    gc.freeze()  # a full collection would scan the imported modules' objects, and pause requests
    cv2.setNumThreads(1)  # images are already resized in parallel
    if any(metadata.distributions(name="onnxruntime-gpu")):
        import onnxruntime

        # Each CUDA session would warn that it found no plugin provider.
        onnxruntime.set_default_logger_severity(3)
    if libc := _load_glibc():
        # glibc would return each image's buffers to the kernel, causing page faults for the next.
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        # Each per-thread arena would retain the memory of its largest image.
        libc.mallopt(_M_ARENA_MAX, 1)


def tune_training() -> None:
    cv2.setNumThreads(1)
    if libc := _load_glibc():
        # Each step frees what the next one needs, so all of it stays in the heap.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Return freed memory to the OS. glibc otherwise retains it between allocated blocks."""
    gc.collect()
    if libc := _load_glibc():
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
