"""ONNX Runtime's real CUDA provider, over a mock of NVIDIA's libraries.

The provider places nodes, binds buffers and captures graphs as it would on a GPU. No kernel runs,
so this shows nothing about values or speed: `make gpu-check` does.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.shared import REPOSITORY

WHEEL = Path(sys.prefix) / "cuda-provider"  # onnxruntime-gpu, put here by `make install`
PROVIDER = WHEEL / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
SOURCES = ("mock_cuda", "mock_cudnn")
LIBRARIES = [
    *("libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13"),
    *("libcurand.so.10", "libcudnn.so.9"),
]


@dataclass
class MockCuda:
    directory: Path
    python = (sys.executable, "-S")

    def build_env(self, log):
        sources = [REPOSITORY / "service", WHEEL, self.directory / "site"]
        return {
            "PYTHONPATH": ":".join(map(str, sources)),
            "LD_LIBRARY_PATH": str(self.directory),
            "MOCK_CUDA_LOG": str(log),
            "PEAKBOX_DEVICE": "auto",
            "PEAKBOX_WORKERS": "1",
            "PEAKBOX_HOME": str(self.directory / "home"),
            "CUDA_VISIBLE_DEVICES": "0,1",
            "ORT_DISABLE_TELEMETRY": "1",
        }

    def build_cli_options(self, log, **env):
        """Return keyword arguments for starting a server or a command on the mock."""
        return {"command": (*self.python, "-m", "peakbox"), "env": self.build_env(log) | env}

    def run_python(self, log, *arguments, **env):
        """Run Python with `arguments`, and assert that it succeeds."""
        command = [*self.python, *map(str, arguments)]
        env = self.build_env(log) | env
        process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr[-3000:]
        return process


class Call(NamedTuple):
    """A line of the mock's log. mock_cuda.c says what each name and size means."""

    name: str
    process: int
    thread: int
    gpu: int
    holds_gil: int
    size: int


def read_calls(log, *names):
    lines = [line.split() for line in log.read_text().split("\n")[:-1]]
    return [Call(name, *map(int, rest)) for name, *rest in lines if name in names or not names]


@pytest.fixture(scope="session")
def mock_cuda(tmp_path_factory):
    if not (WHEEL.is_dir() and shutil.which("cc")):
        pytest.skip("needs Linux on x86-64, a C compiler, and the wheel that `make install` adds")
    return build_mock_cuda(tmp_path_factory.mktemp("cuda"))


def build_mock_cuda(directory):
    functions = set(re.findall(rb"(cu(?:da|blas|dnn)?[A-Z]\w+)\0", PROVIDER.read_bytes()))
    functions |= {b"__" + function for function in functions}
    (directory / "rest.c").write_bytes(
        b"".join(b"__attribute__((weak)) long %s() { return 0; }\n" % name for name in functions)
    )
    sources = [*(Path(__file__).with_name(f"{name}.c") for name in SOURCES), "rest.c"]
    objects = [f"{name}.o" for name in (*SOURCES, "rest")]
    subprocess.run(["cc", "-c", "-fPIC", *sources], cwd=directory, check=True)
    for name in LIBRARIES:
        link = f"-Wl,-soname,{name},--default-symver"
        subprocess.run(["cc", "-shared", link, "-o", name, *objects], cwd=directory, check=True)

    # This environment's packages, except its ONNX Runtime and NVIDIA's real libraries.
    (directory / "site").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("onnxruntime", "nvidia", "torch")):
            (directory / "site" / package.name).symlink_to(package)
    return MockCuda(directory)


LOAD_AND_REPLAY = """
import pathlib, sys
from peakbox.config import EngineConfig
from peakbox.engine.cuda.engine import start_cuda_engine
from peakbox.imaging.resize import create_dummy_input
from peakbox.store.model_file import read_model_file

for file in read_model_file(pathlib.Path(sys.argv[1])).list_variants():
    engine = start_cuda_engine(file, gpu_count=1, config=EngineConfig(max_batch=4, rewrite=False))
    for slot in engine.execution_slots:  # earlier graphs must survive later captures
        for size in (1, slot.max_batch):
            slot.run([create_dummy_input(file.card.input)] * size)
    engine.close()
"""


def assert_no_cpu_fallback(mock_cuda, model):
    """Assert that every node has a CUDA kernel, and that none breaks a graph capture."""
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "calls")
        mock_cuda.run_python(log, "-c", LOAD_AND_REPLAY, model)
        assert not read_calls(log, "violation", "stale-copy"), (
            "it cannot be captured as a CUDA graph"
        )
