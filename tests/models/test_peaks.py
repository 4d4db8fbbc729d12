import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from peakbox_models.decoding.peaks import PADDING_VALUE, find_peaks, select_top_k
from peakbox_models.heads import Head, HeadOutput

SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.integers(1, 200), st.integers(1, 200), st.integers(1, 150))
def test_select_top_k_matches_torch_topk(seed, rows, columns, k):
    values = torch.randn(2, rows * columns, generator=torch.Generator().manual_seed(seed))
    top_values, indices = select_top_k(values, k)
    assert top_values.equal(values.topk(min(k, rows * columns)).values)
    assert values.gather(1, indices).equal(top_values)


class TopKInputRecorder(TorchFunctionMode):
    min_value = torch.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.topk:
            self.min_value = min(self.min_value, args[0].min().item())
        return function(*args, **kwargs or {})


class TopKModule(torch.nn.Module):
    def forward(self, values):
        return select_top_k(values, 5)


@pytest.mark.parametrize("count", [3, 1281, 1344])
def test_dynamic_shape_top_k_pads_with_finite_value(count):
    """Guard against CUDA's TopK, which returns uninitialized indices for -inf."""
    sizes = {"values": {1: torch.export.Dim.AUTO}}
    graph = torch.export.export(TopKModule(), (torch.zeros(1, 900),), dynamic_shapes=sizes)
    pads = [node.args[-1] for node in graph.graph.nodes if "pad" in str(node.target)]
    assert pads == [PADDING_VALUE]

    top_values, indices = graph.module()(torch.arange(float(count))[None])
    assert top_values.isfinite().all()
    assert indices[0].tolist() == [max(0, count - 1 - rank) for rank in range(5)]


def test_last_group_is_padded_with_finite_value():
    with TopKInputRecorder() as recorder:
        select_top_k(torch.arange(1281.0)[None], 5)
    assert recorder.min_value == pytest.approx(PADDING_VALUE)
    assert recorder.min_value > torch.finfo(torch.float32).min


def test_rows_after_last_peak_have_zero_score():
    heatmap = -torch.arange(12.0).view(1, 1, 3, 4)
    heatmap[0, 0, 2, 3] = 5
    peaks = find_peaks(heatmap, 100)
    assert (peaks.x[0, :2].tolist(), peaks.y[0, :2].tolist()) == ([3, 0], [2, 0])
    assert peaks.scores[0, 1:].tolist() == [0.5] + [0] * 10


@given(SEEDS, st.sampled_from([1, 3]), st.integers(1, 5), st.integers(1, 5))
def test_sparse_head_equals_dense_head_at_every_cell(seed, kernel_size, height, width):
    torch.manual_seed(seed)
    features = torch.randn(2, 4, height, width)
    y, x = torch.unravel_index(torch.arange(height * width).expand(2, -1), (height, width))
    for head in (
        Head(4, 6, 2, kernel_size),
        torch.nn.Conv2d(4, 2, kernel_size, padding=kernel_size // 2),
    ):
        sparse = HeadOutput(features, head, torch.exp).compute_at(x, y)
        torch.testing.assert_close(sparse, head(features).exp().flatten(2).mT)
