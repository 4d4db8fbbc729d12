"""Pascal VOC: an XML file for each image."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from peakbox.datasets.dataset import Box, ClassList, Dataset, Sample, parse_image_size
from peakbox.datasets.shapes import Corners, compute_rotated_box_bounds
from peakbox.datasets.xml_files import parse_number, read_xml
from peakbox.files import MAX_TEXT_BYTES
from peakbox.type_aliases import Size


class _Object(NamedTuple):
    name: str
    corners: Corners
    rotation: float
    difficult: bool


def read_voc(labels: dict[Path, Path]) -> Dataset:
    """Read `labels`, a file per image. Class IDs follow the order of first occurrence."""
    classes = ClassList()
    dataset = Dataset(classes.names, has_free_text_names=True)
    for image, file in labels.items():
        try:
            root = _parse_file(file)
            objects = [obj for element in root.iter("object") for obj in _parse_objects(element)]
        except ValueError as error:
            dataset.skip_image(file, str(error))
            continue
        boxes = []
        for obj in objects:
            shift = _get_index_base(obj.corners)
            corners = compute_rotated_box_bounds(
                _convert_to_edges(obj.corners, shift), obj.rotation
            )
            class_id = classes.get_or_add_id(obj.name)
            boxes.append(Box(class_id, *corners, difficult=obj.difficult, voc_shift=shift))
        dataset.add_sample(Sample(image, _parse_size(root), boxes), file)
    return dataset


def _get_index_base(corners: Corners) -> int:
    """Return 1 for VOC's inclusive pixel indices. A box with a 0 or a fraction is 0-based."""
    return int(all(value >= 1 and value.is_integer() for value in corners))


def _convert_to_edges(corners: Corners, shift: int) -> Corners:
    x1, y1, x2, y2 = corners
    if x1 == x2 or y1 == y2:  # a zero-area box must not become one pixel wide
        return corners
    return min(x1, x2) - shift, min(y1, y2) - shift, max(x1, x2), max(y1, y2)


def _parse_file(file: Path) -> Element:
    root = read_xml(file, MAX_TEXT_BYTES)
    if root.tag != "annotation":
        raise ValueError(f"not Pascal VOC: expected the root <annotation>, got <{root.tag}>")
    return root


def _parse_objects(element: Element) -> list[_Object]:
    """Parse an <object>, in which some tools put all the boxes of a class."""
    if not (name := element.findtext("name", "").strip()):
        raise ValueError("an <object> has no <name>")
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    objects = []
    for box in element.findall("bndbox"):
        x1, y1, x2, y2 = (_parse_child_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
        objects.append(_Object(name, (x1, y1, x2, y2), _parse_rotation(element), difficult))
    if not objects:
        raise ValueError(f"the <object> {name[:40]} has no <bndbox>, the only supported shape")
    return objects


def _parse_rotation(element: Element) -> float:
    """Return the angle in degrees, which CVAT stores with the unrotated box."""
    for attribute in element.findall("attributes/attribute"):
        if attribute.findtext("name", "").strip() == "rotation":
            return parse_number(attribute.findtext("value"), "rotation")
    return 0


def _parse_child_number(element: Element, path: str) -> float:
    return parse_number(element.findtext(path), path)


def _parse_size(root: Element) -> Size | None:
    try:
        return parse_image_size(
            _parse_child_number(root, "size/width"), _parse_child_number(root, "size/height")
        )
    except ValueError:
        return None
