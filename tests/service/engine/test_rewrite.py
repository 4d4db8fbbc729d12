"""Rewritten graphs against ONNX Runtime's own convolutions."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peakbox.engine.cpu import openvino_backend
from peakbox.engine.rewrite import channel_padding, convolutions, layout
from peakbox.engine.rewrite.channel_padding import PadChannelsPass
from peakbox.engine.rewrite.fold import FoldIntoConvolutionsPass
from peakbox.engine.rewrite.layout import ConvertToNhwcPass
from peakbox.engine.rewrite.operators import (
    DecomposeSoftmaxPass,
    ReplaceInnerGatherElementsPass,
    TransposeShortSoftmaxPass,
)
from peakbox.engine.rewrite.top_k import MaskLowScoresPass
from peakbox_models.decoding.peaks import select_top_k


def build_model(body, shape, **weights):
    """Build a model whose `body` maps `x` to `z`. `weights` are arrays, or shapes to randomize."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]>
        test (float{list(shape)} x) => (float[n, values] y) {{ {body} y = Flatten(z) }}"""
    )
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (rng.normal(size=value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


def run_model(model):
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    x = np.random.default_rng(1).normal(size=session.get_inputs()[0].shape).astype(np.float32)
    return session.run(None, {"x": x})[0]


def rewrite_and_verify(model, *passes):
    """Apply `passes` (by default, the layout pass), check the outputs, and return the op types."""
    expected = run_model(model)
    for graph_pass in passes or [ConvertToNhwcPass()]:
        graph_pass(model)
    np.testing.assert_allclose(run_model(model), expected, atol=3e-5 * np.abs(expected).max())
    return [node.op_type for node in model.graph]


SIDES = st.integers(3, 40)


@given(SIDES, SIDES, st.sampled_from([4, 6, 8]), st.integers(0, 1), st.integers(0, 2))
def test_winograd_at_any_map_size(height, width, tile_size, first_pad, second_pad):
    model = build_model(
        f"""a = Conv<pads = {[first_pad + 1] * 4}>(x, w1, b1)
        b = Sigmoid(a)
        z = Conv<pads = {[second_pad] * 4}>(b, w2)""",
        (1, 3, height, width),
        w1=(5, 3, 3, 3),
        b1=(5,),
        w2=(2, 5, 3, 3),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions.Convolution, "select_tile_size", lambda *_: tile_size)
        assert "Conv" not in rewrite_and_verify(model)


@given(SIDES, SIDES, st.sampled_from([None, 4, 6, 8]))
def test_transposed_convolution_at_any_map_size(height, width, tile_size):
    model = build_model(
        """a = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1, b1)
        z = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(a, w2)""",
        (1, 3, height, width),
        w1=(3, 5, 4, 4),
        b1=(5,),
        w2=(5, 2, 4, 4),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions.Convolution, "select_tile_size", lambda *_: tile_size)
        assert "ConvTranspose" not in rewrite_and_verify(model)


def test_block_stays_in_nhwc():
    model = build_model(
        """a = Conv<pads = [1, 1, 1, 1]>(x, w1, b)
        b1 = LeakyRelu<alpha = 0.1>(a)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b1, w1, b)
        d = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
                   nearest_mode = "floor">(c, , scales)
        e = Add(d, x)
        shifted = Gather<axis = 3>(e, columns)
        f = Max(shifted, e)
        g = Concat<axis = 1>(f, b1)
        h = Conv(g, w2, b)
        z = Conv<pads = [1, 1, 1, 1]>(h, w1, b)""",
        (1, 256, 26, 30),
        w1=(256, 256, 3, 3),
        w2=(256, 512, 1, 1),
        b=(256,),
        scales=np.float32([1, 1, 2, 2]),
        columns=np.arange(30).clip(3),
    )
    op_types = rewrite_and_verify(model)
    assert not {"Conv", "Resize"} & set(op_types)
    assert op_types.count("Transpose") == 2  # once in, and once out


def test_group_norm_tower_stays_in_nhwc_and_shares_weights():
    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            conv, norm = torch.nn.Conv2d(128, 128, 3, padding=1), torch.nn.GroupNorm(32, 128)
            for parameter in (conv.bias, norm.weight, norm.bias):
                torch.nn.init.normal_(parameter, 1)
            self.layers = torch.nn.Sequential(*[conv, norm, torch.nn.ReLU()] * 2)

        def forward(self, x):
            return torch.cat([self.layers(level).flatten() for level in (x, x[..., 3:])])

    torch.manual_seed(0)
    example = (torch.zeros(1, 128, 45, 50),)
    model = torch.onnx.export(Tower().eval(), example, input_names=["x"], opset_version=19).model

    assert not {"Conv", "InstanceNormalization"} & set(rewrite_and_verify(model))
    weights = [value.const_value.shape for value in model.graph.initializers.values()]
    assert weights.count((64, 128, 128)) == 1


@pytest.mark.parametrize(
    ("attributes", "inputs"),
    [
        ("group = 2, pads = [1, 1, 1, 1]", 64),
        ("dilations = [2, 2]", 128),
        ("pads = [0, 0, 1, 1]", 128),
        ("strides = [1, 2]", 128),
        ('auto_pad = "SAME_UPPER"', 128),
    ],
)
def test_unsupported_convolutions_are_unchanged(attributes, inputs):
    model = build_model(f"z = Conv<{attributes}>(x, w)", (1, 128, 32, 32), w=(128, inputs, 3, 3))
    assert rewrite_and_verify(model) == ["Conv", "Flatten"]


def test_winograd_weights_respect_memory_limit(monkeypatch):
    monkeypatch.setattr(layout, "MAX_EXTRA_BYTES", 4_000_000)  # enough for one of the two
    body = "a = Conv(x, w1) b = MaxPool<kernel_shape = [2, 2]>(a) z = Conv(b, w2)"
    model = build_model(body, (1, 128, 66, 66), w1=(128, 128, 3, 3), w2=(128, 128, 3, 3))
    assert rewrite_and_verify(model).count("Conv") == 1


@pytest.mark.parametrize(("between", "width"), [("Sigmoid(b)", 16), ("Softmax<axis = 1>(b)", 8)])
def test_channels_are_padded_only_between_convolutions(between, width, monkeypatch):
    monkeypatch.setattr(channel_padding, "BLOCK_SIZE", 16)
    model = build_model(
        f"a = Conv(x, w1, b1) a2 = Conv(a, w2) b = Add(a, a2) c = {between} z = Conv(c, w3)",
        (1, 16, 5, 5),
        w1=(8, 16, 1, 1),
        b1=(8,),
        w2=(8, 8, 1, 1),
        w3=(3, 8, 3, 3),
    )
    rewrite_and_verify(model, PadChannelsPass())
    shapes = [
        node.inputs[1].const_value.shape[:2] for node in model.graph if node.op_type == "Conv"
    ]
    assert shapes == [(width, 16), (width, width), (3, width)]


def test_channels_are_padded_through_depthwise_convolution():
    model = build_model(
        """a = Conv(x, w1, b1) b = Relu(a)
        c = Conv<group = 58, strides = [2, 2], pads = [1, 1, 1, 1]>(b, w2, b1) z = Conv(c, w3)""",
        (1, 16, 6, 6),
        w1=(58, 16, 1, 1),
        b1=(58,),
        w2=(58, 1, 3, 3),
        w3=(3, 58, 1, 1),
    )
    rewrite_and_verify(model, PadChannelsPass())
    groups = [node.attributes.get_int("group") for node in model.graph if node.op_type == "Conv"]
    assert groups == [None, 64, None]


REVERSAL_CONSTANTS = {"last": np.int64([-1]), "far": np.int64([-9]), "one": np.int64([1])}


@pytest.mark.parametrize("attributes", ["", "<pads = [1, 1, 1, 1]>", "<strides = [2, 1]>"])
def test_yolox_stem_folds_into_one_convolution(attributes):
    model = build_model(
        f"""a = Slice(x, last, far, one, last) b = Mul(a, scale)
        c = SpaceToDepth<blocksize = 2>(b) d = Gather<axis = 1>(c, order)
        z = Conv{attributes}(d, w, bias)""",
        (1, 3, 12, 16),
        scale=(3, 1, 1),
        order=np.random.default_rng(0).permutation(12),
        w=(5, 12, 3, 3),
        bias=(5,),
        **REVERSAL_CONSTANTS,
    )
    assert rewrite_and_verify(model, FoldIntoConvolutionsPass()) == ["Conv", "Flatten"]


@pytest.mark.parametrize(
    ("hidden_channels", "second", "expected_count"),
    [
        (16, "z = Conv(a, w2, b2)", 1),
        (16, "z = Conv(a, w2)", 1),
        (2, "z = Conv(a, w2, b2)", 2),  # one would cost more
        (16, "z = Conv<pads = [1, 1, 1, 1]>(a, w2, b2)", 2),  # the padding has no bias
        (16, "b = Conv(a, w2, b2) z = Concat<axis = 1>(a, b)", 2),
    ],
)
def test_pointwise_convolutions_are_fused_if_valid_and_cheaper(
    hidden_channels, second, expected_count
):
    weights = {
        "w1": (hidden_channels, 8, 1, 1),
        "b1": (hidden_channels,),
        "w2": (9, hidden_channels, 1, 1),
        "b2": (9,),
    }
    model = build_model(f"a = Conv(x, w1, b1) {second}", (1, 8, 4, 5), **weights)
    assert rewrite_and_verify(model, FoldIntoConvolutionsPass()).count("Conv") == expected_count


@pytest.mark.parametrize(("step", "inputs"), [("Gather<axis = 1>(x, order)", 3), ("Mul(x, s)", 1)])
def test_operator_that_repeats_channels_is_not_folded(step, inputs):
    constants = {"order": np.int64([0, 0, 2]), "s": (3, 1, 1), "w": (2, 3, 1, 1)}
    model = build_model(f"a = {step} z = Conv(a, w)", (1, inputs, 4, 4), **constants)
    assert rewrite_and_verify(model, FoldIntoConvolutionsPass())[1:] == ["Conv", "Flatten"]


@pytest.mark.parametrize(("axis", "kept"), [(2, False), (-3, False), (-1, True), (3, True)])
def test_softmax_is_decomposed_except_along_last_axis(axis, kept):
    body = f"a = Mul(x, large) z = Softmax<axis = {axis}>(a)"
    model = build_model(body, (1, 4, 8, 5), large=np.float32([100]))
    assert ("Softmax" in rewrite_and_verify(model, DecomposeSoftmaxPass())) == kept


@pytest.mark.parametrize("columns", [4, 6])
def test_broadcast_gather_elements_is_replaced(columns):
    model = build_model(
        "wide = Expand(rows, target_shape) z = GatherElements<axis = 1>(x, wide)",
        (1, 9, 6),
        rows=np.int64([7, 0, 7]).reshape(1, 3, 1),
        target_shape=np.int64([1, 3, columns]),
    )
    assert "GatherElements" not in rewrite_and_verify(model, ReplaceInnerGatherElementsPass())


def test_column_gather_converts_to_nhwc_without_convolution():
    shifted_columns = np.minimum(np.arange(7) + 2, 6)
    model = build_model(
        "a = Gather<axis = 3>(x, further) z = Max(x, a)", (1, 4, 5, 7), further=shifted_columns
    )
    assert "Transpose" in rewrite_and_verify(model)
    assert not any(node.attributes.get_int("axis") == 3 for node in model.graph)


@pytest.mark.parametrize("flip", ["", "f = Slice(c, last, far, one, last)"])
@pytest.mark.parametrize("first", ["Conv(m, w)", "SpaceToDepth<blocksize = 2>(m)"])
def test_input_is_normalized_before_transpose_to_nchw(flip, first):
    model = build_model(
        f"""t = Transpose<perm = [0, 3, 1, 2]>(x) c = Cast<to = 1>(t)
        {flip}
        s = Sub({"f" if flip else "c"}, mean) m = Mul(s, scale) z = {first}""",
        (1, 6, 8, 3),
        mean=(3, 1, 1),
        scale=(3, 1, 1),
        w=(4, 3, 3, 3),
        **REVERSAL_CONSTANTS,
    )
    op_types = rewrite_and_verify(model, *openvino_backend.list_graph_passes())
    assert op_types[:6] == ["Reshape", "Cast", "Sub", "Mul", "Reshape", "Transpose"]
    assert "Slice" not in op_types


@pytest.mark.parametrize(
    ("shape", "axis", "is_transposed"),
    [((1, 40, 2), 2, True), ((1, 40, 21), -1, False), ((1, 40, 2), 1, False)],
)
def test_only_short_last_axis_softmax_is_transposed(shape, axis, is_transposed):
    model = build_model(f"z = Softmax<axis = {axis}>(x)", shape)
    assert ("Transpose" in rewrite_and_verify(model, TransposeShortSoftmaxPass())) == is_transposed


def test_masked_top_k_keeps_passing_rows_and_never_selects_padding():
    class TwoLevels(torch.nn.Module):
        def forward(self, x):
            # The first level is padded and selected in two stages.
            levels = [select_top_k(level, 500) for level in (x[:, :16_003], x[:, 16_003:])]
            scores, rows = select_top_k(torch.cat([top.relu() for top, _ in levels], 1), 500)
            return scores, torch.cat([indices for _, indices in levels], 1).gather(1, rows)

    x = torch.rand(1, 17_000, generator=torch.Generator().manual_seed(0))
    x[0, 16_002] = 1  # selects the group with the padding
    model = torch.onnx.export(
        TwoLevels().eval(), (x,), input_names=["x"], output_names=["scores", "indices"]
    ).model
    assert MaskLowScoresPass()(model).modified
    top_k_nodes = [node for node in model.graph if node.op_type == "TopK"]
    assert [node.inputs[0].producer().op_type for node in top_k_nodes] == ["Where"] * 4

    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    expected_scores, expected_indices = (tensor[0].numpy() for tensor in TwoLevels()(x))
    for count in (1, 30, 500):
        inputs = {"x": x.numpy(), "min_score": expected_scores[count - 1 : count]}
        (scores,), (indices,) = session.run(None, inputs)
        np.testing.assert_array_equal(scores, np.pad(expected_scores[:count], (0, 500 - count)))
        np.testing.assert_array_equal(indices[:count], expected_indices[:count])
        assert indices.max() < 16_003


@pytest.mark.parametrize(
    "body",
    [
        "top, indices = TopK(x, k) scores = Sigmoid(top) z = Neg(x)",
        "top, indices = TopK(x, k) scores = Relu(top) z = Neg(top)",
        "scores, indices = TopK<largest = 0>(x, k) z = Neg(x)",
    ],
)
def test_top_k_is_not_masked_unless_its_values_are_only_scores(body):
    model = build_model(body, (1, 600), k=np.int64([500]))
    model.graph.outputs.append(ir.convenience.create_value_mapping(model.graph)["scores"])
    assert not MaskLowScoresPass()(model).modified
