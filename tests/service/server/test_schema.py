"""Generated requests, valid and not, against the OpenAPI document of a real server."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import run_server

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,response_headers_conformance,unsupported_method"
)


@pytest.mark.slow
def test_responses_conform_to_openapi_document(blobs_model, tmp_path):
    with run_server(blobs_model, "--no-rewrite") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = ["--checks", CHECKS, "--seed", "1", "--max-examples", "30"]
        finished = subprocess.run(
            [*command, *options], cwd=tmp_path, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stdout
        assert server.get_metric("peakbox_requests_total") > 100
        assert "traceback" not in server.log_path.read_text().lower()
