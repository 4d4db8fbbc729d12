"""Thresholding, class filtering and NMS of one image's candidates."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peakbox.boxes.nms import apply_box_voting, apply_nms, passes_threshold
from peakbox.card import CandidateLimit, Card, Nms
from peakbox.errors import BadParameter
from peakbox.imaging.resize import ResizeTransform
from peakbox.label_sets import LabelIndex
from peakbox.notes import Note, NoteCode
from peakbox.results import CLASS_ID_PREFIX, MAX_DETECTIONS, Detection, Options, parse_options
from peakbox.type_aliases import Float64Array

_CLASS_AGNOSTIC_IOU = 0.7  # for a model that has no NMS of its own, such as DETR
# A crowded image never uses every query, so this fraction counts as saturated.
_QUERY_SATURATION = 0.75


class Candidates(NamedTuple):
    """One image's rows of the graph's outputs: [K, 4], [K] and [K]."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]


@dataclass(frozen=True)
class PostprocessConfig:
    """Postprocessing parameters: the request's options, with defaults from the card."""

    labels: Sequence[str]
    nms: Nms
    min_score: float
    max_detections: int
    class_ids: list[int]  # empty for all
    across_classes: bool = False
    candidate_limit: CandidateLimit | None = None
    class_min_scores: Mapping[int, float] = field(default_factory=dict)  # overrides of min_score

    @classmethod
    def from_options(cls, card: Card, options: Options) -> "PostprocessConfig":
        nms = card.nms
        if options.iou is not None:
            nms = nms.model_copy(update={"iou": options.iou})
        elif options.across_classes and nms.iou == 1:
            nms = Nms(iou=_CLASS_AGNOSTIC_IOU)
        # An explicit min_score replaces all of the card's thresholds, so that 0 returns every box.
        stored_scores = card.class_min_scores if options.min_score is None else {}
        return cls(
            labels=card.labels,
            nms=nms,
            min_score=card.min_score if options.min_score is None else options.min_score,
            max_detections=min(options.max_detections, MAX_DETECTIONS),
            class_ids=_resolve_class_ids(options, card.labels),
            across_classes=options.across_classes or nms.across_classes,
            candidate_limit=card.cap,
            class_min_scores=stored_scores | _resolve_class_min_scores(options, card.labels),
        )

    @property
    def lowest_min_score(self) -> float:
        """The lowest threshold of any class that is kept."""
        if not self.class_min_scores:
            return self.min_score
        return min(map(self.get_min_score, self.class_ids or range(len(self.labels))))

    @property
    def candidate_min_score(self) -> float:
        """The score below which a candidate affects neither the detections nor the notes."""
        limit = self.candidate_limit
        counts_all = limit and (limit.ignores_score or limit.kind in ("reported", "points"))
        needs_all = self.nms.ghosts or self.nms.merge_power or counts_all
        return 0 if needs_all else self.lowest_min_score

    def get_min_score(self, class_id: int) -> float:
        return self.class_min_scores.get(class_id, self.min_score)

    def scale_thresholds(self, factor: float) -> "PostprocessConfig":
        scores = {class_id: score * factor for class_id, score in self.class_min_scores.items()}
        return replace(self, min_score=self.min_score * factor, class_min_scores=scores)


def select_detections(
    candidates: Candidates, transform: ResizeTransform, config: PostprocessConfig
) -> list[Detection]:
    nms = config.nms
    needs_low_scores = nms.ghosts or nms.merge_power
    min_score = config.lowest_min_score
    is_selected = passes_threshold(candidates.scores, 0 if needs_low_scores else min_score)
    if config.class_min_scores and not needs_low_scores:  # a rejected box must suppress no other
        is_selected &= _passes_class_thresholds(candidates.scores, candidates.classes, config)
    if config.class_ids:
        is_selected &= np.isin(candidates.classes, config.class_ids)
    (rows,) = is_selected.nonzero()
    if not len(rows):
        return []

    boxes = transform.map_boxes_to_image(candidates.boxes[rows])
    clipped = _clip_to_image(boxes, transform)
    # Drop boxes that are inverted, non-finite or entirely in the padding.
    has_size, is_finite = clipped[:, 2:] > clipped[:, :2], np.isfinite(boxes)
    if not (has_size.all() and is_finite.all()):
        is_visible = has_size.all(1) & is_finite.all(1)
        rows, boxes, clipped = rows[is_visible], boxes[is_visible], clipped[is_visible]
    raw_scores, classes = candidates.scores[rows], candidates.classes[rows]
    groups = np.zeros_like(classes) if config.across_classes else classes

    kept, scores = apply_nms(
        candidates.boxes[rows].astype(np.float64) if nms.in_input else boxes,
        raw_scores,
        groups,
        nms,
        transform.image_size,
        min_score=min_score,
        max_detections=None if config.class_min_scores else config.max_detections,
    )
    if config.class_min_scores:  # Soft-NMS may have lowered the scores
        is_passing = _passes_class_thresholds(np.array(scores), classes[kept], config)
        indices = is_passing.nonzero()[0][: config.max_detections]
        kept, scores = [kept[index] for index in indices], [scores[index] for index in indices]
    if nms.merge_power:
        clipped[kept] = _clip_to_image(
            apply_box_voting(boxes, raw_scores, groups, kept, nms), transform
        )
    return [
        Detection(label=config.labels[class_id], class_id=class_id, score=score, box=box)
        for class_id, score, box in zip(
            classes[kept].tolist(),
            np.array(scores).round(6).tolist(),
            clipped[kept].tolist(),
            strict=True,
        )
    ]


