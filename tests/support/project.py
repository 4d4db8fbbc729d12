"""What pyproject.toml declares."""

import tomllib

from tests.support.shared import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


def list_extras():
    return list(PROJECT["optional-dependencies"])


def list_requirements(*extras):
    """List the dependencies and those of `extras`, without references to other extras."""
    lines = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return PROJECT["dependencies"] + [line for line in lines if not line.startswith("peakbox[")]
