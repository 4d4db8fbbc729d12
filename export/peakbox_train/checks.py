"""Validation of the images and boxes before training."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import cv2

from peakbox.config import EngineConfig
from peakbox.datasets import Dataset, Sample, ValidationIssue
from peakbox.errors import BadImage, BadParameter, TooLarge
from peakbox.files import read_image_file
from peakbox.imaging.inputs import load_image
from peakbox.system.cores import count_usable_cores

MAX_BOXES_PER_IMAGE = 2000  # target memory grows with boxes times cells
_THUMBNAIL_SIZE = (16, 16)


def report_unlabeled_images(dataset: Dataset) -> list[ValidationIssue]:
    """Report images with no label file: background in YOLO, and skipped in VOC."""
    count = len({sample.image for sample in dataset.samples}.intersection(dataset.unlabeled_images))
    if 2 * count > len(dataset.samples):
        raise BadParameter(
            f"{count:,} of the {len(dataset.samples):,} images have no label file, such as "
            f"{dataset.unlabeled_images[0]}, and would be trained on as background. Remove the "
            f"unlabeled images, and add an empty label file for each image with no objects."
        )
    effect = "is assumed to have no objects" if count else "is skipped"
    return [
        ValidationIssue(image, f"the image has no label file, and {effect}.")
        for image in dataset.unlabeled_images
    ]


class ValidatedSample(NamedTuple):
    sample: Sample  # with its size, and its boxes in pixels
    digest: bytes  # SHA-256 of the image file, to detect duplicates
    thumbnail: bytes  # RGB pixels, to detect a video's frames


def validate_samples(
    samples: Sequence[Sample], issues: list[ValidationIssue]
) -> list[ValidatedSample]:
    """Return the valid samples, appending to `issues` for the others.

    Every image is decoded now, so that a corrupt one cannot abort training later.
    """
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        results = list(pool.map(_validate_sample, samples))
    valid = []
    for result in results:
        if isinstance(result, ValidationIssue):
            issues.append(result)
            continue
        sample, size = result.sample, result.sample.size
        assert size
        inside = [box for box in sample.boxes if not box.is_outside(size)]
        if outside_count := len(sample.boxes) - len(inside):
            message = f"{outside_count} boxes are outside the image, and are skipped."
            issues.append(ValidationIssue(sample.image, message))
        valid.append(
            result._replace(sample=Sample(sample.image, size, list(dict.fromkeys(inside))))
        )
    return valid


def _validate_sample(sample: Sample) -> ValidatedSample | ValidationIssue:
    def build_skip_issue(reason: str) -> ValidationIssue:
        return ValidationIssue(sample.image, f"{reason.rstrip('.')}. The image is skipped.")

    if len(sample.boxes) > MAX_BOXES_PER_IMAGE:
        return build_skip_issue(
            f"the image has {len(sample.boxes):,} boxes, and the limit is {MAX_BOXES_PER_IMAGE:,}"
        )
    try:
        data = read_image_file(sample.image)
        image = load_image(data, EngineConfig.max_pixels, lambda _: _THUMBNAIL_SIZE)
    except (BadImage, TooLarge) as error:
        return build_skip_issue(str(error))
    size = image.size
    if sample.size not in (None, size):
        return build_skip_issue(
            f"the image size is {size} after EXIF orientation, but {sample.size} in its "
            f"annotation: it was resized or rotated"
        )
    thumbnail = cv2.resize(image.pixels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).tobytes()
    return ValidatedSample(
        replace(sample.to_pixels(size), size=size), hashlib.sha256(data).digest(), thumbnail
    )
