"""Split names, and the files that list a split's images."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from peakbox.datasets.layout import find_child
from peakbox.datasets.yolo_rows import has_label_rows
from peakbox.errors import BadParameter

SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class SplitNotFoundError(BadParameter):
    """The dataset is valid, but has no split with the requested name."""


class EmptySplitError(BadParameter):
    """A list or YAML file defines the split, but it has no images."""


def get_split_aliases(split: str) -> tuple[str, ...]:
    name = split.lower()
    return next((names for names in SPLIT_ALIASES.values() if name in names), (name,))


def is_in_split(relative: PurePath, split: str) -> bool:
    """Return whether the path names the split, as valid/ or instances_val2017.json does."""
    text = relative.as_posix().lower()
    words = {*text.split("/"), *re.findall(r"[a-z]+", text)}
    return not words.isdisjoint(get_split_aliases(split))


def infer_split(directory: PurePath) -> str | None:
    """Return the split of a directory such as val/, images/val/ or val/images/."""
    for name in reversed(directory.parts[-2:]):
        for split in SPLIT_ALIASES:
            if is_in_split(PurePath(name), split):
                return split
    return None


def find_split_list(split: str, root: Path, images: Sequence[Path]) -> Path | None:
    """Find an image list, such as VOC's ImageSets/Main/val.txt or Darknet's valid.txt."""
    sets = find_child(root, "imagesets")
    names = [f"{name}.txt" for name in get_split_aliases(split)]
    directories = [
        directory for directory in (sets and find_child(sets, "main"), sets, root) if directory
    ]
    files = (file for directory in directories if (file := find_child(directory, *names)))
    return next((file for file in files if not _is_image_label_file(file, images)), None)


def _is_image_label_file(file: Path, images: Sequence[Path]) -> bool:
    """Return whether `file` has an image's boxes, as test.txt may for test.jpg."""
    same_stem_images = [image for image in images if image.stem == file.stem]
    if any(image.parent == file.parent for image in same_stem_images):
        return True
    return has_label_rows(file) or (bool(same_stem_images) and file.stat().st_size == 0)
