"""The native formats of Label Studio, CVAT and labelme."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from peakbox.datasets import SplitNotFoundError, read_dataset
from peakbox.errors import BadParameter
from tests.service.datasets.samples import DOG, IMAGE, get_named_boxes, write_files

DOG_IN_PERCENT = {"x": 10, "y": 10, "width": 50, "height": 50, "rotation": 0}


def build_region(kind="rectanglelabels", label="dog", **value):
    value = (value or DOG_IN_PERCENT) | ({kind: [label]} if label else {})
    return {"id": "r1", "type": kind, "original_width": 200, "original_height": 100, "value": value}


def build_task(*regions, image="a.png", key="annotations", **extra):
    return {"data": {"image": image}, key: [{"result": regions, **extra}]}


def read_tasks(directory, *tasks, files=("a.png",)):
    write_files(directory, dict.fromkeys(files, IMAGE) | {"project-1.json": json.dumps(tasks)})
    return read_dataset(directory)


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/local-files/?d=photos/day%201/a%2Bb.png", "day 1/a+b.png"),
        ("/data/upload/3/1a2b3c4d-a.png", "images/a.png"),
        ("/data/upload/3/1a2b3c4d-a.png", "images/1a2b3c4d-a.png"),
        ("https://example.com/photos/a%20b.png?signature=1", "a b.png"),
        ("s3://bucket/photos/a.png", "photos/a.png"),
    ],
)
def test_label_studio_urls_resolve_to_files(url, file, tmp_path):
    dataset = read_tasks(tmp_path, build_task(build_region(), image=url), files=[file, "other.png"])
    assert (get_named_boxes(dataset), dataset.samples[0].image) == ([DOG], tmp_path / file)
    assert (dataset.issues, dataset.notes) == ([], [])


@pytest.mark.parametrize(
    "regions",
    [
        [build_region("rectangle", None), build_region("labels")],
        [build_region("polygonlabels", points=[[10, 10], [60, 30], [20, 60]])],
        [build_region(), build_region("keypointlabels", x=1, y=1), build_region("choices")],
        [build_region("ellipselabels", x=35, y=35, radiusX=25, radiusY=25)],
        [
            build_region("ellipse", None, x=35, y=35, radiusX=12.5, radiusY=50, rotation=90),
            build_region("labels"),
        ],
        [
            build_region(
                "vectorlabels", vertices=[{"x": 10, "y": 60}, {"x": 60, "y": 10}], closed=True
            )
        ],
    ],
)
def test_label_studio_regions_produce_boxes(regions, tmp_path):
    assert get_named_boxes(read_tasks(tmp_path, build_task(*regions))) == [DOG]


@pytest.mark.parametrize("has_size", [True, False])
def test_label_studio_rotates_box_about_first_corner(has_size, tmp_path):
    """Compare with `convert_annotation_to_yolo_obb` of label-studio-sdk 2.1.6."""
    corners = np.array([(60, 10), (129.282, 50), (119.282, 67.321), (50, 27.321)])
    rotated = build_region(x=30, y=10, width=40, height=20, rotation=30)
    if not has_size:
        del rotated["original_width"], rotated["original_height"]
    assert get_named_boxes(read_tasks(tmp_path, build_task(rotated))) == [
        ("dog", *corners.min(0), *corners.max(0))
    ]


def test_rotated_ellipse_produces_tight_bounds(tmp_path):
    outline = cv2.ellipse2Poly((7000, 3500), (4000, 1000), 30, 0, 360, 1) / 100
    ellipse = build_region("ellipselabels", x=35, y=35, radiusX=20, radiusY=10, rotation=30)
    ((_, *corners),) = get_named_boxes(read_tasks(tmp_path, build_task(ellipse)))
    np.testing.assert_allclose(corners, [*outline.min(0), *outline.max(0)], atol=0.02)


# From `mask2rle` of label-studio-sdk 2.1.6: two components, one antialiased, and one pixel.
BRUSH_RLE = list(
    bytes.fromhex(
        "00013880391bff1f8f00e031fffc063c0380c7fff018f00e031fffc063c0380c7fff018f008c263808c27b87"
        "5804607dfcfc0309fff030b00c27ffc0c2c0309fff030b00c27ffc0c2c0309fff030b00c27ffc0c2c0309fff"
        "030b00c27ffc0c2c0309fff030b00c27fe"
    )
)


@pytest.mark.parametrize(
    "regions",
    [
        [build_region("brushlabels", format="rle", rle=BRUSH_RLE)],
        [build_region("magicwand", None, rle=BRUSH_RLE), build_region("labels", rle=BRUSH_RLE)],
    ],
)
def test_each_mask_component_produces_box(regions, tmp_path):
    """Compare with the SDK's `generate_contour_from_rle`."""
    dataset = read_tasks(tmp_path, build_task(*regions))
    assert get_named_boxes(dataset) == [("dog", 195, 90, 200, 100), ("dog", 20, 10, 120, 15)]
    assert f"left out: 1 of the kind {regions[0]['type'][:5]}" in dataset.notes[0]


