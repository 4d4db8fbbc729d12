"""Autotuning of a graph for this CPU.

The cache runs this module as a subprocess, so that a server retains none of its memory and survives
its crash.
"""

import os
import sys
import tempfile
import threading
import time
from functools import cached_property, partial
from pathlib import Path

from peakbox.engine.autotune.check import (
    Outputs,
    create_sample_inputs,
    has_same_boxes,
    has_same_maps,
)
from peakbox.engine.autotune.search import Candidate, Search
from peakbox.engine.cpu.backends import BACKENDS
from peakbox.engine.cpu.config import (
    BASELINE,
    AutotuneResult,
    AutotuneTask,
    ExecutionConfig,
    InferenceFunction,
    add_min_score,
)
from peakbox.engine.cpu.graphs import MIN_NHWC_SPEEDUP, GraphFiles, GraphVariants
from peakbox.engine.session import OUTPUTS
from peakbox.store.model_file import read_model_file
from peakbox.system.load import LoadMeter

MAX_REWRITTEN_BYTES = 1_000_000_000  # in all of a backend's private copies of the weights
# Expected speedups over the baseline, which decide where timing is unclear or turned off.
_BF16_SPEEDUP = 1.8
_NHWC_SPEEDUP = 1.3  # the pass applies only where it saves multiplications
_REWRITE_SPEEDUP = 1.04


