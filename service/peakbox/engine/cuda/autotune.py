"""Selecting a model's fastest configuration on a GPU, by timing its captured CUDA graph."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import onnxruntime as ort

from peakbox.engine.autotune.check import (
    Outputs,
    create_sample_inputs,
    has_same_boxes,
    has_same_maps,
)
from peakbox.engine.autotune.search import Candidate, Search
from peakbox.engine.bound_session import BoundSession, LockFactory
from peakbox.engine.cuda.autotune_cache import AutotuneCache, AutotuneResult
from peakbox.engine.cuda.sessions import GpuModel, to_fixed_shape
from peakbox.engine.cuda.variants import BASELINE, CudaConfig, GraphVariants
from peakbox.engine.session import OUTPUTS
from peakbox.errors import SetupError
from peakbox.store.ap_drops import is_fp16_allowed
from peakbox.store.model_file import ModelFile

# Rounding and extra copies of the weights have a cost, so a tie goes to the simpler configuration.
MIN_FP16_SPEEDUP, MIN_NHWC_SPEEDUP = 1.05, 1.03
MAX_NHWC_COPY_BYTES = 2_000_000_000  # each NHWC session holds its own transposed weights
_SESSIONS_PER_SHAPE = 3  # at the default batch sizes

log = logging.getLogger("peakbox")


@dataclass(frozen=True)
class TuningOptions:
    tf32: bool = True
    autotune: bool = False
    fp16: bool = False


@dataclass(frozen=True)
class TunedModel:
    model: GpuModel
    result: AutotuneResult


_loaded_models: WeakValueDictionary[tuple[Path, str, int, TuningOptions], TunedModel] = (
    WeakValueDictionary()
)


def load_tuned_model(
    file: ModelFile, gpu: int, batch_size: int, options: TuningOptions, capture_lock: LockFactory
) -> TunedModel:
    """Load and autotune a model. All input shapes of a file share the first one's result.

    `capture_lock` must keep other threads from making CUDA calls.
    """
    key = (file.path, file.revision, gpu, options)
    tuned_model = _loaded_models.get(key)
    if tuned_model is None:
        graphs = GraphVariants(file.path)
        if options.autotune and file.card.batchable:  # autotuning captures CUDA graphs
            try:
                tuned_model = _autotune_model(file, graphs, gpu, batch_size, options, capture_lock)
            except SetupError:
                raise
            except Exception as error:  # the baseline may still run, or will report its own error
                log.warning("Autotuning %s failed, so it runs as exported: %s", file.name, error)
        tuned_model = tuned_model or TunedModel(GpuModel(graphs, BASELINE, gpu), AutotuneResult())
        _loaded_models[key] = tuned_model
    return tuned_model


def list_configs(file: ModelFile, options: TuningOptions) -> list[CudaConfig]:
    """List the likely fastest first, since only a candidate that beats the best is verified."""
    configs = [CudaConfig(nhwc=True)]
    # tf32=False requests exact float32 products, which rules out float16 too.
    if options.fp16 and options.tf32 and is_fp16_allowed(file.card):
        configs = [CudaConfig(fp16=True, nhwc=True), CudaConfig(fp16=True), *configs]
    return configs


def _autotune_model(
    file: ModelFile,
    graphs: GraphVariants,
    gpu: int,
    batch_size: int,
    options: TuningOptions,
    capture_lock: LockFactory,
) -> TunedModel | None:
    if not graphs.probe_names:  # there is no layer with weights to speed up
        return None
    if file.card.input.is_dynamic:
        file, batch_size = to_fixed_shape(file), 1
    configs = list_configs(file, options)
    cache = AutotuneCache(file, configs, batch_size, options.tf32)
    search = CudaSearch(file, graphs, gpu, batch_size, options.tf32, capture_lock)
    result = cache.read_result()
    if result is None or not search.apply_config(result.config):
        with cache.lock_entry():
            # Another GPU's process may have stored a result while this one waited for the lock.
            newer_result = cache.read_result()
            if newer_result and newer_result != result and search.apply_config(newer_result.config):
                result = newer_result
            else:
                result = search.select_config(configs)
                cache.write_result(result)
    log.info("%s runs on GPU %d %s", file.name, gpu, result)
    return TunedModel(search.get_model(result.config), result)


class _GraphReplay:
    """A batch on the device. The first call captures it as a CUDA graph, and the rest replay."""

    def __init__(
        self,
        open_session: Callable[[], ort.InferenceSession],
        file: ModelFile,
        gpu: int,
        batch_size: int,
        capture_lock: LockFactory,
    ) -> None:
        self._open_session = open_session
        self._card = file.card
        self._gpu = gpu
        self._batch_size = batch_size
        self._capture_lock = capture_lock

    def __call__(self) -> None:
        self._captured.compute_outputs()

    @cached_property
    def _captured(self) -> BoundSession:
        device = ("cuda", self._gpu)
        bound = BoundSession(self._open_session(), self._card, self._batch_size, device, graph_id=1)
        for name, array in create_sample_inputs(self._card.input).items():
            bound.values[name].update_inplace(np.repeat(array, self._batch_size, axis=0))
        bound.capture_graph(self._capture_lock)
        return bound


class CudaSearch(Search[CudaConfig, None]):
    """Use it on one thread: a CUDA graph belongs to the thread that captured it."""

    def __init__(
        self,
        file: ModelFile,
        graphs: GraphVariants,
        gpu: int,
        batch_size: int,
        tf32: bool,
        capture_lock: LockFactory,
    ) -> None:
        self._file = file
        self._graphs = graphs
        self._gpu = gpu
        self._batch_size = batch_size
        self._tf32 = tf32
        self._capture_lock = capture_lock
        self._models: dict[CudaConfig, GpuModel] = {}
        super().__init__(self._create_candidate(BASELINE), time.perf_counter)

    def get_model(self, config: CudaConfig) -> GpuModel:
        if config not in self._models:
            self._models[config] = GpuModel(self._graphs, config, self._gpu)
        return self._models[config]

    def apply_config(self, config: CudaConfig) -> bool:
        """Check a cached result on this GPU, without timing it. Return whether it passed."""
        if config != BASELINE and self._has_usable_baseline():
            self.evaluate_config(config, timed=False)
        return self.best.config == config

    def select_config(self, configs: list[CudaConfig]) -> AutotuneResult:
        if not self._has_usable_baseline():
            log.info(
                "%s is not autotuned: its outputs are constant or not finite.", self._file.name
            )
            return AutotuneResult()
        log.info("Autotuning %s at batch size %d.", self._file.name, self._batch_size)
        for config in configs:
            self.evaluate_config(config)
        discarded = tuple(f"{config}: {reason}" for config, reason in self.discarded.items())
        for description in discarded:
            log.warning("%s cannot run %s", self._file.name, description)
        return AutotuneResult(
            config=self.best.config, speedup=self.best.speedup, discarded=discarded
        )

    def open_candidate(self, config: CudaConfig) -> Candidate[CudaConfig, None] | None:
        if config.nhwc:
            session_count = _SESSIONS_PER_SHAPE * self._graphs.count_shapes()
            copy_bytes = session_count * self._graphs.count_convolution_bytes(config.fp16)
            if not 0 < copy_bytes <= MAX_NHWC_COPY_BYTES:
                return None
        return self._create_candidate(config)

    def matches_baseline(self, candidate: Candidate[CudaConfig, None]) -> bool:
        expected, actual = self._baseline_outputs, self._compute_outputs(candidate.config)
        # TF32 has float16's 10-bit mantissa, and each kernel rounds at different points.
        is_low_precision = self._tf32 or self._file.card.precision == "fp16"
        count = len(OUTPUTS)
        return has_same_maps(expected[count:], actual[count:], is_low_precision) and has_same_boxes(
            expected[:count], actual[:count], is_low_precision
        )

    def _create_candidate(self, config: CudaConfig) -> Candidate[CudaConfig, None]:
        min_speedup = (MIN_FP16_SPEEDUP if config.fp16 else 1) * (
            MIN_NHWC_SPEEDUP if config.nhwc else 1
        )
        # The replay must not refer to this object: a cycle would leave its GPU memory to the
        # garbage collector, which could free it during a capture.
        open_session = partial(
            self.get_model(config).open_session, self._file, self._batch_size, self._tf32
        )
        replay = _GraphReplay(
            open_session, self._file, self._gpu, self._batch_size, self._capture_lock
        )
        return Candidate(config, replay, min_speedup)

    def _has_usable_baseline(self) -> bool:
        """Check that the feature maps are finite and not constant, as a comparison requires."""
        maps = self._baseline_outputs[len(OUTPUTS) :]
        is_finite = all(np.isfinite(values).all() for values in maps)
        return is_finite and any(values.min() < values.max() for values in maps)

    @cached_property
    def _baseline_outputs(self) -> Outputs:
        return self._compute_outputs(BASELINE)

    def _compute_outputs(self, config: CudaConfig) -> Outputs:
        """Return the graph's outputs for the sample image, then the network's last feature maps."""
        probes = self._graphs.serialize_probes()
        session = self.get_model(config).open_probe_session(self._file, self._tf32, probes)
        outputs: Outputs = session.run(None, create_sample_inputs(self._file.card.input))
        return outputs
