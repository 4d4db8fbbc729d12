"""Box coordinates are parsed correctly, or the file is rejected with the cause."""

import json

import cv2
import numpy as np
import pytest

from peakbox.datasets import read_dataset
from peakbox.errors import BadParameter
from tests.service.datasets.samples import (
    DOG,
    IMAGE,
    NAMES,
    YOLO,
    build_coco_json,
    build_voc_xml,
    get_named_boxes,
    write_files,
)

XYXY_BOXES = np.array([(20, 10, 120, 60), (130, 50, 180, 90), (150, 10, 190, 40), (10, 70, 40, 95)])
XYWH_BOXES = np.hstack([XYXY_BOXES[:, :2], XYXY_BOXES[:, 2:] - XYXY_BOXES[:, :2]])
CXCYWH_BOXES = np.hstack([XYWH_BOXES[:, :2] + XYWH_BOXES[:, 2:] / 2, XYWH_BOXES[:, 2:]])
IMAGE_SCALE = np.array([200, 100, 200, 100])


def read_label_file(directory, name, text):
    return read_dataset(write_files(directory, {"a.png": IMAGE, "classes.txt": NAMES, name: text}))


def build_coco_with_boxes(boxes, **extra_fields):
    document = json.loads(build_coco_json())
    document["images"][0] |= {"width": 200, "height": 100}
    document["annotations"] = [
        {"image_id": 0, "category_id": 9, "bbox": box, **extra_fields} for box in boxes
    ]
    return json.dumps(document)


def build_yolo_text(rows):
    return "\n".join(" ".join(map(str, (1, *row))) for row in rows)


def get_corners(dataset):
    return [box[1:] for box in get_named_boxes(dataset)]


@pytest.mark.parametrize(
    ("name", "text", "expected_count"),
    [
        ("a.txt", YOLO * 3, 1),
        ("a.xml", (build_voc_xml() * 3).replace("</annotation><annotation>", ""), 1),
        ("a.json", build_coco_with_boxes([[20, 10, 100, 50]] * 3), 3),  # as pycocotools does
    ],
)
def test_duplicate_boxes_are_reported(name, text, expected_count, tmp_path):
    dataset = read_label_file(tmp_path, name, text)
    assert get_named_boxes(dataset) == [DOG] * expected_count
    assert "2 of the boxes in a.png are duplicates" in dataset.issues[0].message


@pytest.mark.parametrize("degrees", [0, 30, 90, 270.5])
@pytest.mark.parametrize("suffix", ["json", "xml"])
def test_cvat_rotated_box_becomes_axis_aligned_bounds(degrees, suffix, tmp_path):
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    texts = {
        "json": build_coco_with_boxes(
            [[20, 10, 100, 50]], attributes={"occluded": False, "rotation": degrees}
        ),
        "xml": build_voc_xml(extra_xml=f"<attributes>{attribute}</attributes>"),
    }
    points = cv2.boxPoints(((70, 35), (100, 50), degrees))
    expected = [[*points.min(0), *points.max(0)]]
    actual = get_corners(read_label_file(tmp_path, f"a.{suffix}", texts[suffix]))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("flag", [(), (2,), (0.9,)])
