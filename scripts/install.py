"""Builds a virtual environment: python -m scripts.install VENV [cpu|gpu] [--dev].

It returns at once if the environment is up to date.
"""

import hashlib
import platform
import runpy
import sys
from pathlib import Path

from scripts.uv_runner import ROOT, UvRunner, run_command

SERVER_EXTRAS = ("heic",)
DEVELOPMENT_EXTRAS = ("export", "heic", "ray", "s3", "tables", "tracing", "video", "dev")
TOOLKITS = ("onnxslim", "rfdetr", "ultralytics")


def choose_extra() -> tuple[str, str]:
    driver = runpy.run_path(str(ROOT / "service/peakbox/engine/driver.py"))["find_driver"]()
    if driver is None:
        return "cpu", "there is no NVIDIA driver"
    if driver.incompatibility:
        return "cpu", driver.incompatibility
    return "gpu", f"the NVIDIA driver supports CUDA {driver.cuda_major}"


def create_venv(venv: Path) -> None:
    """Create `venv`, unless it exists with pip and this version of Python."""
    site_packages = venv / "lib/python{}.{}/site-packages".format(*sys.version_info)
    if not ((site_packages / "pip").is_dir() and (venv / "bin/python").exists()):
        # --clear deletes the directory's contents, so it is only for a virtual environment.
        options = ["--clear"] if (venv / "pyvenv.cfg").is_file() else []
        run_command(sys.executable, "-m", "venv", *options, venv)


def install_packages(venv: Path, extra: str, dev: bool) -> None:
    input_names = ("pyproject.toml", "constraints.txt", "scripts/install.py")
    input_data = b"".join((ROOT / name).read_bytes() for name in input_names)
    state = f"{ROOT} {hashlib.sha256(input_data).hexdigest()} {extra}"
    state_path = venv / "installed"
    previous_state = state_path.read_text() if state_path.is_file() else ""
    if previous_state in (f"{state} dev=True", f"{state} dev={dev}"):
        return

    uv, python = UvRunner(venv), venv / "bin/python"
    if f" {extra} dev=" not in previous_state:  # the two wheels share their files
        uv.run_pip("uninstall", "--quiet", "--python", python, "onnxruntime", "onnxruntime-gpu")
    extras = ",".join([extra, *(DEVELOPMENT_EXTRAS if dev else SERVER_EXTRAS)])
    uv.install_pinned(python, "--editable", f"{ROOT}[{extras}]")
    if dev and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        # The tests load the real CUDA provider from here, with or without a GPU.
        uv.install_pinned(
            python, "--no-deps", "--target", venv / "cuda-provider", "onnxruntime-gpu"
        )
    if dev:
        # Third-party exporters, which tests run in subprocesses. Some require another OpenCV wheel.
        uv.install_pinned(python, "--no-deps", "--target", venv / "toolkits", *TOOLKITS)
    state_path.write_text(f"{state} dev={dev}")


def main() -> None:
    venv, *requested = (argument for argument in sys.argv[1:] if argument != "--dev")
    if requested not in ([], ["cpu"], ["gpu"]):
        sys.exit("EXTRA must be cpu or gpu.")
    extra, reason = (requested[0], "as asked") if requested else choose_extra()
    print(f"Using the `{extra}` extra: {reason}.", flush=True)
    create_venv(Path(venv))
    install_packages(Path(venv), extra, "--dev" in sys.argv)


if __name__ == "__main__":
    main()
