"""Queries to the NVIDIA driver.

This file uses only the standard library, because the installer runs it before anything else.
"""

import ctypes
import platform
import sys
from typing import NamedTuple

ComputeCapability = tuple[int, int]  # such as (9, 0) for an H100

# The CUDA version of the `gpu` extra's onnxruntime-gpu, and the series that constraints.txt pins.
EXTRA_CUDA, EXTRA_RELEASE = 13, "1.32"
_MIN_DRIVER_HINTS = {12: " (driver 525 or newer)", 13: " (driver 580 or newer)"}
# The compute capabilities that each series' Linux x86-64 wheel has kernels for. It has no PTX.
SUPPORTED_CAPABILITIES: dict[str, list[ComputeCapability]] = {
    "1.32": [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)]
}
_MIN_CUDA_13_CAPABILITY = (7, 5)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Driver(NamedTuple):
    cuda_major: int
    gpu_count: int
    status: int  # cuInit's CUresult; 0 is success
    capabilities: tuple[ComputeCapability, ...] = ()  # of each GPU

    @property
    def incompatibility(self) -> str | None:
        """The reason that the `gpu` extra cannot use this driver, or None."""
        return self.find_incompatibility(EXTRA_CUDA, EXTRA_RELEASE)

    def find_incompatibility(self, cuda_major: int, release: str) -> str | None:
        """Return why onnxruntime-gpu `release`, built for `cuda_major`, cannot run, or None."""
        if self.cuda_major < cuda_major:
            return (
                f"the NVIDIA driver supports CUDA {self.cuda_major}, "
                f"and CUDA {cuda_major}{_MIN_DRIVER_HINTS.get(cuda_major, '')} is needed"
            )
        if not self.gpu_count:
            return (
                f"the NVIDIA driver shows no GPU (CUDA status {self.status}); "
                "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        for gpu, capability in enumerate(self.capabilities):
            if not _may_have_kernels(capability, cuda_major, release):
                return self.describe_missing_kernels(gpu, release)
        return None

    def describe_missing_kernels(self, gpu: int, release: str) -> str:
        major, minor = self.capabilities[gpu]
        hint = "; CUDA_VISIBLE_DEVICES can hide it" if len(set(self.capabilities)) > 1 else ""
        return (
            f"GPU {gpu} has compute capability {major}.{minor}, for which onnxruntime-gpu "
            f"{release} has no kernels (it needs a build for that chip{hint})"
        )


def _may_have_kernels(capability: ComputeCapability, cuda_major: int, release: str) -> bool:
    """Check `capability` against the wheel's kernels. An unknown wheel is assumed to work."""
    if cuda_major < 13:
        return True
    supported = SUPPORTED_CAPABILITIES.get(".".join(release.split(".")[:2]))
    if supported is None or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return capability >= _MIN_CUDA_13_CAPABILITY
    # From 9.0, kernels are architecture-specific. Earlier ones are compatible within a major
    # version.
    return capability in supported or (8, 0) <= capability < (9, 0)


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, gpu_count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(gpu_count))
    capabilities = tuple(_get_capability(library, gpu) for gpu in range(gpu_count.value))
    return Driver(version.value // 1000, gpu_count.value, status, capabilities)


def _get_capability(library: ctypes.CDLL, gpu: int) -> ComputeCapability:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.cuDeviceGet(ctypes.byref(device), gpu)
    library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return major.value, minor.value