@pytest.mark.parametrize("count", [2, 4, 5])
def test_keypoints_are_not_parsed_as_polygon(count, flag, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for box in CXCYWH_BOXES / IMAGE_SCALE:
        points = box[:2] + rng.uniform(-0.5, 0.5, (count, 2)) * box[2:]
        rows.append([*box, *(value for point in points for value in (*point, *flag))])
    dataset = read_label_file(tmp_path, "a.txt", build_yolo_text(rows))
    np.testing.assert_allclose(get_corners(dataset), XYXY_BOXES)
    assert (dataset.issues, dataset.notes) == ([], [])


def test_hidden_keypoints_are_minus_one(tmp_path):
    assert get_named_boxes(read_label_file(tmp_path, "a.txt", YOLO.strip() + " -1" * 10)) == [DOG]


@pytest.mark.parametrize("side", [0.02, 0.1, 0.3])
def test_oriented_boxes_are_parsed_as_polygons(side, tmp_path):
    rng = np.random.default_rng(0)
    polygons = [
        cv2.boxPoints((rng.uniform(0.3, 0.7, 2), (side, side / 2), rng.uniform(0, 360)))
        for _ in range(12)
    ]
    dataset = read_label_file(
        tmp_path, "a.txt", build_yolo_text(points.ravel() for points in polygons)
    )
    expected = [[*points.min(0), *points.max(0)] for points in polygons] * IMAGE_SCALE
    np.testing.assert_allclose(get_corners(dataset), expected, atol=1e-2)


def test_ambiguous_long_rows_add_note(tmp_path):
    dataset = read_label_file(tmp_path, "a.txt", "1 0.5 0.5 0.6 0.6 0.3 0.7 0.3 0.3")
    assert "read as outlines" in dataset.notes[0]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        (
            "a.json",
            build_coco_with_boxes(XYXY_BOXES.tolist()),
            "all fit if read as x1, y1, x2 and y2",
        ),
        (
            "a.json",
            build_coco_with_boxes([[170, 50, 50, 20], [50, 85, 20, 28], [180, 9, 38, 9]]),
            "center x",
        ),
        (
            "a.json",
            build_coco_with_boxes((XYWH_BOXES / IMAGE_SCALE).tolist()),
            "appear to be normalized",
        ),
        ("a.xml", build_voc_xml(corners=(0.1, 0.1, 0.6, 0.6)), "appear to be normalized"),
        ("a.txt", build_yolo_text(XYXY_BOXES / IMAGE_SCALE), "x1, y1, x2 and y2"),
    ],
)
def test_wrong_box_format_is_rejected(name, text, expected_message, tmp_path):
    with pytest.raises(BadParameter, match=expected_message):
        read_label_file(tmp_path, name, text)


def test_boxes_may_extend_outside_image(tmp_path):
    boxes = [[150, 50, 90, 90], [-30, 5, 60, 40], [100, 80, 20, 50], [180, -20, 60, 60]]
    assert (
        len(get_named_boxes(read_label_file(tmp_path, "a.json", build_coco_with_boxes(boxes)))) == 4
    )


@pytest.mark.parametrize("empty_bbox", [[], None])
def test_annotation_without_bbox_is_reported(empty_bbox, tmp_path):
    dataset = read_label_file(
        tmp_path, "a.json", build_coco_with_boxes([[20, 10, 100, 50], empty_bbox], attributes=[])
    )
    assert get_named_boxes(dataset) == [DOG]
    assert "one dog in a.png has no bbox" in dataset.issues[0].message


@pytest.mark.parametrize("bbox", [[], None, [0, 0, 0, 0]])
def test_missing_bbox_is_computed_from_polygons(bbox, tmp_path):
    parts = [[20, 30, 50, 10, 40, 40], [100, 50, 120, 55, 110, 60]]
    dataset = read_label_file(
        tmp_path, "a.json", build_coco_with_boxes([bbox, [1, 2, 3, 4]], segmentation=parts)
    )
    assert (get_named_boxes(dataset), dataset.issues) == ([DOG, ("dog", 1, 2, 4, 6)], [])


@pytest.mark.parametrize(
    "segmentation", [[], [[]], [[1, 2, 30, 4, 5, 60, 7]], {"counts": "0PP1", "size": [100, 200]}]
)
def test_non_polygon_segmentation_produces_no_box(segmentation, tmp_path):
    dataset = read_label_file(
        tmp_path,
        "a.json",
        build_coco_with_boxes([[], [20, 10, 100, 50]], segmentation=segmentation),
    )
    assert get_named_boxes(dataset) == [DOG]
    assert "has no bbox" in dataset.issues[0].message


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("gb2312", "狗"), ("Shift_JIS", "犬"), ("euc-kr", "개"), ("UTF-16", "狗"), ("latin-1", "é")],
)
def test_xml_is_read_in_its_declared_encoding(encoding, name, tmp_path):
    text = f"<?xml version='1.0' encoding='{encoding}'?>{build_voc_xml(name)}"
    assert get_named_boxes(read_label_file(tmp_path, "a.xml", text.encode(encoding))) == [
        (name, *DOG[1:])
    ]
