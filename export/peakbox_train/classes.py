"""Merging of the class lists of several datasets."""

from collections.abc import Sequence
from dataclasses import replace

from peakbox.datasets import Dataset
from peakbox.errors import BadParameter
from peakbox.label_sets import LabelIndex

MAX_CLASSES = 2000  # target memory grows with classes times cells


def merge_classes(
    datasets: Sequence[Dataset], initial_names: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Renumber `datasets` in place. Return the class list and the merged spellings.

    `Dog` and `dog` are merged, unless one class list contains both.
    """
    classes = list(dict.fromkeys(initial_names))
    ids = {name: class_id for class_id, name in enumerate(classes)}
    merged = []
    index = LabelIndex(classes)
    for dataset in datasets:
        dataset_names = set(dataset.classes)
        for name in dataset.classes:
            if name in ids:
                continue
            other = index.find_first(name)
            if other is not None and (
                dataset.has_free_text_names or classes[other] not in dataset_names
            ):
                ids[name] = other
                merged.append(f"{name} is {classes[other]}")
            else:
                ids[name] = len(classes)
                classes.append(name)
                index.add(name)
        new_ids = [ids[name] for name in dataset.classes]
        dataset.samples = [
            replace(
                sample, boxes=[replace(box, class_id=new_ids[box.class_id]) for box in sample.boxes]
            )
            for sample in dataset.samples
        ]
    if len(classes) > MAX_CLASSES:
        raise BadParameter(
            f"The labels have {len(classes):,} classes, up to {classes[-1][:80]}, and the limit is "
            f"{MAX_CLASSES:,}. Is a class ID mistyped?"
        )
    return classes, merged
