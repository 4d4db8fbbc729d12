"""The Dockerfile, built by buildah and run by bubblewrap, without Docker.

TEST_BUILD_OPTIONS is passed to `buildah build`, for example to mount a directory of wheels.
"""

import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks.ports import find_free_port
from peakbox import Client
from tests.deploy.tools import (
    DOCKER_DIRECTORY,
    find_program,
    run_daemon,
    run_program,
)
from tests.support.blobs import assert_detections, draw_scene
from tests.support.server import wait_until
from tests.support.shared import REPOSITORY, get_test_data_path

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux"),
    pytest.mark.skipif(sys.base_prefix == "/usr", reason="needs a standalone build of Python"),
]

RECORD_PATTERN = "rewritten/*/640x480.json"


@dataclass
class Image:
    root: Path
    config: dict
    size: int

    def build_sandbox_arguments(self, *mounts, **env):
        """Return bwrap's arguments for the image's user and environment, and a read-only root."""
        user, group = self.config["User"].split(":")
        return [
            *("--ro-bind", self.root, "/", "--dev", "/dev", "--proc", "/proc"),
            *("--perms", "1777", "--tmpfs", "/tmp", *mounts),
            *("--unshare-pid", "--as-pid-1", "--die-with-parent", "--chdir", "/"),
            *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
            *("/usr/bin/setpriv", "--reuid", user, "--regid", group, "--clear-groups"),
            *("/usr/bin/env", "-i", *self.config["Env"], *(f"{k}={v}" for k, v in env.items())),
        ]


def build_base_image(buildah):
    """Build Debian plus this Python, without what the official slim images omit."""
    container = buildah("from", "scratch").strip()
    root = Path(buildah("mount", container).strip())
    run_program("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root)
    unused = shutil.ignore_patterns("site-packages", "test", "__pycache__", "*.a", "share")
    shutil.copytree(
        sys.base_prefix, root / "usr/local", symlinks=True, ignore=unused, dirs_exist_ok=True
    )
    for directory in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(root / directory)

    # Downloads use this machine's CA certificates and model hub settings.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/trusted.pem")
    env = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    env |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), "/etc/trusted.pem")
    env["PATH"] = "/usr/local/bin:/usr/sbin:/usr/bin"
    buildah("config", *(f"--env={name}={value}" for name, value in env.items()), container)
    buildah("commit", "--rm", container, "debian-base")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    for name in ("buildah", "debootstrap", "bwrap"):
        find_program(name)
    directory = tmp_path_factory.mktemp("images")
    storage = ("--storage-driver=vfs", "--root", directory / "root", "--runroot", directory / "run")
    buildah = partial(run_program, "buildah", *storage)
    try:
        build_base_image(buildah)
        buildah(
            *("build", "--isolation=chroot", "--pull-never", "--format=docker", "--tag=peakbox"),
            *(
                "--build-arg=BASE=debian-base",
                "--file",
                DOCKER_DIRECTORY / "Dockerfile",
                "--target=cpu",
            ),
            *shlex.split(os.environ.get("TEST_BUILD_OPTIONS", "")),
            REPOSITORY,
        )
        metadata = json.loads(buildah("inspect", "--type=image", "peakbox"))
        root = Path(buildah("mount", buildah("from", "--pull-never", "peakbox").strip()).strip())
        layers = [layer["size"] for layer in json.loads(metadata["Manifest"])["layers"]]
        print("Layers, uncompressed, in bytes:", layers)
        yield Image(root, metadata["Docker"]["config"], sum(layers))
    finally:
        shutil.rmtree(directory)


def test_image_size_is_bounded_and_excludes_torch(image):
    packages = {path.name for path in image.root.glob("opt/peakbox/lib/*/site-packages/*")}
    assert {"onnxruntime", "openvino", "pillow_heif"} <= packages
    assert not {"torch", "openvino_telemetry"} & packages
    assert 400e6 < image.size < 1230e6


def test_container_serves_default_model_until_another_is_mounted(image, blobs_model, tmp_path):
    data, models, port = tmp_path / "data", tmp_path / "models", find_free_port()
    run_program("cp", "--archive", image.root / "data", data)  # as Docker starts a new volume
    models.mkdir()
    mounts = ("--bind", data, "/data", "--ro-bind", models, "/models")
    sandbox_arguments = image.build_sandbox_arguments(
        *mounts, PEAKBOX_HOST="127.0.0.1", PEAKBOX_PORT=port
    )
    _, *health_command = image.config["Healthcheck"]["Test"]

    def is_healthy():
        command = [find_program("bwrap"), *sandbox_arguments, *health_command]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    assert not is_healthy()
    command = image.config["Entrypoint"] + image.config["Cmd"]
    with (
        run_daemon("bwrap", *sandbox_arguments, *command, port=port) as container,
        Client(f"127.0.0.1:{port}", timeout=900) as client,  # it retries on 503
        ExitStack() as on_failure,
    ):
        (server,) = psutil.Process(container.pid).children()
        on_failure.callback(server.kill)  # changing the user cancels --die-with-parent
        assert server.uids().effective == 1000
        assert not is_healthy()  # the model is loading

        result = client.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg"), min_score=0.9
        )
        assert result.model == "detr-resnet-50"
        assert {"dog", "bicycle"} <= {detection.label for detection in result.detections}
        assert is_healthy()
        wait_until(lambda: any(data.glob(RECORD_PATTERN)), 600)  # it autotunes in the background
        (record,) = data.glob(RECORD_PATTERN)
        assert json.loads(record.read_text())["result"]["discarded"] == []  # OpenVINO works

        shutil.copy(blobs_model, models)
        wait_until(lambda: [model.name for model in client.models()] == ["blobs"], 300)
        assert_detections(client.detect(draw_scene(red=(5, 5, 50, 50))), red=(5, 5, 50, 50))

        server.terminate()
        assert container.wait(90) == 0
        on_failure.pop_all()
