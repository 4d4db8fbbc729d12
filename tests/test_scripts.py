"""How `make` chooses an interpreter and configures the installer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from peakbox.engine.driver import Driver
from scripts import install
from scripts.uv_runner import CONSTRAINTS, build_uv_environment, read_pip_options
from tests.support.project import list_extras, list_requirements
from tests.support.shared import REPOSITORY


@pytest.fixture
def path_directory(tmp_path):
    """Create the only directory on PATH, whose `python3` fails the version check."""
    for name in ("cat", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    (tmp_path / "python3").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = (3, 15); $2" "$3"'
    )
    (tmp_path / "python3").chmod(0o755)
    return tmp_path


def run_isolated(path_directory, *command):
    environment = {"PATH": str(path_directory), "HOME": str(path_directory)}
    return subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["python3.14", "python", ".pyenv/versions/3.14.2/bin/python"])
def test_python_3_14_is_found_when_python3_is_another_version(path_directory, name):
    expected = path_directory / name
    expected.parent.mkdir(parents=True, exist_ok=True)
    expected.symlink_to(Path(sys.executable).resolve())

    assert run_isolated(path_directory, "scripts/find-python").stdout == f"{expected}\n"


@pytest.mark.parametrize(
    ("variable", "message"),
    [("PYTHON=", "uv python install 3.14"), ("PYTHON=python3", "python3 is not Python 3.14")],
)
def test_make_stops_without_python_3_14(path_directory, variable, message):
    venv = path_directory / "venv"

    result = run_isolated(path_directory, shutil.which("make"), "serve", f"VENV={venv}", variable)

    assert result.returncode != 0
    assert message in result.stderr
    assert not venv.exists()


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(None, "cpu"), (Driver(11, 1, 0, ((9, 0),)), "cpu"), (Driver(13, 1, 0, ((9, 0),)), "gpu")],
)
def test_gpu_extra_requires_compatible_driver(monkeypatch, driver, expected):
    monkeypatch.setattr(install.runpy, "run_path", lambda _: {"find_driver": lambda: driver})
    assert install.choose_extra()[0] == expected


def test_uv_inherits_pip_indexes_and_certificate(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = http://127.0.0.1/global\ncert = /global.pem\nfind-links = /a\n"
        "[install]\nindex-url = http://127.0.0.1/install?a=b\n"
        "extra-index-url =\n  file:///one\n  file:///two\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_CERT", "/environment.pem")
    monkeypatch.setenv("UV_FIND_LINKS", "/set-by-user")

    environment = build_uv_environment(read_pip_options(Path(sys.executable)))

    assert environment["UV_DEFAULT_INDEX"] == "http://127.0.0.1/install?a=b"
    assert environment["UV_EXTRA_INDEX_URL"] == "file:///one file:///two"
    assert environment["SSL_CERT_FILE"] == "/environment.pem"
    assert environment["UV_FIND_LINKS"] == "/set-by-user"


def test_pins_satisfy_all_requirements():
    lines = (line.split("==") for line in CONSTRAINTS.read_text().splitlines() if "==" in line)
    pins = {canonicalize_name(name): version for name, version in lines}

    for requirement in map(Requirement, list_requirements(*list_extras())):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