class CpuSearch(Search[ExecutionConfig, Outputs]):
    """A search that measures this process's CPU time, so other processes have little effect."""

    def __init__(self, model: Path, task: AutotuneTask, temporary_directory: Path) -> None:
        self._task = task
        self._graphs = GraphVariants(model, task.spec, temporary_directory)
        file = read_model_file(model)
        if file.revision != task.revision:
            raise ValueError("the file changed while it was being loaded")
        self._shape_count = len(file.list_variants())
        self._is_int8 = file.card.precision == "int8"
        # Verification compares every candidate box, and timing uses the default threshold.
        self._inputs = add_min_score(create_sample_inputs(task.spec), 0)
        self._timing_inputs = add_min_score(self._inputs, file.card.min_score)
        self._graph_by_config = {BASELINE: self._graphs.baseline}
        run = partial(self._open_graph(BASELINE, self._graphs.baseline.path), self._timing_inputs)
        super().__init__(Candidate(BASELINE, run), time.process_time)
        self._load_meter = LoadMeter()

    def is_device_busy(self) -> bool:
        return self._load_meter.is_busy()

    def list_configs(self) -> list[ExecutionConfig]:
        backends = [BACKENDS[name] for name in self._task.backends]
        return [config for backend in backends for config in backend.list_configs(self._task.bf16)]

    def select_config(self, output_directory: Path) -> AutotuneResult:
        """Select the fastest valid configuration, and save its graph to `output_directory`."""
        reusable_config = self._task.reusable_config
        if reusable_config and reusable_config != BASELINE:
            self.evaluate_config(reusable_config, timed=False)
        is_undecided = reusable_config != self.best.config
        is_timed = is_undecided and self._task.is_timed
        if is_timed:
            for config in self.list_configs():
                self.evaluate_config(config)
        elif is_undecided:
            self._select_expected_config()
        config, speedup = self.best.config, self.best.speedup
        graph = self._graph_by_config[config]
        del self.best  # frees its memory
        graph_path, latency_seconds = self._save_graph(config, graph, output_directory)
        return AutotuneResult(
            config=config,
            graph_file_name=graph_path.name,
            latency_seconds=latency_seconds,
            speedup=speedup if is_timed else None,
            discarded=tuple(f"{config}: {reason}" for config, reason in self.discarded.items()),
            is_provisional=self.is_provisional,
        )

    def _select_expected_config(self) -> None:
        """Select the first valid configuration, in the order of their expected speedups."""
        for config in sorted(self.list_configs(), key=self._estimate_speedup, reverse=True):
            self.evaluate_config(config, timed=False)
            if self.best.config == config:
                return
        if BASELINE.backend not in self._task.backends:
            raise ValueError("; ".join(self.discarded.values()))

    def _estimate_speedup(self, config: ExecutionConfig) -> float:
        if config.bf16:
            return _BF16_SPEEDUP
        graph = self._graphs.rewritten if config.rewritten else None
        if graph is None:
            return 1
        return _NHWC_SPEEDUP if graph.min_speedup == MIN_NHWC_SPEEDUP else _REWRITE_SPEEDUP

    def open_candidate(self, config: ExecutionConfig) -> Candidate[ExecutionConfig, Outputs] | None:
        graph = self._graphs.prepare_graph(config)
        if graph is None or self._exceeds_memory_limit(config, graph):
            return None
        self._graph_by_config[config] = graph
        run = partial(self._open_graph(config, graph.path), self._timing_inputs)
        min_speedup = graph.min_speedup * BACKENDS[config.backend].MIN_SPEEDUP
        return Candidate(config, run, min_speedup, expected_speedup=self._estimate_speedup(config))

    def matches_baseline(self, candidate: Candidate[ExecutionConfig, Outputs]) -> bool:
        config = candidate.config
        count, is_low_precision = len(OUTPUTS), self._is_low_precision(config)
        graph = self._graph_by_config[config]
        boxes = self._open_graph(config, graph.path)(self._inputs)
        if not has_same_boxes(self._baseline_outputs[:count], boxes, is_low_precision):
            return False
        probed = self._open_graph(config, graph.probed_path)
        return has_same_maps(
            self._baseline_outputs[count:], probed(self._inputs)[count:], is_low_precision
        )

    def _exceeds_memory_limit(self, config: ExecutionConfig, graph: GraphFiles) -> bool:
        if not config.rewritten:
            return False
        copy_count = BACKENDS[config.backend].WEIGHT_COPIES * self._shape_count
        return copy_count * graph.weights_path.stat().st_size > MAX_REWRITTEN_BYTES

    def _save_graph(
        self, config: ExecutionConfig, graph: GraphFiles, output_directory: Path
    ) -> tuple[Path, float]:
        """Save the graph and verify the saved file, which is the one that is served."""
        backend, spec = BACKENDS[config.backend], self._task.spec
        # A repeated search must not replace another configuration's files, which may be in use.
        name = f"{self._task.name}-{backend.OPTION}-{config.rewritten:d}{config.bf16:d}"
        graph_path = backend.save_graph(graph.path, output_directory, name, spec, config)
        run = backend.open_saved_graph(graph_path, spec, config, thread_count=1, concurrency=1)
        start = time.process_time()
        boxes = run(self._inputs)
        latency_seconds = time.process_time() - start
        if not has_same_boxes(
            self._baseline_outputs[: len(OUTPUTS)], boxes, self._is_low_precision(config)
        ):
            raise ValueError(
                f"the outputs of the saved graph, {config}, differ from the baseline's"
            )
        return graph_path, latency_seconds

    def _open_graph(self, config: ExecutionConfig, graph: Path) -> InferenceFunction:
        return BACKENDS[config.backend].open_graph(graph, self._task.spec, config)

    @cached_property
    def _baseline_outputs(self) -> Outputs:
        return self._open_graph(BASELINE, self._graphs.baseline.probed_path)(self._inputs)

    def _is_low_precision(self, config: ExecutionConfig) -> bool:
        return config.bf16 or self._is_int8


def run_autotuning(model: Path, output_directory: Path, task: AutotuneTask) -> AutotuneResult:
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        return CpuSearch(model, task, Path(temporary_directory)).select_config(output_directory)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def main(model_path: str, output_directory: str, task_json: str, result_path: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    autotune_result = run_autotuning(
        Path(model_path), Path(output_directory), AutotuneTask.model_validate_json(task_json)
    )
    Path(result_path).write_text(autotune_result.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
