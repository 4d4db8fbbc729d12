"""Selection of validation images from a dataset that has no validation split.

Neighboring frames of a video are near-duplicates, so validating on them would overstate AP.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peakbox.type_aliases import Float64Array
from peakbox_train.checks import ValidatedSample

HOLDOUT_FRACTION = 0.15
_MAX_HOLDOUT_FRACTION = 0.35  # whole sources may overshoot up to this
_GAP_FRACTION = 0.05  # of a split video: the unused frames between training and validation
_MIN_FRAME_CORRELATION = 0.8  # the median over neighboring images, for a source to be a video
# Label Studio's upload prefix, and Roboflow's suffix for each augmented copy.
_TOOL_AFFIXES = re.compile(r"^[0-9a-f]{8}-(?!\d+$)|(_[a-zA-Z]+)?\.rf\.\w+$")
_NUMBERED_NAME = re.compile(r"(.*?)(\d*)(\D*)")

Group = list[ValidatedSample]


class Holdout(NamedTuple):
    train: Group
    val: Group


def split_by_source(images: Sequence[ValidatedSample]) -> Holdout:
    """Hold out whole sources. A source is a directory's images that differ in their last number."""
    box_counts = _count_boxes(images)
    groups: list[Group] = []
    long_videos: list[Group] = []
    for source in _group_images(images, lambda path: _parse_frame(path)[0]):
        source.sort(key=lambda item: _parse_frame(item.sample.image)[1])
        is_small = len(source) <= _MAX_HOLDOUT_FRACTION * len(images)
        if is_small and _leaves_enough_boxes(_count_boxes(source), box_counts):
            groups.append(source)
        elif _is_video(source):
            long_videos.append(source)
        else:  # independent photos, apart from augmented copies
            groups += _group_images(source, _strip_tool_affixes)

    val, gaps = _select_groups(groups, images), []
    if sum(bool(item.sample.boxes) for item in val) < HOLDOUT_FRACTION / 2 * sum(
        bool(item.sample.boxes) for item in images
    ):
        for frames in long_videos:
            # The last frames with boxes, since a video often ends with an empty scene.
            indices = [index for index, item in enumerate(frames) if item.sample.boxes]
            if indices:
                start = indices[-max(1, round(HOLDOUT_FRACTION * len(indices)))]
                val += frames[start:]
                gaps += frames[max(0, start - int(_GAP_FRACTION * len(indices))) : start]
    if not _count_boxes(val):  # no source can be spared
        return split_by_file_name(images)
    return Holdout(_exclude_images(images, val + gaps), val)


def split_by_file_name(images: Sequence[ValidatedSample]) -> Holdout:
    """Hold out single images, as in runs that started before version 0.4.0."""
    val = _select_groups([[item] for item in images], images)
    return Holdout(_exclude_images(images, val), val)


def _select_groups(groups: Sequence[Group], images: Sequence[ValidatedSample]) -> Group:
    """Select groups with boxes, then empty ones, by file name hash, which is stable over time."""

    def hash_file_name(group: Group) -> bytes:
        return hashlib.sha256(os.fsencode(group[0].sample.image.name)).digest()

    box_counts, ranked = _count_boxes(images), sorted(groups, key=hash_file_name)
    empty_groups = [group for group in ranked if not _count_boxes(group)]
    empty_count = sum(map(len, empty_groups))
    strata = [
        ([group for group in ranked if _count_boxes(group)], len(images) - empty_count, 1),
        (empty_groups, empty_count, 0),
    ]
    val: Group = []
    val_box_counts: Counter[int] = Counter()
    for stratum, image_count, min_count in strata:
        target_count = len(val) + max(min_count, round(HOLDOUT_FRACTION * image_count))
        max_count = len(val) + _MAX_HOLDOUT_FRACTION * image_count
        for group in stratum:
            if len(val) >= target_count:
                break
            counts = val_box_counts + _count_boxes(group)
            if len(group) == 1 or (
                len(val) + len(group) <= max_count and _leaves_enough_boxes(counts, box_counts)
            ):
                val += group
                val_box_counts = counts
    return val


def _count_boxes(images: Iterable[ValidatedSample]) -> Counter[int]:
    return Counter(box.class_id for item in images for box in item.sample.boxes)


def _leaves_enough_boxes(held_out: Counter[int], total: Counter[int]) -> bool:
    """Return whether every class keeps half its boxes. Images may be named after their class."""
    return all(2 * count <= total[class_id] for class_id, count in held_out.items())


def _exclude_images(images: Sequence[ValidatedSample], others: Group) -> Group:
    excluded = {item.sample.image for item in others}
    return [item for item in images if item.sample.image not in excluded]


def _group_images(
    images: Iterable[ValidatedSample], get_key: Callable[[Path], Hashable]
) -> list[Group]:
    groups: dict[Hashable, Group] = defaultdict(list)
    for item in images:
        groups[get_key(item.sample.image)].append(item)
    return list(groups.values())


def _strip_tool_affixes(path: Path) -> str:
    return _TOOL_AFFIXES.sub("", path.stem)


def _parse_frame(path: Path) -> tuple[Hashable, int]:
    """Return the source and the frame number of a name such as clip1_0042.jpg."""
    match = _NUMBERED_NAME.fullmatch(_strip_tool_affixes(path))
    assert match is not None
    prefix, number, suffix = match.groups()
    return (path.parent, prefix, suffix), int(number or 0)


def _is_video(source: Group) -> bool:
    originals = (copies[0] for copies in _group_images(source, _strip_tool_affixes))
    correlations = [a @ b for a, b in pairwise(map(_normalize_thumbnail, originals))]
    return bool(correlations and np.median(correlations) >= _MIN_FRAME_CORRELATION)


def _normalize_thumbnail(item: ValidatedSample) -> Float64Array:
    """Return the thumbnail as a vector with zero mean in each channel, and unit length."""
    pixels = np.frombuffer(item.thumbnail, np.uint8).reshape(-1, 3)
    values = (pixels - pixels.mean(0)).ravel()
    return np.asarray(values / max(float(np.linalg.norm(values)), 1e-6))
