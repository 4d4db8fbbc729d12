"""Peakbox installed outside the checkout, as a user installs it."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import av
import pytest
from PIL import Image

from benchmarks.smear import CELLS, draw_smear
from peakbox import Client
from tests.support.blobs import draw_scene, encode_image
from tests.support.project import list_requirements
from tests.support.server import parse_result, run_peakbox, run_server
from tests.support.shared import REPOSITORY, get_test_data_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Commit the working tree to a new repository, so that uncommitted changes are tested."""
    directory = tmp_path_factory.mktemp("source") / "peakbox"
    shutil.copytree(
        REPOSITORY, directory, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "build")
    )
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "test")):
        subprocess.run([*git, *arguments], cwd=directory, check=True)
    return directory


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def install_in_venv(directory, requirement, reuse_packages):
    """Install `requirement`. `reuse_packages` takes dependencies from this environment."""
    venv.create(directory, with_pip=True)
    pip = [
        directory / "bin/pip",
        "install",
        "--quiet",
        "--constraint",
        REPOSITORY / "constraints.txt",
    ]
    subprocess.run(
        [*pip, *["--no-deps"] * reuse_packages, requirement], check=True, capture_output=True
    )
    if reuse_packages:
        link_site_packages(directory)
    return (directory / "bin/peakbox",)


def link_site_packages(directory):
    """Add this environment's packages by a .pth file, which excludes the editable checkout."""
    (site,) = directory.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize(
    ("origin", "reuse_packages"),
    [
        ("wheel", True),
        pytest.param("git", True, marks=pytest.mark.heavy),
        pytest.param("wheel", False, marks=pytest.mark.heavy),
    ],
)
def test_installed_package_exports_and_serves(origin, reuse_packages, source, wheel, tmp_path):
    weights = get_test_data_path("data/weights/mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco.weights")
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{source}"
    command = install_in_venv(tmp_path / "env", f"peakbox[cpu,export] @ {url}", reuse_packages)

    exported = run_peakbox(
        "export", weights, "-o", "nano.onnx", "--labels", "coco", command=command, cwd=tmp_path
    )

    assert exported.returncode == 0, exported.stderr
    with (
        run_server("nano.onnx", "cells-centernet", command=command, cwd=tmp_path) as server,
        Client(server.url, model="nano") as client,
    ):
        cells = parse_result(
            server.detect(encode_image(Image.fromarray(draw_smear())), model="cells-centernet")
        )
        detections = client.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg")
        ).detections
    assert [(d.label, round(d.score, 2)) for d in detections[:2]] == [("dog", 0.98), ("car", 0.91)]
    assert len(cells.detections) == len(CELLS)


def test_base_install_runs_client_and_reports_missing_extras(wheel, blobs_model, tmp_path):
    command = install_in_venv(tmp_path / "env", f"peakbox @ {wheel.as_uri()}", reuse_packages=False)
    draw_scene(red=(5, 5, 50, 50)).save(tmp_path / "red.png")

    script = "import sys, peakbox; print(peakbox.Client(sys.argv[1]).detect(sys.argv[2]))"

    with run_server(blobs_model) as server:
        python = (tmp_path / "env/bin/python", "-I", "-c", script)
        detected = run_peakbox(server.url, tmp_path / "red.png", command=python)

    assert "box=(5.0, 5.0, 50.0, 50.0)" in detected.stdout, detected.stderr
    for arguments, extras in [
        ("serve cells-centernet", "cpu"),
        ("export a.pth -o a.onnx", "cpu,export"),
    ]:
        completed = run_peakbox(*arguments.split(), command=command, env={"PYTHONPATH": ""})
        assert f"pip install 'peakbox[{extras}] @ {wheel.as_uri()}'" in completed.stderr
    files = (tmp_path / "env/lib").rglob("*")  # bin/ holds copies of the interpreter
    assert sum(path.stat().st_size for path in files) < 100e6


def save_video(path, image, frame_count):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10, options={"crf": "12"})
        stream.width, stream.height = image.size
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


@pytest.mark.heavy
def test_latest_dependencies_decode_images_and_video_and_export(wheel, tmp_path):
    """Install without pins, reusing packages that are already at their latest version."""
    command = install_in_venv(tmp_path / "env", f"peakbox @ {wheel.as_uri()}", reuse_packages=True)
    requirements = list_requirements("tools", "cpu", "export", "heic", "s3", "tables", "video")
    pip = [tmp_path / "env/bin/pip", "install", "--quiet", "--upgrade", *requirements]
    installed = subprocess.run(pip, capture_output=True, text=True, check=False)
    assert installed.returncode == 0, installed.stderr

    def run_command(*arguments):
        completed = run_peakbox(*arguments, command=command, cwd=tmp_path)
        assert completed.returncode == 0, completed.stderr
        return completed.stdout

    smear = Image.fromarray(draw_smear())
    smear.save(tmp_path / "smear.jpg", quality=95)
    smear.save(tmp_path / "smear.tif", compression="tiff_lzw")
    save_video(tmp_path / "smear.mp4", smear, frame_count=3)
    with run_server("cells-centernet", command=command) as server:
        lines = run_command("detect", "smear.jpg", "smear.tif", "smear.mp4", "--url", server.url)
    assert [len(json.loads(line)["detections"]) for line in lines.splitlines()] == [len(CELLS)] * 5

    weights = get_test_data_path("data/weights/mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco.weights")
    run_command("export", weights, "-o", "nano.onnx", "--labels", "coco")
    dog = get_test_data_path("data/images/formats/reference/dog.jpg")
    best = json.loads(run_command("detect", dog, "--model", "nano.onnx"))["detections"][0]
    assert (best["label"], round(best["score"], 2)) == ("dog", 0.98)
