"""The autotuning cache. An entry is a directory for one model, CPU and set of versions.

For each input shape it holds a record and the selected graph. The shapes share weight files.
"""

import hashlib
import logging
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from peakbox import __version__
from peakbox.engine.autotune import CACHE_VERSION
from peakbox.engine.cpu.backends import BACKENDS, get_backend_versions
from peakbox.engine.cpu.config import AutotuneResult, AutotuneTask, ExecutionConfig
from peakbox.files import get_home_directory, write_atomically
from peakbox.store.model_file import ModelFile
from peakbox.system.load import LoadMeter

MAX_BYTES = 10_000_000_000
AUTOTUNE_COMMAND = (sys.executable, "-P", "-m", "peakbox.engine.cpu.autotune")
TIMEOUT_SECONDS, TIMEOUT_SECONDS_PER_MB = 180, 1
LOCK_TIMEOUT_SECONDS = 1200  # for other processes' autotuning
# The time until a start repeats a failed or provisional search, after each attempt. A provisional
# result then stands, and a failure keeps the last delay.
RETRY_DELAYS_SECONDS = (60, 600, 6000, 86_400)
_LOAD_SAMPLE_SECONDS = 0.2
_DYNAMIC_SHAPE_KEY = "any"

log = logging.getLogger("peakbox")


class AutotuneError(Exception):
    """The autotuning process failed or timed out."""


class _Record(BaseModel):
    result: AutotuneResult | None = None
    checksums: dict[str, int] = {}  # of each file that the result needs
    failure: str = ""
    created_at: float
    attempt_count: int = 1

    def needs_retry(self) -> bool:
        delay_seconds = RETRY_DELAYS_SECONDS[: self.attempt_count][-1]
        if time.time() - self.created_at <= delay_seconds:
            return False
        if self.result is None:
            return True
        if not self.result.is_provisional or self.attempt_count >= len(RETRY_DELAYS_SECONDS):
            return False
        load_meter = LoadMeter()
        time.sleep(_LOAD_SAMPLE_SECONDS)
        return not load_meter.is_busy()  # or the timing would be no better


