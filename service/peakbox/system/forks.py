"""Objects that a forked child inherits, and must never free."""

import ctypes
import os
import weakref

_thread_owners: weakref.WeakSet[object] = weakref.WeakSet()


def keep_after_fork(owner: object) -> None:
    """Keep `owner` alive in a forked child, where freeing it would join nonexistent threads."""
    _thread_owners.add(owner)


def _leak_thread_owners() -> None:
    for owner in list(_thread_owners):
        # A manually counted reference survives even interpreter shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_thread_owners)
