"""The format-independent representation of an annotated dataset."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from peakbox.config import EngineConfig
from peakbox.imaging.inputs import ImageSource, load_image
from peakbox.type_aliases import Size

MAX_ANNOTATION_FILE_BYTES = 2_000_000_000  # for a file with all of a dataset's annotations


@dataclass(frozen=True, slots=True)
class Box:
    """A ground-truth box, in pixels of the image after EXIF orientation."""

    class_id: int  # an index into `Dataset.classes`
    x1: float
    y1: float
    x2: float
    y2: float
    crowd: bool = False  # COCO's iscrowd: one box around many objects
    difficult: bool = False  # VOC's flag: ignored in evaluation
    area: float | None = None  # the segmentation area, if annotated
    voc_shift: int = field(default=0, compare=False)  # subtracted from VOC's xmin and ymin

    @property
    def is_evaluated(self) -> bool:
        """Whether the box counts toward recall."""
        return not (self.crowd or self.difficult)

    def is_outside(self, size: Size) -> bool:
        return self.x1 >= size[0] or self.y1 >= size[1] or min(self.x2, self.y2) <= 0


@dataclass(frozen=True, slots=True)
class Sample:
    image: Path
    size: Size | None  # the width and height that the boxes assume, where it is known
    boxes: list[Box]
    is_normalized: bool = False  # coordinates are from 0 to 1

    def to_pixels(self, size: Size) -> "Sample":
        """Scale normalized boxes to `size`, the image size after EXIF orientation."""
        if not self.is_normalized:
            return self
        w, h = size
        boxes = [replace(b, x1=b.x1 * w, y1=b.y1 * h, x2=b.x2 * w, y2=b.y2 * h) for b in self.boxes]
        return Sample(self.image, size, boxes)


@dataclass(frozen=True)
class ValidationIssue:
    file: Path
    message: str  # the problem and how it was handled

    def __str__(self) -> str:
        # A file name may contain surrogate escapes.
        return f"{self.file}: {self.message}".encode(errors="backslashreplace").decode()


@dataclass
class Dataset:
    classes: list[str]
    samples: list[Sample] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)
    split: str = "all"
    notes: list[str] = field(default_factory=list)  # assumptions about the whole dataset
    unlabeled_images: list[Path] = field(default_factory=list)  # images with no label file
    orphan_box_count: int = 0  # COCO annotations whose image_id no image has
    other_split_image_count: int = 0  # labeled images only; 0 if unknown
    has_free_text_names: bool = False  # names are repeated, so spellings may differ

    def add_sample(self, sample: Sample, file: Path, keep_duplicates: bool = False) -> None:
        """Add `sample` without its zero-area boxes. `file` is its annotation file."""
        boxes = []
        for box in sample.boxes:
            if box.x1 == box.x2 or box.y1 == box.y2:
                name = self.classes[box.class_id]
                subject = f"the {name} at {box.x1:g}, {box.y1:g} in {sample.image.name}"
                self.issues.append(
                    ValidationIssue(file, f"{subject} has no area. The box is skipped.")
                )
            elif box.x1 > box.x2 or box.y1 > box.y2:  # some tools keep the drag direction
                (x1, x2), (y1, y2) = sorted((box.x1, box.x2)), sorted((box.y1, box.y2))
                boxes.append(replace(box, x1=x1, y1=y1, x2=x2, y2=y2))
            else:
                boxes.append(box)
        unique_boxes = list(dict.fromkeys(boxes))
        if duplicate_count := len(boxes) - len(unique_boxes):
            effect = (
                "A duplicate cannot be matched, and lowers AP"
                if keep_duplicates
                else "Each counts once"
            )
            subject = f"{duplicate_count} of the boxes in {sample.image.name} are duplicates"
            self.issues.append(ValidationIssue(file, f"{subject}. {effect}."))
        self.samples.append(replace(sample, boxes=boxes if keep_duplicates else unique_boxes))

    def skip_image(self, file: Path, reason: str) -> None:
        """Record a skipped image, whose partial labels would cause false positives."""
        self.issues.append(ValidationIssue(file, f"{reason.rstrip('.')}. The image is skipped."))

    def build_crowd_notes(self, effect: str, threshold: float = 0) -> list[str]:
        """Return a note if the fraction of crowd boxes exceeds `threshold`."""
        boxes = [box for sample in self.samples for box in sample.boxes]
        crowd_count = sum(box.crowd for box in boxes)
        if crowd_count <= threshold * len(boxes):
            return []
        return [
            f"{crowd_count:,} of the {len(boxes):,} boxes have iscrowd=1, and {effect}. Some tools "
            f"set that on every mask: if each is one object, set iscrowd to 0."
        ]


class ClassList:
    """Assigns class IDs in order of first occurrence."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(names)
        self._ids: dict[str, int] = {}
        for class_id, name in enumerate(self.names):
            self._ids.setdefault(name, class_id)

    def get_or_add_id(self, name: str) -> int:
        if name not in self._ids:
            self._ids[name] = len(self.names)
            self.names.append(name)
        return self._ids[name]


def read_oriented_size(image: ImageSource) -> Size:
    """Return the size after EXIF orientation. Raise if the image cannot be decoded."""
    return load_image(image, EngineConfig.max_pixels, lambda _: (1, 1)).size


def parse_image_size(width: float | None, height: float | None) -> Size | None:
    """Return the annotated size, or None if it is missing or 0 (unknown)."""
    size = round(width or 0), round(height or 0)
    return size if min(size) > 0 else None
