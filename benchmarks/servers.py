"""Launching Peakbox and peer servers."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil

from benchmarks.load import Endpoint, RequestImage
from benchmarks.ports import find_free_port

_MULTIPART_PREFIX = (
    b'--image-follows\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
)
_RAW_ENDPOINT = Endpoint(0, "/detect", {"Content-Type": "application/octet-stream"})

_MULTIPART_ENDPOINT = Endpoint(
    0,
    "/detect",
    {"Content-Type": "multipart/form-data; boundary=image-follows"},
    _MULTIPART_PREFIX,
    b"\r\n--image-follows--\r\n",
)
_TENSOR_ENDPOINT = Endpoint(0, "/v2/models/detect/infer", {"Inference-Header-Content-Length": "0"})


@dataclass(frozen=True)
class Peer:
    server: str  # names its script in peers/
    runtime: Literal["onnxruntime", "openvino"] = "onnxruntime"
    # OpenVINO's default is bfloat16 where the CPU has it.
    precision: Literal["default", "float32", "int8"] = "float32"
    requirements: tuple[str, ...] = ()  # with none, it runs on Peakbox's own libraries
    endpoint: Endpoint = _RAW_ENDPOINT


PEERS = {
    "fastapi": Peer("fastapi"),
    "openvino": Peer("fastapi", "openvino", "default"),
    "openvino-float32": Peer("fastapi", "openvino", "float32"),
    "openvino-int8": Peer("fastapi", "openvino", "int8"),
    "mosec": Peer("mosec", requirements=("mosec==0.9.8",)),
    "litserve": Peer(
        "litserve",
        requirements=("litserve==0.2.19", "python-multipart"),
        endpoint=_MULTIPART_ENDPOINT,
    ),
    "triton": Peer("triton", requirements=("nvidia-pytriton==0.7.0",), endpoint=_TENSOR_ENDPOINT),
}
_NNCF = "nncf==3.5.0"
_SCRIPTS = Path(__file__).parent / "peers"
_HANDLER_READY = "handler ready"  # printed by each process of a peer that loads the model
_LOG_HEAD_BYTES, _SAVED_LOG_LINES = 200_000, 2000

# glibc otherwise returns each request's buffers to the kernel, and faults them in again.
_TUNED_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@dataclass(frozen=True)
class LaunchConfig:
    command: list[str]
    endpoint: Endpoint
    env: dict[str, str] = field(default_factory=dict)
    handler_count: int = 0  # peer processes that must load the model before it counts as started


def create_peakbox_launch(
    model: Path, min_score: float, options: Sequence[str] = ()
) -> LaunchConfig:
    port = find_free_port()
    command = [sys.executable, "-m", "peakbox", "serve", str(model), "--port", str(port), *options]
    return LaunchConfig(command, Endpoint(port, f"/v1/detect?min_score={min_score}", {}))


def create_peer_launch(name: str, settings: dict[str, Any], directory: Path | None) -> LaunchConfig:
    """Configure peer `name`, with its own environment under `directory` unless that is None."""
    peer_config, port = PEERS[name], find_free_port()
    python = Path(sys.executable)
    if peer_config.requirements and directory:
        on_gpu = settings["provider"] == "CUDAExecutionProvider"
        runtime = "onnxruntime-gpu[cuda,cudnn]" if on_gpu else "onnxruntime"
        python = _create_environment(
            [*peer_config.requirements, _pin_installed_version(runtime)], directory / f"peer-{name}"
        )
    env = _build_peer_env(peer_config, settings, port)
    if name == "triton":  # its Python backend looks for libpython, and for `python3` on the path
        env["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
        env["PATH"] = f"{python.parent}:{os.environ['PATH']}"
    script = _SCRIPTS / f"with_{peer_config.server}.py"
    endpoint = replace(peer_config.endpoint, port=port)
    return LaunchConfig([str(python), str(script)], endpoint, env, settings.get("process_count", 0))


def create_supervision_launch(settings: dict[str, Any]) -> LaunchConfig:
    port = find_free_port()
    command = [sys.executable, str(_SCRIPTS / "with_supervision.py")]
    env = _build_peer_env(Peer("supervision"), settings, port)
    return LaunchConfig(command, Endpoint(port, "/v1/render", {}), env)


def quantize_with_nncf(settings: dict[str, Any], image_paths: Sequence[Path], output: Path) -> None:
    python = Path(sys.executable)
    if find_spec("nncf") is None:
        python = _create_environment(
            [_NNCF, _pin_installed_version("openvino")], output.parent / "nncf"
        )
    env = _build_peer_env(PEERS["openvino"], settings | {"workers": 1, "threads": 1}, 0)
    command = [python, _SCRIPTS / "quantize.py", output, *image_paths]
    subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)


def _build_peer_env(peer_config: Peer, settings: dict[str, Any], port: int) -> dict[str, str]:
    overrides = {"port": port, "runtime": peer_config.runtime, "precision": peer_config.precision}
    return {
        "PEER_SETTINGS": json.dumps(settings | overrides),
        "OPENBLAS_NUM_THREADS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        **_TUNED_ALLOCATOR,
    }


def _pin_installed_version(package: str) -> str:
    return f"{package}=={version(package.partition('[')[0])}"


def _create_environment(packages: Sequence[str], environment: Path) -> Path:
    environment, requirements = environment.resolve(), [*packages, "opencv-python-headless"]
    state_path = environment / "installed"
    if not state_path.is_file() or state_path.read_text() != str(requirements):
        venv.create(environment, clear=True, with_pip=True, symlinks=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
        state_path.write_text(str(requirements))
    return environment / "bin/python"


@dataclass(frozen=True)
class RunningServer:
    endpoint: Endpoint
    startup_seconds: float  # until its first response
    process: psutil.Process
    log_path: Path

    def _list_processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def get_cpu_seconds(self) -> float:
        return sum(self.get_cpu_seconds_by_pid().values())

    def get_cpu_seconds_by_pid(self) -> dict[int, float]:
        seconds = {}
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                seconds[process.pid] = float(sum(process.cpu_times()[:2]))
        return seconds

    def read_process_roles(self) -> dict[int, str]:
        """Return each PID's role, engine or worker, from the log of a multi-process server."""
        matches = re.findall(r'"process": "(\w+) \d+", "pid": (\d+)', _read_head(self.log_path))
        return {int(pid): role for role, pid in matches}

    def get_memory_mb(self) -> float:
        """Return the proportional set size, which counts shared pages once."""
        return float(
            sum(process.memory_full_info().pss for process in self._list_processes()) / 1e6
        )


