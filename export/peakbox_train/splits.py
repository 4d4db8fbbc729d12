"""Construction of the training and validation splits."""

import hashlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from peakbox.datasets import Dataset, Sample, SplitNotFoundError, ValidationIssue, read_dataset
from peakbox.datasets.label_files import read_class_names
from peakbox.datasets.splits import EmptySplitError
from peakbox.datasets.yolo_names import validate_no_header
from peakbox.errors import BadParameter
from peakbox_train.checks import ValidatedSample, report_unlabeled_images, validate_samples
from peakbox_train.classes import merge_classes
from peakbox_train.holdout import Holdout, split_by_file_name, split_by_source

MIN_IMAGES = 3


@dataclass(frozen=True)
class Splits:
    """Training and validation sets with the same classes. Every sample has a size."""

    train: Dataset
    val: Dataset
    is_holdout: bool  # there was no validation split, so `val` was held out from `train`
    duplicate_count: int  # training images dropped as duplicates of validation images
    unused_count: int  # labeled images in neither split, such as the test split
    merged_names: list[str]  # class name spellings that were merged
    issues: list[ValidationIssue]
    notes: list[str]  # assumptions about the data
    by_file_name: "Splits | None" = None  # the holdout of a run that started before 0.4.0

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.train.classes)

    def compute_fingerprint(self, unshifted_splits: Container[str] = ()) -> str:
        """Hash the annotations and image names, independently of the dataset's location.

        All VOC boxes in `unshifted_splits` count as 0-based, as versions before 0.4.0 read a split
        in which any was.
        """
        digest = hashlib.sha256(repr(self.labels).encode())
        for dataset in (self.train, self.val):
            for sample in dataset.samples:
                rows = []
                for box in sample.boxes:
                    shift = box.voc_shift if dataset.split in unshifted_splits else 0
                    x1, y1 = (box.x1 + shift, box.y1 + shift) if shift else (box.x1, box.y1)
                    rows.append((box.class_id, x1, y1, box.x2, box.y2))
                digest.update(ascii((dataset.split, sample.image.name, sample.size, rows)).encode())
        return digest.hexdigest()

    def count_max_objects(self) -> int:
        """Return the maximum number of boxes in an image."""
        return max(len(sample.boxes) for sample in (*self.train.samples, *self.val.samples))

    def find_untrained_classes(self) -> list[str]:
        """Return the classes that have no box in the training split."""
        counts = Counter(box.class_id for sample in self.train.samples for box in sample.boxes)
        return [name for index, name in enumerate(self.labels) if not counts[index]]


class DatasetSource(NamedTuple):
    """A dataset path, and optionally its image directory."""

    path: Path
    images: Path | None = None


def read_splits(
    data: DatasetSource, val: DatasetSource | None = None, names: str | None = None
) -> Splits:
    """Read the splits. `val` is a separate validation set; see `read_dataset` for `names`."""
    issues: list[ValidationIssue] = []
    train_set, val_set = datasets = _read_train_and_val(data, val, names, issues)
    issues += [issue for dataset in datasets for issue in dataset.issues]
    for dataset, source in zip(datasets, (data, val or data), strict=True):
        if count := dataset.orphan_box_count:
            issues.append(
                ValidationIssue(source.path, f"{count:,} boxes have an unknown image_id.")
            )
        issues += report_unlabeled_images(dataset)
    unused_count = train_set.other_split_image_count - (0 if val else len(val_set.samples))
    classes, merged_names = merge_classes(datasets, _read_initial_classes(names))

    candidates = validate_samples(train_set.samples, issues)
    # Some datasets use one directory for both splits.
    is_same = [item.image for item in train_set.samples] == [item.image for item in val_set.samples]
    val_samples = [] if is_same else validate_samples(val_set.samples, issues)
    combined = Dataset(classes, [item.sample for item in (*candidates, *val_samples)])
    notes = list(dict.fromkeys([*train_set.notes, *([] if is_same else val_set.notes)]))
    notes += combined.build_crowd_notes("are not trained on")

    is_holdout = not (val_samples and _exclude_by_digest(candidates, val_samples))

    def build_splits(selection: Holdout) -> Splits:
        train_samples = _exclude_by_digest(selection.train, selection.val)
        split_notes = list(notes)
        if selection.train and not train_samples:
            train_samples = selection.train
            split_notes.append(
                "Every image is a copy of a validation image, so the AP will mean little."
            )
        if (
            is_holdout
            and (count := len(candidates) - len(selection.train) - len(selection.val)) > 0
        ):
            split_notes.append(f"{count:,} video frames next to validation frames are not used.")
        return Splits(
            train=Dataset(classes, [item.sample for item in train_samples], split="train"),
            val=Dataset(classes, [item.sample for item in selection.val], split="val"),
            is_holdout=is_holdout,
            duplicate_count=len(selection.train) - len(train_samples),
            unused_count=max(0, unused_count),
            merged_names=merged_names,
            issues=list(dict.fromkeys(issues)),
            notes=split_notes,
        )

    if is_holdout:
        splits = replace(
            build_splits(split_by_source(candidates)),
            by_file_name=build_splits(split_by_file_name(candidates)),
        )
    else:
        splits = build_splits(Holdout(candidates, val_samples))
    _validate_splits(data.path, splits)
    return splits