def test_mask_with_literal_run_is_decoded(tmp_path):
    """Decode 2 x 2 pixels of alpha 9 in one literal run, as used for antialiased edges."""
    header = f"{16:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits = header + f"0{1:02b}{15:04b}" + f"{9:032b}" * 4 + "0000"
    mask = build_region("brushlabels", rle=list(int(bits, 2).to_bytes(len(bits) // 8)))
    mask |= {"original_width": 2, "original_height": 2}
    assert get_named_boxes(read_tasks(tmp_path, build_task(mask))) == [("dog", 0, 0, 200, 100)]


@pytest.mark.parametrize(
    ("unsupported", "expected_message"),
    [
        (build_region("bitmasklabels", imageDataURL="data:"), "'bitmasklabels' is not supported"),
        (build_region("brushlabels", rle=BRUSH_RLE[:40]), "truncated"),
        (build_region("brushlabels", rle=BRUSH_RLE) | {"original_width": 100}, "size differs"),
        (build_region("brushlabels", rle=[256]), "malformed"),
        (
            build_region("vector", closed=True, vertices=[{"x": 1, "y": 1, "isBezier": True}]),
            "curved",
        ),
        (build_region("ellipse", None, x=5, y=5, radiusX=1, radiusY=1), "has no label"),
    ],
)
def test_unsupported_region_is_reported_and_image_skipped(unsupported, expected_message, tmp_path):
    dataset = read_tasks(
        tmp_path, build_task(build_region() | {"id": None}, unsupported | {"id": None})
    )
    assert dataset.samples == []
    assert expected_message in dataset.issues[0].message


def test_task_with_multiple_images_is_rejected(tmp_path):
    with pytest.raises(BadParameter, match="on both 'after' and 'before'"):
        read_tasks(
            tmp_path,
            build_task(*(build_region() | {"to_name": tag} for tag in ("before", "after"))),
        )


def test_only_newest_annotation_of_completed_tasks_is_read(tmp_path):
    twice = build_task(build_region(), updated_at="2025-02-01T00:00:00Z")
    twice["annotations"] += build_task(
        build_region(label="cat"), updated_at="2025-01-01T00:00:00Z"
    )["annotations"]
    dataset = read_tasks(
        tmp_path,
        twice | {"predictions": [17]},
        build_task(image="empty.png"),
        build_task(build_region(), image="skipped.png", was_cancelled=True),
        build_task(build_region(), image="unchecked.png", key="predictions"),
        files=["a.png", "empty.png"],
    )
    assert [sample.image.name for sample in dataset.samples] == ["a.png", "empty.png"]
    assert get_named_boxes(dataset) == [DOG]
    assert "2 tasks are skipped or not annotated" in dataset.notes[0]


def test_predictions_are_used_if_no_task_is_annotated(tmp_path):
    dataset = read_tasks(tmp_path, build_task(build_region(), key="predictions"))
    assert get_named_boxes(dataset) == [DOG]
    assert "predictions are read as the labels" in dataset.notes[0]


def build_cvat_xml(*images):
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type><attributes/></label>"
        for name, kind in (("cat", "any"), ("night", "tag"), ("dog", "rectangle"))
    )
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>'
        f"<meta><job><labels>{labels}</labels></job></meta>{''.join(images)}</annotations>"
    )


def build_cvat_image(shapes, name="a.png", extra=""):
    return f'<image id="0" name="{name}" width="200" height="100" {extra}>{shapes}</image>'


BOX = '<box label="dog" occluded="0" xtl="20.00" ytl="10.00" xbr="120.00" ybr="60.00" z_order="0"/>'


@pytest.mark.parametrize(
    "shapes",
    [
        BOX + '<tag label="night"/><points label="dog" points="1,2"/>',
        '<box label="dog" xtl="45" ytl="-15" xbr="95" ybr="85" rotation="90.00"/>',
        '<ellipse label="dog" cx="70" cy="35" rx="25" ry="50" rotation="270"/>',
        '<polygon label="dog" points="20.00,10.00;120.00,30.00;40.00,60.00"/>',
        '<mask label="dog" rle="0, 5000" left="20" top="10" width="100" height="50"/>',
        '<polygon label="dog" group_id="1" points="20,10;30,10;30,20"/>'
        '<polygon label="dog" group_id="1" points="120,60;99,60;99,50"/>',
    ],
)
@pytest.mark.parametrize("input_path", [".", "annotations.xml"])
def test_cvat_shapes_produce_boxes(shapes, input_path, tmp_path):
    write_files(
        tmp_path,
        {"images/a.png": IMAGE, "annotations.xml": build_cvat_xml(build_cvat_image(shapes))},
    )
    dataset = read_dataset(tmp_path / input_path)
    assert (get_named_boxes(dataset), dataset.classes, dataset.issues) == (
        [DOG],
        ["cat", "dog"],
        [],
    )


def test_datumaro_export_matches_source_shapes(tmp_path):
    recorded = (Path(__file__).parent / "recorded/datumaro.xml").read_bytes()
    write_files(
        tmp_path, {"val.xml": recorded, "images/may/två #1.png": IMAGE, "images/empty.png": IMAGE}
    )
    dataset, cat = read_dataset(tmp_path), 'cat <&"猫>'
    assert get_named_boxes(dataset) == [
        (cat, 20, 10.5, 120, 60),
        # The bounds of Datumaro's corners for a rotated box.
        ("dog", 39.019, 26.34, 100.981, 73.66),
        ("dog", 10, 70, 40, 95),  # a polygon
        (cat, 140, 30, 190, 70),  # a mask, saved with the whole image as its frame
        ("dog", 150, 5, 180, 25),  # a box and a polygon in one group
    ]
    assert (len(dataset.samples), dataset.issues) == (2, [])
    assert "1 of the kind outside, 1 of the kind polyline, 1 of the kind points" in dataset.notes[0]


def test_grouped_boxes_are_not_merged_and_unknown_shape_is_reported(tmp_path):
    grouped = BOX.replace("<box", '<box group_id="1"')
    text = build_cvat_xml(
        build_cvat_image(grouped + grouped.replace("120", "99")),
        build_cvat_image("<arc/>", "b.png"),
    )
    dataset = read_dataset(write_files(tmp_path, {"a.png": IMAGE, "b.png": IMAGE, "all.xml": text}))
    assert get_named_boxes(dataset) == [DOG, ("dog", 20, 10, 99, 60)]
    assert "in b.png, the shape <arc>" in dataset.issues[0].message


def test_cvat_subsets_are_splits_and_frame_extension_is_optional(tmp_path):
    text = build_cvat_xml(
        build_cvat_image(BOX.replace("dog", "cat"), "frame_000000", 'subset="Train"'),
        build_cvat_image(BOX, "frame_000000", 'subset="Validation"'),
    )
    files = {f"images/{subset}/frame_000000.PNG": IMAGE for subset in ("Train", "Validation")}
    dataset = read_dataset(write_files(tmp_path, files | {"annotations.xml": text}))
    assert (get_named_boxes(dataset), dataset.samples[0].image.parent.name) == ([DOG], "Validation")
    assert [box[0] for box in get_named_boxes(read_dataset(tmp_path, split="train"))] == ["cat"]
    with pytest.raises(SplitNotFoundError):
        read_dataset(tmp_path, split="test")


def build_labelme_json(*shapes, image="a.png"):
    keys = ("label", "shape_type", "points", "group_id")
    listed = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    return json.dumps({"shapes": listed, "imagePath": image, "imageWidth": 200, "imageHeight": 100})


RECTANGLE = ("dog", "rectangle", [[120, 10], [20, 60]])


@pytest.mark.parametrize(
    ("shapes", "box"),
    [
        ([RECTANGLE, ("dog", "point", [[1, 1]]), ("__ignore__", *RECTANGLE[1:])], DOG),
        ([("dog", None, [[20, 10], [120, 30], [40, 60]])], DOG),
        ([("dog", "polygon", [[20, 10], [30, 20]], 0), ("dog", "polygon", [[120, 60]], 0)], DOG),
        ([("dog", "circle", [[70, 35], [79, 47]])], ("dog", 55, 20, 85, 50)),
        ([("dog", "mask", [[20, 10], [119, 59]])], DOG),
        ([(*RECTANGLE, 3), ("dog", "polygon", [[30, 20], [90, 30], [40, 50]], 3)], DOG),
        ([("dog", "oriented_rectangle", [[20, 35], [70, 10], [120, 35], [70, 60]])], DOG),
    ],
)
def test_labelme_shapes_produce_boxes(shapes, box, tmp_path):
    dataset = read_dataset(
        write_files(tmp_path, {"a.png": IMAGE, "a.json": build_labelme_json(*shapes)})
    )
    assert (get_named_boxes(dataset), dataset.issues) == ([box], [])


@pytest.mark.parametrize("input_path", [".", "drawn", "drawn/a.json"])
def test_labelme_image_path_is_resolved(input_path, tmp_path):
    files = {
        "photos/a.png": IMAGE,
        "drawn/a.json": build_labelme_json(RECTANGLE, image="..\\photos\\a.png"),
    }
    assert get_named_boxes(read_dataset(write_files(tmp_path, files) / input_path)) == [DOG]


@pytest.mark.parametrize("text", ["{", build_labelme_json(("dog", "ellipse", [[1, 1], [9, 9]]))])
def test_invalid_labelme_file_skips_only_its_image(text, tmp_path):
    files = {
        "a.png": IMAGE,
        "a.json": build_labelme_json(RECTANGLE),
        "b.png": IMAGE,
        "b.json": text,
    }
    dataset = read_dataset(write_files(tmp_path, files | {"c.png": IMAGE}))
    assert (get_named_boxes(dataset), dataset.unlabeled_images) == ([DOG], [tmp_path / "c.png"])
    assert [fault.file.name for fault in dataset.issues] == ["b.json"]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("x.xml", build_cvat_xml('<track id="0" label="dog"/>'), "CVAT for images"),
        ("x.xml", "<annotation/>", "per-image Pascal VOC file"),
        ("x.xml", build_cvat_xml()[:60], "as XML"),
        ("x.json", '[{"image": "a.png", "annotation_id": 1}]', "JSON-MIN"),
        ("x.json", '[{"data": {"text": "hello"}, "annotations": [{}]}]', "has 0 images"),
        ("x.json", '[{"image_id": 1, "score": 1}]', "not COCO detection JSON"),
        ("x.json", '[{"data": {"image": "a.png"}', "not valid JSON"),
        ("x.txt", "a.png", "Pass the dataset directory"),
    ],
)
def test_unsupported_file_format_is_rejected(name, text, expected_message, tmp_path):
    with pytest.raises(BadParameter, match=expected_message):
        read_dataset(write_files(tmp_path, {name: text}) / name)
