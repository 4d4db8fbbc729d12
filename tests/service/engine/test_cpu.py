"""The CPU engine through `Detector`: its cache, its backends and its subprocesses."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from peakbox import Detector
from peakbox.engine import openvino_library
from peakbox.engine.cpu import cache, engine, onnxruntime_backend
from peakbox.engine.cpu.config import AutotuneResult, ExecutionConfig
from peakbox.errors import PeakboxError
from peakbox.store.model_file import read_model_file
from tests.support.blobs import assert_detections, build_indexed_scene, replace_card_fields

IMAGES = list(np.random.default_rng(0).integers(0, 256, (6, 128, 128, 3), np.uint8))
OPENVINO = ExecutionConfig(backend="OpenVINO")


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path))
    return tmp_path / "rewritten"


@pytest.fixture
def force_config(monkeypatch):
    """Return a function that forces a configuration, as if selected for another shape."""

    def set_config(config):
        monkeypatch.setattr(cache.CacheEntry, "_find_reusable_config", lambda _: config)

    set_config(ExecutionConfig(rewritten=True))
    return set_config


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(engine.log, "warning", lambda text, *values: messages.append(text % values))
    return messages


@pytest.fixture(scope="module")
def expected(small_model):
    with Detector(small_model, device="cpu", rewrite=False) as detector:
        return detector.detect(IMAGES[0]).detections


def assert_detections_match(detector, expected):
    detections = detector.detect(IMAGES[0]).detections
    assert len(detections) == len(expected) > 5
    np.testing.assert_allclose(
        [detection.score for detection in detections],
        [detection.score for detection in expected],
        atol=1e-3,
    )
    np.testing.assert_allclose(detections[0].box, expected[0].box, atol=0.05)


def load_and_get_graph(model, expected, **options):
    with Detector(model, device="cpu", **options) as detector:
        assert_detections_match(detector, expected)
        return detector.info.graph


def save_new_revision(model, path):
    proto = onnx.load(model)
    proto.doc_string = path.name
    onnx.save(proto, path)
    return path


def replace_autotune_command(monkeypatch, tmp_path, statement):
    """Replace the autotuning process with a script, and return a function that counts its runs."""
    counter_path = tmp_path / "runs"
    counter_path.touch()
    count_run = f"print(end='.', file=open({str(counter_path)!r}, 'a'), flush=True)"
    script = f"import os, sys; {count_run}; {statement}"
    monkeypatch.setattr(cache, "AUTOTUNE_COMMAND", (sys.executable, "-c", script))
    return lambda: counter_path.stat().st_size


@pytest.mark.usefixtures("force_config")
def test_cached_graph_is_rebuilt_only_if_corrupt(small_model, expected, cache_root):
    assert load_and_get_graph(small_model, expected) == "rewritten for ONNX Runtime"
    (record,) = cache_root.glob("*/128x128.json")
    original_record = record.read_text()
    load_and_get_graph(small_model, expected)
    assert record.read_text() == original_record

    weights = max(cache_root.glob("*/*.weights"), key=lambda path: path.stat().st_size)
    content = weights.read_bytes()
    weights.unlink()
    weights.write_bytes(bytes(len(content)))
    assert load_and_get_graph(small_model, expected) == "rewritten for ONNX Runtime"
    assert weights.read_bytes() == content


def test_eviction_removes_only_idle_entries(
    small_model, expected, cache_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    replace_autotune_command(monkeypatch, tmp_path, "sys.exit('any record will do')")
    models = [save_new_revision(small_model, tmp_path / f"{name}.onnx") for name in "abc"]
    busy, idle, new = (cache.CacheEntry(read_first_variant(model), bf16=False) for model in models)
    with busy.prevent_eviction():
        for entry in (busy, idle):
            with entry.prevent_eviction(), pytest.raises(cache.AutotuneError):
                entry.get_result()
        (idle.directory / "of-a-dead-process.user").touch()
        load_and_get_graph(models[2], expected)
    assert set(cache_root.glob("*/128x128.json")) == {
        entry.directory / "128x128.json" for entry in (busy, new)
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [("CACHE_VERSION", -1), ("__version__", "99"), ("get_backend_versions", dict)],
)
def test_cache_key_depends_on_each_version(small_model, monkeypatch, name, value):
    file = read_first_variant(small_model)
    directory = cache.CacheEntry(file, bf16=False).directory
    assert cache.CacheEntry(file, bf16=False).directory == directory
    monkeypatch.setattr(cache, name, value)
    assert cache.CacheEntry(file, bf16=False).directory != directory


def read_first_variant(model):
    return read_model_file(model).list_variants()[0]


@pytest.mark.usefixtures("force_config")
def test_loaded_model_locks_cache_entry_until_closed(small_model, cache_root):
    with Detector(small_model, device="cpu"):
        (entry,) = filter(os.path.isdir, cache_root.iterdir())
        assert cache._is_in_use(entry)
    assert not cache._is_in_use(entry)


@pytest.mark.parametrize(
    ("script", "cause"),
    [("os.kill(os.getpid(), 9)", "status -9"), ("sys.exit('out of memory')", "out of memory")],
)
def test_crash_is_cached_until_expiry(
    small_model, expected, tmp_path, monkeypatch, warnings, script, cause
):
    count_runs = replace_autotune_command(monkeypatch, tmp_path, script)
    for _ in range(2):
        assert load_and_get_graph(small_model, expected) == "as exported for ONNX Runtime"
    assert count_runs() == 1
    assert [cause in text for text in warnings] == [True, True]
    monkeypatch.setattr(cache, "RETRY_DELAYS_SECONDS", (-1,))
    load_and_get_graph(small_model, expected)
    assert count_runs() == 2


def test_provisional_result_is_retried_on_idle_machine_until_last_attempt(
    small_model, tmp_path, monkeypatch
):
    result = AutotuneResult(
        config=OPENVINO, graph_file_name="none", latency_seconds=1, is_provisional=True
    )
    write_result = f"open(sys.argv[4], 'w').write({result.model_dump_json()!r})"
    count_runs = replace_autotune_command(monkeypatch, tmp_path, write_result)
    monkeypatch.setattr(cache, "_LOAD_SAMPLE_SECONDS", 0)
    entry = cache.CacheEntry(read_first_variant(small_model), bf16=False)

    def count_runs_after_starts(delay_seconds, is_busy):
        monkeypatch.setattr(cache, "RETRY_DELAYS_SECONDS", (delay_seconds,) * 3)
        monkeypatch.setattr(cache.LoadMeter, "is_busy", lambda _: is_busy)
        for _ in range(5):
            entry.get_result()
        return count_runs()

    assert count_runs_after_starts(60, is_busy=False) == 1
    assert count_runs_after_starts(-1, is_busy=True) == 1
    assert count_runs_after_starts(-1, is_busy=False) == 3


@pytest.mark.parametrize(
    ("backend", "graph"),
    [("onnxruntime", "rewritten for ONNX Runtime"), ("openvino", "rewritten for OpenVINO")],
)
def test_named_backend_is_used_and_warm_start_imports_no_graph_library(
    small_model, expected, backend, graph
):
    with Detector(small_model, device="cpu", backend=backend) as detector:
        assert_detections_match(detector, expected)
        info = detector.info
    assert (info.graph, info.backend, info.precision) == (graph, backend, "fp32")
    script = (
        "import sys, peakbox, peakbox.cli, peakbox.server.run; "
        f"peakbox.Detector({str(small_model)!r}, device='cpu', backend={backend!r}).close(); "
        "print(*{'onnx', 'onnx_ir', 'sympy', 'onnxruntime', 'openvino'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{backend}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tensorrt"}, "backend must be one of"),
        ({"backend": "openvino", "rewrite": False}, "excludes --no-rewrite"),
        ({"backend": "openvino"}, "--backend openvino cannot run small: out of memory"),
    ],
)
def test_named_backend_never_falls_back(small_model, tmp_path, monkeypatch, options, message):
    replace_autotune_command(monkeypatch, tmp_path, "sys.exit('out of memory')")
    with pytest.raises(PeakboxError, match=message):
        Detector(small_model, device="cpu", **options)


def test_interruption_is_not_cached(small_model, expected, tmp_path, monkeypatch):
    count_runs = replace_autotune_command(monkeypatch, tmp_path, "os.kill(os.getpid(), 15)")
    for _ in range(2):
        load_and_get_graph(small_model, expected)
    assert count_runs() == 2


def test_autotuning_timeout(small_model, expected, tmp_path, monkeypatch, warnings):
    replace_autotune_command(monkeypatch, tmp_path, "import time; time.sleep(3600)")
    monkeypatch.setattr(cache, "TIMEOUT_SECONDS", 0)
    assert load_and_get_graph(small_model, expected) == "as exported for ONNX Runtime"
    assert "autotuning timed out" in warnings[0]


def test_runs_without_writable_cache(small_model, expected, cache_root, warnings):
    load_and_get_graph(small_model, expected, rewrite=False)
    assert not cache_root.exists()
    cache_root.write_text("not a directory")
    load_and_get_graph(small_model, expected)
    assert "runs as exported" in warnings[0]


@pytest.mark.parametrize(("target_latency", "expected_counts"), [(0, [1, 2]), (60, [1])])
def test_model_within_target_latency_has_no_multi_threaded_session(
    small_model, expected, force_config, monkeypatch, target_latency, expected_counts
):
    force_config(ExecutionConfig())
    Detector(small_model).close()
    thread_counts, open_saved_graph = [], onnxruntime_backend.open_saved_graph

    def record_thread_count(graph_path, spec, config, thread_count, concurrency):
        thread_counts.append(thread_count)
        return open_saved_graph(graph_path, spec, config, thread_count, concurrency)

    monkeypatch.setattr(onnxruntime_backend, "open_saved_graph", record_thread_count)
    load_and_get_graph(small_model, expected, threads=2, target_latency=target_latency)
    assert sorted(thread_counts) == expected_counts


def test_small_model_is_not_autotuned(blobs_model, cache_root):
    file, box = build_indexed_scene(5)
    with Detector(blobs_model, device="cpu") as detector:
        assert_detections(detector.detect(file), red=box)
    assert not cache_root.exists()


@pytest.mark.parametrize(
    ("ap_drop", "requested", "expected_bf16"),
    [(0.3, True, True), (0.31, True, False), (None, True, False), (0.0, False, False)],
)
def test_bf16_requires_measured_ap_drop_and_option(
    small_model, expected, tmp_path, monkeypatch, ap_drop, requested, expected_bf16
):
    task = tmp_path / "task.json"
    replace_autotune_command(
        monkeypatch, tmp_path, f"open({str(task)!r}, 'w').write(sys.argv[3]); exit(1)"
    )
    (tmp_path / "model.onnx").write_bytes(replace_card_fields(small_model, bf16_cost=ap_drop))
    load_and_get_graph(tmp_path / "model.onnx", expected, bf16=requested)
    assert json.loads(task.read_text())["bf16"] == expected_bf16


def test_runs_without_openvino(small_model, expected, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert openvino_library.get_usable_version() is None
    assert "for ONNX Runtime" in load_and_get_graph(small_model, expected)
    assert warnings == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
@pytest.mark.usefixtures("force_config")
def test_non_utf8_file_name(small_model, expected, tmp_path):
    model = shutil.copy(small_model, tmp_path / os.fsdecode(b"caf\xe9.onnx"))
    assert load_and_get_graph(model, expected) == "rewritten for ONNX Runtime"


@pytest.mark.parametrize("config", [ExecutionConfig(rewritten=True), OPENVINO], ids=str)
def test_result_does_not_depend_on_load(small_model, expected, force_config, config):
    force_config(config)
    with Detector(small_model, device="cpu", threads=2) as detector, ThreadPoolExecutor(8) as pool:
        assert detector.info.graph == str(config)
        assert_detections_match(detector, expected)
        sequential = [detector.detect(image) for image in IMAGES]
        concurrent = list(pool.map(detector.detect, IMAGES * 20))
    for expected_result, actual_result in zip(sequential * 20, concurrent, strict=True):
        numbers = [
            [
                (detection.class_id, detection.score, *detection.box)
                for detection in result.detections
            ]
            for result in (expected_result, actual_result)
        ]
        np.testing.assert_allclose(*numbers, atol=1e-3)


@pytest.mark.slow
def test_shapes_share_weights_and_dynamic_shape_runs_on_openvino(
    dynamic_shape_model, cache_root, monkeypatch
):
    def select_config(entry):
        return OPENVINO if entry._shape_key == "any" else ExecutionConfig(rewritten=True)

    monkeypatch.setattr(cache.CacheEntry, "_find_reusable_config", select_config)
    rng = np.random.default_rng(0)
    sizes = [(128, 192), (192, 128), (128, 128), (128, 288), (256, 128)]
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    scores = []
    for rewrite in (False, True):
        with Detector(dynamic_shape_model, device="cpu", rewrite=rewrite) as detector:
            results = detector.detect_many(images, max_detections=5)
            scores.append(
                [[detection.score for detection in result.detections] for result in results]
            )
    np.testing.assert_allclose(*scores, atol=1e-3)

    records = {path.stem: json.loads(path.read_text()) for path in cache_root.glob("*/*.json")}
    assert records["any"]["result"]["config"]["backend"] == "OpenVINO"
    largest = max(cache_root.glob("*/*.weights"), key=lambda path: path.stat().st_size)
    assert largest.name in records["192x128"]["checksums"].keys() & records["128x192"]["checksums"]


def test_low_precision_uses_one_thread_if_threads_change_result(small_model):
    functions = {1: lambda _: [np.float32([1])], 2: lambda _: [np.float32([1.0000001])]}
    file = read_first_variant(small_model)
    for is_low_precision, thread_count in ((True, 1), (False, 2)):
        sessions = engine._open_sessions(functions.get, file, 2, is_low_precision)
        assert sessions == (functions[1], functions[thread_count])


OPENVINO_SCRIPT = """
import os, sys
import numpy as np
from peakbox import Detector
from peakbox.engine.cpu import cache
from peakbox.engine.cpu.config import AutotuneResult, ExecutionConfig
from peakbox.errors import PeakboxError

