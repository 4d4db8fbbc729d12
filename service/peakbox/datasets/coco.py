"""COCO's JSON format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from peakbox.datasets.box_checks import XYWH, validate_box_format
from peakbox.datasets.dataset import (
    MAX_ANNOTATION_FILE_BYTES,
    Box,
    Dataset,
    Sample,
    ValidationIssue,
    parse_image_size,
)
from peakbox.datasets.image_paths import resolve_image_paths
from peakbox.datasets.shapes import compute_point_bounds, compute_rotated_box_bounds
from peakbox.errors import BadParameter, format_validation_error
from peakbox.files import read_text

Bbox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, width, height

_POLYGONS = TypeAdapter(list[list[FiniteFloat]])  # each is x, y, x, y...


class NotCocoError(BadParameter):
    """The file is not COCO JSON, and may be JSON in another format."""


class CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class CocoCategory(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    id: int
    name: str
    supercategory: object = None


class CocoAttributes(BaseModel):
    rotation: FiniteFloat | None = None  # CVAT stores the unrotated box and this angle


class CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: Bbox | None = None
    segmentation: object = None
    area: float | None = None
    iscrowd: bool | None = False
    voc_difficult: bool = False  # written by `write_coco`, since COCO has no such flag
    attributes: CocoAttributes | list[object] | None = None  # other tools keep a list here

    @field_validator("bbox", mode="before")
    @classmethod
    def _convert_empty_to_none(cls, bbox: object) -> object:
        """Treat [] as no box: tools write it for a shape that they cannot export."""
        return bbox or None

    @model_validator(mode="after")
    def _fill_from_polygons(self) -> Self:
        if self.bbox in (None, (0, 0, 0, 0)):
            self.bbox = _compute_polygon_bbox(self.segmentation) or self.bbox
        self.segmentation = None  # a large dataset's polygons would take gigabytes
        return self


def _compute_polygon_bbox(segmentation: object) -> Bbox | None:
    """Return the bounding box, or None for an RLE mask or an empty or invalid value."""
    try:
        polygons = _POLYGONS.validate_python(segmentation)
        points = [
            point for polygon in polygons for point in zip(polygon[::2], polygon[1::2], strict=True)
        ]
    except ValueError:
        return None
    if len(points) < 3:
        return None
    x1, y1, x2, y2 = compute_point_bounds(points)
    return x1, y1, x2 - x1, y2 - y1


class CocoFile(BaseModel):
    images: list[CocoImage] = Field(min_length=1)
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] = []


def read_coco_file(path: Path) -> CocoFile:
    text = read_text(path, MAX_ANNOTATION_FILE_BYTES)
    try:
        # Python escapes a file name that is not UTF-8 with lone surrogates, which pydantic's
        # parser rejects.
        if "\\udc" in text:
            file = CocoFile.model_validate(json.loads(text))
        else:
            file = CocoFile.model_validate_json(text)
    except json.JSONDecodeError as error:
        raise NotCocoError(f"{path} is not COCO detection JSON ({error}).") from None
    except ValidationError as error:
        raise NotCocoError(
            f"{path} is not COCO detection JSON ({format_validation_error(error)})."
        ) from None
    if len({str(image.id) for image in file.images}) < len(file.images):
        raise BadParameter(f"In {path}, two images have the same id.")
    names: dict[int, str] = {}
    for category in file.categories:
        if names.setdefault(category.id, category.name) != category.name:
            raise BadParameter(f"In {path}, two categories have the id {category.id}.")
    return file


def read_coco(path: Path, images_directory: Path | None) -> Dataset:
    file = read_coco_file(path)
    _validate_xywh_format(file, path)
    categories = _drop_supercategories(file)
    class_ids = {category.id: index for index, category in enumerate(categories)}
    by_image: defaultdict[str, list[CocoAnnotation]] = defaultdict(list)
    for annotation in file.annotations:
        if annotation.category_id not in class_ids:
            raise BadParameter(
                f"In {path}, category_id {annotation.category_id} is not in categories."
            )
        by_image[str(annotation.image_id)].append(annotation)

    names = [image.file_name for image in file.images]
    files = resolve_image_paths(names, path, images_directory)
    dataset = Dataset([category.name for category in categories])
    for image, image_path in zip(file.images, files, strict=True):
        boxes = []
        for annotation in by_image.pop(str(image.id), []):
            if box := _parse_box(annotation, class_ids[annotation.category_id]):
                boxes.append(box)
            else:
                name = dataset.classes[class_ids[annotation.category_id]]
                message = f"one {name} in {image_path.name} has no bbox, and is skipped."
                dataset.issues.append(ValidationIssue(path, message))
        sample = Sample(image_path, parse_image_size(image.width, image.height), boxes)
        dataset.add_sample(sample, path, keep_duplicates=True)  # as pycocotools does
    dataset.orphan_box_count = sum(map(len, by_image.values()))
    if 0 < len(file.annotations) == dataset.orphan_box_count:
        raise BadParameter(f"In {path}, no annotation's image_id matches an image.")
    return dataset


def _parse_box(annotation: CocoAnnotation, class_id: int) -> Box | None:
    if annotation.bbox is None:
        return None
    x, y, width, height = annotation.bbox
    corners = (x, y, x + width, y + height)
    if isinstance(annotation.attributes, CocoAttributes):
        corners = compute_rotated_box_bounds(corners, annotation.attributes.rotation or 0)
    area = abs(annotation.area) if annotation.area else None
    return Box(class_id, *corners, bool(annotation.iscrowd), annotation.voc_difficult, area)


def _validate_xywh_format(file: CocoFile, path: Path) -> None:
    sizes = {str(image.id): parse_image_size(image.width, image.height) for image in file.images}
    normalized_boxes = []
    for annotation in file.annotations:
        if annotation.bbox and (size := sizes.get(str(annotation.image_id))):
            normalized_boxes.append(
                [value / side for value, side in zip(annotation.bbox, size * 2, strict=True)]
            )
    validate_box_format(normalized_boxes, XYWH, path)


def _drop_supercategories(file: CocoFile) -> list[CocoCategory]:
    """Omit supercategories that have no boxes, which Roboflow lists as categories."""
    used_ids = {box.category_id for box in file.annotations}
    parents = {
        str(category.supercategory)
        for category in file.categories
        if category.supercategory != category.name
    }
    return [
        category
        for category in file.categories
        if category.id in used_ids or category.name not in parents
    ]
