"""COCO results output, with the image and category IDs of an annotations file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from peakbox.datasets.coco import read_coco_file
from peakbox.datasets.matching import match_classes
from peakbox.errors import BadParameter
from peakbox.jobs.formats.coco import build_box_fields
from peakbox.jobs.formats.json_lists import write_list
from peakbox.jobs.inputs import is_video
from peakbox.records import ResultRecord


class CocoResultsWriter:
    def __init__(self, annotations: Path, labels: Sequence[str]) -> None:
        self._annotations = annotations
        file = read_coco_file(annotations)
        self._image_ids = {
            PureWindowsPath(image.file_name).parts: image.id for image in file.images
        }
        # Roboflow adds an unused parent category, which may have the name of a real one.
        used_ids = {box.category_id for box in file.annotations}
        self._categories = sorted(file.categories, key=lambda item: item.id not in used_ids)
        self.set_labels(labels)

    def set_labels(self, labels: Sequence[str]) -> None:
        """Match the labels that the records' class IDs index to the categories."""
        categories = self._categories
        match = match_classes([category.name for category in categories], labels)
        self._category_ids = {
            label: categories[i].id for label, i in match.model_to_dataset.items()
        }
        self.unmatched_labels = [
            name for i, name in enumerate(labels) if i not in self._category_ids
        ]

    def validate_inputs(self, names: Iterable[str], directory: str) -> None:
        """Reject inputs that do not map to distinct image IDs."""
        names_by_id: dict[int | str, str] = {}
        for name in names:
            if (
                first := names_by_id.setdefault(self._find_image_id(name, directory), name)
            ) != name:
                raise BadParameter(
                    f"{first} and {name} map to the same image ID in {self._annotations}."
                )

    def is_listed(self, name: str, directory: str) -> bool:
        try:
            self._find_image_id(name, directory)
        except BadParameter:
            return False
        return True

    def write(self, records: Iterable[ResultRecord], directory: str, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            write_list(self._iter_rows(records, directory), file)

    def _iter_rows(
        self, records: Iterable[ResultRecord], directory: str
    ) -> Iterator[dict[str, Any]]:
        for record in records:
            image_id = self._find_image_id(record["file"], directory)
            for detection in record.get("detections", ()):
                if detection["class_id"] in self._category_ids:
                    yield build_box_fields(
                        detection, image_id, self._category_ids[detection["class_id"]]
                    )

    def _find_image_id(self, name: str, directory: str) -> int | str:
        """Return the ID of the longest `file_name` that is a suffix of the input's path."""
        parts = PureWindowsPath(os.path.normpath(PurePath(directory, name))).parts
        for start in range(len(parts)):
            if parts[start:] in self._image_ids and not is_video(name):
                return self._image_ids[parts[start:]]
        raise BadParameter(f"{name} has no image ID: it is not listed in {self._annotations}.")
