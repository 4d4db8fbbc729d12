"""Dataset layouts, label file parsing and class matching."""

from collections import Counter

import pytest
import supervision
from PIL import Image

from peakbox.datasets import SplitNotFoundError, read_dataset
from peakbox.datasets.matching import match_classes
from peakbox.errors import BadParameter
from peakbox.label_sets import COCO
from tests.service.datasets.samples import (
    DOG,
    IMAGE,
    NAMES,
    OTHER_YOLO,
    YOLO,
    build_coco_json,
    build_voc_xml,
    get_named_boxes,
    write_files,
)
from tests.support.blobs import encode_image
from tests.support.shared import get_test_data_path

ULTRALYTICS = {
    "images/val/a.png": IMAGE,
    "labels/val/a.txt": YOLO,
    "images/train/a.png": IMAGE,
    "labels/train/a.txt": OTHER_YOLO,
    "pets.yaml": "path: /content/pets\ntrain: images/train\nval: images/val # few\ntest:\n"
    "names:\n  0: cat\n  1: dog\n",
}
DEVKIT = {
    "JPEGImages/a.JPG": IMAGE,
    "Annotations/a.xml": build_voc_xml(),
    "JPEGImages/b.jpg": IMAGE,
    "Annotations/b.xml": build_voc_xml("cat"),
    "SegmentationClass/a.png": IMAGE,
    "ImageSets/Main/val.txt": "\ufeffa \r\n\r\n",
    "ImageSets/Main/train.txt": "b\n",
}
LAYOUTS = {
    "labelImg, YOLO": (".", {"a.png": IMAGE, "a.txt": YOLO, "classes.txt": NAMES}),
    "labelImg, VOC": (".", {"a.png": IMAGE, "A.XML": build_voc_xml()}),
    "Label Studio, YOLO": (
        ".",
        {"images/a.png": IMAGE, "labels/a.txt": YOLO, "classes.txt": NAMES, "notes.json": "{}"},
    ),
    "Label Studio, COCO": (
        ".",
        {"images/a.png": IMAGE, "result.json": build_coco_json("/data/up/a.png")},
    ),
    "Ultralytics": (".", ULTRALYTICS),
    "Ultralytics, by its YAML": ("pets.yaml", ULTRALYTICS),
    "Ultralytics, by its labels": ("labels/val", ULTRALYTICS),
    "Roboflow, YOLO": (
        ".",
        {
            "valid/images/a.rf.1.png": IMAGE,
            "valid/labels/a.rf.1.txt": YOLO,
            "train/images/b.rf.2.png": IMAGE,
            "train/labels/b.rf.2.txt": OTHER_YOLO,
            "README.roboflow.txt": "Exported on 1 May.\n",
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: ['cat', 'dog']\n",
        },
    ),
    "Roboflow, VOC": (
        ".",
        {
            "valid/a.png": IMAGE,
            "valid/a.xml": build_voc_xml(),
            "test/a.png": IMAGE,
            "test/a.xml": build_voc_xml("cat"),
        },
    ),
    "Roboflow, COCO": (
        ".",
        {
            "valid/a.png": IMAGE,
            "valid/_annotations.coco.json": build_coco_json(),
            "train/_annotations.coco.json": build_coco_json(),
        },
    ),
    "CVAT, YOLO": (
        ".",
        {
            "obj_train_data/a.png": IMAGE,
            "obj_train_data/a.txt": YOLO,
            "obj.names": NAMES,
            "train.txt": "data/obj_train_data/a.png\n",
        },
    ),
    "Darknet": (
        ".",
        {
            **{"x/a.png": IMAGE, "x/a.txt": OTHER_YOLO, "y/a.png": IMAGE, "y/a.txt": YOLO},
            **{"pets.names": NAMES, "valid.txt": "C:\\darknet\\data\\y\\a.png\r\n"},
        },
    ),
    "VOC's own": (".", DEVKIT),
    "VOC's own, in its wrapper": (".", {f"VOC2007/{name}": DEVKIT[name] for name in DEVKIT}),
    "names of the greatest length": (
        ".",
        {"a" * 251 + ".png": IMAGE, "a" * 251 + ".xml": build_voc_xml()},
    ),
    "COCO, beside other JSON": (
        ".",
        {"a.png": IMAGE, "all.json": build_coco_json(), "camera.json": "{}"},
    ),
    "COCO's own": (
        "annotations/instances_val2017.json",
        {"annotations/instances_val2017.json": build_coco_json(), "val2017/a.png": IMAGE},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_produce_same_box(layout, tmp_path):
    path, files = LAYOUTS[layout]
    dataset = read_dataset(write_files(tmp_path, files) / path)
    assert (get_named_boxes(dataset), dataset.issues, dataset.unlabeled_images) == ([DOG], [], [])
    assert dataset.samples[0].image.read_bytes() == IMAGE


@pytest.mark.parametrize("files", [ULTRALYTICS, DEVKIT])
def test_split_is_selected_by_name(files, tmp_path):
    write_files(tmp_path, files)
    assert read_dataset(tmp_path).split == "val"
    assert [box[0] for box in get_named_boxes(read_dataset(tmp_path, split="train"))] == ["cat"]
    assert len(read_dataset(tmp_path, split="all").samples) == 2
    with pytest.raises(BadParameter, match="no split test"):
        read_dataset(tmp_path, split="test")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff\r\n1\t0.35  0.35 0.5 0.5 \r\n\r\n"),
        ("a.txt", "1,0.35,0.35,0.5,0.5\n,,,,\n"),
        ("a.txt", "1, 0.35, 0.35, 0.5, 0.5"),
        ("a.txt", "1;0,35;0,35;0,5;0,5"),
        ("a.txt", "1 0,35 0,35 0,5 0,5"),
        ("a.txt", "class x y w h\n# checked\n1.0 3.5e-1 .35 0.5 0.5 # the dog"),
        ("a.txt", "1 0.35 0.35 0.5 0.5 0.97"),
        ("a.txt", "1 0.1 0.1 0.6 0.2 0.3 0.6"),
        ("a.png.txt", YOLO),
        ("a.xml", "\ufeff" + build_voc_xml(" dog\r\n", ("21.0", " 11 ", "120,0", "6e1"))),
        ("a.xml", '\n<?xml version="1.0"?>' + build_voc_xml(corners=(120, 60, 21, 11))),
        ("a.xml", build_voc_xml().replace("annotation", "Annotation").replace("xmin", "XMIN")),
        (
            "a.xml",
            build_voc_xml().replace("<annotation>", '<annotation xmlns="urn:voc" verified="yes">'),
        ),
        (
            "a.xml",
            build_voc_xml(extra_xml="<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>"),
        ),
        (
            "a.xml",
            build_voc_xml()
            .replace("<object>", "<all><object>")
            .replace("</object>", "</object></all>"),
        ),
        ("a.json", build_coco_json(bbox=["120", 60, -100, -50])),
    ],
)
def test_label_file_syntax_variants_are_parsed(name, text, tmp_path):
    dataset = read_dataset(
        write_files(tmp_path, {"a.png": IMAGE, name: text, "classes.txt": NAMES})
    )
    assert (get_named_boxes(dataset), dataset.issues) == ([DOG], [])


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("b.txt", YOLO + "1 0.3 0.3 0.5", "line 2 is not five numbers"),
        ("b.txt", "dog 0.3 0.3 0.5 0.5", "line 1 is not five numbers"),
        ("b.txt", "1 nan 0.3 0.5 0.5", "not five numbers"),
        ("b.txt", "some words", "not five numbers"),
        ("b.txt", "2 0.3 0.3 0.5 0.5", "class 2, and the classes are 0 to 1"),
        ("b.txt", "1 70 35 100 50", "Divide pixels"),
        ("b.txt", YOLO.encode("utf-16"), "UTF-8"),
        ("b.xml", build_voc_xml()[:50], "line 1"),
        ("b.xml", build_voc_xml(""), "no <name>"),
        ("b.xml", build_voc_xml(corners=(1, 2, "", 4)), "xmax is '', not a number"),
        ("b.xml", build_voc_xml(corners=(1, 2, "1,024", 4)), "thousands or decimals"),
        ("b.xml", build_voc_xml().replace("bndbox", "robndbox"), "dog has no <bndbox>"),
        ("b.xml", "<annotations/>", "not Pascal VOC"),
        ("c.xml", build_voc_xml(), "no image"),
    ],
)
def test_invalid_label_file_is_reported_and_image_skipped(name, text, expected_message, tmp_path):
    valid_files = {"a.txt": YOLO} if name.endswith("txt") else {"a.xml": build_voc_xml()}
    write_files(
        tmp_path, {"a.png": IMAGE, "b.png": IMAGE, name: text, "classes.txt": NAMES, **valid_files}
    )
    dataset = read_dataset(tmp_path)
    (issue,) = dataset.issues
    assert (issue.file.name, len(dataset.samples), get_named_boxes(dataset)) == (name, 1, [DOG])
    assert expected_message in issue.message


