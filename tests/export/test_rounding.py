"""The bfloat16 and float16 simulations, compared with PyTorch's rounding."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from peakbox_export.graph.rounding import simulate_bfloat16, simulate_float16
from peakbox_export.graph.session import create_model_session


@pytest.mark.parametrize(
    ("simulate", "dtype"), [(simulate_bfloat16, torch.bfloat16), (simulate_float16, torch.float16)]
)
def test_network_is_rounded_but_decoding_is_not(simulate, dtype):
    generator = torch.Generator().manual_seed(0)
    x, first, second, bias = (
        torch.randn(shape, generator=generator) for shape in ((1, 4, 9, 9), *[(4, 4, 1, 1)] * 2, 4)
    )
    proto = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 19]>
        tiny (float[1, 4, 9, 9] x) => (float[1, 4, 9, 9] sizes) {
            a = Conv(x, first, bias)
            b = Relu(a)
            c = Conv(b, second)
            sizes = Exp(c)
        }"""
    )
    for name, values in {"first": first, "second": second, "bias": bias}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))

    simulate(model)

    def round_values(values):
        return values.to(dtype).float()

    stored_bias = round_values(bias) if dtype == torch.float16 else bias
    hidden = round_values(F.conv2d(round_values(x), round_values(first), stored_bias)).relu()
    expected = round_values(F.conv2d(hidden, round_values(second))).exp()
    (actual,) = create_model_session(model).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    in_float32 = F.conv2d(F.conv2d(x, first, bias).relu(), second).exp()
    assert not np.allclose(actual, in_float32, rtol=torch.finfo(dtype).eps)
