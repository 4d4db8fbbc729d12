"""Datasets with one label file per image: Pascal VOC, YOLO and labelme."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from peakbox.datasets import labelme
from peakbox.datasets.data_yaml import DataYaml
from peakbox.datasets.dataset import Dataset, ValidationIssue
from peakbox.datasets.image_paths import read_image_list
from peakbox.datasets.layout import (
    find_child,
    find_image_directory,
    find_label_directory,
    group_paths,
    list_files,
    pair_label_files,
)
from peakbox.datasets.splits import (
    SPLIT_ALIASES,
    EmptySplitError,
    SplitNotFoundError,
    find_split_list,
    is_in_split,
)
from peakbox.datasets.voc import read_voc
from peakbox.datasets.yolo import read_yolo
from peakbox.datasets.yolo_names import YoloNames
from peakbox.datasets.yolo_rows import has_label_rows
from peakbox.errors import BadParameter
from peakbox.files import IMAGE_SUFFIXES, has_suffix

# Each format's extension and default directory, in order of precedence.
_FORMATS = {".xml": "annotations", ".txt": "labels", ".json": "annotations"}


class _LabelFiles(NamedTuple):
    suffix: str
    by_image: dict[Path, Path]
    unpaired: list[Path]  # files with this extension that match no image


class PerImageReader:
    """Reads the images in a dataset's directory and those that its YAML file references."""

    def __init__(self, root: Path, images: Path | None, config: DataYaml | None) -> None:
        self.root, self.images, self.config = root, images, config
        self.image_root = images or find_image_directory(root)
        self.local_images = list_files(self.image_root, IMAGE_SUFFIXES)

    def read_split(self, split: str | None, names: str | None) -> Dataset | None:
        """Read `split`, or return None if no image has a label file."""
        all_images = self._list_all_images()
        formats = self._detect_formats(all_images)
        if not formats:
            return None
        is_explicit = split is not None
        split, selected = self._select_split(split, all_images)
        if not set(all_images).issuperset(selected):  # a list names images elsewhere
            formats = self._detect_formats(list(dict.fromkeys([*all_images, *selected])))
        labels = next(
            (
                candidate
                for candidate in formats
                if not candidate.by_image.keys().isdisjoint(selected)
            ),
            None,
        )
        if labels is None:
            raise BadParameter(f"No image in the split {split} of {self.root} has a label file.")

        selected = _deduplicate_images(selected, labels.by_image)
        labeled = {image: labels.by_image[image] for image in selected if image in labels.by_image}
        other_format = _find_other_format_labels(selected, labels, formats)
        # These images have objects, so they must not be treated as background images.
        other_format_only = {
            image: file for image, file in other_format.items() if image not in labeled
        }
        selected = [image for image in selected if image not in other_format_only]
        if labels.suffix == ".xml":
            dataset = read_voc(labeled)
        elif labels.suffix == ".json":
            dataset = labelme.read_labelme(labeled)
        else:
            classes = YoloNames(list(labels.by_image.values()), self.root, self.config, names)
            dataset = read_yolo(selected, labeled, classes)
        dataset.split = split
        if self._is_val_same_as_train(split):
            dataset.split = "train"
            dataset.notes.append("`val` is the same as `train`, so these are the training images.")
        if split == "all" and not is_explicit and self._has_train_or_test(all_images):
            dataset.notes.append(
                "There is no val split, so every image is taken, those for training too. "
                "--split chooses another."
            )
        dataset.other_split_image_count = len(_deduplicate_images(list(labels.by_image), {})) - len(
            labeled
        )
        dataset.unlabeled_images = [image for image in selected if image not in labeled]
        dataset.issues += _report_unpaired_labels(labels) + _report_shared_labels(labeled)
        for file in other_format_only.values():
            dataset.skip_image(file, f"only the directory's {labels.suffix} labels are read")
        if other_format:
            dataset.notes.append(
                f"{len(other_format):,} label files such as {min(other_format.values())} are not "
                f"read, since the folder has {labels.suffix} labels too. "
                f"Keep one format per directory."
            )
        return dataset

    def _is_val_same_as_train(self, split: str) -> bool:
        """Detect a data.yaml with one directory for both keys, which Ultralytics requires."""
        if self.config is None or split.lower() not in SPLIT_ALIASES["val"]:
            return False
        entries = self.config.get_entries("val")
        return bool(entries) and entries == self.config.get_entries("train")

    def _has_train_or_test(self, all_images: list[Path]) -> bool:
        """Return whether the train or test split is a proper subset of `all_images`."""
        for split in ("train", "test"):
            with suppress(BadParameter):  # raised later if this split is requested
                if 0 < len(self._list_split_images(split)) < len(all_images):
                    return True
        return False

    def _list_all_images(self) -> list[Path]:
        images = list(self.local_images)
        for split in SPLIT_ALIASES if self.config else ():
            with suppress(BadParameter):  # raised later if this split is requested
                images += self._list_split_images(split)
        return list(dict.fromkeys(images))

    def _select_split(self, split: str | None, all_images: list[Path]) -> tuple[str, list[Path]]:
        if split != "all":
            if selected := self._list_split_images(split or "val"):
                return split or "val", selected
            if split is not None:
                raise SplitNotFoundError(
                    f"{self.root} has no split {split}: no list or directory has that name."
                )
        return "all", all_images

    def _list_split_images(self, split: str) -> list[Path]:
        """Return the split's images, or an empty list if the split does not exist."""
        paths = self.config.resolve_split_paths(split) if self.config else []
        if not paths and (list_path := find_split_list(split, self.root, self.local_images)):
            paths = [list_path]
        if not paths:
            directories = {image.parent for image in self.local_images}
            split_directories = {
                f for f in directories if is_in_split(f.relative_to(self.image_root), split)
            }
            return [image for image in self.local_images if image.parent in split_directories]
        images: set[Path] = set()
        for path in paths:
            if path.is_dir():
                images.update(list_files(find_image_directory(path), IMAGE_SUFFIXES))
            else:
                images.update(read_image_list(path, self.images, self.image_root))
        if not images:
            raise EmptySplitError(f"The split {split} is {paths[0]}, which has no images.")
        return sorted(images)

    def _detect_formats(self, images: list[Path]) -> list[_LabelFiles]:
        """Return the label files of each format that any of `images` has."""
        candidates = (self._find_label_files(suffix, images) for suffix in _FORMATS)
        return [
            labels
            for labels in candidates
            if labels.by_image
            and (labels.suffix != ".json" or any(map(labelme.is_labelme, labels.by_image.values())))
        ]

    def _find_label_files(self, suffix: str, images: list[Path]) -> _LabelFiles:
        label_root = find_child(self.root, _FORMATS[suffix]) or self.root
        files = list_files(label_root, {suffix})
        by_image = (
            pair_label_files(self.local_images, self.image_root, files, label_root) if files else {}
        )

        # For images referenced by a YAML file or a list, search relative to each image.
        paired, local = set(by_image.values()), set(self.local_images)
        unpaired = group_paths(
            (image for image in images if image not in by_image), lambda image: image.parent
        )
        for group in unpaired.values():
            directory = group[0].parent
            label_directory = find_label_directory(directory, _FORMATS[suffix])
            if group[0] in local and not label_directory.is_relative_to(self.root):
                continue  # labels next to --images are not the requested ones
            siblings = sorted(
                file for file in label_directory.iterdir() if has_suffix(file.name, {suffix})
            )
            if available := [file for file in siblings if file not in paired]:
                by_image |= pair_label_files(group, directory, available, label_directory)
                files += available
        return _LabelFiles(suffix, by_image, sorted(set(files) - set(by_image.values())))


