"""Runs uv, which installs several times faster than pip, with the user's pip configuration."""

import ast
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"

_UV_VARIABLE_BY_PIP_OPTION = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


def read_pip_options(python: Path) -> dict[str, str]:
    """Return the options of `pip install`, from pip's configuration files and PIP_* variables."""
    output = subprocess.check_output([python, "-m", "pip", "config", "list"], text=True)
    entries = dict(line.split("=", 1) for line in output.splitlines())
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # in ascending precedence
        for key, value in entries.items()
        if key.startswith(section)
    }


def build_uv_environment(pip_options: Mapping[str, str]) -> dict[str, str]:
    """Translate `pip_options` to uv's variables. A UV_* variable set by the user overrides."""
    # As in pip: trust the system's certificates, and look for a version in every index.
    defaults = {"UV_SYSTEM_CERTS": "1", "UV_INDEX_STRATEGY": "unsafe-best-match"}
    for option, variable in _UV_VARIABLE_BY_PIP_OPTION.items():
        if value := pip_options.get(option):
            if option == "find-links":
                value = ",".join(value.split())
            elif option in ("extra-index-url", "trusted-host"):
                value = " ".join(value.split())
            defaults[variable] = value
    environment = defaults | dict(os.environ)
    if certificate := pip_options.get("cert"):
        environment["SSL_CERT_FILE"] = certificate
    return environment


def run_command(*command: object, environment: Mapping[str, str] | None = None) -> None:
    if subprocess.call([str(argument) for argument in command], env=environment):
        sys.exit("The installation failed; the cause is above.")


class UvRunner:
    """The pinned uv, installed by the pip of the virtual environment `venv`."""

    def __init__(self, venv: Path) -> None:
        python = venv / "bin/python"
        self._executable = venv / "bin/uv"
        if not self._executable.exists():
            pip_install = (python, "-m", "pip", "install", "--quiet", "--only-binary=:all:")
            run_command(*pip_install, "--constraint", CONSTRAINTS, "uv")
        pip_options = read_pip_options(python)
        self._environment = build_uv_environment(pip_options)
        self._options = ["--only-binary=:all:", "--no-binary=peakbox"]  # which is pure Python
        if pip_options.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            self._options.append("--no-index")

    def run_pip(self, subcommand: str, *arguments: object) -> None:
        options = [] if subcommand == "uninstall" else self._options
        command = (self._executable, "pip", subcommand, *options, *arguments)
        run_command(*command, environment=self._environment)

    def install_pinned(self, python: Path, *arguments: object) -> None:
        # uv splits the value of --constraints at spaces, which a URI does not have.
        self.run_pip(
            "install", "--python", python, "--constraints", CONSTRAINTS.as_uri(), *arguments
        )
