"""Top-k selection and peak extraction on large score maps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from peakbox_models.network import Candidates
from peakbox_models.ops import divmod_indices

# Lower than any real value, but finite: CUDA's TopK returns arbitrary indices for -inf.
PADDING_VALUE = -1e38


class Peaks(NamedTuple):
    """Each field is [N, K], by descending score."""

    scores: Tensor
    classes: Tensor
    x: Tensor
    y: Tensor


def select_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values per row of [N, n] (all if n < k) and their indices.

    If n is dynamic, the result always has `k` entries: those beyond n are `PADDING_VALUE`, with
    index 0.

    The top k values lie in the k groups with the largest maxima, so two short selections replace
    one long one, which is slow on a CPU and uses a single thread block on a GPU.
    """
    count = values.shape[1]
    is_dynamic = not isinstance(count, int)
    group_size = 64 if k < 500 else 8
    if not is_dynamic and count < 4 * k * group_size:
        top_values, indices = values.topk(min(k, count))
        return top_values, indices
    if is_dynamic or count % group_size:
        alignment_padding = group_size - 1 - (count - 1) % group_size
        extra_padding = k * group_size if is_dynamic else 0
        padding_value = max(PADDING_VALUE, torch.finfo(values.dtype).min)
        values = F.pad(values, (0, alignment_padding + extra_padding), value=padding_value)
    groups = values.unflatten(1, (-1, group_size))
    top_groups = groups.amax(2).topk(k).indices
    top_values, flat_indices = gather_rows(groups, top_groups).flatten(1).topk(k)
    group_rank, index_in_group = divmod_indices(flat_indices, group_size)
    indices = top_groups.gather(1, group_rank) * group_size + index_in_group
    if is_dynamic:
        indices = torch.where(indices < count, indices, 0)
    return top_values, indices


def select_top_cells(values: Tensor, k: int) -> Peaks:
    """Return the `k` largest entries of `values` [N, C, H, W]."""
    top_values, indices = select_top_k(values.flatten(1), k)
    channels, cells = divmod_indices(indices, values.shape[2] * values.shape[3])
    y, x = divmod_indices(cells, values.shape[3])
    return Peaks(top_values, channels, x, y)


def find_peaks(heatmap: Tensor, k: int, logits: bool = True) -> Peaks:
    """Return the top `k` cells of `heatmap` [N, C, H, W] that equal their 3x3 maximum."""
    difference = heatmap - F.max_pool2d(heatmap, 3, 1, 1)
    # `difference` is 0 at a peak and negative elsewhere. Scaling it is faster than `where`.
    peaks = select_top_cells(heatmap + difference * 1e30, k)
    scores = peaks.scores.sigmoid() if logits else peaks.scores
    return peaks._replace(scores=torch.where(peaks.scores > -1e4, scores, 0))


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Gather `indices` [N, K] from `rows` [N, n, C], as [N, K, C]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def select_top_candidates(candidates: Candidates, k: int) -> Candidates:
    scores, rows = select_top_k(candidates.scores, k)
    return Candidates(
        gather_rows(candidates.boxes, rows), scores, candidates.classes.gather(1, rows)
    )


def merge_candidates(candidate_lists: Sequence[Candidates], k: int) -> Candidates:
    """Concatenate `candidate_lists` and return the top `k` rows."""
    return select_top_candidates(
        Candidates(*(torch.cat(tensors, 1) for tensors in zip(*candidate_lists, strict=True))), k
    )


def select_top_pairs(boxes: Tensor, scores: Tensor, k: int) -> Candidates:
    """Return the top `k` (box, class) pairs of `boxes` [N, R, 4] and `scores` [N, C, R]."""
    top_values, flat_indices = select_top_k(scores.flatten(1), k)
    classes, rows = divmod_indices(flat_indices, boxes.shape[1])
    return Candidates(gather_rows(boxes, rows), top_values.relu(), classes)
