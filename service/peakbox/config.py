"""Engine and server defaults."""

from dataclasses import dataclass
from typing import Literal

DeviceChoice = Literal["auto", "cpu", "cuda"]
DrawStyle = Literal["boxes", "blur"]
BackendChoice = Literal["auto", "onnxruntime", "openvino"]

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Execution options for one model."""

    device: DeviceChoice = "auto"
    backend: BackendChoice = "auto"  # any other replaces timing with a fixed rule
    threads: int | None = None  # default: the cores that the process may use
    # In seconds. A model that meets it on one core never uses more for an image, which saves CPU.
    target_latency: float = 0
    max_batch: int | None = None  # default: up to 16 on CUDA, 1 on a CPU
    tf32: bool = True
    # On a CPU that supports it, if the card's AP drop is within the limit.
    bf16: bool = True
    fp16: bool = True  # The same on a GPU.
    rewrite: bool = True  # autotune the graph for the device
    # On a CPU, serve this model while it autotunes.
    background_autotune_model: str | None = None
    max_pixels: int = 210_000_000  # Phone cameras reach 200 megapixels.
