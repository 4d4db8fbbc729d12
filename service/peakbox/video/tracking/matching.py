"""Sparse matching of boxes, at a cost that is linear in their number."""

import numpy as np

from peakbox.boxes import geometry
from peakbox.type_aliases import Float64Array, Int64Array

_MAX_DENSE_PAIRS = 2500  # below this, testing every pair is faster than building a grid


def find_overlapping_pairs(a: Float64Array, b: Float64Array) -> tuple[Int64Array, Int64Array]:
    """Return the indices into `a` and into `b` of the boxes that overlap, by spatial hashing."""
    if len(a) * len(b) <= _MAX_DENSE_PAIRS:
        rows, columns = np.nonzero(geometry.box_intersection(a[:, None], b[None]))
        return rows, columns
    # A grid over `b` with about one cell for each box.
    origin, extent = b[:, :2].min(0), np.maximum(b[:, 2:].max(0) - b[:, :2].min(0), 1)
    cell_size = np.maximum(np.median(b[:, 2:] - b[:, :2], 0), extent / np.sqrt(len(b)))
    last_cell = (extent // cell_size).astype(np.int64)

    def list_cells(boxes: Float64Array) -> tuple[Int64Array, Int64Array]:
        corners = (boxes.reshape(-1, 2, 2) - origin) // cell_size
        first, last = corners.clip(0, last_cell).astype(np.int64).transpose(1, 0, 2)
        spans = last - first + 1
        indices, offsets = _expand_ranges(spans.prod(1))
        y, x = np.divmod(offsets, spans[indices, 0])
        return indices, (first[indices, 1] + y) * (last_cell[0] + 1) + first[indices, 0] + x

    a_indices, a_cells = list_cells(a)
    b_indices, b_cells = list_cells(b)
    counts = np.bincount(b_cells, minlength=(last_cell + 1).prod())
    entries, offsets = _expand_ranges(counts[a_cells])
    positions = (counts.cumsum() - counts)[a_cells[entries]] + offsets
    pairs = a_indices[entries] * len(b) + b_indices[np.argsort(b_cells)][positions]
    rows, columns = np.divmod(np.unique(pairs), len(b))
    overlaps = geometry.box_intersection(a[rows], b[columns]) > 0
    return rows[overlaps], columns[overlaps]


def match_greedily(rows: Int64Array, columns: Int64Array, similarity: Float64Array) -> Int64Array:
    """Return the indices of disjoint pairs with a positive `similarity`, taking the best first."""
    order = np.argsort(-similarity, kind="stable")[: (similarity > 0).sum()]
    matched_rows, matched_columns, matches = set(), set(), []
    for index, row, column in zip(
        order.tolist(), rows[order].tolist(), columns[order].tolist(), strict=True
    ):
        if row not in matched_rows and column not in matched_columns:
            matched_rows.add(row)
            matched_columns.add(column)
            matches.append(index)
    return np.array(matches, np.int64)


def _expand_ranges(lengths: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the index of the range, and the offset in it, for each element of all ranges."""
    indices = np.repeat(np.arange(len(lengths)), lengths)
    return indices, np.arange(len(indices)) - (lengths.cumsum() - lengths)[indices]
