"""What an engine reports about the graph that it runs."""

from typing import NamedTuple


class EngineStatus(NamedTuple):
    """The fields of `ModelInfo` that autotuning decides."""

    graph: str = "as exported"
    backend: str = "onnxruntime"
    precision: str = "fp32"