@pytest.mark.parametrize("edges", [(0, 5, 9, 9), (2.5, 5, 9, 9)])
def test_zero_based_voc_box_does_not_shift_others(edges, tmp_path):
    files = {
        "a.xml": build_voc_xml(corners=(21, 11, 120, 60)),
        "b.xml": build_voc_xml(corners=edges),
    }
    dataset = read_dataset(write_files(tmp_path, {"a.png": IMAGE, "b.png": IMAGE, **files}))
    assert get_named_boxes(dataset) == [DOG, ("dog", *edges)]


def test_voc_fractions_imply_zero_based_and_object_may_have_two_boxes(tmp_path):
    second = "<bndbox><xmin>3</xmin><ymin>4.5</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    text = build_voc_xml(corners=(20.25, 10, 120, 60), extra_xml=second)
    dataset = read_dataset(write_files(tmp_path, {"a.png": IMAGE, "a.xml": text}))
    assert get_named_boxes(dataset) == [("dog", 3, 4.5, 9, 9), ("dog", 20.25, 10, 120, 60)]


def test_image_labeled_in_other_format_is_not_background(tmp_path):
    labelme_json = (
        '{"imagePath": "b.png", "shapes": [{"label": "dog", "points": [[1, 1], [9, 9]]}]}'
    )
    files = {
        "a.png": IMAGE,
        "a.txt": YOLO,
        "classes.txt": NAMES,
        "b.png": IMAGE,
        "b.json": labelme_json,
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert (len(dataset.samples), get_named_boxes(dataset), dataset.unlabeled_images) == (
        1,
        [DOG],
        [],
    )
    assert [issue.file.name for issue in dataset.issues] == ["b.json"]
    assert "Keep one format" in dataset.notes[0]


@pytest.mark.parametrize("name", ["val", "test", "labels"])
@pytest.mark.parametrize("text", [OTHER_YOLO, ""])
def test_label_file_is_not_mistaken_for_split_list_or_names(name, text, tmp_path):
    files = {"photos/a.png": IMAGE, f"photos/{name}.png": IMAGE, "out/a.txt": YOLO}
    write_files(tmp_path, files | {f"out/{name}.txt": text, "out/data.yaml": "names: [cat, dog]"})
    dataset = read_dataset(tmp_path / "out", tmp_path / "photos")
    assert (len(dataset.samples), get_named_boxes(dataset)[0]) == (2, DOG)
    with pytest.raises(SplitNotFoundError):
        read_dataset(tmp_path / "out", tmp_path / "photos", "test")


def test_unpaired_label_file_does_not_match_image_in_other_split(tmp_path):
    files = ULTRALYTICS | {"images/val/b.png": IMAGE, "labels/train/b.txt": OTHER_YOLO}
    dataset = read_dataset(write_files(tmp_path, files))
    assert (get_named_boxes(dataset), dataset.unlabeled_images) == (
        [DOG],
        [tmp_path / "images/val/b.png"],
    )


@pytest.mark.parametrize(
    ("more", "expected_message"),
    [
        ({"a.jpg": IMAGE}, "a.txt: this file is used for both a.jpg and a.png"),
        ({"b.png": IMAGE, "all.json": build_coco_json()}, "all.json: ignored"),
    ],
)
def test_ambiguous_label_files_are_reported(more, expected_message, tmp_path):
    (issue,) = read_dataset(write_files(tmp_path, {"a.png": IMAGE, "a.txt": YOLO} | more)).issues
    assert expected_message in str(issue)


def test_fallback_to_all_images_adds_note(tmp_path):
    write_files(tmp_path, {name.replace("val", "test"): DEVKIT[name] for name in DEVKIT})
    assert "those for training too" in read_dataset(tmp_path).notes[0]
    assert read_dataset(tmp_path, split="all").notes == []


def test_duplicate_image_entry_is_reported(tmp_path):
    text = build_coco_json().replace('"images": [', '"images": [{"id": 7, "file_name": "a.png"}, ')
    dataset = read_dataset(write_files(tmp_path, {"a.png": IMAGE, "all.json": text}))
    assert "a.png is listed 2 times" in dataset.issues[0].message


def test_yolo_image_with_empty_or_missing_label_file_is_background(tmp_path):
    tmp_path = write_files(tmp_path, {"classes.txt": "another\nset's"}) / "set"
    write_files(
        tmp_path, {"a.png": IMAGE, "a.txt": YOLO, "b.png": IMAGE, "b.txt": "", "c.png": IMAGE}
    )
    dataset = read_dataset(tmp_path)
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0, 0]
    assert (dataset.classes, dataset.unlabeled_images) == (["0", "1"], [tmp_path / "c.png"])
    assert get_named_boxes(read_dataset(tmp_path, names="coco"))[0][0] == "bicycle"


