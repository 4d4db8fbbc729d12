"""The OpenVINO backend."""

import io
import mmap
import warnings
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from peakbox.card import InputSpec
from peakbox.engine.autotune.check import Inputs, Outputs
from peakbox.engine.cpu.config import ExecutionConfig, InferenceFunction
from peakbox.engine.openvino_library import get_core, get_usable_version, import_openvino
from peakbox.engine.session import INPUTS, MIN_SCORE_INPUT
from peakbox.system.forks import keep_after_fork

if TYPE_CHECKING:
    from peakbox.onnx_utils.passes import RewritePass

NAME, OPTION = "OpenVINO", "openvino"
MIN_SPEEDUP = 1.02  # it starts slower and uses more memory, so a tie goes to ONNX Runtime
WEIGHT_COPIES = 2

# OpenVINO's names for the compiled layers that compute. The others only move or select values.
_ARITHMETIC_LAYER_TYPES = {"Eltwise", "Subgraph", "Math", "Reduce", "Softmax", "TopK"}
# Concurrent runs of one compiled model go through OpenVINO's own threads, which costs a small
# network a few percent. So a small model is compiled once for each core.
_MAX_MODEL_COPIES, _MAX_COPIED_MODEL_BYTES = 4, 10_000_000


def get_version() -> str | None:
    return get_usable_version()


def list_graph_passes() -> Sequence["RewritePass"]:
    from peakbox.engine.rewrite.input_normalization import NormalizeInNhwcPass
    from peakbox.engine.rewrite.operators import (
        DecomposeHardSigmoidPass,
        ReplaceGatherElementsPass,
        TransposeShortSoftmaxPass,
    )

    return (
        NormalizeInNhwcPass(),
        ReplaceGatherElementsPass(),
        DecomposeHardSigmoidPass(),
        TransposeShortSoftmaxPass(),
    )


def list_configs(allow_bf16: bool) -> list[ExecutionConfig]:
    configs = [ExecutionConfig(backend=NAME), ExecutionConfig(backend=NAME, rewritten=True)]
    # Never rewritten: export measures only the exported graph, and Winograd needs more precision.
    if allow_bf16 and has_bf16():
        configs.append(ExecutionConfig(backend=NAME, bf16=True))
    return configs


def has_bf16() -> bool:
    return "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def open_graph(graph: Path, spec: InputSpec, config: ExecutionConfig) -> InferenceFunction:
    model, decoding = _read_model(graph, config)
    compiled = _compile_model(model, config)
    _validate_float32_decoding(compiled, decoding)
    return _InferRequestPool([compiled], 1)


def _validate_float32_decoding(compiled: Any, decoding: set[str]) -> None:
    if bf16_layers := find_layers_in_precision("bf16", compiled, decoding):
        raise ValueError(f"it would decode boxes in bfloat16, at {bf16_layers[0]}")


def save_graph(
    graph: Path, directory: Path, name: str, spec: InputSpec, config: ExecutionConfig
) -> Path:
    """Save the compiled model, which loads in a third of the time that compiling takes."""
    graph_path = directory / f"{name}.blob"
    model, decoding = _read_model(graph, config)
    buffer = io.BytesIO()
    _compile_model(model, config).export_model(buffer)
    graph_path.write_bytes(buffer.getbuffer())
    if decoding:  # the saved file is the one that is served, and could have lost the attribute
        compiled, _weights = _import_model(graph_path, config, thread_count=1, concurrency=1)
        _validate_float32_decoding(compiled, decoding)
    return graph_path


def open_saved_graph(
    graph_path: Path, spec: InputSpec, config: ExecutionConfig, thread_count: int, concurrency: int
) -> InferenceFunction:
    is_copied = (
        concurrency <= _MAX_MODEL_COPIES and graph_path.stat().st_size < _MAX_COPIED_MODEL_BYTES
    )
    copy_count, stream_count = (concurrency, 1) if is_copied else (1, concurrency)
    copies, weights = zip(
        *(_import_model(graph_path, config, thread_count, stream_count) for _ in range(copy_count)),
        strict=True,
    )
    return _InferRequestPool(list(copies), stream_count, weights)


def _import_model(
    graph_path: Path, config: ExecutionConfig, thread_count: int, concurrency: int
) -> tuple[Any, Any]:
    """Return the compiled model, and the mapped file, which must outlive it."""
    with graph_path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # a tensor must be writable
    tensor = import_openvino().Tensor(np.frombuffer(mapping, np.uint8), shared_memory=True)
    properties = _build_properties(config, thread_count, concurrency)
    compiled = get_core().import_model(tensor, "CPU", properties)
    # OpenVINO has repacked most weights. A page that it still reads is mapped again on access.
    mapping.madvise(mmap.MADV_DONTNEED)
    return compiled, tensor


