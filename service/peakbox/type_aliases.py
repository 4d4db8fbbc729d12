"""Type aliases that several packages share. Importing them does not import NumPy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Size = tuple[int, int]  # width, height
Point = tuple[float, float]  # x, y
ChannelValues = tuple[float, float, float]  # one per color channel

type BoolArray = NDArray[np.bool_]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type Int64Array = NDArray[np.int64]
