"""The CUDA engine's graph changes, run on the CPU."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from peakbox.engine.cuda.graph import clamp_top_k_inputs, prevent_constant_classes, replace_equal
from peakbox.engine.session import OUTPUTS, stack_inputs
from peakbox.imaging.resize import create_dummy_input
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file

STORED = Path(__file__).parents[3] / "stored"

GRAPH = """
<ir_version: 10, opset_import: ["": 19]>
same (float[4] a, float[4] b, int64[4] c, int64[1] d) => (bool[4] floats, bool[4] ints) {
    floats = Equal(a, b)
    ints = Equal(c, d)
}
"""


def test_replace_equal_preserves_results():
    model = onnx.parser.parse_model(GRAPH)
    inputs = {
        "a": np.float32([1, 2, 3, np.nan]),
        "b": np.float32([2, 2, 2, np.nan]),
        "c": np.int64([6, 7, 8, 7]),
        "d": np.int64([7]),
    }

    replace_equal(model)

    onnx.checker.check_model(model)
    assert "Equal" not in {node.op_type for node in model.graph.node}
    floats, ints = ort.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert floats.tolist() == [False, True, False, False]
    assert ints.tolist() == [False, True, False, True]


def run_with_top_k_probes(model, inputs, outputs=()):
    """Return the minimum input of any TopK, and the values of `outputs`."""
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [node.input[0] for node in model.graph.node if node.op_type == "TopK"]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = ort.InferenceSession(probed.SerializeToString()).run([*names, *outputs], inputs)
    return min(value.min() for value in values[: len(names)]), values[len(names) :]


@pytest.mark.parametrize(("onnx_type", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_minus_infinity_from_any_source_does_not_reach_top_k(onnx_type, dtype):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]>
        best ({onnx_type}[4] x) => (int64[3] places) <int64[1] k = {{3}}> {{
            logs = Log(x)
            values, places = TopK(logs, k)
        }}"""
    )
    inputs = {"x": dtype([0, 2, 0, 3])}
    assert run_with_top_k_probes(model, inputs)[0] == -np.inf

    clamp_top_k_inputs(model)

    onnx.checker.check_model(model, full_check=True)
    lowest, (indices,) = run_with_top_k_probes(model, inputs, ["places"])
    assert lowest > np.finfo(dtype).min  # which is what CUDA's sort pads with
    assert indices.tolist() == [3, 1, 0]


@pytest.mark.parametrize(
    "path",
    [*SHIPPED_MODELS.values(), *sorted(STORED.glob("format-*.onnx"))],
    ids=lambda path: path.stem,
)
def test_clamping_preserves_boxes_of_stored_models(path):
    model = onnx.load(path)
    inputs = stack_inputs([create_dummy_input(read_model_file(path).card.input, 200)])
    _, (boxes, scores, classes) = run_with_top_k_probes(model, inputs, OUTPUTS)

    clamp_top_k_inputs(model)
    prevent_constant_classes(model)

    lowest, outputs_after = run_with_top_k_probes(model, inputs, OUTPUTS)
    assert np.isfinite(lowest)
    for actual, expected in zip(outputs_after, (boxes, scores, classes), strict=True):
        np.testing.assert_array_equal(actual[scores > 0], expected[scores > 0])
