"""Resolution of splits and annotated paths to image files."""

import json
import unicodedata
import zipfile

import pytest

from peakbox.datasets import read_dataset
from peakbox.errors import BadParameter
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

TRAINING = {"set/images/a.png": IMAGE, "set/labels/a.txt": OTHER_YOLO}
ELSEWHERE = {"elsewhere/images/a.png": IMAGE, "elsewhere/labels/a.txt": YOLO}


def build_data_yaml(text):
    return {"set/data.yaml": f"{text}\nnames: [cat, dog]\n"}


def assert_one_dog(dataset):
    assert (get_named_boxes(dataset), dataset.issues, dataset.unlabeled_images) == ([DOG], [], [])


@pytest.mark.parametrize("input_path", ["set", "set/data.yaml"])
@pytest.mark.parametrize(
    "val",
    [
        "../elsewhere/images",
        "../elsewhere",
        "..\\elsewhere\\images\\",
        "TOP/elsewhere/images",
        "[TOP/elsewhere/images]",
        "absolute.txt",
        "relative.txt",
    ],
)
def test_split_outside_dataset_root_is_resolved(input_path, val, tmp_path):
    lists = {
        "set/absolute.txt": str(tmp_path / "elsewhere/images/a.png"),
        "set/relative.txt": "../elsewhere/images/a.png",
    }
    config = build_data_yaml(f"train: images\nval: {val}".replace("TOP", str(tmp_path)))
    write_files(tmp_path, TRAINING | ELSEWHERE | lists | config)
    assert_one_dog(read_dataset(tmp_path / input_path))
    assert [
        box[0] for box in get_named_boxes(read_dataset(tmp_path / input_path, split="train"))
    ] == ["cat"]


@pytest.mark.parametrize("val", ["../elsewhere/images", "/gone/val/images", "D:\\val\\images", "x"])
@pytest.mark.parametrize("train", ["images", "/old/set/images"])
def test_missing_split_does_not_resolve_to_training_images(train, val, tmp_path):
    write_files(tmp_path, TRAINING | build_data_yaml(f"train: {train}\nval: {val}"))
    with pytest.raises(BadParameter, match="no such directory"):
        read_dataset(tmp_path / "set")


def test_missing_image_does_not_resolve_to_other_split(tmp_path):
    training = {"train/a.png": IMAGE, "train/a.txt": YOLO}
    for number, files in enumerate(
        [
            training | {"valid.txt": "data/valid/a.png"},
            {"train/a.png": IMAGE, "val.json": build_coco_json("a.png")},
            {"masks/a.png": IMAGE, "labels.json": build_coco_json("a.jpg")},
        ]
    ):
        with pytest.raises(BadParameter, match="are missing"):
            read_dataset(write_files(tmp_path / str(number), files))


@pytest.mark.parametrize(
    "paths",
    [
        "path: /home/someone/set/data\ntrain: train/images\nval: val/images",
        "path: data\ntrain: train/images\nval: val/images",
        "train: data/train/images\nval: /content/drive/data/val/images",
        "Train: C:\\data\\train\\images\nVal: C:\\data\\val\\images\ntest: null",
    ],
)
@pytest.mark.parametrize("input_path", ["set", "set/data.yaml"])
def test_paths_from_other_machine_are_resolved(paths, input_path, tmp_path):
    files = {"set/data/train/images/a.png": IMAGE, "set/data/train/labels/a.txt": OTHER_YOLO}
    files |= {"set/data/val/images/a.png": IMAGE, "set/data/val/labels/a.txt": YOLO}
    assert_one_dog(read_dataset(write_files(tmp_path, files | build_data_yaml(paths)) / input_path))


def test_val_equal_to_train_is_reported_as_train(tmp_path):
    dataset = read_dataset(
        write_files(tmp_path, TRAINING | build_data_yaml("train: images\nval: images")) / "set"
    )
    assert dataset.split == "train"
    assert "training images" in dataset.notes[0]


@pytest.mark.parametrize("config", [{}, build_data_yaml("train: images/train\nval: images/val")])
def test_symlinks_are_followed_once_and_hidden_directories_skipped(config, tmp_path):
    files = {"set/images/train/a.png": IMAGE, "set/labels/train/a.txt": OTHER_YOLO}
    files |= {"set/classes.txt": NAMES, "set/images/train/.ipynb_checkpoints/a.png": IMAGE}
    root = write_files(tmp_path, files | ELSEWHERE | config) / "set"
    (root / "images/val").symlink_to(tmp_path / "elsewhere/images")
    (root / "labels/val").symlink_to(tmp_path / "elsewhere/labels")
    (root / "images/again").symlink_to(root / "images/train")
    (root / "images/train/up").symlink_to(tmp_path)
    assert_one_dog(read_dataset(root))
    all_splits = read_dataset(root, split="all")
    assert (sorted(box[0] for box in get_named_boxes(all_splits)), all_splits.unlabeled_images) == (
        ["cat", "dog"],
        [],
    )


