"""`make gpu-check`: a dry run on the CPU, and fault injection for each of its checks."""

import json
import os
import shutil
import threading
from dataclasses import replace

import numpy as np
import onnx
import pytest

from benchmarks.gpu_check import accuracy, engine, http, prepare, reload
from benchmarks.gpu_check.compare import MismatchError, verify_close, verify_exact
from benchmarks.gpu_check.setup import MODELS, RELOAD_MODELS, TRAINED_MODEL, ReferenceImage, Setup
from peakbox.boxes.postprocess import Candidates
from peakbox.engine.buffered import BufferedSlot
from peakbox.engine.driver import find_driver
from peakbox.imaging.resize import create_dummy_input
from tests.support.blobs import CARD
from tests.support.mock_cuda import read_calls
from tests.support.server import PEAKBOX, run_peakbox
from tests.support.shared import REPOSITORY, get_test_data_path

CANDIDATES = Candidates(
    (np.arange(12)[:, None] * 15 + [0, 0, 12, 12]).astype(np.float32),
    np.linspace(0.9, 0.2, 12, dtype=np.float32),
    np.arange(12) % 3,
)
TEST_IMAGE = ReferenceImage(b"", create_dummy_input(CARD.input), CANDIDATES, stable_score=0)
CPU_ARGUMENTS = ("--device", "cpu", "--max-batch", 3, "--photos", 10)


def run_gpu_check(directory, *arguments, python=PEAKBOX[:1], env=None):
    """Return the completed process, and (verdict, detail) by (stage, model, check)."""
    command = (*python, "-m", "benchmarks.gpu_check", "--model-directory", directory)
    (directory / "results.jsonl").write_text("")
    completed = run_peakbox(*arguments, command=command, env=env, cwd=REPOSITORY)
    lines = (directory / "results.jsonl").read_text().splitlines()
    rows = [list(json.loads(line).values()) for line in lines]
    return completed, {tuple(row[:3]): tuple(row[3:5]) for row in rows}


def assert_passes(directory, *arguments):
    completed, rows = run_gpu_check(directory, *CPU_ARGUMENTS, *arguments)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert {verdict for verdict, _ in rows.values()} == {"passed"}
    return rows


