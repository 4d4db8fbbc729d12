"""The CUDA engine: on each GPU, a captured CUDA graph for each batch size and execution slot."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from peakbox.boxes.postprocess import Candidates
from peakbox.config import EngineConfig
from peakbox.engine.buffered import EXECUTION_SLOT_COUNT, BufferedSlot, list_batch_sizes
from peakbox.engine.cuda.autotune import TunedModel, TuningOptions, load_tuned_model
from peakbox.engine.cuda.copies import PinnedCopier, register_host_memory, unregister_host_memory
from peakbox.engine.cuda.read_write_lock import ReadWriteLock
from peakbox.engine.driver import find_driver
from peakbox.engine.session import Engine, run_batch
from peakbox.engine.status import EngineStatus
from peakbox.errors import SetupError
from peakbox.imaging.resize import PreprocessedImage, create_dummy_input
from peakbox.store.model_file import ModelFile

MAX_BATCH = 16
# From this many pixels, a few images saturate a GPU, and 16 might exceed its memory.
LARGE_INPUT_PIXELS, LARGE_MAX_BATCH = 600_000, 4

# A CUDA call from another thread can invalidate a capture, so inference takes the read lock and
# each capture takes the write lock. The rest of a load blocks only other loads.
_capture_lock = ReadWriteLock()
_load_lock = threading.Lock()


class _DynamicShapeSlot:
    """An execution slot with batch size 1 and no CUDA graph, which would need a fixed shape."""

    max_batch = 1

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session

    def run(self, items: Sequence[PreprocessedImage]) -> list[Candidates]:
        with _capture_lock.acquire_read():
            return run_batch(self._session, items)

    def close(self) -> None:
        del self._session


class _GpuInstance:
    """The sessions and execution slots of one input shape of a model on one GPU."""

    def __init__(self, gpu: int) -> None:
        self.execution_slots: list[BufferedSlot | _DynamicShapeSlot] = []
        self._gpu = gpu
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"cuda{gpu}")
        self._model: TunedModel | None = None
        self.status = EngineStatus()

    def load(self, file: ModelFile, batch_sizes: Sequence[int], config: EngineConfig) -> None:
        options = TuningOptions(config.tf32, config.rewrite, config.fp16)
        self._model = load_tuned_model(
            file, self._gpu, max(batch_sizes), options, _capture_lock.acquire_write
        )
        precision = "fp16" if self._model.result.config.fp16 else file.card.precision
        self.status = EngineStatus(str(self._model.result), precision=precision)
        if file.card.runs_unbatched:
            session = self._model.model.open_session(file, 1, options.tf32)
            run_batch(session, [create_dummy_input(file.card.input)])
            self.execution_slots.append(_DynamicShapeSlot(session))
            return
        sessions = {
            size: self._model.model.open_session(file, size, options.tf32) for size in batch_sizes
        }
        device = ("cuda", self._gpu)
        for graph_id in range(1, EXECUTION_SLOT_COUNT + 1):
            copier = PinnedCopier(self._gpu)
            slot = BufferedSlot(
                sessions,
                file.card,
                device,
                self._thread,
                graph_id,
                copier,
                _capture_lock.acquire_read,
            )
            self.execution_slots.append(slot)
            slot.warm_up(_capture_lock.acquire_write)

    def close(self) -> None:
        """Free everything under the lock: a free by the garbage collector could break a capture."""
        with _capture_lock.acquire_read():
            while self.execution_slots:
                self.execution_slots.pop().close()
            self._thread.shutdown()
            self._model = None


def start_cuda_engine(file: ModelFile, gpu_count: int, config: EngineConfig) -> Engine:
    if file.card.precision == "int8":
        raise SetupError(
            f"{file.name} is an int8 model, which is for CPUs. "
            "Export it with --precision fp16, or pass --device cpu."
        )
    spec = file.card.input
    is_large = spec.width * spec.height >= LARGE_INPUT_PIXELS
    session_batch_sizes = list_batch_sizes(
        config.max_batch or (LARGE_MAX_BATCH if is_large else MAX_BATCH)
    )
    instances = [_GpuInstance(gpu) for gpu in range(gpu_count)]
    # Loading changes its thread's current GPU, and the caller may be using that.
    with _load_lock, ExitStack() as on_failure, ThreadPoolExecutor(1) as loader:
        for gpu, instance in enumerate(instances):
            on_failure.callback(instance.close)
            try:
                loader.submit(instance.load, file, session_batch_sizes, config).result()
            except Exception as error:  # ONNX Runtime's errors have no common base class
                # Its frames hold sessions, whose memory would last as long as the error is kept.
                traceback.clear_frames(error.__traceback__)
                if isinstance(error, SetupError):
                    raise
                remedy = _suggest_remedy(error, gpu)
                message = f"Cannot run {file.name} on GPU {gpu}: {error}\n{remedy}"
                raise SetupError(message) from error
        on_failure.pop_all()
    # Interleaved, so that light load goes to an idle GPU before a busy one's second slot.
    slot_groups = zip(*(instance.execution_slots for instance in instances), strict=True)
    slots = [slot for slot_group in slot_groups for slot in slot_group]
    device = "cuda:" + ",".join(map(str, range(gpu_count)))
    close_callbacks: list[Callable[[], object]] = [instance.close for instance in instances]
    return Engine(device, slots, close_callbacks, instances[0].status, pin_memory=_pin_memory)


@contextmanager
def _pin_memory(buffer: NDArray[Any]) -> Iterator[bool]:
    with _capture_lock.acquire_read():
        is_pinned = register_host_memory(buffer)
    try:
        yield is_pinned
    finally:
        if is_pinned:
            with _capture_lock.acquire_read():
                unregister_host_memory(buffer)


def _suggest_remedy(error: Exception, gpu: int) -> str:
    driver = find_driver()
    if driver and "no kernel image" in str(error):  # a release with unknown capabilities
        remedy = f"{driver.describe_missing_kernels(gpu, ort.__version__)}."
    else:
        remedy = (
            "If a library is missing, install the `gpu` extra again. "
            "If memory ran out, lower --max-batch."
        )
    return f"{remedy} To run on the CPU, pass --device cpu."
