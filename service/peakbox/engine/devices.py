"""Device selection. A host that should use its GPU never silently falls back to the CPU."""

from dataclasses import dataclass
from importlib import metadata

from peakbox.config import DeviceChoice
from peakbox.engine.driver import EXTRA_CUDA, find_driver
from peakbox.errors import BadParameter, SetupError
from peakbox.extras import format_install_command


@dataclass(frozen=True)
class Device:
    gpu_count: int  # 0 is the CPU
    reason: str


def get_installed_extra() -> str:
    """Return `cpu` or `gpu`, according to the installed ONNX Runtime wheel."""
    wheels = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
    installed = [extra for extra, name in wheels.items() if any(metadata.distributions(name=name))]
    if not installed:
        raise SetupError(
            "ONNX Runtime is not installed. Install Peakbox with its `cpu` or its `gpu` extra:\n"
            f"  {format_install_command('cpu')}"
        )
    if len(installed) > 1:
        raise SetupError(
            "Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install one of them."
        )
    return installed[0]


def select_device(requested: DeviceChoice) -> Device:
    if requested not in ("auto", "cpu", "cuda"):
        raise BadParameter(f"device must be auto, cpu or cuda, not {requested!r}.")
    extra = get_installed_extra()
    if requested == "cpu":
        return Device(0, "as requested")
    driver = find_driver()
    if requested == "auto" and driver is None:
        return Device(0, "there is no NVIDIA driver")
    if requested == "auto" and extra == "cpu":
        return Device(
            0, "there is an NVIDIA driver, but Peakbox was installed with the `cpu` extra"
        )

    errors = []
    if extra == "cpu":
        errors.append("onnxruntime-gpu is not installed (the `gpu` extra, instead of `cpu`)")
    if driver is None:
        errors.append("there is no NVIDIA driver (in Docker, pass --gpus all)")
    elif error := driver.find_incompatibility(*_get_wheel_versions()):
        errors.append(error)
    if errors or driver is None:
        raise SetupError(
            f"Cannot use CUDA: {'; and '.join(errors)}. To run on the CPU, pass --device cpu."
        )
    return Device(driver.gpu_count, f"the NVIDIA driver shows {driver.gpu_count} GPU(s)")


def _get_wheel_versions() -> tuple[int, str]:
    """Return the CUDA major version and the release of the installed ONNX Runtime wheel."""
    import onnxruntime

    cuda = onnxruntime.cuda_version.partition(".")[0]  # empty in the CPU wheel
    return int(cuda or EXTRA_CUDA), onnxruntime.__version__
