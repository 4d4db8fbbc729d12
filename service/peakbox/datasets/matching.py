"""Mapping of a model's labels to a dataset's classes."""

from collections.abc import Sequence
from dataclasses import dataclass

from peakbox.errors import BadParameter
from peakbox.label_sets import LabelIndex


@dataclass(frozen=True)
class ClassMapping:
    model_to_dataset: dict[int, int]  # only the model's classes that the dataset has
    # For each dataset class, the first with an equivalent name: `Dog` and `dog` are merged.
    canonical_ids: list[int]


def match_classes(classes: Sequence[str], labels: Sequence[str]) -> ClassMapping:
    """Match classes by name: exactly if possible, or else by normalized spelling."""
    # Use the model's spelling for each class that the model has.
    label_index = LabelIndex(labels)
    canonical_names = []
    for name in classes:
        index = label_index.find_first(name)
        canonical_names.append(name if index is None else labels[index])

    class_index = LabelIndex(canonical_names)
    model_to_dataset = {}
    for class_id, label in enumerate(labels):
        if (index := class_index.find_first(label)) is not None:
            model_to_dataset[class_id] = index
    if not model_to_dataset:
        raise BadParameter(
            f"None of the model's labels ({', '.join(labels[:3])}, ...) is a class in the "
            f"annotations ({', '.join(classes[:3])}, ...). Where one side has only class IDs, "
            f"name them with `export --labels` for a model, or `eval --labels` for YOLO files."
        )
    return ClassMapping(
        model_to_dataset, [class_index.find_all(name)[0] for name in canonical_names]
    )
