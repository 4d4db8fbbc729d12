"""Calls to the CUDA runtime that ONNX Runtime has loaded. ctypes releases the GIL for them."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import cache

import onnxruntime as ort


@cache
def load_runtime() -> ctypes.CDLL:
    major = ort.cuda_version.partition(".")[0]
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    library = ctypes.CDLL(name)
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def call_runtime(function: str, *arguments: object) -> None:
    runtime = load_runtime()
    if status := getattr(runtime, function)(*arguments):
        raise RuntimeError(f"{function} failed: {runtime.cudaGetErrorString(status).decode()}")


def release_with_owner(owner: object, release: Callable[..., object], *handles: object) -> None:
    """Free `handles` when `owner` is collected, like a session's memory, even without `close`."""
    # The status is ignored: a broken device fails every call, and has been reported.
    finalizer = weakref.finalize(owner, release, *handles)
    finalizer.atexit = False  # a daemon thread may still be copying