def build_two_image_coco(first, second):
    document = json.loads(build_coco_json(first))
    document["images"].append({"id": 1, "file_name": second})
    return json.dumps(document)


@pytest.mark.parametrize(
    ("annotated_path", "actual_path"),
    [
        ("..\\old\\b.png", "b.png"),
        ("/old/set/day2/a.png", "day2/a.png"),
        ("B.PNG", "b.png"),
        ("b%201.png", "b 1.png"),
        (unicodedata.normalize("NFD", "é.png"), "é.png"),
    ],
)
def test_local_and_foreign_paths_can_be_mixed(annotated_path, actual_path, tmp_path):
    write_files(
        tmp_path,
        {
            "a.png": IMAGE,
            actual_path: IMAGE,
            "labels.json": build_two_image_coco("a.png", annotated_path),
        },
    )
    actual = [sample.image for sample in read_dataset(tmp_path).samples]
    assert actual == [tmp_path / "a.png", tmp_path / actual_path]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        (
            {"a.png": IMAGE, "x.json": build_two_image_coco("/old/1/a.png", "/old/2/a.png")},
            "are missing",
        ),
        (
            {"a.png": IMAGE, "x.json": build_two_image_coco("a.png", "day2/a.png")},
            "such as day2/a.png",
        ),
        (
            {"1/a.png": IMAGE, "2/a.png": IMAGE, "x.json": build_coco_json("/old/a.png")},
            "ambiguous path",
        ),
    ],
)
def test_ambiguous_path_is_rejected(files, expected_message, tmp_path):
    with pytest.raises(BadParameter, match=expected_message):
        read_dataset(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("slide 6", "slide%206"),
        ("lame_é", "lame_%C3%A9"),
        ("é", unicodedata.normalize("NFD", "é")),
        ("100%25", "100%25"),
    ],
)
def test_label_file_name_is_normalized(image, label, tmp_path):
    files = {f"images/{split}/{image}.png": IMAGE for split in ("train", "val")}
    files |= {f"labels/train/{label}.txt": OTHER_YOLO, f"labels/val/{label}.txt": YOLO}
    assert_one_dog(read_dataset(write_files(tmp_path, files | {"classes.txt": NAMES})))


def test_stem_label_file_takes_precedence(tmp_path):
    files = {"a.png": IMAGE, "a.txt": YOLO, "a.png.txt": OTHER_YOLO, "classes.txt": NAMES}
    dataset = read_dataset(write_files(tmp_path, files))
    assert get_named_boxes(dataset) == [DOG]
    assert [fault.message for fault in dataset.issues] == ["a.txt is read instead."]

    shared_stem = read_dataset(write_files(tmp_path, {"a.jpg": IMAGE}))
    assert ([box[0] for box in get_named_boxes(shared_stem)], shared_stem.issues) == (
        ["dog", "cat"],
        [],
    )


def test_labels_next_to_images_do_not_override_requested_labels(tmp_path):
    files = {"new/a.txt": YOLO, "new/classes.txt": NAMES, "photos/b.txt": OTHER_YOLO}
    files |= {"photos/a.png": IMAGE, "photos/b.png": IMAGE, "photos/a.xml": build_voc_xml("cat")}
    assert get_named_boxes(
        read_dataset(write_files(tmp_path, files) / "new", tmp_path / "photos")
    ) == [DOG]


def test_image_name_may_equal_stem_of_other_image(tmp_path):
    files = {"a.jpg": IMAGE, "a.jpg.txt": YOLO, "a.jpg.png": IMAGE, "a.jpg.png.txt": OTHER_YOLO}
    dataset = read_dataset(write_files(tmp_path, files | {"classes.txt": NAMES}))
    assert ([box[0] for box in get_named_boxes(dataset)], dataset.issues) == (["dog", "cat"], [])


def test_directory_with_only_an_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("a.png", IMAGE)
    with pytest.raises(BadParameter, match=r"export\.zip is an archive\. Pass its path"):
        read_dataset(tmp_path)
