"""The class names of COCO and Pascal VOC, in the order that detectors use."""

import re
import unicodedata
from collections.abc import Iterable

COCO = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat",
    "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack",
    "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball",
    "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket",
    "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair",
    "couch", "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote",
    "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book",
    "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip

# COCO's category ids. The gaps are categories without annotations.
COCO_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))

VOC = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
)  # fmt: skip

# Darknet names COCO's classes as VOC does.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def normalize_label(label: str) -> str:
    """Return a canonical spelling, so that `Dining_Table` equals `diningtable`."""
    normalized = re.sub(r"[\s_/-]", "", unicodedata.normalize("NFKC", label).casefold())
    return _SYNONYMS.get(normalized, normalized)


class LabelIndex:
    """Label lookup by exact match, falling back to the normalized spelling."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._exact: dict[str, list[int]] = {}
        self._normalized: dict[str, list[int]] = {}
        self._count = 0
        for label in labels:
            self.add(label)

    def add(self, label: str) -> None:
        """Append `label`."""
        self._exact.setdefault(label, []).append(self._count)
        self._normalized.setdefault(normalize_label(label), []).append(self._count)
        self._count += 1

    def find_all(self, name: str) -> list[int]:
        """Return every index of `name`, since two classes may have the same label."""
        return self._exact.get(name) or self._normalized.get(normalize_label(name), [])

    def find_first(self, name: str) -> int | None:
        indices = self.find_all(name)
        return indices[0] if indices else None
