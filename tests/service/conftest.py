import pytest

from tests.support.server import run_server


@pytest.fixture(scope="session")
def server(blobs_model):
    with run_server(blobs_model) as server:
        yield server
