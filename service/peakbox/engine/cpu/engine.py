"""The CPU engine. Under load each image runs on one core; at low load, on all cores."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

import numpy as np

from peakbox.boxes.postprocess import Candidates
from peakbox.config import EngineConfig
from peakbox.engine.autotune.check import Outputs, create_sample_inputs
from peakbox.engine.cpu.backends import BACKENDS, get_backend_versions
from peakbox.engine.cpu.cache import AutotuneError, CacheEntry
from peakbox.engine.cpu.config import (
    BASELINE,
    AutotuneResult,
    ExecutionConfig,
    InferenceFunction,
    add_min_score,
)
from peakbox.engine.cpu.onnxruntime_backend import open_as_exported
from peakbox.engine.cpu.switching import SwitchingSlot
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.session import Engine, create_session_options, open_session, stack_inputs
from peakbox.engine.status import EngineStatus
from peakbox.errors import SetupError
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.model_file import ModelFile

MIN_AUTOTUNE_BYTES = 200_000  # a smaller network takes less time than the rest of a request
# A slower model's first run is barely slower than the rest, so warm-up only delays startup.
_MAX_WARM_UP_SECONDS = 0.5
# A cached autotuning result is read and verified within this time, and needs no baseline engine.
CACHE_TIMEOUT_SECONDS = 2.0

log = logging.getLogger("peakbox")


class CpuExecutor:
    """An execution slot for concurrent callers, with a single- and a multi-threaded session."""

    max_batch = 1

    def __init__(
        self,
        single_threaded: InferenceFunction,
        multi_threaded: InferenceFunction,
        core_count: int,
        in_flight: InFlightCounter,
    ) -> None:
        self._single_threaded = single_threaded
        self._multi_threaded = multi_threaded
        self._core_count = core_count
        self._in_flight = in_flight

    def run(self, items: Sequence[PreprocessedImage]) -> list[Candidates]:
        # Intra-op parallelism is less efficient, so use it only when half of the cores are idle.
        is_low_load = 2 * self._in_flight.count_images() <= self._core_count
        run_inference = self._multi_threaded if is_low_load else self._single_threaded
        (item,) = items
        outputs = run_inference(add_min_score(stack_inputs(items), item.min_score))
        return [Candidates(*row) for row in zip(*outputs, strict=True)]


def start_cpu_engine(
    file: ModelFile, config: EngineConfig, core_count: int, in_flight: InFlightCounter
) -> Engine:
    max_batch = config.max_batch or 1
    is_batching = max_batch > 1 and not file.card.runs_unbatched
    bf16 = config.bf16 and file.card.allows_bf16
    if config.backend not in ("auto", BACKENDS[BASELINE.backend].OPTION):
        _validate_backend(config, is_batching)
        try:
            return _start_autotuned(
                CacheEntry(file, bf16, config.backend), core_count, in_flight, config.target_latency
            )
        except AutotuneError as error:
            raise SetupError(
                f"--backend {config.backend} cannot run {file.name}: {error}"
            ) from None
    if is_batching:
        return _start_batching(file, core_count, max_batch)
    is_fp16 = file.card.precision == "fp16"
    if config.rewrite and not is_fp16 and file.path.stat().st_size >= MIN_AUTOTUNE_BYTES:
        in_background = file.name == config.background_autotune_model
        start_autotuned = _start_during_autotuning if in_background else _start_autotuned
        try:
            return start_autotuned(
                CacheEntry(file, bf16, config.backend), core_count, in_flight, config.target_latency
            )
        except Exception as error:  # after any error, the baseline graph may still run
            log.warning("Autotuning %s failed, so it runs as exported: %s", file.name, error)
    return _start_as_exported(file, core_count, in_flight)


def _validate_backend(config: EngineConfig, is_batching: bool) -> None:
    if config.backend not in (BACKENDS[name].OPTION for name in get_backend_versions()):
        raise SetupError(
            f"--backend {config.backend} is not installed, or was imported before a fork."
        )
    if is_batching or not config.rewrite:
        raise SetupError(
            f"--backend {config.backend} excludes --no-rewrite and --max-batch over 1."
        )


def _build_status(graph: str, config: ExecutionConfig, file: ModelFile) -> EngineStatus:
    precision = "bf16" if config.bf16 else file.card.precision
    return EngineStatus(graph, BACKENDS[config.backend].OPTION, precision)


def _start_autotuned(
    entry: CacheEntry, core_count: int, in_flight: InFlightCounter, target_latency: float
) -> Engine:
    file, spec = entry.file, entry.file.card.input
    with ExitStack() as cleanup:
        cleanup.enter_context(entry.prevent_eviction())
        result = entry.get_result()
        backend = BACKENDS[result.config.backend]
        graph_path = entry.directory / result.graph_file_name

        def open_function(thread_count: int) -> InferenceFunction:
            concurrency = core_count // thread_count
            return backend.open_saved_graph(
                graph_path, spec, result.config, thread_count, concurrency
            )

        is_low_precision = result.config.bf16 or file.card.precision == "int8"
        needs_warm_up = is_low_precision or result.latency_seconds < _MAX_WARM_UP_SECONDS
        max_thread_count = core_count if result.latency_seconds > target_latency else 1
        single_threaded, multi_threaded = _open_sessions(
            open_function, file, max_thread_count, is_low_precision, needs_warm_up
        )
        slots = [CpuExecutor(single_threaded, multi_threaded, core_count, in_flight)] * core_count
        status = _build_status(str(result), result.config, file)
        return Engine("cpu", slots, [cleanup.pop_all().close], status)


def _start_during_autotuning(
    entry: CacheEntry, core_count: int, in_flight: InFlightCounter, target_latency: float
) -> Engine:
    file = entry.file
    result: Future[AutotuneResult] = Future()

    def autotune() -> None:
        try:
            with entry.prevent_eviction():
                result.set_result(entry.get_result())
        except Exception as error:
            result.set_exception(error)

    def start_replacement() -> Engine:
        result.result()  # raises the autotuning's error, which must not cause a second attempt
        return _start_autotuned(entry, core_count, in_flight, target_latency)

    # A daemon, so that a server stops at once. The autotuning process ends with its parent.
    threading.Thread(target=autotune, name="peakbox-autotune", daemon=True).start()
    if wait([result], CACHE_TIMEOUT_SECONDS).done:
        return start_replacement()
    # One session, with one thread per image: autotuning needs a core and much memory meanwhile.
    run = open_as_exported(file.path, file.card.input, 1)
    baseline = Engine(
        "cpu",
        [CpuExecutor(run, run, core_count, in_flight)],
        status=_build_status(str(BASELINE), BASELINE, file),
    )
    slot = SwitchingSlot(file.name, baseline)
    result.add_done_callback(lambda _: slot.switch_engine(start_replacement))
    status = _build_status(f"{BASELINE}, while autotuning", BASELINE, file)
    return Engine("cpu", [slot] * core_count, [slot.close], status, final_status=slot.final_status)


def _start_as_exported(file: ModelFile, core_count: int, in_flight: InFlightCounter) -> Engine:
    single_threaded, multi_threaded = _open_sessions(
        partial(open_as_exported, file.path, file.card.input),
        file,
        core_count,
        is_low_precision=file.card.precision == "int8",
    )
    return Engine(
        "cpu",
        [CpuExecutor(single_threaded, multi_threaded, core_count, in_flight)] * core_count,
        status=_build_status(str(BASELINE), BASELINE, file),
    )


def _open_sessions(
    open_function: Callable[[int], InferenceFunction],
    file: ModelFile,
    max_thread_count: int,
    is_low_precision: bool,
    needs_warm_up: bool = True,
) -> tuple[InferenceFunction, InferenceFunction]:
    """Open and warm up the sessions for high and for low load, in parallel.

    `open_function` takes a thread count. Threads may change the order of summation. In float32 that
    changes the last digit, but bfloat16 and int8 amplify it, and a result must not depend on load.
    """
    inputs = add_min_score(create_sample_inputs(file.card.input), 0) if needs_warm_up else None

    def open_and_run(thread_count: int) -> tuple[InferenceFunction, Outputs]:
        run = open_function(thread_count)
        return run, run(inputs) if inputs else []

    with ThreadPoolExecutor() as pool:
        sessions = list(pool.map(open_and_run, sorted({1, max_thread_count})))
    (single_threaded, expected), (multi_threaded, actual) = sessions[0], sessions[-1]
    if is_low_precision and not all(map(np.array_equal, expected, actual)):
        log.info("%s runs single-threaded, since more threads change its results.", file.name)
        return single_threaded, single_threaded
    return single_threaded, multi_threaded


def _start_batching(file: ModelFile, core_count: int, max_batch: int) -> Engine:
    from peakbox.engine.buffered import create_cpu_slots, list_batch_sizes  # imports ONNX Runtime

    sessions = {
        size: open_session(file.path, create_session_options(core_count, size, file.card.input))
        for size in list_batch_sizes(max_batch)
    }
    thread = ThreadPoolExecutor(1)
    slots = create_cpu_slots(sessions, file.card, ("cpu", 0), thread)
    return Engine("cpu", slots, [thread.shutdown], _build_status(str(BASELINE), BASELINE, file))
