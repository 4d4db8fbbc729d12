"""Anchor fitting: k-means on a dataset's box sizes, with 1 - IoU as the distance."""

import torch
from torch import Tensor

from peakbox_models.decoding.priors import AnchorSizes

_MAX_ITERATIONS = 100


def compute_size_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU [A, B] of concentric boxes with sizes `a` [A, 2] and `b` [B, 2]."""
    intersection = a[:, None].minimum(b).prod(2)
    return intersection / (a.prod(1)[:, None] + b.prod(1) - intersection)


def fit_anchors(sizes: Tensor, count: int) -> list[tuple[float, float]]:
    """Return `count` anchors by ascending area. Initialization by area quantile needs no seed."""
    by_area = sizes[sizes.prod(1).argsort(stable=True)]
    quantiles = (torch.arange(count) + 0.5) / count
    anchors = by_area[(quantiles * len(sizes)).long()]
    for _ in range(_MAX_ITERATIONS):
        nearest = compute_size_iou(sizes, anchors).argmax(1, keepdim=True).expand_as(sizes)
        # An anchor with an empty cluster is unchanged.
        updated = anchors.scatter_reduce(0, nearest, sizes, "mean", include_self=False)
        if updated.equal(anchors):
            break
        anchors = updated
    rounded = [(round(w, 1), round(h, 1)) for w, h in anchors.clamp(min=1).tolist()]
    return sorted(rounded, key=lambda size: size[0] * size[1])


def fit_level_anchors(sizes: Tensor, template: AnchorSizes) -> AnchorSizes:
    """Fit anchors with the same count per level and the same level order as `template`."""
    anchors = iter(fit_anchors(sizes, sum(map(len, template))))
    order = sorted(range(len(template)), key=lambda level: min(w * h for w, h in template[level]))
    fitted = {level: [next(anchors) for _ in template[level]] for level in order}
    return [fitted[level] for level in range(len(template))]
