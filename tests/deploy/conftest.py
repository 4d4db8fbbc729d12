import json
import shutil

import pytest

from tests.deploy.tools import run_program
from tests.support.shared import REPOSITORY


@pytest.fixture
def compose(tmp_path):
    """Return a function that resolves the Compose services with only a given .env."""
    for file in REPOSITORY.glob("docker-compose*.yml"):
        shutil.copy(file, tmp_path)

    def resolve_services(*options, dotenv=None):
        if dotenv:
            (tmp_path / ".env").write_text(dotenv)
        text = run_program(
            "docker-compose", *options, "config", "--format", "json", cwd=tmp_path, env={}
        )
        return json.loads(text)["services"]

    return resolve_services