cache.CacheEntry._find_reusable_config = lambda _: ExecutionConfig(backend="OpenVINO")
before = dict(os.environ), list(sys.path), os.sched_getaffinity(0)
detector = Detector(sys.argv[1], device="cpu", threads=2)
images = [np.zeros((64, 64, 3), np.uint8)] * 8
assert all(result.detections for result in detector.detect_many(images, min_score=0))
assert "OpenVINO" in detector.info.graph
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and sched_getaffinity")


def run_script(script, *arguments, **env):
    command = [sys.executable, "-c", script, *arguments]
    subprocess.run(command, env=os.environ | env, check=True, timeout=280)


@linux_only
def test_openvino_sends_no_telemetry_and_leaves_process_state_unchanged(small_model, tmp_path):
    # OpenVINO sends telemetry only through this package. The stub records its import.
    (tmp_path / "openvino_telemetry.py").write_text(
        "open(__file__ + '.imported', 'w').close(); raise ImportError"
    )
    imported = tmp_path / "openvino_telemetry.py.imported"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    unchanged = """
        assert before == (dict(os.environ), sys.path, os.sched_getaffinity(0))
        assert "openvino_telemetry" not in sys.modules
    """
    run_script(OPENVINO_SCRIPT + textwrap.dedent(unchanged), small_model, PYTHONPATH=path)
    assert not imported.exists()  # by the script, or by the autotuning process
    run_script("import openvino", PYTHONPATH=path)
    assert imported.exists()


def test_telemetry_module_blocked_by_caller_stays_blocked(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino_library.import_openvino.__wrapped__()
    assert sys.modules["openvino_telemetry"] is None


@linux_only
@pytest.mark.slow
def test_forked_child_creates_own_detector_and_exits(small_model):
    fork = """
        import signal
        cache.CacheEntry._find_reusable_config = lambda _: ExecutionConfig()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            signal.alarm(240)
            detector = Detector(sys.argv[1], device="cpu", threads=2)  # which drops the parent's
            assert "OpenVINO" not in detector.info.graph
        assert all(result.detections for result in detector.detect_many(images, min_score=0))
    """
    run_script(OPENVINO_SCRIPT + textwrap.dedent(fork), small_model)