def _passes_class_thresholds(
    scores: NDArray[np.floating], classes: NDArray[np.int64], config: PostprocessConfig
) -> NDArray[np.bool_]:
    # In float32, as the graph's scores are: a score of 0.7 must pass a threshold of 0.7.
    thresholds = np.full(len(config.labels), config.min_score, np.float32)
    thresholds[list(config.class_min_scores)] = list(config.class_min_scores.values())
    return scores >= thresholds.take(classes, mode="clip")


def _clip_to_image(boxes: Float64Array, transform: ResizeTransform) -> Float64Array:
    clipped: Float64Array = np.minimum(np.maximum(boxes, 0.0), transform.image_size * 2)
    return clipped.round(2)


def build_truncation_notes(
    outputs: Sequence[Candidates], detections: Sequence[Detection], config: PostprocessConfig
) -> list[Note]:
    """Return notes on possibly missing boxes. `outputs` has one entry per scale or tile."""
    if len(detections) >= MAX_DETECTIONS:
        text = f"Only the best {MAX_DETECTIONS:,} boxes are listed, which is the limit."
        return [Note(NoteCode.DETECTION_LIMIT, text)]
    if len(detections) >= config.max_detections:  # truncated at the caller's request
        return []
    for candidates in outputs:
        if is_truncated(candidates, config.candidate_limit, config.lowest_min_score):
            text = _describe_candidate_limit(config.candidate_limit, len(candidates.scores))
            return [Note(NoteCode.CANDIDATE_LIMIT, text)]
    return []


def is_truncated(candidates: Candidates, limit: CandidateLimit | None, min_score: float) -> bool:
    """Return whether the graph may have discarded a candidate that passes `min_score`."""
    boxes, scores, classes = candidates  # sorted by descending score
    passing_count = int(np.count_nonzero(passes_threshold(scores, min_score)))
    if passing_count == len(scores):
        return True
    if limit is None:
        return False
    match limit.kind:
        case "reported":
            return bool(passes_threshold(boxes[-1], min_score)[0])
        case "queries":
            return passing_count > _QUERY_SATURATION * limit.count
        case "rows" if limit.ignores_score:
            return int(np.count_nonzero(scores)) >= limit.count
        case "rows":
            return passing_count >= limit.count
        case "class":
            class_counts = np.bincount(classes[:passing_count])
            return bool(class_counts.max(initial=0) >= limit.count)
        case "points":
            # Unless the keypoints are exhausted, low-scoring ones form low-scoring rows.
            if passing_count <= limit.count or passing_count < np.count_nonzero(scores):
                return False
            return any(
                len(np.unique(coordinates)) > limit.count for coordinates in boxes[:passing_count].T
            )


def _describe_candidate_limit(limit: CandidateLimit | None, row_count: int) -> str:
    if limit is not None and limit.kind == "queries" and limit.count <= row_count:
        return (
            f"Most of the model's {limit.count:,} queries passed min_score, so boxes may be "
            "missing. Use small tiles: each query finds one object, and a larger --top-k adds none."
        )
    if limit is not None and limit.ignores_score:
        return (
            f"All {limit.count:,} of the model's candidates are in use, and its earlier format "
            "does not select them by score, so boxes may be missing. Export it again."
        )
    quantity = f"All {row_count:,}" if limit is None else "Too many"
    return (
        f"{quantity} of the model's candidates passed min_score, so boxes may be missing. "
        "Raise min_score, use small tiles, or export with a larger --top-k."
    )


def parse_class_min_scores(text: str | None, labels: Sequence[str]) -> dict[int, float]:
    """Parse `person:0.6,car:0.4` into thresholds by class id."""
    return _resolve_class_min_scores(parse_options({"class_min_scores": text}), labels)


def _resolve_class_min_scores(options: Options, labels: Sequence[str]) -> dict[int, float]:
    if not options.class_min_scores:
        return {}
    index = LabelIndex(labels)
    return {
        class_id: score
        for name, score in options.class_min_scores.items()
        for class_id in index.find_all(name)
        or [_parse_class_id(name.removeprefix(CLASS_ID_PREFIX), labels, "class_min_scores")]
    }


def _resolve_class_ids(options: Options, labels: Sequence[str]) -> list[int]:
    ids = set(options.class_ids)
    for class_id in ids:
        if class_id >= len(labels):
            raise BadParameter(
                f"classes: the model has no class {class_id}. Its ids are 0 to {len(labels) - 1}."
            )
    if options.classes:
        ids.update(_resolve_class_names(options.classes, labels))
    return sorted(ids)


def _resolve_class_names(requested: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Resolve each name as a label, in any normalized spelling, or else as a class id."""
    index = LabelIndex(labels)
    ids = []
    for text in set(requested):
        names = [text] if text in labels else text.split(",")  # a label may contain a comma
        for name in filter(None, map(str.strip, names)):
            ids += index.find_all(name) or [_parse_class_id(name, labels, "classes")]
    return ids


def _parse_class_id(name: str, labels: Sequence[str], parameter: str) -> int:
    for class_id in range(len(labels)):
        if str(class_id) == name:
            return class_id
    suggestions = difflib.get_close_matches(name[:80], labels, n=1)
    hint = f"Did you mean {suggestions[0]!r}?" if suggestions else "Its card lists the labels."
    raise BadParameter(f"{parameter}: the model has no class {name[:80]!r}. {hint}")
