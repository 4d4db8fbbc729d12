"""Format detection, and dispatch to each format's reader."""

import json
import re
from collections import Counter
from pathlib import Path

from peakbox.datasets import labelme
from peakbox.datasets.box_checks import validate_pixel_units
from peakbox.datasets.coco import NotCocoError, read_coco
from peakbox.datasets.cvat import is_cvat, read_cvat
from peakbox.datasets.data_yaml import DataYaml, find_data_yaml
from peakbox.datasets.dataset import Dataset, Sample, ValidationIssue, read_oriented_size
from peakbox.datasets.label_files import YAML_SUFFIXES
from peakbox.datasets.label_studio import is_label_studio, read_label_studio
from peakbox.datasets.layout import find_dataset_root, list_files
from peakbox.datasets.per_image import PerImageReader
from peakbox.datasets.splits import SplitNotFoundError, infer_split, is_in_split
from peakbox.datasets.zipped import extract_dataset
from peakbox.errors import BadParameter, PeakboxError
from peakbox.files import has_suffix, read_text

_ARCHIVE_SUFFIXES = frozenset({".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"})
_ANNOTATION_FILE_PATTERN = re.compile(
    rb'"(file_name|categories|annotations|predictions)"\s*:|<annotations'
)
_SNIFF_BYTES = 1_000_000


def read_dataset(
    path: Path,
    images: Path | None = None,
    split: str | None = None,
    names: str | None = None,
    open_images: bool = True,
) -> Dataset:
    """Read a dataset directory or zip, a data.yaml, or a COCO, CVAT or Label Studio file.

    `images` overrides the image directory. `split` is a split name or `all`, and defaults to `val`
    if that exists. `names` is the source of YOLO class names, as for `read_class_names`.

    Normalized boxes need the image size. A caller that decodes the images anyway sets `open_images`
    to False, and calls `Sample.to_pixels` itself.
    """
    if not path.exists():
        raise BadParameter(f"No such file or directory: {path}.")
    if images is not None and not images.is_dir():
        raise BadParameter(f"--images must be a directory: {images}.")
    if path.is_file() and has_suffix(path.name, {".zip"}):
        path = extract_dataset(path)
    if path.is_dir():
        path = find_dataset_root(path)
        file = find_data_yaml(path)
        config = DataYaml(file, path, images) if file else None
        dataset = _read_directory(PerImageReader(path, images, config), split, names)
    elif has_suffix(path.name, YAML_SUFFIXES):
        config = DataYaml(path, images=images)
        dataset = _read_directory(PerImageReader(config.root, images, config), split, names)
    else:
        dataset = _read_file(path, images, split)
    validate_pixel_units(dataset, path)
    dataset.issues += _report_duplicate_images(dataset, path)
    if open_images:
        dataset.samples = [_convert_to_pixels(sample) for sample in dataset.samples]
    return dataset


def _report_duplicate_images(dataset: Dataset, path: Path) -> list[ValidationIssue]:
    """Report repeated images, which may be one image or two with the same name."""
    counts = Counter(sample.image for sample in dataset.samples)
    return [
        ValidationIssue(
            path, f"{image} is listed {count:,} times, and each counts as a separate image."
        )
        for image, count in counts.items()
        if count > 1
    ]


def _convert_to_pixels(sample: Sample) -> Sample:
    try:
        return (
            sample.to_pixels(read_oriented_size(sample.image)) if sample.is_normalized else sample
        )
    except PeakboxError:  # raised again for the caller that decodes the image
        return Sample(sample.image, None, [])


