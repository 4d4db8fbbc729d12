"""Inference engines, which run a model's graph on a device."""

from typing import TYPE_CHECKING, get_args

from peakbox.config import BackendChoice, EngineConfig
from peakbox.engine import openvino_library  # noqa: F401 (registers its at-fork handler)
from peakbox.engine.devices import select_device
from peakbox.engine.in_flight import InFlightCounter
from peakbox.errors import BadParameter, ModelError, PeakboxError, SetupError
from peakbox.store.model_file import ModelFile

if TYPE_CHECKING:
    from peakbox.engine.session import Engine


def start_engine(
    file: ModelFile, config: EngineConfig, core_count: int, in_flight: InFlightCounter
) -> "Engine":
    """Load and warm up a model on `config.device`, with no fallback to another device."""
    gpu_count = select_device(config.device).gpu_count
    if config.backend not in get_args(BackendChoice):
        choices = ", ".join(get_args(BackendChoice))
        raise BadParameter(f"backend must be one of {choices}, not {config.backend!r}.")
    # The engines import ONNX Runtime, so they follow the installation check in `select_device`.
    if gpu_count:
        from peakbox.engine.cuda import engine as cuda

        if config.backend not in ("auto", "onnxruntime"):
            raise SetupError(f"--backend {config.backend} runs only on a CPU. Pass --device cpu.")
        return cuda.start_cuda_engine(file, gpu_count, config)
    from peakbox.engine.cpu import engine as cpu

    try:
        return cpu.start_cpu_engine(file, config, core_count, in_flight)
    except PeakboxError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise ModelError(f"ONNX Runtime cannot run {file.path}: {error}") from error
