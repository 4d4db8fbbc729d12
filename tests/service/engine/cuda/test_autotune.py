"""Autotuning with the real CUDA provider over the mock.

No kernel runs there, so the script supplies the speedups, and computes each candidate's outputs
from its real graph on the CPU.
"""

import json
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

from peakbox.card import Resize
from peakbox.engine.autotune.check import create_sample_inputs, has_same_boxes, has_same_maps
from peakbox.engine.cuda.autotune import TuningOptions, list_configs
from peakbox.engine.cuda.variants import GraphVariants
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from tests.service.engine.cuda.test_engine import LARGE_WEIGHTS_MODEL, save_model
from tests.support.blobs import replace_card_fields
from tests.support.mock_cuda import read_calls

CENTERNET = SHIPPED_MODELS["cells-centernet"]
FASTEST = "in float16 and NHWC layout"

LOAD_MODEL = """
import gc, json, logging, os, pathlib, sys, onnxruntime
from peakbox.config import EngineConfig
from peakbox.engine import start_engine
from peakbox.engine.autotune import search
from peakbox.engine.autotune.check import create_sample_inputs
from peakbox.engine.cuda import autotune, sessions
from peakbox.engine.in_flight import InFlightCounter
from peakbox.store.model_file import read_model_file

gc.disable()
logging.basicConfig(level=logging.INFO)
speedups, defect = json.loads(sys.argv[2]), sys.argv[3]
compute_outputs, create_session = autotune.CudaSearch._compute_outputs, sessions.open_session
layouts = []

def measure_speedup(first, second, clock):
    first(), second()
    return speedups.pop(0)

def compute_outputs_on_cpu(self, config):
    compute_outputs(self, config)
    graph = self._graphs.prepare_graph(config.fp16).serialized + self._graphs.serialize_probes()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    outputs = session.run(None, create_sample_inputs(self._file.card.input))
    if config.fp16 and defect == "overflow":
        outputs[-1].flat[0] = float("inf")
    return outputs

def record_layout(graph, options, provider, **settings):
    if settings["prefer_nhwc"] and defect == "no-nhwc":
        raise RuntimeError("no NHWC kernel")
    layouts.append(settings["prefer_nhwc"])
    return create_session(graph, options, provider, **settings)

search.measure_speedup = measure_speedup
autotune.CudaSearch._compute_outputs = compute_outputs_on_cpu
sessions.open_session = record_layout
files = read_model_file(pathlib.Path(sys.argv[1])).list_variants()
engines = [start_engine(file, EngineConfig(max_batch=2), 1, InFlightCounter()) for file in files]
notes = sorted({engine.status.graph for engine in engines})
print(json.dumps({"notes": notes, "unused_speedups": speedups, "last_layout": layouts[-1]}))
for engine in engines:
    engine.close()
sys.stdout.flush()
os._exit(0)
"""


@pytest.fixture
def load_model(mock_cuda, tmp_path):
    def load(source, speedups, defect="none"):
        model, log = tmp_path / "model.onnx", tmp_path / "calls"
        model.write_bytes(replace_card_fields(source, fp16_cost=0.1))
        arguments = ("-c", LOAD_MODEL, model, json.dumps(speedups), defect)
        process = mock_cuda.run_python(log, *arguments, PEAKBOX_HOME=str(tmp_path / "home"))
        assert not read_calls(log, "violation", "stale-copy")
        result = json.loads(process.stdout.splitlines()[-1])
        assert result["unused_speedups"] == [], process.stderr
        (note,) = result["notes"]
        assert result["last_layout"] == ("NHWC" in note)
        return note, process.stderr

    return load


@pytest.mark.slow
def test_search_result_is_shared_across_gpus_and_restarts(load_model):
    note, log = load_model(CENTERNET, [2.0, 0.8, 0.6])
    assert note == f"{FASTEST}, 2.00 times as fast as the exported graph"
    assert f"{FASTEST}: 2.00 times as fast as the baseline, matches the baseline" in log
    assert "in float16: 1.60 times as fast as the baseline, not selected" in log
    assert "in NHWC layout: 1.20 times as fast as the baseline, not selected" in log
    assert f"runs on GPU 1 {FASTEST}" in log

    assert load_model(CENTERNET, [])[0] == note


@pytest.mark.slow
def test_cached_result_that_fails_verification_is_replaced(load_model, small_model):
    assert load_model(small_model, [2.0, 0.8, 0.6])[0].startswith(FASTEST)
    note, log = load_model(small_model, [2.0, 1.6, 1.2], "overflow")
    assert note.startswith("in NHWC layout, 1.20")
    assert "cannot run in float16: its outputs differ" in log


@pytest.mark.slow
def test_failing_candidate_is_discarded(load_model, small_model):
    note, log = load_model(small_model, [1.04], "no-nhwc")
    assert note == "as exported, since no other configuration was both correct and faster"
    assert "cannot run in NHWC layout: no NHWC kernel" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    "input_changes",
    [{"smaller": ((256, 128),)}, {"resize": Resize(mode="short-side", step=32)}],
    ids=["buckets", "dynamic"],
)
def test_all_shapes_share_one_result(load_model, tmp_path, input_changes):
    save_model(LARGE_WEIGHTS_MODEL, tmp_path / "shapes.onnx", **input_changes)
    note, log = load_model(tmp_path / "shapes.onnx", [1.0, 1.0, 1.2])
    assert note.startswith("in NHWC layout, 1.20")
    assert log.count("matches the baseline") == 2  # once for each GPU


@pytest.mark.parametrize(
    ("card_changes", "options", "expected"),
    [
        ({"fp16_cost": 0.3}, {}, True),
        ({"fp16_cost": 0.31}, {}, False),
        ({"fp16_cost": None, "checkpoint_sha256": ""}, {}, False),
        ({"fp16_cost": 0, "precision": "fp16"}, {}, False),
        ({"fp16_cost": 0}, {"fp16": False}, False),
        ({"fp16_cost": 0}, {"tf32": False}, False),
    ],
)
def test_fp16_requires_measured_ap_drop_and_option(card_changes, options, expected):
    file = read_model_file(CENTERNET)
    file = replace(file, card=file.card.model_copy(update=card_changes))
    configs = list_configs(file, TuningOptions(**{"fp16": True} | options))
    assert any(config.fp16 for config in configs) == expected


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_fp16_conversion_at_load_matches_float32(name):
    graphs = GraphVariants(SHIPPED_MODELS[name])
    inputs = create_sample_inputs(read_model_file(SHIPPED_MODELS[name]).card.input)
    fp32_graph, fp16_graph = (graphs.prepare_graph(fp16).serialized for fp16 in (False, True))
    expected, actual = (
        ort.InferenceSession(graph + graphs.serialize_probes()).run(None, inputs)
        for graph in (fp32_graph, fp16_graph)
    )
    assert len(fp16_graph) < 0.7 * len(fp32_graph)
    assert len(actual) > 3
    assert not np.array_equal(expected[-1], actual[-1])
    assert has_same_boxes(expected[:3], actual[:3], is_low_precision=True)
    assert has_same_maps(expected[3:], actual[3:], is_low_precision=True)