def _read_model(graph: Path, config: ExecutionConfig) -> tuple[Any, set[str]]:
    """Return the model and, for bfloat16, the names of the operations marked to stay float32."""
    model = get_core().read_model(graph)
    if not config.bf16:
        return model, set()
    import onnx_ir as ir

    from peakbox.onnx_utils.network import find_network_nodes

    network = find_network_nodes(ir.load(graph).graph)
    decoding = _find_decoding_operations(
        model, {str(value.name) for node in network for value in node.outputs}
    )
    # The attribute is deprecated, with no replacement yet. `open_graph` verifies its effect.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for operation in decoding:
            operation.get_rt_info()["precise_0"] = ""
    return model, {operation.get_friendly_name() for operation in decoding}


def _find_decoding_operations(model: Any, network_values: set[str]) -> list[Any]:
    """Return the operations that are downstream of the network and not part of it."""
    operations = model.get_ordered_ops()
    # One ONNX node may become several operations, and only the last has its output's name.
    network_ops = {op.get_name() for op in operations if _get_output_names(op) & network_values}
    downstream_ops: dict[str, Any] = {}
    for operation in operations:
        sources = {value.get_node().get_name() for value in operation.input_values()}
        if any(source in network_ops or source in downstream_ops for source in sources):
            downstream_ops[operation.get_name()] = operation
    decoding = {}
    pending = list(model.get_results())
    while pending:
        operation = pending.pop()
        name = operation.get_name()
        if name in downstream_ops and name not in network_ops and name not in decoding:
            decoding[name] = operation
            pending += [value.get_node() for value in operation.input_values()]
    return list(decoding.values())


def _get_output_names(operation: Any) -> set[str]:
    return {name for output in operation.outputs() for name in output.get_names()}


def find_layers_in_precision(precision: str, compiled: Any, operations: set[str]) -> list[str]:
    """Return the compiled layers that contain only `operations` and compute in `precision`."""
    layer_names = []
    for layer in compiled.get_runtime_model().get_ordered_ops() if operations else ():
        layer_info = {key: value.astype(str) for key, value in layer.get_rt_info().items()}
        if (
            layer_info["layerType"] in _ARITHMETIC_LAYER_TYPES
            and operations.issuperset(layer_info["originalLayersNames"].split(","))
            and precision in layer_info["outputPrecisions"].split(",")
        ):
            layer_names.append(layer.get_friendly_name())
    return layer_names


def _compile_model(model: Any, config: ExecutionConfig) -> Any:
    return get_core().compile_model(model, "CPU", _build_properties(config, 1, 1))


def _build_properties(
    config: ExecutionConfig, thread_count: int, concurrency: int
) -> dict[str, object]:
    return {
        "NUM_STREAMS": concurrency,
        "INFERENCE_NUM_THREADS": thread_count * concurrency,
        "ENABLE_HYPER_THREADING": True,  # the core count includes logical cores
        "ENABLE_CPU_PINNING": False,  # the same cores decode images
        # By default, OpenVINO lowers the precision wherever the CPU supports it.
        "INFERENCE_PRECISION_HINT": "bf16" if config.bf16 else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }


class _InferRequestPool:
    """A pool of inference requests, one for each concurrent call, over copies of a model."""

    def __init__(self, copies: list[Any], requests_per_copy: int, weights: object = None) -> None:
        # A port also has the names of the no-op nodes that followed it.
        known_names = {*INPUTS, MIN_SCORE_INPUT}
        self._input_names = [min(port.names & known_names) for port in copies[0].inputs]
        self._is_multi_stream = requests_per_copy > 1
        self._idle_requests: SimpleQueue[Any] = SimpleQueue()
        for compiled in copies * requests_per_copy:
            self._idle_requests.put(compiled.create_infer_request())
        self._weights = weights  # the memory that `copies` read
        keep_after_fork(self)

    def __call__(self, inputs: Inputs) -> Outputs:
        arrays = [inputs[name] for name in self._input_names]
        request = self._idle_requests.get()
        try:
            if self._is_multi_stream:
                # `infer` ties each calling thread to a stream, and two may get the same one.
                request.start_async(arrays, share_inputs=True)
                request.wait()
            else:
                request.infer(arrays, share_inputs=True, share_outputs=True)
            return [tensor.data.copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)
