"""The CPU engine's selection of a configuration."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from peakbox.engine.autotune import search
from peakbox.engine.autotune.check import has_same_boxes, has_same_maps
from peakbox.engine.cpu import autotune, graphs, openvino_backend
from peakbox.engine.cpu.autotune import run_autotuning
from peakbox.engine.cpu.config import BASELINE, ExecutionConfig
from peakbox.engine.rewrite import winograd
from peakbox.system.load import LoadMeter
from tests.service.engine.configs import assert_all_configs_match_baseline, create_autotune_task

REWRITTEN = ExecutionConfig(rewritten=True)
OPENVINO = ExecutionConfig(backend="OpenVINO")
REWRITTEN_OPENVINO = ExecutionConfig(backend="OpenVINO", rewritten=True)
BF16 = ExecutionConfig(backend="OpenVINO", bf16=True)


@pytest.fixture
def each_candidate_faster(monkeypatch):
    monkeypatch.setattr(search, "measure_speedup", lambda *_: 2.0)


@pytest.fixture
def select_config(small_model, tmp_path):
    return lambda **changes: run_autotuning(
        small_model, tmp_path, create_autotune_task(small_model, **changes)
    )


def test_all_configs_match_baseline(small_model):
    assert_all_configs_match_baseline(small_model)


@pytest.mark.usefixtures("each_candidate_faster")
def test_fastest_config_is_selected_and_described(select_config):
    result = select_config()
    assert (result.config, result.discarded) == (REWRITTEN_OPENVINO, ())
    assert str(result).startswith("rewritten for OpenVINO, 8.00 times as fast")
    assert select_config(backends=("ONNX Runtime",)).config == REWRITTEN


@pytest.mark.parametrize(
    ("speedup", "expected", "is_provisional"), [(1.01, REWRITTEN, True), (0.8, BASELINE, False)]
)
def test_busy_machine_follows_expected_speedup_unless_timing_is_clear(
    select_config, monkeypatch, speedup, expected, is_provisional
):
    monkeypatch.setattr(LoadMeter, "is_busy", lambda _: True)
    monkeypatch.setattr(search, "measure_speedup", lambda *_: speedup)
    result = select_config(backends=("ONNX Runtime",))
    assert (result.config, result.is_provisional) == (expected, is_provisional)


def test_config_below_min_speedup_is_not_selected(select_config, monkeypatch):
    monkeypatch.setattr(LoadMeter, "is_busy", lambda _: False)
    monkeypatch.setattr(search, "measure_speedup", lambda *_: 1.01)
    result = select_config()
    assert (result.config, result.discarded) == (BASELINE, ())
    assert "no other configuration" in str(result)


@pytest.mark.usefixtures("each_candidate_faster")
def test_faster_config_with_wrong_outputs_is_discarded(select_config, monkeypatch):
    compute_transforms = winograd._compute_transforms
    monkeypatch.setattr(
        winograd,
        "_compute_transforms",
        lambda *key: [1.01 * matrix for matrix in compute_transforms(*key)],
    )
    result = select_config()
    assert result.config == OPENVINO
    assert result.discarded == tuple(
        f"{config}: its outputs differ from the baseline's"
        for config in (REWRITTEN, REWRITTEN_OPENVINO)
    )
    assert select_config(reusable_config=REWRITTEN).config == OPENVINO


@pytest.mark.usefixtures("each_candidate_faster")
def test_config_rejected_by_runtime_is_discarded(select_config, monkeypatch):
    def corrupt_graph(model):
        model.graph[0].op_type = "NoSuchOperation"

    monkeypatch.setattr(openvino_backend, "list_graph_passes", lambda: [corrupt_graph])
    result = select_config()
    assert result.config == REWRITTEN
    assert len(result.discarded) == 2
    assert result.is_provisional


@pytest.mark.usefixtures("each_candidate_faster")
def test_openvino_skips_rewritten_weights_over_memory_limit(select_config, monkeypatch):
    monkeypatch.setattr(autotune, "MAX_REWRITTEN_BYTES", 1_000_000)
    assert select_config().config == OPENVINO


def test_config_of_another_shape_is_verified_but_not_timed(select_config, monkeypatch):
    monkeypatch.setattr(search, "measure_speedup", None)
    result = select_config(reusable_config=OPENVINO)
    assert (result.config, result.speedup, result.discarded) == (OPENVINO, None, ())


def test_measure_speedup_uses_minimum_time():
    # The first two iterations are cold.
    now, durations = [0.0], iter([9, 9, 9, 9, 2, 0.5, 3, 1])

    def run():
        now[0] += next(durations)

    assert search.measure_speedup(run, run, lambda: now[0]) == 4


@pytest.mark.usefixtures("each_candidate_faster")
@pytest.mark.parametrize(("allowed", "is_supported"), [(True, True), (True, False), (False, True)])
def test_bf16_requires_cpu_support_and_option(select_config, monkeypatch, allowed, is_supported):
    """Rely on OpenVINO computing in float32 on a CPU without bfloat16."""
    monkeypatch.setattr(openvino_backend, "has_bf16", lambda: is_supported)
    result = select_config(bf16=allowed)
    assert result.config == (BF16 if allowed and is_supported else REWRITTEN_OPENVINO)
    assert ("bfloat16" in str(result)) == (result.config == BF16)


def test_only_decoding_is_marked_float32(small_model, tmp_path):
    variants = graphs.GraphVariants(small_model, create_autotune_task(small_model).spec, tmp_path)
    model, _ = openvino_backend._read_model(variants.prepare_graph(BF16).path, BF16)
    op_types = {True: set(), False: set()}
    for operation in model.get_ordered_ops():
        marked = any("precis" in key.lower() for key in operation.get_rt_info())
        op_types[marked].add(operation.get_type_name())
    assert op_types[True] >= {"TopK", "MaxPool", "Sigmoid", "Exp"}
    assert not op_types[True] & {"Convolution", "MatMul"}
    assert not op_types[False] & {"TopK", "MaxPool", "Sigmoid", "Exp"}


def test_decoding_compiled_in_bf16_is_detected_and_rejected(
    small_model, select_config, tmp_path, monkeypatch
):
    graph = (
        graphs.GraphVariants(small_model, create_autotune_task(small_model).spec, tmp_path)
        .prepare_graph(BF16)
        .path
    )
    _, decoding = openvino_backend._read_model(graph, BF16)
    stored = openvino_backend.save_graph(graph, tmp_path, "stored", None, BF16)
    compiled, _weights = openvino_backend._import_model(stored, BF16, 2, 1)
    assert openvino_backend.find_layers_in_precision("f32", compiled, decoding)
    assert not openvino_backend.find_layers_in_precision("bf16", compiled, decoding)

    find_layers = openvino_backend.find_layers_in_precision
    monkeypatch.setattr(
        openvino_backend, "find_layers_in_precision", lambda _, *rest: find_layers("f32", *rest)
    )
    result = select_config(reusable_config=BF16, backends=("ONNX Runtime",))
    assert not result.config.bf16
    assert "would decode boxes in bfloat16" in result.discarded[0]


def test_openvino_feeds_input_that_has_aliases(tmp_path):
    aliases = " ".join(f"alias_{index} = Identity(regions)" for index in range(8))
    names = ", ".join(f"alias_{index}" for index in range(8))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]>
        test (float[1] regions) => (float[1] total) {{ {aliases} total = Sum({names}) }}"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    run = openvino_backend.open_graph(tmp_path / "model.onnx", None, OPENVINO)
    assert run({"images": np.float32([1]), "regions": np.float32([2])}) == [16]


def test_low_precision_check_accepts_rounding_and_rejects_errors():
    rng = np.random.default_rng(0)
    heat = rng.normal(-5, 1, (1, 3, 32, 32)).astype(np.float32)
    rounded = heat.astype(ir.DataType.BFLOAT16.numpy()).astype(np.float32)
    assert has_same_maps([heat], [rounded], is_low_precision=True)
    assert not has_same_maps([heat], [rounded], is_low_precision=False)
    assert not has_same_maps([heat], [np.roll(heat, 1, 3)], is_low_precision=True)
    assert not has_same_maps([heat], [heat * np.nan], is_low_precision=True)

    corners = rng.uniform(0, 500, (1, 30, 2))
    boxes, scores = np.concatenate([corners, corners + 20], 2), np.linspace(0.9, 0.3, 30)[None]
    expected = (boxes, scores, np.zeros((1, 30), int))
    assert has_same_boxes(expected, (boxes + 1, scores + 0.02, expected[2]), is_low_precision=True)
    assert not has_same_boxes(expected, (boxes + 1, scores, expected[2]), is_low_precision=False)
    assert not has_same_boxes(
        expected, (boxes[..., [1, 0, 3, 2]], scores, expected[2]), is_low_precision=True
    )
    assert not has_same_boxes(expected, (boxes, scores / 2, expected[2]), is_low_precision=True)