def test_yolo_applies_exif_orientation_and_kpt_shape(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "a.jpg": encode_image(Image.new("RGB", (100, 200)), "JPEG", exif=exif),
        "a.txt": YOLO.strip() + " 0.9 0.9 0.8 0.8",
        "data.yaml": "kpt_shape: [2, 2]\nnames: [cat, dog]",
    }
    assert get_named_boxes(read_dataset(write_files(tmp_path, files))) == [DOG]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.png": IMAGE}, "no COCO, Label Studio or CVAT file, and no VOC"),
        ({"a.json": build_coco_json("b.png")}, "1 of the 1 images listed in .* are missing"),
        ({"a.json": build_coco_json(), "b.json": build_coco_json()}, "Pass the one to read"),
        ({"a.png": IMAGE, "a.txt": YOLO, "classes.txt": "Classes\n" + NAMES}, "like a header"),
        (
            {"a.png": IMAGE, "train.json": build_coco_json(), "val.json": ""},
            "val.json is not valid JSON",
        ),
        ({"a.json": "[]"}, "not COCO detection JSON"),
        (DEVKIT | {"ImageSets/Main/val.txt": "a\nlost\n"}, "missing, such as lost"),
        (ULTRALYTICS | {"pets.yaml": "val: elsewhere\nnames: [a, b]"}, "names elsewhere"),
    ],
)
def test_unreadable_dataset_error_names_cause(files, expected_message, tmp_path):
    with pytest.raises(BadParameter, match=expected_message):
        read_dataset(write_files(tmp_path, files))


