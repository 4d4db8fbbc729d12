"""Paths of the test data. This module is separate from `cases`, which imports torch."""

import os
from pathlib import Path

DATA_DIRECTORY = (
    Path(os.environ.get("PEAKBOX_TEST_DATA") or Path(__file__).parents[2] / "shared") / "data"
)
COCO_IMAGE_DIRECTORY = DATA_DIRECTORY / "coco/images"