def inject_into_subprocesses(monkeypatch, directory, code):
    """Make every Python process that starts from now on run `code` first."""
    (directory / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpu-check")
    setup = Setup(directory, "cpu", max_batch=3, image_count=10)
    for model in ("yolo", *RELOAD_MODELS):
        prepare.prepare_model(model, setup)
    return setup


@pytest.mark.parametrize(
    "fault",
    [
        {"boxes": CANDIDATES.boxes * np.nan},
        {"boxes": np.where(np.arange(12)[:, None] == 11, np.inf, CANDIDATES.boxes)},
        {"boxes": CANDIDATES.boxes + 2},
        {"scores": CANDIDATES.scores * np.nan},
        {"scores": CANDIDATES.scores * 0},
        {"scores": CANDIDATES.scores + 0.05},
        {"scores": CANDIDATES.scores * (np.arange(12) < 1)},
        {"classes": CANDIDATES.classes + 1},
    ],
    ids=["NaN", "one inf", "moved", "NaN scores", "none", "drift", "best only", "classes"],
)
def test_wrong_output_is_rejected_at_any_precision(fault):
    with pytest.raises(MismatchError):
        verify_close(CANDIDATES._replace(**fault), CANDIDATES)


def test_rounding_error_passes_only_at_reduced_precision():
    rounded = CANDIDATES._replace(boxes=CANDIDATES.boxes + 0.6, scores=CANDIDATES.scores + 0.01)
    assert verify_close(rounded, CANDIDATES) == 1
    assert verify_exact(Candidates(*(part[::-1] for part in CANDIDATES)), TEST_IMAGE) == 0
    with pytest.raises(MismatchError, match=r"0\.6 px"):
        verify_exact(rounded, TEST_IMAGE)


def test_image_is_used_only_if_swap_is_detectable():
    moved = replace(TEST_IMAGE, candidates=CANDIDATES._replace(boxes=CANDIDATES.boxes + 5))
    empty = replace(TEST_IMAGE, candidates=CANDIDATES._replace(scores=CANDIDATES.scores * 0))
    assert prepare.is_distinguishable(moved, [TEST_IMAGE], CARD)
    assert not prepare.is_distinguishable(TEST_IMAGE, [moved, TEST_IMAGE], CARD)
    assert not prepare.is_distinguishable(empty, [TEST_IMAGE], CARD)


@pytest.mark.skipif(find_driver() is not None, reason="this machine has an NVIDIA driver")
def test_check_fails_without_gpu(tmp_path):
    completed, _ = run_gpu_check(tmp_path)
    assert completed.returncode == 1
    assert "no NVIDIA driver" in completed.stderr


@pytest.mark.parametrize(
    ("fault", "seconds", "detail"),
    [("os.kill(os.getpid(), 9)", 300, "ended with -9"), ("time.sleep(600)", 1, "not finished")],
    ids=["crash", "hang"],
)
def test_crash_or_hang_is_recorded_and_run_continues(tmp_path, monkeypatch, fault, seconds, detail):
    code = f"import os, sys, time\nif '--multiprocessing-fork' in sys.orig_argv: {fault}"
    inject_into_subprocesses(monkeypatch, tmp_path, code)
    stages = ("--stage", "engine", "--stage", "http", "--job-timeout", seconds, "--jobs", 1)

    completed, rows = run_gpu_check(tmp_path, *CPU_ARGUMENTS, *stages, "yolo", "detr")

    assert completed.returncode == 1
    assert [key[:2] for key in rows] == [
        (s, m) for s in ("engine", "http") for m in ("yolo", "detr")
    ]
    assert all(verdict == "FAILED" and detail in text for verdict, text in rows.values())


@pytest.mark.slow
def test_small_cpu_run_passes(setup):
    stages = ("--stage", "engine", "--stage", "http", "--jobs", 2)
    assert len(assert_passes(setup.model_directory, *stages, "yolo")) == 3 + 2
    assert "2 reloads" in reload.check_reload(setup)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_timed_stages_continue_after_server_startup_failure(setup):
    get_test_data_path("data/coco")
    _, rows = run_gpu_check(
        setup.model_directory,
        *(*CPU_ARGUMENTS, "--stage", "graph", "--stage", "throughput", "--timed-model", "yolo"),
        *("--server", "peakbox", "--serve-flags=--unknown-flag", "--server", "fastapi:2:1:nchw"),
        *("--connections", 4, "--graph-seconds", 0.01),
        *(f"--{phase}-seconds=1" for phase in ("warmup", "load", "latency")),
    )

    assert {check: verdict for (_, _, check), (verdict, _) in rows.items()} == {
        **dict.fromkeys(["fp16 nchw", "fp16 nhwc", "engine"], "passed"),
        **dict.fromkeys(["peakbox", "fastapi:2:1:nchw", "comparison"], "passed"),
        "kernels": "skipped",
        "peakbox --unknown-flag": "FAILED",
    }
    log_path = setup.get_log_path("server", "yolo", "peakbox --unknown-flag")
    assert "No such option" in log_path.read_text()


@pytest.mark.slow
def test_host_cost_measures_engine_and_workers(setup, mock_cuda):
    get_test_data_path("data/coco")
    options = ("--clients", 8, "--requests", 100, "--rounds", 1, "--replay-ms", 1)
    command = (
        *PEAKBOX[:1],
        "-m",
        "benchmarks.host_cost",
        "--model",
        setup.get_model_path("yolo", "fp32"),
    )
    completed = run_peakbox(*options, command=command, cwd=REPOSITORY)

    assert completed.returncode == 0, completed.stderr
    checkout, *values = completed.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert checkout == str(REPOSITORY)
    assert all(float(value) > 0 for value in values)


@pytest.mark.slow
def test_mock_gpu_captures_every_precision_and_fails_comparison(setup, mock_cuda):
    log = setup.model_directory / "calls"
    arguments = ("--stage", "engine", "--max-batch", 3, "yolo")
    completed, rows = run_gpu_check(
        setup.model_directory, *arguments, python=mock_cuda.python, env=mock_cuda.build_env(log)
    )

    assert completed.returncode == 1
    assert [detail.split(":")[0] for _, detail in rows.values()] == ["MismatchError"] * 3
    # precisions, GPUs, batch sizes and slots
    assert len(read_calls(log, "capture")) == 3 * 2 * 2 * 2


def inject_swapped_rows(monkeypatch):
    run = BufferedSlot.run
    monkeypatch.setattr(BufferedSlot, "run", lambda slot, items: run(slot, items)[::-1])


def inject_stale_row(monkeypatch):
    """Skip the upload of the last row of a partial batch."""
    upload = BufferedSlot._upload

    def upload_all_but_last(slot, bound, items):
        return upload(slot, bound, items[:1] if len(items) == 2 else items)

    monkeypatch.setattr(BufferedSlot, "_upload", upload_all_but_last)


def inject_shared_buffers(monkeypatch):
    """Share buffers between two slots, which corrupts only concurrent runs."""
    run_slots = engine.run_slots_concurrently
    upload = BufferedSlot._upload
    barrier = threading.Barrier(2)

    def upload_and_wait(slot, bound, items):
        upload(slot, bound, items)
        barrier.wait(60)  # times out unless the slots run concurrently

    def run_with_shared_buffers(started, test_images, rounds):
        started.execution_slots[1]._bound_sessions = started.execution_slots[0]._bound_sessions
        monkeypatch.setattr(BufferedSlot, "_upload", upload_and_wait)
        return run_slots(started, test_images, rounds)

    monkeypatch.setattr(engine, "run_slots_concurrently", run_with_shared_buffers)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fault", [inject_swapped_rows, inject_stale_row, inject_shared_buffers])
def test_engine_stage_detects_swapped_outputs(setup, monkeypatch, fault, precision):
    fault(monkeypatch)
    with pytest.raises(MismatchError, match="of the best boxes"):
        engine.check_engine("yolo", precision, setup)


def scale_boxes(path, factor):
    model = onnx.load(path)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["unscaled" if name == "boxes" else name for name in names]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], ["boxes"]))
    onnx.save(model, path)


