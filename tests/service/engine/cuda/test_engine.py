"""The CUDA engine with ONNX Runtime's real provider, on two mock GPUs."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest

from peakbox.card import METADATA_KEY
from peakbox.store.locate import SHIPPED_MODELS
from tests.support.blobs import CARD, build_indexed_scene
from tests.support.mock_cuda import LIBRARIES, assert_no_cpu_fallback, read_calls
from tests.support.server import run_peakbox, run_server, wait_until

CENTERNET, CORNERNET = SHIPPED_MODELS["cells-centernet"], SHIPPED_MODELS["cells-cornernet"]
IMAGE_BYTES = 320 * 320 * 3 + 16  # with its region
IMAGE_FILE = build_indexed_scene(0)[0]


def send_batch(server, model, count=60):
    form = [("images", IMAGE_FILE)] * count
    response = server.http.post("/v1/detect/batch", params={"model": model}, files=form)
    assert [result.get("width") for result in response.json()["results"]] == [256] * count


def test_graphs_are_captured_before_readiness_and_then_only_replayed(mock_cuda, tmp_path):
    log = tmp_path / "calls"
    with run_server(CENTERNET, CORNERNET, **mock_cuda.build_cli_options(log)) as server:
        captures = Counter((call.thread, call.gpu) for call in read_calls(log, "capture"))
        assert read_calls(log, "plan")
        assert not read_calls(log, "violation")
        log.write_text("")
        for model in ("cells-centernet", "cells-cornernet"):
            send_batch(server, model)
        serving_calls = read_calls(log)
        assert server.http.get("/v1/models/cells-cornernet").json()["device"] == "cuda:0,1"

    # A thread for each model and GPU, with a graph for each of 3 batch sizes in 2 execution slots.
    assert sorted(gpu for _, gpu in captures) == [0, 0, 1, 1]
    assert set(captures.values()) == {6}
    assert {(call.thread, call.gpu) for call in serving_calls if call.name == "replay"} == set(
        captures
    )
    # So there is no allocation, no planning, and no copy that is synchronous or of pageable memory.
    assert {call.name for call in serving_calls} == {"upload", "replay", "download", "wait"}
    assert not any(call.holds_gil for call in serving_calls)
    for gpu in (0, 1):
        call_counts = Counter(call.name for call in serving_calls if call.gpu == gpu)
        assert call_counts["upload"] >= 2 * call_counts["replay"]
        assert call_counts["download"] == 3 * call_counts["replay"]


RUN_ONE_BATCH = """
import os, pathlib, sys, onnxruntime
from peakbox.config import EngineConfig
from peakbox.engine import start_engine
from peakbox.engine.in_flight import InFlightCounter
from peakbox.imaging.resize import create_dummy_input
from peakbox.store.model_file import read_model_file

del onnxruntime.set_default_logger_severity
environment = dict(os.environ)
file = read_model_file(pathlib.Path(sys.argv[1]))
engine = start_engine(file, EngineConfig(), 1, InFlightCounter())
assert dict(os.environ) == environment
slot = engine.execution_slots[1]
open(os.environ["MOCK_CUDA_LOG"], "a").write("loaded 0 0 0 0 0\\n")
slot.run([create_dummy_input(file.card.input, level) for level in range(5)])

# The mock's device memory can be read in place.
import ctypes
on_device = ctypes.string_at(slot._bound_sessions[16].addresses["images"], 6 * 320 * 320 * 3)
assert list(on_device[:: 320 * 320 * 3]) == [0, 1, 2, 3, 4, 0]
open(os.environ["MOCK_CUDA_LOG"], "a").write("closing 0 0 0 0 0\\n")
engine.close()
os._exit(0)  # so that only `close` has freed anything
"""


def test_batch_copies_only_filled_rows_and_leaves_environment_unchanged(mock_cuda, tmp_path):
    log = tmp_path / "calls"
    mock_cuda.run_python(log, "-c", RUN_ONE_BATCH, CENTERNET)

    names = [call.name for call in read_calls(log)]
    batch = read_calls(log)[names.index("loaded") + 1 : names.index("closing")]
    steps = ["upload"] * 6 + ["wait", "replay", "wait"] + ["download"] * 3 + ["wait"]
    assert [call.name for call in batch] == steps
    assert {call.gpu for call in batch} == {1}
    assert not read_calls(log, "violation", "stale-copy")
    assert sum(call.size for call in batch if call.name == "upload") == 5 * IMAGE_BYTES
    assert sum(call.size for call in batch if call.name == "download") == 5 * 1000 * 28

    assert_memory_is_released(log)


def assert_memory_is_released(log):
    total = Counter()
    for call in read_calls(log):
        total[call.name] += call.size
    assert total["unpin"] == total["pin"]
    # What stays is ONNX Runtime's pool for weights and bound buffers, which the next model uses.
    assert total["free"] > 0.75 * total["allocate"] > 0


LOAD_WITHOUT_CLOSING = """
import gc, os, sys, threading, peakbox
gc.disable()
try:
    peakbox.Detector(sys.argv[1])  # and it is never closed
    gc.collect()
    for thread in {*threading.enumerate()} - {threading.current_thread()}:
        thread.join(120)  # it may still hold the session that it last ran