@contextmanager
def run_server(
    launch: LaunchConfig,
    image: RequestImage,
    startup_timeout: float = 600,
    failure_log_path: Path | None = None,
) -> Iterator[RunningServer]:
    """Run a server for the block. On an exception, save its log to `failure_log_path`."""
    with tempfile.NamedTemporaryFile("a") as log:
        start, log_path = time.perf_counter(), Path(log.name)
        process = subprocess.Popen(
            launch.command,
            env=os.environ | launch.env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            _wait_until_started(launch, image, process, log_path, startup_timeout)
            seconds = time.perf_counter() - start
            yield RunningServer(launch.endpoint, seconds, psutil.Process(process.pid), log_path)
        except Exception:
            if failure_log_path:
                _save_log(log_path, failure_log_path)
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            with suppress(ProcessLookupError):
                # Kill any remaining workers in its process group.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_started(
    launch: LaunchConfig,
    image: RequestImage,
    process: subprocess.Popen[bytes],
    log_path: Path,
    timeout: float,
) -> None:
    deadline = time.monotonic() + timeout
    endpoint = replace(launch.endpoint, timeout_seconds=timeout)
    while True:
        log = _read_head(log_path)
        if log.count(_HANDLER_READY) >= launch.handler_count and _is_responding(endpoint, image):
            return
        # A peer keeps running when one of its processes fails to load the model.
        handler_failed = launch.handler_count and "Traceback" in log
        if handler_failed or process.poll() is not None or time.monotonic() > deadline:
            time.sleep(0.2)  # until the rest of the traceback is written
            raise RuntimeError(f"{launch.command} did not start:\n{_read_head(log_path)[-3000:]}")
        time.sleep(0.02)


def _read_head(log_path: Path) -> str:
    with log_path.open(errors="replace") as log:
        return log.read(_LOG_HEAD_BYTES)


def _save_log(log_path: Path, output_path: Path) -> None:
    """Save the end of the log, omitting successful requests, which a load test floods it with."""
    with log_path.open(errors="replace") as log:
        lines = deque((line for line in log if '"status": 200' not in line), _SAVED_LOG_LINES)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text("".join(lines))


def _is_responding(endpoint: Endpoint, image: RequestImage) -> bool:
    try:
        with closing(endpoint.connect()) as connection:
            endpoint.post(connection, image)
    except OSError:
        return False
    return True