def _read_initial_classes(names: str | None) -> Sequence[str]:
    if names is None:
        return []
    class_names = read_class_names(names)
    validate_no_header(class_names, names)
    return class_names


def _read_train_and_val(
    data: DatasetSource, val: DatasetSource | None, names: str | None, issues: list[ValidationIssue]
) -> tuple[Dataset, Dataset]:
    """Read both datasets. The second is empty if there is no validation split."""

    def read_split(split: str) -> Dataset:
        try:
            return read_dataset(data.path, data.images, split, names, open_images=False)
        except SplitNotFoundError:
            return Dataset([])
        except EmptySplitError as error:  # tools declare all three splits, even empty ones
            if split == "train":
                raise
            issues.append(ValidationIssue(data.path, f"{error} The split is treated as empty."))
            return Dataset([])

    if val:
        val_set = read_dataset(val.path, val.images, None, names, open_images=False)
    else:
        val_set = read_split("val")
    train_set = read_split("train")
    if not (train_set.samples or train_set.issues):
        train_set = read_dataset(data.path, data.images, "all", names, open_images=False)
        non_test = (
            _exclude_by_path(train_set.samples, read_split("test").samples) or train_set.samples
        )
        train_set.samples = _exclude_by_path(non_test, val_set.samples) or non_test
    # YOLO validation labels with no class names use those of the training set.
    if val and val_set.classes == list(map(str, range(len(val_set.classes)))):
        val_set.classes[: len(train_set.classes)] = train_set.classes
    return train_set, val_set


def _exclude_by_path(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    excluded = {sample.image.resolve() for sample in others}
    return [sample for sample in samples if sample.image.resolve() not in excluded]


def _exclude_by_digest(
    images: Sequence[ValidatedSample], others: Sequence[ValidatedSample]
) -> list[ValidatedSample]:
    excluded = {sample.digest for sample in others}
    return [sample for sample in images if sample.digest not in excluded]


def _validate_splits(path: Path, splits: Splits) -> None:
    hints = list(splits.notes)
    if splits.duplicate_count:
        hints.append(f"{splits.duplicate_count:,} images are duplicates of validation images.")
    if splits.issues:
        hints.append(
            f"{len(splits.issues):,} files have annotation errors, such as {splits.issues[0]}"
        )

    def build_error(message: str) -> BadParameter:
        return BadParameter(" ".join([message, *hints]))

    if len(splits.train.samples) + len(splits.val.samples) < MIN_IMAGES:
        raise build_error(f"Training needs at least {MIN_IMAGES} labeled images.")
    train_classes, val_classes = (
        {box.class_id for sample in dataset.samples for box in sample.boxes if not box.crowd}
        for dataset in (splits.train, splits.val)
    )
    if not train_classes:
        raise build_error(f"{path} has no box to train on.")
    if not train_classes & val_classes:
        raise build_error("No validation image has a box of a class that is trained.")
