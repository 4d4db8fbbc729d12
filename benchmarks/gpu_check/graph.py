"""Throughput without HTTP or decoding: the fp16 graph, the engine, and its slowest kernels."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.setup import Checks, Setup, SkipCheckError
from benchmarks.report import format_number
from peakbox.engine import start_engine
from peakbox.engine.cuda.graph import clamp_top_k_inputs, prevent_constant_classes
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.session import Engine, create_session_options, open_session, stack_inputs
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.model_file import ModelFile, read_model_file
from peakbox.system.cores import count_usable_cores

_WARMUP_RUN_COUNT = 4  # ONNX Runtime captures a CUDA graph within these
_PROFILED_RUN_COUNT = 5
_SCORE_TOLERANCE = 0.03
_KERNELS_IN_ROW, _KERNEL_NAME_LENGTH = 8, 70


def list_checks(model: str, setup: Setup) -> Checks:
    for layout in ("nchw", "nhwc"):
        yield f"fp16 {layout}", partial(measure_graph, model, layout, setup)
    with ExitStack() as cleanup:

        @cache
        def get_engine() -> tuple[Engine, PreprocessedImage]:
            file, image = _select_variant(model, "default", setup)
            config = setup.create_engine_config("default")
            engine = start_engine(file, config, count_usable_cores(), InFlightCounter())
            return cleanup.enter_context(closing(engine)), image

        yield "engine", lambda: measure_engine(*get_engine(), setup)
        # Last, because the profiler slows every later CUDA call of its process.
        yield "kernels", lambda: profile_kernels(*get_engine(), model, setup)


def _select_variant(
    model: str, precision: str, setup: Setup
) -> tuple[ModelFile, PreprocessedImage]:
    """Return the model variant for the first test image's input shape, and that image."""
    image = setup.load_test_images(model)[0].preprocessed
    variants = read_model_file(setup.get_model_path(model, precision)).list_variants()
    by_shape = {(file.card.input.width, file.card.input.height): file for file in variants}
    return by_shape[image.shape], image


def measure_graph(model: str, layout: str, setup: Setup) -> str:
    """Measure replays of one CUDA graph on inputs that stay on the device."""
    file, image = _select_variant(model, "fp16", setup)
    graph, settings = onnx.load(file.path), {}
    clamp_top_k_inputs(graph)
    prevent_constant_classes(graph)
    if setup.device == "cuda":
        ort.preload_dlls()
        settings = {"enable_cuda_graph": 1, "prefer_nhwc": int(layout == "nhwc")}
    options = create_session_options(1, setup.max_batch, file.card.input)
    session = open_session(graph.SerializeToString(), options, setup.device.upper(), **settings)

    binding, row_shape = session.io_binding(), (setup.max_batch, file.card.top_k)
    outputs = {
        "boxes": np.zeros((*row_shape, 4), np.float32),
        "scores": np.zeros(row_shape, np.float32),
        "classes": np.zeros(row_shape, np.int64),
    }
    values = {
        name: ort.OrtValue.ortvalue_from_numpy(array, setup.device, 0)
        for name, array in (stack_inputs([image] * setup.max_batch) | outputs).items()
    }
    for name, value in values.items():
        bind = binding.bind_ortvalue_output if name in outputs else binding.bind_ortvalue_input
        bind(name, value)

    throughput = setup.max_batch * _measure_call_rate(
        partial(session.run_with_iobinding, binding), setup
    )
    top_score = values["scores"].numpy().max()
    expected = setup.load_test_images(model)[0].candidates.scores.max()
    detail = (
        f"{_format_throughput(throughput, setup.max_batch, image)}, no copies; "
        f"top score {top_score:.3f}, and {expected:.3f} in PyTorch"
    )
    if not abs(top_score - expected) <= _SCORE_TOLERANCE:
        raise MismatchError(detail)
    return detail


def measure_engine(engine: Engine, image: PreprocessedImage, setup: Setup) -> str:
    """Measure full batches on every execution slot, including host-device copies."""
    batch_size = engine.execution_slots[0].max_batch
    calls = [partial(slot.run, [image] * batch_size) for slot in engine.execution_slots]
    with ThreadPoolExecutor(len(calls)) as executor:
        throughput = batch_size * sum(executor.map(partial(_measure_call_rate, setup=setup), calls))
    single_ms = 1000 / _measure_call_rate(partial(engine.execution_slots[0].run, [image]), setup)
    batched = _format_throughput(throughput, batch_size, image)
    return f"{batched}; 1 image {format_number(single_ms)} ms; {engine.status.graph}"


def _measure_call_rate(call: Callable[[], object], setup: Setup) -> float:
    for _ in range(_WARMUP_RUN_COUNT):
        call()
    start, call_count = time.perf_counter(), 0
    while not call_count or time.perf_counter() - start < setup.load.graph_seconds:
        call()
        call_count += 1
    return call_count / (time.perf_counter() - start)


def _format_throughput(throughput: float, batch_size: int, image: PreprocessedImage) -> str:
    width, height = image.shape
    return f"{format_number(throughput)}/s at {width}x{height} in batches of {batch_size}"


def profile_kernels(engine: Engine, image: PreprocessedImage, model: str, setup: Setup) -> str:
    """Profile with PyTorch, whose profiler also records ONNX Runtime's kernels."""
    if setup.device != "cuda":
        raise SkipCheckError("a CPU has no kernels to profile")
    import torch

    slot = engine.execution_slots[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_RUN_COUNT):
            slot.run([image] * slot.max_batch)
    kernels = [
        (event.self_device_time_total / 1000, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type.name == "CUDA"
    ]
    lines = format_kernels(kernels, _PROFILED_RUN_COUNT)
    setup.get_output_path(f"kernels-{model}.txt").write_text("\n".join(lines) + "\n")
    return "; ".join(line[:_KERNEL_NAME_LENGTH] for line in lines[: 1 + _KERNELS_IN_ROW])


def format_kernels(kernels: Sequence[tuple[float, int, str]], run_count: int) -> list[str]:
    """Format `kernels`: (milliseconds, launch count, name), each over `run_count` runs."""
    if not (total_ms := sum(milliseconds for milliseconds, _, _ in kernels)):
        raise SkipCheckError(
            "the profiler recorded no kernels, so CUPTI is missing or not permitted"
        )
    return [f"{total_ms / run_count:.2f} ms a batch"] + [
        f"{milliseconds / total_ms:.1%} x{launch_count // run_count} {name.removeprefix('void ')}"
        for milliseconds, launch_count, name in sorted(kernels, reverse=True)
    ]
