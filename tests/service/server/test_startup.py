"""Startup, startup errors and early shutdown of `peakbox serve`."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from peakbox import Result
from peakbox.engine.driver import find_driver
from tests.support.blobs import assert_detections, build_indexed_scene
from tests.support.server import (
    PEAKBOX,
    have_exited,
    parse_result,
    run_peakbox,
    run_server,
    wait_until,
)


def assert_startup_fails(*arguments, cause, env=None):
    finished = run_peakbox("serve", "--port", 0, "--device", "cpu", *arguments, env=env)
    assert finished.returncode == 1
    assert cause in finished.stderr
    assert "Traceback" not in finished.stderr


BLOCKING_LOAD_SCRIPT = """
import sys
from peakbox import cli, loaded_model

read = loaded_model.read_model_file
loaded_model.read_model_file = lambda path: (sys.stdin.readline(), read(path))[1]
cli.main()
"""


def test_server_is_live_during_loading_and_ready_after(blobs_model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--port", str(port), "--device", "cpu", "--no-rewrite", "--workers", "1"]
    command = [sys.executable, "-c", BLOCKING_LOAD_SCRIPT, "serve", blobs_model, *options]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def get_statuses_after(log_prefix):
            assert any(line.startswith(log_prefix) for line in process.stderr)
            detected = http.post("/v1/detect", content=build_indexed_scene(0)[0])
            return [
                response.status_code
                for response in (http.get("/healthz"), http.get("/readyz"), detected)
            ]

        try:
            assert get_statuses_after("Loading") == [200, 503, 503]
            process.stdin.close()
            assert get_statuses_after("Ready") == [200, 200, 200]
        finally:
            process.kill()


@pytest.mark.parametrize("blank", ["", " \n"])
def test_blank_api_key_variable_is_rejected(blobs_model, blank):
    assert_startup_fails(blobs_model, env={"PEAKBOX_API_KEY": blank}, cause="set but blank")


@pytest.mark.slow
def test_blank_api_key_option_and_host_patterns_are_rejected(blobs_model):
    assert_startup_fails(blobs_model, "--api-key", "", cause="set but blank")
    assert_startup_fails(blobs_model, "--allowed-hosts", "*.example", cause="whole host names")


@pytest.mark.slow
def test_non_utf8_filename_is_served_and_appears_in_metrics(blobs_model, tmp_path):
    file, box = build_indexed_scene(3)
    shutil.copy(blobs_model, tmp_path / os.fsdecode(b"caf\xe9.onnx"))
    with run_server(tmp_path) as server:
        (tmp_path / os.fsdecode(b"broken\xff.onnx")).write_bytes(b"not a model")
        wait_until(lambda: server.get_log_events("model not loaded"))
        name = server.http.get("/v1/models").json()["default"]
        assert name == r"caf\xe9"
        assert_detections(parse_result(server.detect(file, model=name)), red=box)
        assert server.get_metric(r'peakbox_batch_size_count{model="caf\\xe9"}') == 1
        assert server.get_metric(r'peakbox_model_load_failed{model="broken\\xff"}') == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("env", [{}, {"PEAKBOX_API_KEY": "a key"}])
def test_printed_curl_command_works(blobs_model, tmp_path, env):
    file, box = build_indexed_scene(3)
    (tmp_path / "photo.jpg").write_bytes(file)
    other = shutil.copy(blobs_model, tmp_path / "it's $(other).onnx")
    with run_server(other, blobs_model, env=env) as server:
        command = server.log_path.read_text().splitlines()[-1]
        output = subprocess.check_output(command, shell=True, cwd=tmp_path, env=os.environ | env)
    assert server.url.startswith("http://127.0.0.1:")
    assert_detections(Result.model_validate_json(output), red=box)


def test_model_load_failure_stops_the_server(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"a checkpoint, really")
    assert_startup_fails(tmp_path, cause="peakbox export")


@pytest.mark.slow
def test_duplicate_model_names_are_rejected(blobs_model, tmp_path):
    duplicate = shutil.copy(blobs_model, tmp_path)
    assert_startup_fails(blobs_model, duplicate, cause="Duplicate model name 'blobs'")


@pytest.mark.slow
def test_unknown_model_or_default_is_rejected(blobs_model):
    assert_startup_fails("absent.onnx", cause="no model file absent.onnx")
    assert_startup_fails(blobs_model, "--default-model", "yolo", cause="not one of: blobs")


@pytest.mark.slow
def test_empty_directory_is_rejected(tmp_path):
    assert_startup_fails(tmp_path, cause="no .onnx file in")


@pytest.mark.slow
def test_port_in_use_is_rejected(blobs_model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_startup_fails(blobs_model, "--port", listener.getsockname()[1], cause="--port")


@pytest.mark.skipif(find_driver() is not None, reason="this machine has an NVIDIA driver")
def test_cuda_never_falls_back_to_the_cpu(blobs_model):
    assert_startup_fails(blobs_model, "--device", "cuda", cause="no NVIDIA driver")


def is_autotuning(process):
    try:
        return any("cpu.autotune" in str(child.cmdline()) for child in process.children())
    except psutil.NoSuchProcess:  # a child has just ended
        return False


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_during_loading_is_clean_and_leaves_no_process(tmp_path, stop_signal):
    command = [*PEAKBOX, "serve", "cells-centernet", "--port", "0", "--device", "cpu"]
    env = os.environ | {"PEAKBOX_HOME": str(tmp_path)}
    with psutil.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: is_autotuning(process), 120)
        children = process.children()
        process.send_signal(stop_signal)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0
    wait_until(lambda: have_exited(children))
