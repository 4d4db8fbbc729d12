"""The ONNX Runtime backend."""

import threading
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from peakbox.card import InputSpec
from peakbox.engine.cpu.config import BASELINE, ExecutionConfig, InferenceFunction
from peakbox.engine.session import create_session_options, open_session

if TYPE_CHECKING:  # a warm start on another backend does not import it
    import onnxruntime as ort

NAME, OPTION = BASELINE.backend, "onnxruntime"
MIN_SPEEDUP = 1.0
WEIGHT_COPIES = 0  # all sessions map the same files

_MIN_EXTERNAL_TENSOR_BYTES = 65_536  # smaller tensors stay in the graph's own file
# A memory pattern allocates one block, of a different size for each shape, which the shared arena
# cannot reuse. It saves only microseconds, so it is disabled for large inputs.
_MAX_MEMORY_PATTERN_PIXELS = 500_000

_arena_lock = threading.Lock()


def get_version() -> str:
    return " ".join(
        f"{name} {wheel.version}"
        for name in ("onnxruntime", "onnxruntime-gpu")
        for wheel in metadata.distributions(name=name)
    )


def list_graph_passes() -> tuple[()]:
    return ()


def list_configs(allow_bf16: bool) -> list[ExecutionConfig]:
    return [ExecutionConfig(backend=NAME, rewritten=True)]


def open_graph(graph: Path, spec: InputSpec, config: ExecutionConfig) -> InferenceFunction:
    return _open_function(graph, create_session_options(1, 1, spec))


def save_graph(
    graph: Path, directory: Path, name: str, spec: InputSpec, config: ExecutionConfig
) -> Path:
    """Save the graph with prepacked weights, which all sessions share by memory mapping."""
    from peakbox.engine.cpu.weight_files import split_weights  # it imports onnx

    graph_path = directory / f"{name}.onnx"
    options = _create_saving_options(graph_path, spec)
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    open_session(graph, options)
    split_weights(graph_path, graph_path.with_suffix(".data"))
    return graph_path


def open_saved_graph(
    graph_path: Path, spec: InputSpec, config: ExecutionConfig, thread_count: int, concurrency: int
) -> InferenceFunction:
    import onnxruntime as ort

    options = _create_serving_options(spec, thread_count)
    # `save_graph` has optimized it
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _open_function(graph_path, options)


def open_as_exported(model: Path, spec: InputSpec, thread_count: int) -> InferenceFunction:
    return _open_function(model, _create_serving_options(spec, thread_count))


def simplify_graph(model: Path, target: Path, spec: InputSpec) -> None:
    """Fix the shapes, inline functions and fold constants, using only standard operators."""
    import onnxruntime as ort

    options = _create_saving_options(target, spec)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    open_session(model, options)


def _open_function(graph: Path, options: "ort.SessionOptions") -> InferenceFunction:
    session = open_session(graph, options)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in input_names})


def _create_saving_options(target: Path, spec: InputSpec) -> "ort.SessionOptions":
    """Create options with which a new session writes its optimized graph to `target`."""
    options = create_session_options(1, 1, spec)
    options.optimized_model_filepath = str(target)
    key_prefix = "session.optimized_model_external_initializers"
    options.add_session_config_entry(f"{key_prefix}_file_name", f"{target.stem}.data")
    options.add_session_config_entry(
        f"{key_prefix}_min_size_in_bytes", str(_MIN_EXTERNAL_TENSOR_BYTES)
    )
    return options


def _create_serving_options(spec: InputSpec, thread_count: int) -> "ort.SessionOptions":
    with _arena_lock:  # sessions open in parallel, and a second registration is an error
        _register_shared_arena()
    options = create_session_options(thread_count, 1, spec)
    # Spin just long enough for a single client's next request.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "5000")
    if spec.width * spec.height > _MAX_MEMORY_PATTERN_PIXELS:
        options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options


@cache
def _register_shared_arena() -> None:
    """Register one arena for all sessions. Otherwise each would retain its own peak memory."""
    import onnxruntime as ort

    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