class CacheEntry:
    def __init__(self, file: ModelFile, bf16: bool, backend: str = "auto") -> None:
        self.file = file
        self._backend = backend
        self._bf16 = bf16
        spec = file.card.input
        self._shape_key = _DYNAMIC_SHAPE_KEY if spec.is_dynamic else f"{spec.width}x{spec.height}"
        name = f"{file.revision}-{backend}-{_compute_host_key(bf16)}"
        self.directory = get_home_directory() / "rewritten" / name
        self._record_path = self.directory / f"{self._shape_key}.json"

    @contextmanager
    def prevent_eviction(self) -> Iterator[None]:
        """Keep every process from evicting the entry within the `with` block."""
        path = self.directory / f"{uuid.uuid4().hex}.user"
        lock = FileLock(path, thread_local=False)
        with suppress(OSError):  # a read-only cache is still usable
            lock.acquire()
            os.utime(self.directory)
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                path.unlink()

    def get_result(self) -> AutotuneResult:
        """Return the cached result, autotuning first if needed. Raise AutotuneError or OSError."""
        if (record := self._read_valid_record()) is None:
            # One process at a time, to avoid duplicate work and interference with timing.
            with FileLock(self.directory.parent / "lock", timeout=LOCK_TIMEOUT_SECONDS):
                record = self._read_valid_record() or self._create_record()
        if record.result is None:
            raise AutotuneError(f"{record.failure}. To retry at once, delete {self.directory}")
        return record.result

    def _read_valid_record(self) -> _Record | None:
        """Verify the checksums too: corrupt weights would load and give wrong boxes."""
        record = _read_record(self._record_path)
        if record is None or record.needs_retry():
            return None
        is_valid = all(
            _get_checksum(self.directory / name) == crc for name, crc in record.checksums.items()
        )
        return record if is_valid else None

    def _create_record(self) -> _Record:
        root = self.directory.parent
        _evict_entries(root)
        previous = _read_record(self._record_path)
        if previous and previous.result and previous.result.is_provisional:
            for path in self.directory.glob("*.json"):  # the other shapes followed that result
                path.unlink()
        log.info("Autotuning %s for this CPU. The result is cached.", self.file.name)
        with tempfile.TemporaryDirectory(dir=root, prefix=".peakbox-") as temporary_directory:
            output_directory = Path(temporary_directory, "made")
            output_directory.mkdir()
            self.directory.mkdir(exist_ok=True)
            try:
                result = self._run_autotune_process(output_directory, Path(temporary_directory))
                record = _Record(
                    result=result,
                    checksums=self._move_into_entry(output_directory),
                    created_at=time.time(),
                )
            except AutotuneError as error:
                record = _Record(failure=str(error), created_at=time.time())
        record.attempt_count += previous.attempt_count if previous else 0
        with write_atomically(self._record_path) as path:
            path.write_text(record.model_dump_json(), encoding="utf-8")
        for discarded in record.result.discarded if record.result else ():
            log.warning("%s cannot run %s", self.file.name, discarded)
        return record

    def _run_autotune_process(
        self, output_directory: Path, temporary_directory: Path
    ) -> AutotuneResult:
        task = AutotuneTask(
            revision=self.file.revision,
            spec=self.file.card.input,
            name=self._shape_key,
            backends=tuple(
                name
                for name in get_backend_versions()
                if self._backend in ("auto", BACKENDS[name].OPTION)
            ),
            is_timed=self._backend == "auto",
            bf16=self._bf16,
            reusable_config=self._find_reusable_config(),
        )
        result_path = temporary_directory / "result.json"
        stderr_path = temporary_directory / "stderr"
        arguments = [self.file.path, output_directory, task.model_dump_json(), result_path]
        timeout_seconds = (
            TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_MB * self.file.path.stat().st_size / 1e6
        )
        # It stops when its standard input closes, so it cannot outlive this process.
        with (
            stderr_path.open("wb") as stderr,
            subprocess.Popen(
                [*AUTOTUNE_COMMAND, *map(str, arguments)], stdin=subprocess.PIPE, stderr=stderr
            ) as process,
        ):
            try:
                exit_code = process.wait(timeout_seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                raise AutotuneError(f"autotuning timed out after {timeout_seconds:.0f} s") from None
        # Not caused by the model, so not cached.
        if exit_code in (-signal.SIGINT, -signal.SIGTERM):
            raise InterruptedError("autotuning was interrupted")
        if exit_code:
            last_error_line = stderr_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise AutotuneError(last_error_line or f"autotuning exited with status {exit_code}")
        return AutotuneResult.model_validate_json(result_path.read_bytes())

    def _find_reusable_config(self) -> ExecutionConfig | None:
        """Return the configuration selected for another fixed shape, if this shape is fixed."""
        for path in (
            sorted(self.directory.glob("*x*.json")) if self._shape_key != _DYNAMIC_SHAPE_KEY else ()
        ):
            record = _read_record(path)
            if path.stem != self._shape_key and record and record.result:
                return record.result.config
        return None

    def _move_into_entry(self, output_directory: Path) -> dict[str, int]:
        """Move new files into the entry. An identical file is kept, since it may be mapped."""
        checksums = {path.name: _compute_crc32(path) for path in output_directory.iterdir()}
        for name, crc in checksums.items():
            if _get_checksum(self.directory / name) != crc:
                (output_directory / name).replace(self.directory / name)
        return checksums


def _read_record(path: Path) -> _Record | None:
    try:
        return _Record.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def _get_checksum(path: Path) -> int | None:
    """Return the file's memoized CRC-32, or None if it cannot be read."""
    try:
        stat = path.stat()
        return _compute_memoized_crc32(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)
    except OSError:
        return None


@lru_cache(maxsize=10_000)
def _compute_memoized_crc32(path: Path, *_version: int) -> int:
    return _compute_crc32(path)


def _compute_crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 18):
            crc = zlib.crc32(chunk, crc)
    return crc


def _compute_host_key(bf16: bool) -> str:
    """Hash everything that an autotuning result depends on, except the model."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.is_file() else ""
    cpu = sorted(set(re.findall(r"(?m)^(?:model name|flags|Features)\s*:.*", text)))
    versions = [CACHE_VERSION, __version__, get_backend_versions()]
    key_parts = [*versions, platform.machine(), cpu or platform.node(), bf16]
    return hashlib.sha256(repr(key_parts).encode()).hexdigest()[:12]


def _evict_entries(root: Path) -> None:
    """Delete temporary directories, then least recently used idle entries down to MAX_BYTES."""
    for temporary_directory in root.glob(".peakbox-*"):
        shutil.rmtree(temporary_directory, ignore_errors=True)
    entries = sorted(filter(Path.is_dir, root.iterdir()), key=lambda entry: entry.stat().st_mtime)
    sizes = {entry: _get_entry_size(entry) for entry in entries}
    total = sum(sizes.values())
    for entry in entries:
        if total > MAX_BYTES and not _is_in_use(entry):
            shutil.rmtree(entry, ignore_errors=True)
            total -= sizes[entry]


def _get_entry_size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.iterdir() if path.suffix != ".user")


def _is_in_use(entry: Path) -> bool:
    """Check for a held lock. A dead process leaves its lock file, but not the lock."""
    for lock_path in entry.glob("*.user"):
        try:
            with FileLock(lock_path, timeout=0):
                pass
        except Timeout:
            return True
    return False