except peakbox.PeakboxError as error:
    print(error, flush=True)
    os._exit(0)  # with the error still referenced, as in a server
os._exit(0)
"""


def test_garbage_collected_detector_releases_memory(mock_cuda, tmp_path):
    log = tmp_path / "calls"
    assert mock_cuda.run_python(log, "-c", LOAD_WITHOUT_CLOSING, CENTERNET).stdout == ""
    assert_memory_is_released(log)


def test_out_of_memory_load_releases_memory(mock_cuda, tmp_path):
    log, limit_env = tmp_path / "calls", {"MOCK_CUDA_MAX_BYTES": "25000000"}
    assert (
        "lower --max-batch"
        in mock_cuda.run_python(log, "-c", LOAD_WITHOUT_CLOSING, CENTERNET, **limit_env).stdout
    )
    assert len(read_calls(log, "capture")) == 2  # the smaller batches did fit
    assert_memory_is_released(log)


LARGE_WEIGHTS_MODEL = """
<ir_version: 10, opset_import: ["": 19]>
heavy (uint8[batch, height, width, 3] images, int32[batch, 4] regions)
    => (float[batch, 3, 4] boxes, float[batch, 3] scores, int64[batch, 3] classes)
    <int64[2] map = {2, 3}, int64[1] k = {3}, int64[1] last = {2}, int64[1] second = {1}> {
    pixels = Cast <to = 1> (images)
    nchw = Transpose <perm = [0, 3, 1, 2]> (pixels)
    features = Conv <strides = [32, 32]> (nchw, weights)
    pooled = ReduceMax <keepdims = 0> (features, map)
    scores, classes = TopK(pooled, k)
    corners = Cast <to = 1> (regions)
    row = Unsqueeze(corners, second)
    column = Unsqueeze(scores, last)
    boxes = Mul(row, column)
}
"""
WEIGHTS = np.ones((64, 3, 32, 32), np.float32)


def save_model(text, path, **input_changes):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    card = CARD.model_copy(update={"input": CARD.input.model_copy(update=input_changes)})
    model.metadata_props.add(key=METADATA_KEY, value=card.model_dump_json())
    onnx.save(model, path)


def test_shapes_and_batch_sizes_share_weights(mock_cuda, tmp_path):
    save_model(
        LARGE_WEIGHTS_MODEL, tmp_path / "heavy.onnx", smaller=((256, 128), (128, 192), (96, 192))
    )

    log = tmp_path / "calls"
    script = "import sys, peakbox; peakbox.Detector(sys.argv[1]).close()"
    mock_cuda.run_python(log, "-c", script, tmp_path / "heavy.onnx")

    assert len(read_calls(log, "capture")) == 2 * 12 * 2  # GPUs, sessions and execution slots
    assert len([call for call in read_calls(log, "slow-copy") if call.size == WEIGHTS.nbytes]) == 2


def test_model_with_constant_classes_is_captured(mock_cuda, tmp_path):
    all_zero = """scores, places = TopK(pooled, k)
        sizes = Shape(places)
        classes = ConstantOfShape <value = int64[1] {0}> (sizes)"""
    save_model(
        LARGE_WEIGHTS_MODEL.replace("scores, classes = TopK(pooled, k)", all_zero),
        tmp_path / "one.onnx",
    )
    assert_no_cpu_fallback(mock_cuda, tmp_path / "one.onnx")


LOAD_AS_CUDA_12 = """
import sys, onnxruntime, peakbox
from peakbox.engine.cuda import runtime, sessions

