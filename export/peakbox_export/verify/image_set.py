"""The user's sample images, with their annotations if there are any."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from peakbox.card import AP_MIN_SCORE
from peakbox.datasets import Dataset, Sample, read_dataset
from peakbox.datasets.matching import ClassMapping, match_classes
from peakbox.errors import BadParameter
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.results import Result
from peakbox_export.verify import samples

# AP against labels is noisy, so it needs more images than a comparison of two runs.
MAX_LABELED_IMAGES, MAX_UNLABELED_IMAGES = 300, 64


@dataclass(frozen=True)
class Accuracy:
    ap: float
    ap50: float


@dataclass(frozen=True)
class ImageSet:
    dataset: Dataset
    match: ClassMapping | None = None  # None if there are no labels
    label_error: str = ""  # why the directory's annotations could not be used

    @classmethod
    def from_source(cls, images: samples.ImageSource, labels: Sequence[str]) -> "ImageSet":
        """Load `images`, with annotations if they are a dataset of the model's classes."""
        if isinstance(images, Dataset):
            return cls._from_dataset(images, labels)
        label_error = ""
        if (dataset := _try_read_dataset(images)) is not None:
            try:
                return cls._from_dataset(dataset, labels)
            except BadParameter as error:
                label_error = str(error)
        files = samples.sample_evenly(samples.list_image_files(images), MAX_UNLABELED_IMAGES)
        unlabeled = Dataset([], [Sample(file, None, []) for file in files])
        return cls(unlabeled, label_error=label_error)

    @classmethod
    def _from_dataset(cls, dataset: Dataset, labels: Sequence[str]) -> "ImageSet":
        selected = replace(
            dataset, samples=samples.sample_evenly(dataset.samples, MAX_LABELED_IMAGES)
        )
        image_set = cls(selected, match_classes(dataset.classes, labels))
        if not image_set.labeled_box_count:
            raise BadParameter("The labeled images have no box of any of the model's classes.")
        return image_set

    @property
    def files(self) -> list[Path]:
        return [sample.image for sample in self.dataset.samples]

    @property
    def labeled_box_count(self) -> int:
        """The number of ground-truth boxes that the model should detect."""
        if self.match is None:
            return 0
        known = set(self.match.model_to_dataset.values())
        return sum(
            self.match.canonical_ids[box.class_id] in known and not box.crowd and not box.difficult
            for sample in self.dataset.samples
            for box in sample.boxes
        )

    def select_subset(self, indices: Sequence[int]) -> "ImageSet":
        selected = [self.dataset.samples[index] for index in indices]
        return replace(self, dataset=replace(self.dataset, samples=selected))

    def compute_accuracy(self, results: Sequence[Result]) -> Accuracy:
        """Return AP and AP50 over the classes that the model has a label for."""
        assert self.match is not None
        scores = evaluate_detections(self.dataset, self.match, results, AP_MIN_SCORE).metrics
        known = [
            class_scores
            for class_scores in scores.classes
            if class_scores.name not in scores.unmatched_categories
        ]
        return Accuracy(
            ap=round(fmean(class_scores.ap or 0 for class_scores in known), 2),
            ap50=round(fmean(class_scores.ap50 or 0 for class_scores in known), 2),
        )


def _try_read_dataset(images: Path | Sequence[Path]) -> Dataset | None:
    if isinstance(images, Path) and images.is_dir():
        with suppress(BadParameter):  # raised for a directory without annotations
            return read_dataset(images)
    return None
