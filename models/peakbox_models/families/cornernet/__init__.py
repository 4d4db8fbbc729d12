"""CornerNet: an object is a top-left and a bottom-right peak with similar embeddings (tags)."""

from peakbox_models.families.cornernet.architectures import ARCHITECTURES, DEFAULTS
from peakbox_models.families.cornernet.keypoints import REPORTED_LIMIT
from peakbox_models.families.cornernet.network import (
    CornerNet,
    MmdetCornerNet,
    decode_heads,
    pair_corners,
)

__all__ = [
    "ARCHITECTURES",
    "DEFAULTS",
    "REPORTED_LIMIT",
    "CornerNet",
    "MmdetCornerNet",
    "decode_heads",
    "pair_corners",
]
