"""CPU execution configurations, autotuning's input and result, and the backend interface."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from peakbox.card import FrozenModel, InputSpec
from peakbox.engine.autotune.check import Inputs, Outputs
from peakbox.engine.session import MIN_SCORE_INPUT

if TYPE_CHECKING:
    from peakbox.onnx_utils.passes import RewritePass

InferenceFunction = Callable[[Inputs], Outputs]  # it ignores inputs that its graph lacks


def add_min_score(inputs: Inputs, min_score: float) -> Inputs:
    return inputs | {MIN_SCORE_INPUT: np.array([min_score], np.float32)}


class ExecutionConfig(FrozenModel):
    backend: str = "ONNX Runtime"  # a backend's NAME
    rewritten: bool = False
    bf16: bool = False  # for the network only: decoding is always float32

    def __str__(self) -> str:
        graph = "rewritten" if self.rewritten else "as exported"
        return f"{graph} for {self.backend}{' in bfloat16' if self.bf16 else ''}"


BASELINE = ExecutionConfig()  # the reference that every other configuration must match


class AutotuneTask(FrozenModel):
    """The parameters of an autotuning process, besides its model and output directory."""

    revision: str
    spec: InputSpec
    name: str  # for the stored graph's files
    backends: tuple[str, ...]  # the names of those that the parent process can use
    bf16: bool
    is_timed: bool = True  # if not, the expected speedups decide, and so every host agrees
    # Selected for another shape, so it is verified but not timed.
    reusable_config: ExecutionConfig | None = None


class AutotuneResult(FrozenModel):
    """The autotuning result for one input shape."""

    config: ExecutionConfig
    graph_file_name: str
    latency_seconds: float  # for one image on one core
    speedup: float | None = None  # over the baseline; None if nothing was timed
    discarded: tuple[str, ...] = ()  # each configuration that failed or mismatched, and why
    is_provisional: bool = False  # a timing was unclear, or a candidate raised an error

    def __str__(self) -> str:
        if self.speedup is None:
            return str(self.config)
        if self.config == BASELINE:
            return f"{self.config}, since no other configuration was both correct and faster"
        return (
            f"{self.config}, {self.speedup:.2f} times as fast as the exported graph on ONNX Runtime"
        )


class Backend(Protocol):
    """An inference runtime: a module with these members, which runs at batch size 1."""

    NAME: str
    MIN_SPEEDUP: float  # over the baseline, below which the backend is not worth using
    WEIGHT_COPIES: int  # private copies of the weights in memory, for each input shape
    OPTION: str  # its name in `--backend`

    def list_graph_passes(self) -> Sequence["RewritePass"]:
        """Return the passes to apply to every graph. Import them here: a warm start needs none."""

    def get_version(self) -> str | None:
        """Return the runtime's version, or None if this process cannot use it."""

    def list_configs(self, allow_bf16: bool) -> list[ExecutionConfig]:
        """Return the backend's candidate configurations on this CPU, other than the baseline."""

    def open_graph(
        self, graph: Path, spec: InputSpec, config: ExecutionConfig
    ) -> InferenceFunction:
        """Open an ONNX file for single-threaded inference, during autotuning."""

    def save_graph(
        self, graph: Path, directory: Path, name: str, spec: InputSpec, config: ExecutionConfig
    ) -> Path:
        """Save the graph to `directory` in the format that loads fastest, and return its path."""

    def open_saved_graph(
        self,
        graph_path: Path,
        spec: InputSpec,
        config: ExecutionConfig,
        thread_count: int,
        concurrency: int,
    ) -> InferenceFunction:
        """Open it for `concurrency` concurrent calls, each of which uses `thread_count` cores."""
