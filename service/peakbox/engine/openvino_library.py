"""Imports OpenVINO with its telemetry disabled, and disables OpenVINO in a forked child."""

import importlib
import importlib.util
import os
import sys
import threading
from functools import cache
from importlib import metadata
from typing import Any

from peakbox.system.forks import keep_after_fork

_TELEMETRY_MODULE = "openvino_telemetry"

_import_lock = threading.Lock()
_core_lock = threading.Lock()
_is_disabled_by_fork = False


def get_usable_version() -> str | None:
    """Return the version without an import, or None if OpenVINO is missing or disabled."""
    if _is_disabled_by_fork or importlib.util.find_spec("openvino") is None:
        return None
    return next(
        (distribution.version for distribution in metadata.distributions(name="openvino")), None
    )


@cache
def import_openvino() -> Any:
    """Import OpenVINO with its telemetry module blocked, or it would send usage data."""
    with _import_lock:
        saved_modules = (
            {_TELEMETRY_MODULE: sys.modules[_TELEMETRY_MODULE]}
            if _TELEMETRY_MODULE in sys.modules
            else {}
        )
        sys.modules[_TELEMETRY_MODULE] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("openvino")
        finally:  # OpenVINO has bound its no-op stub by now, so restore the entry
            del sys.modules[_TELEMETRY_MODULE]
            sys.modules.update(saved_modules)


def get_core() -> Any:
    with _core_lock:  # `cache` alone lets concurrent first calls each create one
        return _create_core()


@cache
def _create_core() -> Any:
    shared_core = import_openvino().Core()
    keep_after_fork(shared_core)
    return shared_core


def _disable_after_fork() -> None:
    """Disable OpenVINO if it is imported: it would dispatch to threads that the child lacks."""
    global _is_disabled_by_fork
    _is_disabled_by_fork = sys.modules.get("openvino") is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_after_fork)