def _deduplicate_images(images: list[Path], labels: dict[Path, Path]) -> list[Path]:
    """Keep one path per file among symlinked directories, preferring one with labels."""
    resolve_directory = cache(Path.resolve)
    kept: dict[tuple[Path, str], Path] = {}
    for image in images:
        key = resolve_directory(image.parent), image.name
        if key not in kept or (image in labels and kept[key] not in labels):
            kept[key] = image
    return list(kept.values())


def _find_other_format_labels(
    images: list[Path], selected_format: _LabelFiles, formats: list[_LabelFiles]
) -> dict[Path, Path]:
    """Map images to their label files in formats other than the selected one."""
    return {
        image: other.by_image[image]
        for other in formats
        if other is not selected_format
        for image in images
        if image in other.by_image and _is_label_file(other.by_image[image])
    }


def _report_unpaired_labels(labels: _LabelFiles) -> list[ValidationIssue]:
    # a.txt and a.jpg.txt are alternatives to each other.
    alternatives = {}
    for image, file in labels.by_image.items():
        for name in (image.stem, image.name):
            alternatives[file.parent, name] = file
    issues = []
    for file in filter(_is_label_file, labels.unpaired):
        alternative = alternatives.get((file.parent, file.stem))
        issues.append(
            ValidationIssue(
                file,
                f"{alternative.name} is read instead."
                if alternative
                else "no image matches this file.",
            )
        )
    return issues


def _report_shared_labels(labeled: dict[Path, Path]) -> list[ValidationIssue]:
    """Report each label file that matches several images, such as a.jpg and a.png."""
    return [
        ValidationIssue(
            labeled[first], f"this file is used for both {first.name} and {others[0].name}."
        )
        for first, *others in group_paths(labeled, labeled.__getitem__).values()
        if others
    ]


def _is_label_file(file: Path) -> bool:
    """Distinguish label files from class names, image lists and notes."""
    if file.suffix.lower() == ".json":
        return labelme.is_labelme(file)
    return file.suffix.lower() == ".xml" or has_label_rows(file)
