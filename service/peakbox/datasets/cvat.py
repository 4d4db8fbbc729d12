"""CVAT's own XML, "CVAT for images 1.1": one file for all images."""

from collections import Counter
from pathlib import Path, PurePath
from xml.etree.ElementTree import Element

from peakbox.datasets.dataset import (
    MAX_ANNOTATION_FILE_BYTES,
    ClassList,
    Dataset,
    Sample,
    parse_image_size,
)
from peakbox.datasets.image_paths import resolve_image_paths
from peakbox.datasets.masks import compute_rle_bounds
from peakbox.datasets.shapes import (
    Corners,
    Shape,
    build_skipped_shape_notes,
    compute_ellipse_bounds,
    compute_point_bounds,
    compute_rotated_box_bounds,
    convert_shapes_to_boxes,
)
from peakbox.datasets.splits import SplitNotFoundError, is_in_split
from peakbox.datasets.xml_files import parse_number, read_xml
from peakbox.errors import BadParameter
from peakbox.type_aliases import Size

_AREA_TAGS = ("box", "ellipse", "polygon", "mask")
_NON_AREA_TAGS = ("polyline", "points", "cuboid", "skeleton")


def is_cvat(file: Path) -> bool:
    with file.open("rb") as stream:
        return b"<annotations" in stream.read(4096)


def read_cvat(file: Path, images_directory: Path | None, split: str | None) -> Dataset:
    """Read a CVAT file, treating a project's subsets as splits."""
    root = _parse_file(file)
    all_elements = root.findall("image")
    split, selected = _select_split(all_elements, split, file)
    names = [_get_image_path(element) for element in selected]
    files = resolve_image_paths(names, file, images_directory)

    classes = ClassList(_parse_class_names(root))
    dataset = Dataset(
        classes.names, split=split, other_split_image_count=len(all_elements) - len(selected)
    )
    skipped: Counter[str] = Counter()
    for element, image in zip(selected, files, strict=True):
        try:
            shapes = _parse_shapes(element, skipped)
        except ValueError as error:
            dataset.skip_image(file, f"in {image.name}, {error}")
            continue
        dataset.add_sample(
            Sample(image, _parse_size(element), convert_shapes_to_boxes(shapes, classes)), file
        )
    dataset.notes += build_skipped_shape_notes(skipped)
    return dataset


def _parse_file(file: Path) -> Element:
    try:
        root = read_xml(file, MAX_ANNOTATION_FILE_BYTES)
    except ValueError as error:
        raise BadParameter(f"Cannot read {file} as XML: {error}.") from error
    if root.tag == "annotation":
        raise BadParameter(f"{file} is a per-image Pascal VOC file. Pass the dataset directory.")
    if root.find("track") is not None:
        raise BadParameter(f"{file} contains video tracks. Export it as 'CVAT for images 1.1'.")
    if root.tag != "annotations" or root.find("image") is None:
        raise BadParameter(f"{file} is not CVAT XML: expected <image> in <annotations>.")
    return root


def _select_split(
    images: list[Element], split: str | None, file: Path
) -> tuple[str, list[Element]]:
    if split != "all":
        name = split or "val"
        if selected := [
            image for image in images if is_in_split(PurePath(image.get("subset", "")), name)
        ]:
            return name, selected
        if split is not None:
            raise SplitNotFoundError(f"{file} has no subset {split}.")
    return "all", images


def _get_image_path(image: Element) -> str:
    """Return the relative path. A project export has one directory per subset."""
    name, subset = image.get("name", ""), image.get("subset", "").strip()
    return f"{subset}/{name}" if subset else name


def _parse_class_names(root: Element) -> list[str]:
    """Return the class names, except those of tags and shapes that have no area."""
    labels = [
        label
        for label in root.findall("meta/*/labels/label")
        if label.findtext("type") not in ("tag", *_NON_AREA_TAGS)
    ]
    return list(dict.fromkeys(label.findtext("name", "").strip() for label in labels))


def _parse_size(image: Element) -> Size | None:
    try:
        return parse_image_size(*_parse_numbers(image, "width", "height"))
    except ValueError:
        return None


def _parse_shapes(image: Element, skipped: Counter[str]) -> list[Shape]:
    shapes = []
    for element in image:
        if element.get("outside") == "1":  # a tracked object that has left the frame
            skipped["outside"] += 1
        elif element.tag in _AREA_TAGS:
            shapes.append(_parse_shape(element))
        elif element.tag in _NON_AREA_TAGS:
            skipped[element.tag] += 1
        elif element.tag != "tag":  # an image-level label
            raise ValueError(f"the shape <{element.tag[:40]}> is not supported")
    return shapes


def _parse_shape(element: Element) -> Shape:
    if not (label := element.get("label", "").strip()):
        raise ValueError(f"a <{element.tag}> has no label")
    group = element.get("group_id", "").strip()
    is_segmentation = element.tag in ("polygon", "mask")
    return Shape(
        label, _parse_corners(element), None if group in ("", "0") else group, is_segmentation
    )


def _parse_corners(element: Element) -> Corners:
    rotation = parse_number(element.get("rotation", "0"), "rotation")
    if element.tag == "box":
        x1, y1, x2, y2 = _parse_numbers(element, "xtl", "ytl", "xbr", "ybr")
        return compute_rotated_box_bounds((x1, y1, x2, y2), rotation)
    if element.tag == "ellipse":
        x, y, rx, ry = _parse_numbers(element, "cx", "cy", "rx", "ry")
        return compute_ellipse_bounds((x, y), (rx, ry), rotation)
    if element.tag == "mask":
        return _compute_mask_bounds(element)
    pairs = (pair.partition(",") for pair in element.get("points", "").split(";"))
    return compute_point_bounds(
        (parse_number(x, "a point's x"), parse_number(y, "a point's y")) for x, _, y in pairs
    )


def _compute_mask_bounds(mask: Element) -> Corners:
    """Return the mask's tight bounds. Datumaro stores the whole image as its extent."""
    x, y, width = _parse_numbers(mask, "left", "top", "width")
    lengths = [int(parse_number(text, "a run in rle")) for text in mask.get("rle", "").split(",")]
    if width < 1 or min(lengths) < 0:
        raise ValueError("a <mask> has no width, or a run of negative length")
    x1, y1, x2, y2 = compute_rle_bounds(lengths, int(width))
    return x + x1, y + y1, x + x2, y + y2


def _parse_numbers(element: Element, *names: str) -> list[float]:
    return [parse_number(element.get(name), name) for name in names]
