"""Rules that score each pair of a top-left and a bottom-right corner as a box."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_TAG_DISTANCE = 0.5
TAG_MARGIN = 1.0  # the tag distance that training requires between two objects

_MATCHING_ROUNDS = 2
_UNMATCHED_FACTOR = 0.3  # keeps an unmatched pair under the default confidence threshold


class CornerPairs(NamedTuple):
    """Each field broadcasts to [N, top-left corners, bottom-right corners]."""

    is_valid: Tensor  # the corners have one class, and are in the right order
    tl_scores: Tensor
    br_scores: Tensor
    tag_distances: Tensor
    widths: Tensor  # in cells
    heights: Tensor


PairingRule = Callable[[CornerPairs], Tensor]


def score_all_pairs(pairs: CornerPairs) -> Tensor:
    """Apply the official rule: any two corners with close tags are a box."""
    is_box = pairs.is_valid & (pairs.tag_distances <= MAX_TAG_DISTANCE)
    return torch.where(is_box, (pairs.tl_scores + pairs.br_scores) / 2, 0)


def score_matched_pairs(pairs: CornerPairs) -> Tensor:
    """Match corners one to one, since a scalar tag cannot separate the objects of a crowd.

    The affinity prefers confident corners, close tags and a short longer side. The area would favor
    slivers between neighboring objects. Each round matches the corners that prefer each other.
    """
    is_box = pairs.is_valid & (pairs.tag_distances <= TAG_MARGIN)
    sides = pairs.widths.maximum(pairs.heights).relu() + 1
    affinities = pairs.tl_scores * pairs.br_scores / (pairs.tag_distances.exp() * sides)
    affinities = torch.where(is_box, affinities, 0)
    matches = _find_mutual_maxima(affinities)
    for _ in range(_MATCHING_ROUNDS - 1):
        matches = matches + _find_mutual_maxima(affinities * (1 - _get_corner_maxima(matches)))
    means = torch.where(is_box, (pairs.tl_scores + pairs.br_scores) / 2, 0)
    return means * matches.clamp(min=_UNMATCHED_FACTOR)


def _find_mutual_maxima(values: Tensor) -> Tensor:
    """Return 1 for each positive value that is the largest of its row and column, and else 0."""
    return ((values >= _get_corner_maxima(values)) & (values > 0)).to(values.dtype)


def _get_corner_maxima(values: Tensor) -> Tensor:
    """Return, for each pair, the largest value among the pairs that share a corner with it."""
    return values.amax(1, keepdim=True).maximum(values.amax(2, keepdim=True))