@pytest.mark.slow
def test_engine_stage_detects_fp16_box_overflow(setup, tmp_path):
    shutil.copytree(setup.model_directory / "yolo", tmp_path / "yolo")
    scale_boxes(tmp_path / "yolo/fp16.onnx", np.nan)
    with pytest.raises(MismatchError, match="NaN"):
        engine.check_engine("yolo", "fp16", replace(setup, model_directory=tmp_path))


READ_ADJACENT_SLOT = """
from peakbox.engine.process.shared_memory import SharedMemorySlots
read = SharedMemorySlots.read_candidates
SharedMemorySlots.read_candidates = lambda slots, slot, rows: read(slots, max(slot - 1, 0), rows)
"""
KEEP_STALE_GRAPH = """
from peakbox.engine.process import server
load, loaded = server.LocalRunner, []
def reuse_first_runner(*arguments):
    loaded.append(load(*arguments))
    loaded[0].close = lambda: None
    return loaded[0]
server.LocalRunner = reuse_first_runner
"""


@pytest.mark.slow
def test_http_stage_detects_swapped_responses(setup, monkeypatch, tmp_path):
    inject_into_subprocesses(monkeypatch, tmp_path, READ_ADJACENT_SLOT)
    with pytest.raises(MismatchError, match="of the best boxes"):
        http.check_responses("yolo", "tf32", setup)


@pytest.mark.slow
def test_reload_stage_detects_stale_graph(setup, monkeypatch, tmp_path):
    inject_into_subprocesses(monkeypatch, tmp_path, KEEP_STALE_GRAPH)
    with pytest.raises(MismatchError, match="of the best boxes"):
        reload.check_reload(setup)


@pytest.mark.slow
def test_accuracy_stage_detects_ap_drop(setup):
    get_test_data_path("data/coco")
    prepare.prepare_model(TRAINED_MODEL, setup)
    assert accuracy.check_accuracy(TRAINED_MODEL, "tf32", setup).startswith("AP ")

    scale_boxes(setup.get_model_path(TRAINED_MODEL, "fp16"), 1.05)
    with pytest.raises(MismatchError, match="on the CPU"):
        accuracy.check_accuracy(TRAINED_MODEL, "fp16", setup)


@pytest.mark.heavy
@pytest.mark.parametrize("model", MODELS)
def test_every_model_passes_on_cpu_and_reaches_graph_capture(model, tmp_path, mock_cuda):
    get_test_data_path("data/coco")
    assert_passes(tmp_path, "--stage", "prepare", "--stage", "engine", "--stage", "http", model)

    log = tmp_path / "calls"
    arguments = ("--stage", "engine", "--max-batch", 3, model)
    _, rows = run_gpu_check(
        tmp_path, *arguments, python=mock_cuda.python, env=mock_cuda.build_env(log)
    )
    assert [detail.split(":")[0] for _, detail in rows.values()] == ["MismatchError"] * 3
    assert read_calls(log, "capture")
    assert not read_calls(log, "violation", "stale-copy")
