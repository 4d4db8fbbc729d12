"""Object detection from a checked ONNX file, in process or over HTTP."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime and the hub client report usage unless these are set before their import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from peakbox.client.async_client import AsyncClient
    from peakbox.client.sync import Client
    from peakbox.detector import Detector
    from peakbox.errors import PeakboxError
    from peakbox.jobs.formats.tables import to_dataframe
    from peakbox.results import Detection, Result
    from peakbox.video.results import FrameResult

__version__ = "0.4.0"
__all__ = [
    "AsyncClient",
    "Client",
    "Detection",
    "Detector",
    "FrameResult",
    "PeakboxError",
    "Result",
    "to_dataframe",
]

_MODULES = {
    "AsyncClient": "client.async_client",
    "Client": "client.sync",
    "Detection": "results",
    "Detector": "detector",
    "FrameResult": "video.results",
    "PeakboxError": "errors",
    "Result": "results",
    "to_dataframe": "jobs.formats.tables",
}
_EXTRAS = {"Detector": "cpu", "FrameResult": "video", "to_dataframe": "tables"}


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that the client and `--help` do not load ONNX Runtime."""
    if name not in _MODULES:
        raise AttributeError(f"module 'peakbox' has no attribute {name!r}")
    from peakbox.extras import translate_import_errors

    with translate_import_errors(name, _EXTRAS.get(name, "tools")):
        return getattr(importlib.import_module(f"peakbox.{_MODULES[name]}"), name)