def _read_directory(reader: PerImageReader, split: str | None, names: str | None) -> Dataset:
    root, images = reader.root, reader.images
    if dataset := reader.read_split(split, names):
        # One stray per-image label file would shadow a file that annotates every image.
        if dataset.unlabeled_images and (
            dataset_file := next(filter(_is_annotation_file, _list_candidate_files(root)), None)
        ):
            message = (
                "ignored, since per-image label files take precedence. Pass its path to read it."
            )
            dataset.issues.append(ValidationIssue(dataset_file, message))
        return dataset
    files = _list_candidate_files(root)
    if any(map(_is_annotation_file, files)):  # ignore other files, unless named for a split
        files = [f for f in files if _is_annotation_file(f) or infer_split(f.relative_to(root))]
    if not files:
        if reader.config:
            reader.config.resolve_split_paths(
                split or "val"
            )  # raises if it is missing, the likeliest cause
        if archives := list_files(root, _ARCHIVE_SUFFIXES):
            raise _build_archive_error(archives[0])
        raise BadParameter(
            f"{root} contains no COCO, Label Studio or CVAT file, and no VOC .xml or YOLO .txt "
            f"file with the name of an image under {reader.image_root}. If the images are "
            "elsewhere, pass --images."
        )

    name = split or "val"
    selected = [file for file in files if is_in_split(file.relative_to(root), name)]
    if not selected and len(files) == 1:
        return _read_file(files[0], images, split)  # which may have splits of its own
    if not selected and split in (None, "all"):
        name, selected = "all", files
    if selected and labelme.is_labelme(selected[0]):
        dataset = _read_labelme_files(selected)
    elif len(selected) == 1:
        dataset = _read_file(selected[0], images, "all")
    else:
        # The COCO download also has caption and keypoint files.
        example = max(selected or files, key=lambda file: file.name.startswith("instances"))
        raise (BadParameter if selected else SplitNotFoundError)(
            f"{root} contains {len(selected)} label files for the split {name}. "
            f"Pass the one to read, such as {example}."
        )
    dataset.split = name
    return dataset


def _list_candidate_files(root: Path) -> list[Path]:
    """List the files that may annotate a whole dataset."""
    files = [f for f in list_files(root, {".json", ".xml"}) if not f.name.startswith(".")]
    return [file for file in files if file.suffix.lower() == ".json" or is_cvat(file)]


def _is_annotation_file(file: Path) -> bool:
    """Detect the format by its keys, so that a malformed file is still reported."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return _ANNOTATION_FILE_PATTERN.search(stream.read(_SNIFF_BYTES)) is not None


def _read_file(file: Path, images: Path | None, split: str | None) -> Dataset:
    if has_suffix(file.name, _ARCHIVE_SUFFIXES):
        raise _build_archive_error(file)
    if has_suffix(file.name, {".xml"}):
        return read_cvat(file, images, split)
    if has_suffix(file.name, {".txt", ".names", ".data"}):
        raise BadParameter(f"{file} is only part of a dataset. Pass the dataset directory.")
    if split not in (None, "all"):
        raise SplitNotFoundError(f"{file} is a single file with no splits. Remove --split.")
    try:
        return read_coco(file, images)
    except NotCocoError:
        if labelme.is_labelme(file):
            return _read_labelme_files([file])
        if is_label_studio(document := _read_json(file)):
            return read_label_studio(document, file, images)
        raise


def _read_labelme_files(files: list[Path]) -> Dataset:
    """Read labelme files that are stored apart from their images, by `imagePath`."""
    images = {file: labelme.resolve_image_path(file) for file in files}
    labels = {image: file for file, image in images.items() if image}
    if not labels:
        raise BadParameter(
            f"{files[0]} is a labelme file whose imagePath does not exist. "
            f"Pass the label directory, and the image directory in --images."
        )
    dataset = labelme.read_labelme(labels)
    for file, image in images.items():
        if image is None:
            dataset.issues.append(ValidationIssue(file, "the file is malformed, or has no image."))
        elif labels[image] != file:
            dataset.issues.append(
                ValidationIssue(file, f"{labels[image]} is read instead, for the same image.")
            )
    return dataset


def _read_json(file: Path) -> object:
    try:
        return json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"{file} is not valid JSON: {error}.") from None


def _build_archive_error(archive: Path) -> BadParameter:
    remedy = "Pass its path" if has_suffix(archive.name, {".zip"}) else "Extract it first"
    return BadParameter(f"{archive} is an archive. {remedy}.")
