"""Selection of the keypoints to group into boxes, and reporting of dropped keypoints."""

import torch
from torch import Tensor

from peakbox.card import CandidateLimit
from peakbox_models.network import Candidates, DecodeContext

# The official keypoint count is too low for crowded scenes. Additional keypoints need at least this
# score, so that weak ones add no boxes to ordinary images.
MIN_EXTRA_POINT_SCORE = 0.3

REPORTED_LIMIT = CandidateLimit(kind="reported")  # for decoders that call `report_dropped_score`


def select_points(scores: Tensor, base_count: int, max_count: int) -> Tensor:
    """Mask sorted `scores` [N, P]: the first `base_count`, and high ones up to `max_count`."""
    ranks = torch.arange(scores.shape[1], device=scores.device)
    return (ranks < base_count) | ((ranks < max_count) & (scores >= MIN_EXTRA_POINT_SCORE))


def get_max_dropped_score(scores: Tensor, is_selected: Tensor) -> Tensor:
    """Return each image's highest unselected score [N], from `scores` [N, P]."""
    return torch.where(is_selected, 0, scores).amax(1)


def get_row_count(context: DecodeContext) -> int:
    """Return `top_k`, but at least 2, since `report_dropped_score` uses the last row."""
    return max(context.top_k, 2)


def report_dropped_score(
    candidates: Candidates, max_dropped_score: Tensor, context: DecodeContext
) -> Candidates:
    """Replace the last row with a padding row whose box holds `max_dropped_score`.

    `max_dropped_score` has one entry per image, followed by one per flipped copy, if any.
    """
    if context.flip:
        max_dropped_score = max_dropped_score.unflatten(0, (2, -1)).amax(0)
    last_box = max_dropped_score[:, None, None].expand(-1, 1, 4)
    boxes = torch.cat([candidates.boxes[:, :-1], last_box], 1)
    scores = torch.cat([candidates.scores[:, :-1], candidates.scores[:, -1:] * 0], 1)
    return Candidates(boxes, scores, candidates.classes)
