"""The Compose files, as resolved by `docker-compose config`."""

import re
from pathlib import Path

import pytest

from peakbox.server.config import ServerConfig
from peakbox.video.camera_config import read_camera_file
from tests.deploy.tools import DOCKER_DIRECTORY
from tests.support.shared import REPOSITORY

ALL_PROFILES = ("--profile", "*")
GPU_FILES = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")


def list_published_ports(service):
    return [(port["host_ip"], port["published"], port["target"]) for port in service["ports"]]


def test_default_profile_has_one_cpu_server_and_needs_no_settings(compose):
    (server,) = compose().values()

    assert server["build"]["target"] == "cpu"
    assert "deploy" not in server
    assert list_published_ports(server) == [("127.0.0.1", "8000", 8000)]


@pytest.mark.parametrize("files", [(), GPU_FILES], ids=["cpu", "gpu"])
def test_services_are_hardened_and_reference_existing_targets_and_paths(compose, files, tmp_path):
    stages = re.findall(r"(?m)^FROM \S+ AS (\S+)", (DOCKER_DIRECTORY / "Dockerfile").read_text())
    services = compose(*files, *ALL_PROFILES)

    assert set(services) == {"peakbox", "replica", "export", "cameras", "nginx", "prometheus"}
    assert services["replica"]["image"] == services["peakbox"]["image"]
    for name, service in services.items():
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert service.get("restart") == (None if name == "export" else "unless-stopped")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        if "build" in service:
            assert service["build"]["target"] in stages
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                assert (REPOSITORY / Path(volume["source"]).relative_to(tmp_path)).exists()


def test_stop_grace_period_exceeds_max_shutdown_time(compose):
    services = compose(*ALL_PROFILES)
    for name in ("peakbox", "replica", "nginx"):
        minutes, seconds = re.fullmatch(
            r"(\d+)m(\d+)s", services[name]["stop_grace_period"]
        ).groups()
        assert 60 * int(minutes) + int(seconds) > ServerConfig().max_shutdown_seconds


def test_dotenv_sets_options_and_publishes_only_the_configured_port(compose):
    dotenv = "PEAKBOX_API_KEY=k\nPEAKBOX_HOST=0.0.0.0\nPEAKBOX_PORT=9000\nPEAKBOX_MAX_QUEUE=7\n"
    services = compose(*ALL_PROFILES, dotenv=dotenv)

    assert list_published_ports(services["peakbox"]) == [("0.0.0.0", "9000", 8000)]
    assert list_published_ports(services["nginx"]) == [("127.0.0.1", "8080", 8080)]
    assert list_published_ports(services["prometheus"]) == [("127.0.0.1", "9090", 9090)]
    assert services["prometheus"]["environment"] == {"PEAKBOX_API_KEY": "k"}
    for name in ("peakbox", "replica"):
        assert services[name]["environment"] == {
            "PEAKBOX_API_KEY": "k",
            "PEAKBOX_ALLOWED_HOSTS": "peakbox,replica,servers,nginx,host.docker.internal,",
            "PEAKBOX_HOST": "0.0.0.0",
            "PEAKBOX_PORT": "8000",
            "PEAKBOX_MAX_QUEUE": "7",
        }


@pytest.mark.parametrize(("dotenv", "key"), [("", None), ("PEAKBOX_API_KEY=\n", "")])
def test_api_key_is_passed_only_if_set_even_if_blank(compose, dotenv, key):
    assert compose(dotenv=dotenv)["peakbox"]["environment"].get("PEAKBOX_API_KEY") == key


def test_dotenv_allowed_hosts_extend_the_service_names(compose):
    services = compose(*ALL_PROFILES, dotenv="PEAKBOX_ALLOWED_HOSTS=nas.lan\n")
    allowed = services["peakbox"]["environment"]["PEAKBOX_ALLOWED_HOSTS"].split(",")
    assert {"nas.lan", "peakbox", "replica", "nginx"} <= set(allowed)


def test_camera_service_reads_the_example_file_with_variables_from_dotenv(compose, monkeypatch):
    dotenv = "DOOR_HOST=127.0.0.1:9\nDOOR_PASSWORD=secret\nPEAKBOX_API_KEY=k\n"
    service = compose("--profile", "cameras", dotenv=dotenv)["cameras"]
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, value)

    (config,), errors = read_camera_file(DOCKER_DIRECTORY / "cameras.yaml", print)
    assert (config.camera.name, config.lines[0].name, errors) == ("door", "entrance", [])
    assert service["command"][:3] == ["detect", "--cameras", service["volumes"][0]["target"]]
    assert service["environment"]["PEAKBOX_API_KEY"] == "k"


def test_export_writes_to_the_served_directory(compose):
    services = compose(*ALL_PROFILES, dotenv="PEAKBOX_FOLDER=/srv/my models\n")
    served, written = (services[name]["volumes"][0] for name in ("peakbox", "export"))

    assert (served["source"], served["target"]) == ("/srv/my models", "/models")
    assert (written["source"], written["target"]) == ("/srv/my models", "/models")
    assert (served.get("read_only"), written.get("read_only")) == (True, None)


@pytest.mark.parametrize(("dotenv", "cuda"), [("", "13"), ("PEAKBOX_CUDA=12\n", "12")])
def test_gpu_override_forces_cuda(compose, dotenv, cuda):
    services = compose(*GPU_FILES, *ALL_PROFILES, dotenv=f"PEAKBOX_DEVICE=auto\n{dotenv}")

    build = services["peakbox"]["build"]
    assert (build["target"], build["args"]["CUDA"]) == ("cuda", cuda)
    for name in ("peakbox", "replica"):
        assert services[name]["image"] == f"peakbox:cuda{cuda}"
        assert services[name]["environment"]["PEAKBOX_DEVICE"] == "cuda"
        (device,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["capabilities"] == ["gpu"]
