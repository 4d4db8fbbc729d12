"""A model's sessions on one GPU, which share its weights across shapes and batch sizes."""

from dataclasses import replace
from functools import cache

import onnx
import onnxruntime as ort
from onnx.numpy_helper import to_array

from peakbox.engine.cuda.variants import CudaConfig, GraphVariants, is_cuda_12_build
from peakbox.engine.session import create_session_options, open_session
from peakbox.errors import SetupError
from peakbox.imaging.resize import create_dummy_input
from peakbox.store.model_file import ModelFile

_PROVIDER = "CUDAExecutionProvider"


class GpuModel:
    """A graph and its weights in one GPU's memory. It must outlive its sessions."""

    def __init__(self, graphs: GraphVariants, config: CudaConfig, gpu: int) -> None:
        _preload_libraries()
        self._gpu = gpu
        self._config = config
        self._graph = graphs.prepare_graph(config.fp16).serialized
        self._weights = {
            tensor.name: _upload_tensor(tensor, gpu)
            for tensor in graphs.find_shared_weights(config)
        }

    def open_session(self, file: ModelFile, batch_size: int, tf32: bool) -> ort.InferenceSession:
        """Open a session for the input shape in `file`, and reject any CPU fallback."""
        if not file.card.batchable:
            # Its shapes may depend on the pixels. That rules out a capture, and puts shape
            # arithmetic on the CPU.
            return self._create_session(self._graph, file, 1, tf32)
        if file.card.input.is_dynamic:
            # Dynamic shape arithmetic runs on the CPU, so check for fallback at a fixed shape.
            self.open_session(to_fixed_shape(file), batch_size, tf32)
            # Each new shape selects its algorithms again, and an exhaustive search takes seconds.
            return self._create_session(
                self._graph, file, batch_size, tf32, cudnn_conv_algo_search="HEURISTIC"
            )
        # In the CUDA 12 series, a captured GatherND, Concat or Split reads freed host memory, and
        # so gives wrong results.
        return self._create_session(
            self._graph, file, batch_size, tf32, enable_cuda_graph=int(not is_cuda_12_build())
        )

    def open_probe_session(
        self, file: ModelFile, tf32: bool, probes: bytes
    ) -> ort.InferenceSession:
        """Open a session for one image with no CUDA graph. `probes` is from `serialize_probes`."""
        return self._create_session(self._graph + probes, file, 1, tf32)

    def _create_session(
        self, graph: bytes, file: ModelFile, batch_size: int, tf32: bool, **provider_options: object
    ) -> ort.InferenceSession:
        spec = file.card.input
        options = create_session_options(1, batch_size, spec)
        for name, value in self._weights.items():
            options.add_initializer(name, value)
        if not spec.is_dynamic:
            # Without a memory pattern a session takes less memory, but its arena can go on growing
            # for several runs, and an allocation breaks a capture.
            options.enable_mem_pattern = True
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = open_session(
            graph,
            options,
            "CUDA",
            device_id=self._gpu,
            use_tf32=int(tf32),
            prefer_nhwc=int(self._config.nhwc),
            arena_extend_strategy="kSameAsRequested",
            **provider_options,
        )
        _validate_cuda_provider(session)
        if not file.card.runs_unbatched:
            _validate_no_cpu_fallback(session, file.name)
        return session


def to_fixed_shape(file: ModelFile) -> ModelFile:
    """Return a copy of a dynamic-shape model file, fixed at one shape that it accepts."""
    spec = file.card.input
    return replace(
        file,
        card=file.card.model_copy(
            update={"input": spec.to_static(*create_dummy_input(spec).shape)}
        ),
    )


def _upload_tensor(tensor: onnx.TensorProto, gpu: int) -> ort.OrtValue:
    owner = ort.OrtValue.ortvalue_from_numpy(to_array(tensor), "cuda", gpu)
    # A session shares only a value that does not own its memory. This view keeps its owner alive.
    return ort.OrtValue.from_dlpack(owner)


def _validate_cuda_provider(session: ort.InferenceSession) -> None:
    # With a library missing, the session starts on the CPU and only logs it.
    if _PROVIDER not in session.get_providers():
        raise SetupError(
            "Cannot use CUDA: ONNX Runtime could not load its CUDA provider, and has logged the "
            "missing library above. Install the `gpu` extra again, which brings CUDA 13 and "
            "cuDNN 9. To run on the CPU, pass --device cpu."
        )


def _validate_no_cpu_fallback(session: ort.InferenceSession, name: str) -> None:
    cpu_fallback_ops = {
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name != _PROVIDER
        for node in subgraph.get_nodes()
    }
    if cpu_fallback_ops:
        raise SetupError(
            f"Cannot use CUDA: {name} has operations that would run on the CPU "
            f"({', '.join(sorted(cpu_fallback_ops))}). Export it again, or pass --device cpu."
        )


@cache
def _preload_libraries() -> None:
    """Load the `gpu` extra's CUDA and cuDNN, which are outside the linker's search path."""
    ort.preload_dlls()
