"""The registry of CPU backends."""

from peakbox.engine.cpu import onnxruntime_backend, openvino_backend
from peakbox.engine.cpu.config import Backend

_MODULES: list[Backend] = [onnxruntime_backend, openvino_backend]
BACKENDS = {backend.NAME: backend for backend in _MODULES}


def get_backend_versions() -> dict[str, str]:
    """Return the version of each backend that this process can use, by name."""
    return {
        name: version for name, backend in BACKENDS.items() if (version := backend.get_version())
    }
