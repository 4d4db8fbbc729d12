"""Every public name of the released version still exists."""

import pytest

from peakbox.server.app import create_routes
from peakbox.server.config import ServerConfig
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.request_context import Service
from peakbox.system.memory import MemoryBudget
from tests.support import public_names
from tests.support.blobs import draw_scene, encode_image
from tests.support.server import parse_result, run_server
from tests.support.shared import REPOSITORY

RELEASED_NAMES = (REPOSITORY / "tests/stored/public-names-0.3.0.txt").read_text().splitlines()


def assert_released_names_exist(category, current_names):
    expected = {name for name in RELEASED_NAMES if name.startswith(f"{category} ")}
    assert expected
    assert sorted(expected - set(current_names)) == []


def test_cli_options_are_preserved():
    assert_released_names_exist("cli", public_names.list_cli_names())


def test_environment_variables_are_preserved():
    assert_released_names_exist("env", public_names.list_environment_variables(REPOSITORY))


def test_routes_parameters_and_json_fields_are_preserved():
    app = create_routes(Service(ServerConfig(), ModelRegistry(), MemoryBudget(1)))
    assert_released_names_exist("http", public_names.list_http_names(app))


def test_python_names_and_parameters_are_preserved():
    assert_released_names_exist("python", public_names.list_python_names())


@pytest.mark.slow
def test_metrics_and_labels_are_preserved():
    with run_server(REPOSITORY / "tests/stored/format-1.onnx", "--no-rewrite") as server:
        parse_result(server.detect(encode_image(draw_scene())))
        exposition = server.http.get("/metrics").text
    assert_released_names_exist("metric", public_names.list_metric_names(exposition))
