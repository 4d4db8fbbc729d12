"""End-to-end tests of the benchmark. None asserts on timing."""

import pytest
import torch

from benchmarks import bench
from benchmarks.cases import Case
from benchmarks.report import read_rows
from benchmarks.weights import create_random_checkpoint
from tests.support.shared import get_test_data_path


@pytest.mark.slow
def test_case_runs_against_both_runtimes(tmp_path, capsys):
    get_test_data_path("data")
    name = "yolo-fastest-1.1"
    options = ["--quick", "--seconds", "0.3", "--rounds", "1", "--restarts", "1"]
    bench.main([name, *options, "--output-directory", str(tmp_path)])
    row = read_rows(tmp_path / "results.json")[0]
    assert set(row.under_load.peer_throughputs) == {"fastapi", "openvino"}
    assert row.under_load.agreement > 0.9  # both servers do the same work
    assert row.single_client.agreement > 0.9
    assert f"| {name} |" in capsys.readouterr().out
    assert name in (tmp_path / "throughput.svg").read_text()


@pytest.mark.slow
def test_random_weights_with_deformable_convolutions_are_finite(tmp_path):
    tensors = torch.load(create_random_checkpoint("centernet_resdcn_18", tmp_path))
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert all(tensor.any() for name, tensor in tensors.items() if "offset" in name)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"default": ["fastapi", "openvino"]}),
        ({"bf16": False}, {"default": ["fastapi", "openvino-float32"]}),
        ({"precision": "int8"}, {"default": ["fastapi", "openvino"], "int8": ["openvino-int8"]}),
    ],
)
def test_peer_groups_match_case_precision(fields, expected):
    assert bench.group_peers(Case(None, **fields), bench.FASTAPI_PEERS) == expected
