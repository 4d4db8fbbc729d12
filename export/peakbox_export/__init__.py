"""Export of a trained checkpoint to one verified ONNX file."""

import peakbox  # noqa: F401 (switches telemetry off before ONNX Runtime is imported)
from peakbox_export.custom_network import export_network

__all__ = ["export_network"]
