"""Batches as columns of NumPy arrays, which is how Ray Data's `map_batches` passes them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peakbox.errors import BadParameter, PeakboxError
from peakbox.results import Result

Columns = dict[str, NDArray[Any]]
DetectMany = Callable[[Iterable[Any]], Iterable[Result | PeakboxError]]

# In order of preference. `bytes` is from Ray's `read_binary_files`, and `image` from `read_images`.
_SOURCE_COLUMNS = ("rgb", "bytes", "path", "image")
_IMAGE_COLUMNS = ("rgb", "bytes", "image")


def detect_columns(detect_many: DetectMany, batch: Columns) -> Columns:
    """Replace the image columns with `result` (JSON) and `error`. One is empty in each row."""
    column = next((name for name in _SOURCE_COLUMNS if name in batch), None)
    if column is None:
        raise BadParameter(
            f"A batch needs a column named bytes, path or rgb. Its columns: {', '.join(batch)}."
        )
    if column == "image" and any(isinstance(image, np.ndarray) for image in batch[column]):
        raise BadParameter(
            "The arrays in the column `image` have an unknown orientation and color space: Ray's "
            "read_images ignores EXIF orientation, and returns CMYK values and palette indices. "
            "Use read_binary_files, or include_paths=True. For upright RGB arrays, name the "
            "column `rgb`."
        )
    outcomes = list(detect_many(list(batch[column])))
    results = [
        outcome.model_dump_json() if isinstance(outcome, Result) else "" for outcome in outcomes
    ]
    errors = [str(outcome) if isinstance(outcome, PeakboxError) else "" for outcome in outcomes]
    other_columns = {name: values for name, values in batch.items() if name not in _IMAGE_COLUMNS}
    return other_columns | {"result": np.array(results, object), "error": np.array(errors, object)}