def test_bccd_matches_supervision_except_zero_area_boxes():
    root = get_test_data_path("data/bccd")
    reference = supervision.DetectionDataset.from_pascal_voc(
        str(root / "JPEGImages"), str(root / "Annotations")
    )
    expected = Counter(
        (reference.classes[id], *box)
        for detections in reference.annotations.values()
        for id, box in zip(detections.class_id, detections.xyxy, strict=True)
        if box[2] > box[0] + 1
    )

    dataset = read_dataset(root, split="all")

    assert (len(dataset.samples), Counter(get_named_boxes(dataset))) == (292, expected)
    assert ["has no area" in issue.message for issue in dataset.issues] == [True, True]
    listed = (root / "ImageSets/Main/val.txt").read_text().split()
    assert [sample.image.stem for sample in read_dataset(root).samples] == sorted(listed)


def test_darknet_class_names_match_coco():
    darknet = get_test_data_path("data/weights/darknet-cfg/coco.names").read_text().splitlines()
    assert darknet != list(COCO)
    assert match_classes(darknet[::-1], COCO).model_to_dataset == {id: 79 - id for id in range(80)}


def test_class_spellings_merge_unless_model_distinguishes_them():
    assert match_classes(["Dog", "cat", "dog"], ["DOG"]).canonical_ids == [0, 1, 0]
    letters = match_classes(["A", "a"], ["a", "A"])
    assert (letters.model_to_dataset, letters.canonical_ids) == ({0: 1, 1: 0}, [0, 1])
    with pytest.raises(BadParameter, match="--labels"):
        match_classes(["0", "1"], ["cat"])
