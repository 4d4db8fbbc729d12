"""Training: one loop for every family, from an annotated dataset to a checkpoint."""

import peakbox  # noqa: F401 (switches telemetry off before ONNX Runtime is imported)
