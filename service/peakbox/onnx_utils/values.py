"""Accessors for the shape, constant and consumer of an ONNX value."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def get_static_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the shape, or () unless every dimension is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return ()
    return value.shape.numpy()


def get_constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return the array of an initializer or a Constant node's output, or None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else np.asarray(tensor.numpy())


def get_sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the only consumer of `value`, if it has one of `op_types`."""
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0].op_type in op_types else None


def cast_saturating(array: NDArray[Any], dtype: ir.DataType) -> NDArray[Any]:
    """Cast `array` to `dtype`, clipping values that would overflow."""
    result: NDArray[Any] = array.clip(dtype.min, dtype.max).astype(dtype.numpy())
    return result
