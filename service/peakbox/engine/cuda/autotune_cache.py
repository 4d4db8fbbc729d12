"""Autotuning results on disk, so that every engine process and restart uses the same one."""

import hashlib
import platform
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnxruntime as ort
from filelock import FileLock

from peakbox import __version__
from peakbox.card import FrozenModel
from peakbox.engine.autotune import CACHE_VERSION
from peakbox.engine.cuda.variants import BASELINE, CudaConfig
from peakbox.files import get_home_directory, write_atomically
from peakbox.store.model_file import ModelFile

LOCK_TIMEOUT_SECONDS = 600
# A candidate may have failed only because memory was short at the time.
DISCARD_EXPIRY_SECONDS = 24 * 3600


class AutotuneResult(FrozenModel):
    config: CudaConfig = BASELINE
    speedup: float | None = None  # over the baseline; None if nothing was timed
    discarded: tuple[str, ...] = ()  # each configuration that failed or mismatched, and why

    def __str__(self) -> str:
        if self.speedup is None:
            return str(self.config)
        if self.config == BASELINE:
            return f"{self.config}, since no other configuration was both correct and faster"
        return f"{self.config}, {self.speedup:.2f} times as fast as the exported graph"


class AutotuneCache:
    """One model's entry. If the directory is not writable, each load autotunes by itself."""

    def __init__(
        self, file: ModelFile, configs: list[CudaConfig], batch_size: int, tf32: bool
    ) -> None:
        versions = [CACHE_VERSION, __version__, ort.__version__]
        key = [*versions, _describe_host(), configs, batch_size, tf32]
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:12]
        self._path = get_home_directory() / "autotune" / f"{file.revision}-{digest}.json"

    def read_result(self) -> AutotuneResult | None:
        try:
            result = AutotuneResult.model_validate_json(self._path.read_bytes())
            age_seconds = time.time() - self._path.stat().st_mtime
        except (OSError, ValueError):
            return None
        return None if result.discarded and age_seconds > DISCARD_EXPIRY_SECONDS else result

    def write_result(self, result: AutotuneResult) -> None:
        with suppress(OSError), write_atomically(self._path) as temporary_path:
            temporary_path.write_text(result.model_dump_json(), encoding="utf-8")

    @contextmanager
    def lock_entry(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._path.with_suffix(".lock"), LOCK_TIMEOUT_SECONDS))
            yield


def _describe_host() -> list[str]:
    """List all of the host's GPU models, so that each GPU's process computes the same key."""
    paths = Path("/proc/driver/nvidia/gpus").glob("*/information")
    models = {model for path in paths for model in re.findall(r"Model:.*", path.read_text())}
    return sorted(models) or [platform.node()]
