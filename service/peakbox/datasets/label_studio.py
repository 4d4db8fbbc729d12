"""Label Studio's JSON export: a list of tasks, each with an image and its annotations."""

from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from peakbox.datasets.dataset import ClassList, Dataset, Sample
from peakbox.datasets.image_paths import resolve_image_paths
from peakbox.datasets.label_studio_regions import AnnotationResult, parse_regions
from peakbox.datasets.shapes import build_skipped_shape_notes, convert_shapes_to_boxes
from peakbox.errors import BadParameter, PeakboxError, format_validation_error
from peakbox.files import IMAGE_SUFFIXES, has_suffix


class _Annotation(BaseModel):
    result: list[AnnotationResult] | None = None
    was_cancelled: bool = Field(False, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool | None = False
    created_at: str | float | None = None
    updated_at: str | float | None = None


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = Field(
        [], validation_alias=AliasChoices("annotations", "completions")
    )
    predictions: list[_Annotation | int] = []  # an export has only their ids


def is_label_studio(document: object) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and ("data" in first or "annotation_id" in first)


def read_label_studio(document: object, file: Path, images: Path | None) -> Dataset:
    """Read a dataset from `document`, the parsed content of `file`."""
    tasks = _parse_tasks(document, file)
    classes = ClassList()
    dataset = Dataset(classes.names)
    task_annotations = [
        [annotation for annotation in task.annotations if not annotation.was_cancelled]
        for task in tasks
    ]
    if not any(task.annotations for task in tasks):
        task_annotations = [
            [p for p in task.predictions if isinstance(p, _Annotation)] for task in tasks
        ]
        if any(task_annotations):
            dataset.notes.append("No task has annotations, so predictions are read as the labels.")
    if unannotated_count := sum(not versions for versions in task_annotations):
        dataset.notes.append(
            f"{unannotated_count:,} tasks are skipped or not annotated, and are left out."
        )
    if multi_version_count := sum(len(versions) > 1 for versions in task_annotations):
        dataset.notes.append(
            f"{multi_version_count:,} tasks have several annotations. "
            f"The ground truth or the newest is read."
        )
    annotated_tasks = [
        (task, versions) for task, versions in zip(tasks, task_annotations, strict=True) if versions
    ]
    _validate_single_image(
        [annotation for versions in task_annotations for annotation in versions], file
    )
    names = [_get_image_path(task, file) for task, _ in annotated_tasks]
    files = resolve_image_paths(names, file, images)

    skipped: Counter[str] = Counter()
    for (_, versions), image in zip(annotated_tasks, files, strict=True):
        try:
            boxes = convert_shapes_to_boxes(
                parse_regions(_select_annotation(versions).result or [], image, skipped), classes
            )
        except ValidationError as error:
            dataset.skip_image(
                file, f"in {image.name}, a region is malformed ({format_validation_error(error)})"
            )
        except (ValueError, PeakboxError) as error:
            dataset.skip_image(file, f"in {image.name}, {error}")
        else:
            dataset.add_sample(Sample(image, None, boxes, is_normalized=True), file)
    dataset.notes += build_skipped_shape_notes(skipped)
    return dataset


def _parse_tasks(document: Any, file: Path) -> list[_Task]:
    items = document if isinstance(document, list) else [document]
    if "data" not in items[0]:
        raise BadParameter(f"{file} is Label Studio's JSON-MIN. Export the project as JSON.")
    try:
        return TypeAdapter(list[_Task]).validate_python(items)
    except ValidationError as error:
        raise BadParameter(
            f"{file} is not Label Studio's JSON ({format_validation_error(error)})."
        ) from None


def _validate_single_image(annotations: list[_Annotation], file: Path) -> None:
    """Reject regions on several Image tags: the export does not map tags to images."""
    results = (result for annotation in annotations for result in annotation.result or [])
    tags = sorted({item.to_name for item in results if item.to_name and item.has_geometry})
    if len(tags) > 1:
        raise BadParameter(
            f"In {file}, regions are drawn on both {tags[0][:40]!r} and {tags[1][:40]!r}. "
            "Only projects with one image per task are supported."
        )


def _select_annotation(versions: list[_Annotation]) -> _Annotation:
    """Return the ground-truth annotation, or else the newest."""

    def get_sort_key(annotation: _Annotation) -> tuple[bool, str]:
        return bool(annotation.ground_truth), str(
            annotation.updated_at or annotation.created_at or ""
        )

    return max(reversed(versions), key=get_sort_key)


def _get_image_path(task: _Task, file: Path) -> str:
    """Return the task's image path. Its key is configurable, and defaults to `image`."""
    if isinstance(url := task.data.get("image"), str):
        return _extract_url_path(url)
    paths = [_extract_url_path(value) for value in task.data.values() if isinstance(value, str)]
    names = [path for path in paths if has_suffix(path, IMAGE_SUFFIXES)]
    if len(names) != 1:
        raise BadParameter(f"In {file}, a task's `data` has {len(names)} images: expected 1.")
    return names[0]


def _extract_url_path(url: str) -> str:
    if "://" not in url and not url.startswith("/data/"):
        return url
    try:
        parts = urlsplit(url)
    except ValueError:
        return url
    # As in /data/local-files/?d=photos/a.jpg. A file name may not be UTF-8.
    local = parse_qs(parts.query, errors="surrogateescape").get("d")
    return local[0] if local else unquote(parts.path, errors="surrogateescape")
