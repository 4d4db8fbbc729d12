"""The checkout on Python 3.12, the only version that some GPU hosts have."""

import sys
from pathlib import Path

import pytest

from peakbox import Client
from scripts.uv_runner import UvRunner
from tests.deploy.tools import find_program, run_program
from tests.support.project import list_requirements
from tests.support.server import run_peakbox, run_server
from tests.support.shared import REPOSITORY, get_test_data_path

pytestmark = pytest.mark.slow

SOURCE_DIRECTORIES = [REPOSITORY / name for name in ("service", "models", "export")]

# Python 3.14 defers annotations, so only 3.12 fails on one that names something undefined.
IMPORT_ALL_MODULES = """
import importlib, pkgutil, sys
assert sys.version_info[:2] == (3, 12)
for name in ("peakbox", "peakbox_models", "peakbox_export", "benchmarks.gpu_check"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Create a Python 3.12 environment. uv's cache has all but the cp312 wheels."""
    directory = tmp_path_factory.mktemp("python312")
    run_program(find_program("python3.12"), "-m", "venv", "--without-pip", directory)
    python = directory / "bin/python"
    (directory / "excludes.txt").write_text("triton")  # large, and only for torch.compile
    requirements = ["psutil", *list_requirements("tools", "cpu", "export", "video")]
    UvRunner(Path(sys.prefix)).install_pinned(
        python, "--quiet", "--excludes", directory / "excludes.txt", *requirements
    )
    (directory / "lib/python3.12/site-packages/checkout.pth").write_text(
        "\n".join(map(str, [*SOURCE_DIRECTORIES, REPOSITORY]))
    )
    return python


def test_every_module_imports_on_python_3_12(python):
    run_program(python, "-c", IMPORT_ALL_MODULES)


def test_export_and_serve_on_python_3_12(python, tmp_path):
    weights = get_test_data_path("data/weights/mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco.weights")
    command = (python, "-c", "from peakbox.cli import main; main()")
    model = tmp_path / "nano.onnx"

    exported = run_peakbox("export", weights, "-o", model, "--labels", "coco", command=command)

    assert exported.returncode == 0, exported.stderr
    with run_server(model, command=command) as server, Client(server.url) as client:
        best = client.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg")
        ).detections[0]
    assert (best.label, round(best.score, 2)) == ("dog", 0.98)
