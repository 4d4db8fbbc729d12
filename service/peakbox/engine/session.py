"""The graph's input and output names, and ONNX Runtime sessions with no CPU fallback."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec
from peakbox.engine.batcher import ExecutionSlot
from peakbox.engine.status import EngineStatus
from peakbox.imaging.resize import PreprocessedImage

if TYPE_CHECKING:  # a warm start on another backend does not import it
    import onnxruntime as ort

BATCH, HEIGHT, WIDTH = "batch", "height", "width"
INPUTS = ("images", "regions")
MIN_SCORE_INPUT = "min_score"  # only in an autotuned graph
OUTPUTS = Candidates._fields


@dataclass
class Engine:
    device: str
    execution_slots: Sequence[ExecutionSlot[PreprocessedImage, Candidates]]
    close_callbacks: list[Callable[[], object]] = field(default_factory=list)
    status: EngineStatus = field(default_factory=EngineStatus)
    final_status: Future[EngineStatus] | None = None  # the result of background autotuning
    # Pins a buffer within a `with` block, and yields whether the device can read it directly.
    pin_memory: Callable[[NDArray[Any]], AbstractContextManager[bool]] = lambda _: nullcontext(
        False
    )

    def close(self) -> None:
        for close in self.close_callbacks:
            close()


def create_session_options(
    thread_count: int, batch_size: int | None = None, spec: InputSpec | None = None
) -> "ort.SessionOptions":
    """Fix every known dimension, so that shape arithmetic is constant-folded."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count  # the default ignores a container's quota
    options.log_severity_level = 3
    if batch_size is not None:
        options.add_free_dimension_override_by_name(BATCH, batch_size)
    if spec is not None and spec.is_dynamic:
        options.enable_mem_pattern = False  # it would cache a pattern for every shape
    elif spec is not None:
        options.add_free_dimension_override_by_name(HEIGHT, spec.height)
        options.add_free_dimension_override_by_name(WIDTH, spec.width)
    return options


def open_session(
    model: Path | bytes,
    options: "ort.SessionOptions",
    provider: str = "CPU",
    **provider_options: object,
) -> "ort.InferenceSession":
    import onnxruntime as ort

    if isinstance(model, Path) and not str(model).isprintable():
        model = model.read_bytes()  # ONNX Runtime takes no path that is not UTF-8
    providers = [(f"{provider}ExecutionProvider", provider_options)]
    # By default, the Python wrapper falls back to the CPU on a provider's error.
    return ort.InferenceSession(model, options, providers, enable_fallback=False)


def stack_inputs(items: Sequence[PreprocessedImage]) -> dict[str, NDArray[Any]]:
    """Build the graph's inputs for a batch."""
    images = [item.pixels[None] for item in items]
    return {
        "images": images[0] if len(images) == 1 else np.concatenate(images),
        "regions": np.array([item.transform.region for item in items], np.int32),
    }


def run_batch(
    session: "ort.InferenceSession", items: Sequence[PreprocessedImage]
) -> list[Candidates]:
    return [
        Candidates(*row) for row in zip(*session.run(OUTPUTS, stack_inputs(items)), strict=True)
    ]