sessions._preload_libraries(), runtime.load_runtime()  # the mock has CUDA 13's library names
onnxruntime.cuda_version = "12.8"
peakbox.Detector(sys.argv[1], max_batch=1).close()
"""


def test_cuda_12_build_uses_no_cuda_graph(mock_cuda, tmp_path):
    log = tmp_path / "calls"
    mock_cuda.run_python(log, "-c", LOAD_AS_CUDA_12, CENTERNET)
    assert read_calls(log, "download")
    assert not read_calls(log, "capture", "replay")


@pytest.mark.slow
def test_load_blocks_other_models_only_during_capture(mock_cuda, tmp_path):
    log, model_directory, block_directory = (
        tmp_path / "calls",
        tmp_path / "models",
        tmp_path / "holds",
    )
    model_directory.mkdir()
    block_directory.mkdir()
    shutil.copy(CENTERNET, model_directory / "first.onnx")
    server_options = mock_cuda.build_cli_options(log, MOCK_CUDA_BLOCK_DIR=str(block_directory))
    with (
        run_server(model_directory, "--max-batch", 4, **server_options) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            for step in ("stream", "plan", "capture"):  # the first is part of making a session
                (block_directory / step).touch()
            shutil.copy(CORNERNET, tmp_path / "second.onnx")
            (tmp_path / "second.onnx").rename(model_directory / "second.onnx")
            for count, step in enumerate(("stream", "plan"), 1):
                wait_until(lambda count=count: len(read_calls(log, "blocked")) == count, 120)
                send_batch(server, "first", 8)
                (block_directory / step).unlink()

            wait_until(lambda: len(read_calls(log, "blocked")) == 3, 120)
            pending = pool.submit(send_batch, server, "first", 200)
            wait_until(lambda: server.get_metric("peakbox_queue_depth") == 1)
            with pytest.raises(TimeoutError):
                pending.result(0.5)
        finally:
            for block_file in block_directory.iterdir():
                block_file.unlink()
        pending.result()
        wait_until(lambda: server.get_log_events("model loaded"), 120)
        send_batch(server, "second", 8)
    assert read_calls(log, "violation") == []


@pytest.mark.slow
def test_one_engine_process_per_gpu_with_failover(mock_cuda, tmp_path):
    log, block_directory = tmp_path / "calls", tmp_path / "holds"
    block_directory.mkdir()
    server_options = mock_cuda.build_cli_options(
        log, CUDA_VISIBLE_DEVICES="5,3", MOCK_CUDA_BLOCK_DIR=str(block_directory)
    )
    with (
        run_server(CENTERNET, "--workers", 3, **server_options) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_until(lambda: len(server.get_log_events("process started")) == 5)
        pids = {
            event["process"]: event["pid"] for event in server.get_log_events("process started")
        }
        # No worker touches a GPU, and three workers capture no more than one does.
        owners = {(pids["engine 0"], 5), (pids["engine 1"], 3)}
        assert {(call.process, call.gpu) for call in read_calls(log)} == owners
        assert len(read_calls(log, "capture")) == 2 * 6
        assert server.http.get("/v1/models/cells-centernet").json()["device"] == "cuda:0,1"

        (block_directory / "replay").touch()
        try:
            pending = pool.submit(send_batch, server, "cells-centernet")
            wait_until(lambda: {call.gpu for call in read_calls(log, "blocked")} == {5, 3}, 120)
            psutil.Process(pids["engine 1"]).kill()
        finally:
            (block_directory / "replay").unlink()
        pending.result()


@pytest.mark.slow
def test_engine_process_uploads_from_pinned_slots_and_unpins_them(mock_cuda, tmp_path):
    log = tmp_path / "calls"
    server_options = mock_cuda.build_cli_options(log, CUDA_VISIBLE_DEVICES="0")
    with run_server(CENTERNET, "--workers", 2, **server_options) as server:
        log.write_text("")
        send_batch(server, "cells-centernet")
        slot_count = len(read_calls(log, "register"))
        assert 1 <= slot_count <= 33
        assert len(read_calls(log, "upload-registered")) == 60
        assert not read_calls(log, "slow-copy")
        for event in server.get_log_events("process started"):
            if event["process"].startswith("worker"):
                psutil.Process(event["pid"]).kill()
        wait_until(lambda: len(read_calls(log, "unregister")) == slot_count)


@pytest.mark.parametrize(
    ("capability", "expected"), [("70", "7.0"), ("100", "10.0")], ids=["V100", "B200"]
)
def test_unsupported_compute_capability_is_rejected(mock_cuda, capability, expected):
    server_options = mock_cuda.build_cli_options(os.devnull, MOCK_CUDA_CAPABILITY=capability)
    process = run_peakbox("serve", CENTERNET, "--port", 0, **server_options)

    assert process.returncode == 1
    message = " ".join(process.stderr.split())
    assert f"GPU 0 has compute capability {expected}, for which" in message
    assert "--device cpu" in message
    assert "install" not in message.lower()


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["libcublas.so.13", "libcudnn.so.9"])
def test_missing_library_fails_startup(mock_cuda, tmp_path, missing):
    for name in {*LIBRARIES, "site"} - {missing}:
        (tmp_path / name).symlink_to(mock_cuda.directory / name)
    server_options = replace(mock_cuda, directory=tmp_path).build_cli_options("/dev/null")

    process = run_peakbox("serve", CENTERNET, "--port", 0, **server_options)

    assert process.returncode == 1
    assert missing.split(".")[0] in process.stderr
    assert "`gpu` extra" in process.stderr


def test_node_without_cuda_kernel_is_rejected(mock_cuda, blobs_model, tmp_path):
    model = onnx.load(blobs_model)
    (producer,) = (node for node in model.graph.node if "scores" in node.output)
    producer.output[0] = "plain_scores"
    for node in model.graph.node:
        node.input[:] = ["plain_scores" if name == "scores" else name for name in node.input]
    model.graph.node.append(onnx.helper.make_node("Hardmax", ["plain_scores"], ["scores"]))
    onnx.save(model, tmp_path / "stray.onnx")

    assert_no_cpu_fallback(mock_cuda, blobs_model)
    with pytest.raises(AssertionError, match="CUDA"):
        assert_no_cpu_fallback(mock_cuda, tmp_path / "stray.onnx")
