"""Training data: splits, validation and augmentation."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from peakbox.card import InputSpec, Resize
from peakbox.datasets import Box, Sample
from peakbox.errors import BadParameter
from peakbox.imaging.decode import decode_image
from peakbox_train.augment import AugmentedDataset, collate_examples
from tests.support import shapes
from tests.support.shapes import load_splits
from tests.support.shared import get_test_data_path

TRAIN_AND_VAL = {"train": range(6), "val": range(6, 9)}


def get_seeds(dataset):
    return sorted(int(sample.image.stem) for sample in dataset.samples)


def assert_boxes_match_generated(splits):
    for sample in (*splits.train.samples, *splits.val.samples):
        rows = [
            (shapes.CLASSES.index(splits.labels[b.class_id].lower()), b.x1, b.y1, b.x2, b.y2)
            for b in sample.boxes
        ]
        np.testing.assert_allclose(
            rows, shapes.generate_image(int(sample.image.stem))[1], atol=1e-3
        )


@pytest.mark.parametrize("save", [shapes.save_yolo, shapes.save_voc, shapes.save_coco])
def test_splits_are_read_from_each_format(save, tmp_path):
    splits = load_splits(save(tmp_path, TRAIN_AND_VAL | {"test": [20]}))
    assert (get_seeds(splits.train), get_seeds(splits.val)) == ([*range(6)], [6, 7, 8])
    assert (splits.is_holdout, splits.issues, sorted(splits.labels)) == (False, [], ["box", "disc"])
    assert_boxes_match_generated(splits)


@pytest.mark.parametrize("save", [shapes.save_yolo, shapes.save_voc, shapes.save_coco])
@pytest.mark.parametrize("split", ["", "train"])
def test_holdout_is_used_without_validation_split(save, split, tmp_path):
    splits = load_splits(save(tmp_path, {split: range(20)}))
    assert splits.is_holdout
    assert len(splits.val.samples) == 3
    assert sorted(get_seeds(splits.train) + get_seeds(splits.val)) == [*range(20)]


def test_train_split_defaults_to_remaining_images(tmp_path):
    splits = load_splits(shapes.save_voc(tmp_path, {"": range(9), "val": [0, 1], "test": [2]}))
    assert (get_seeds(splits.train), get_seeds(splits.val)) == ([*range(3, 9)], [0, 1])


@pytest.mark.parametrize(
    ("val", "duplicate_count", "is_holdout"), [([4, 5, 6], 2, False), (range(6), 0, True)]
)
def test_train_and_val_are_disjoint(val, duplicate_count, is_holdout, tmp_path):
    splits = load_splits(shapes.save_voc(tmp_path, {"train": range(6), "val": val}))
    assert not set(get_seeds(splits.train)) & set(get_seeds(splits.val))
    assert (splits.duplicate_count, splits.is_holdout) == (duplicate_count, is_holdout)


def test_duplicates_of_validation_images_are_excluded(tmp_path):
    root = shapes.save_yolo(tmp_path, TRAIN_AND_VAL)
    shutil.copy(root / "images/val/6.png", root / "images/train/60.png")
    shutil.copy(root / "labels/val/6.txt", root / "labels/train/60.txt")
    splits = load_splits(root)
    assert (get_seeds(splits.train), get_seeds(splits.val), splits.duplicate_count) == (
        [*range(6)],
        [6, 7, 8],
        1,
    )


def test_duplicates_of_holdout_images_are_excluded(tmp_path):
    root = shapes.save_yolo(tmp_path, {"": range(10)})
    for file in [*root.glob("*/*")]:
        shutil.copy(file, file.with_stem(str(100 + int(file.stem))))
    splits = load_splits(root)
    train_seeds, val_seeds = (
        {seed % 100 for seed in get_seeds(item)} for item in (splits.train, splits.val)
    )
    assert (train_seeds & val_seeds, len(train_seeds | val_seeds)) == (set(), 10)
    assert splits.duplicate_count == 20 - len(splits.train.samples) - len(splits.val.samples) > 0


def test_dataset_of_identical_images_adds_note(tmp_path):
    root = shapes.save_yolo(tmp_path, {"": range(6)})
    for seed in range(1, 6):
        shutil.copy(root / "images/0.png", root / f"images/{seed}.png")
    splits = load_splits(root)
    assert (len(splits.train.samples), "the AP will mean little" in splits.notes[0]) == (5, True)


def test_external_validation_split_is_used(tmp_path):
    root = shapes.save_yolo(tmp_path / "set", {"": range(6)})
    shapes.save_yolo(tmp_path / "elsewhere", {"": [7, 8]})
    (root / "data.yaml").write_text("train: images\nval: ../elsewhere/images\nnames: [box, disc]")
    splits = load_splits(root)
    assert (get_seeds(splits.train), get_seeds(splits.val), splits.is_holdout) == (
        [*range(6)],
        [7, 8],
        False,
    )
    assert_boxes_match_generated(splits)


@pytest.mark.parametrize("yaml", ["", "train: images\nval: images\nnames: [box, disc]"])
def test_each_yolo_image_is_decoded_once(yaml, tmp_path):
    root = shapes.save_yolo(tmp_path, {"": range(9)} if yaml else TRAIN_AND_VAL)
    (root / "pets.yaml").write_text(yaml)
    with patch("peakbox.imaging.decode.decode_image", wraps=decode_image) as decode_spy:
        splits = load_splits(root)
    assert (decode_spy.call_count, splits.is_holdout, splits.notes) == (9, bool(yaml), [])
    assert_boxes_match_generated(splits)


def test_crowd_annotations_add_note(tmp_path):
    file = shapes.save_coco(tmp_path, {"": range(6)}) / "_annotations.coco.json"
    document = json.loads(file.read_text())
    for annotation in document["annotations"][1::2]:
        annotation["iscrowd"] = 1
    file.write_text(json.dumps(document))
    assert "6 of the 12 boxes have iscrowd=1, and are not trained on" in load_splits(file).notes[0]
    file.write_text(json.dumps(document).replace('"bbox"', '"iscrowd": 1, "bbox"'))
    with pytest.raises(BadParameter, match=r"no box to train on.*iscrowd"):
        load_splits(file)


def test_validation_dataset_may_use_other_class_ids(tmp_path):
    first = shapes.save_coco(tmp_path / "a", {"": range(6)}) / "_annotations.coco.json"
    seed = next(seed for seed in range(6, 20) if shapes.generate_image(seed)[1][0][0] == 1)
    splits = load_splits(first, val=shapes.save_voc(tmp_path / "b", {"": [seed]}))
    assert get_seeds(splits.val) == [seed]
    assert_boxes_match_generated(splits)


def test_class_spellings_merge_unless_both_are_listed(tmp_path):
    def get_class_name(seed, kind):
        return shapes.CLASSES[kind].title() if seed == 3 else shapes.CLASSES[kind]

    typed = shapes.save_voc(tmp_path / "voc", TRAIN_AND_VAL, get_class_name)
    splits = load_splits(typed)
    assert sorted(splits.merged_names) == ["Box is box", "Disc is disc"]
    assert_boxes_match_generated(splits)

    (tmp_path / "names.txt").write_text("disc\nBox\nbox")
    assert load_splits(typed, names=str(tmp_path / "names.txt")).labels == ("disc", "Box", "box")
    assert load_splits(shapes.save_yolo(tmp_path / "yolo", TRAIN_AND_VAL, "aA")).labels == (
        "a",
        "A",
    )


def test_invalid_images_and_labels_are_reported_and_skipped(tmp_path):
    root = shapes.save_voc(tmp_path, {"train": range(8), "val": [8]})
    image_bytes = (root / "JPEGImages/0.png").read_bytes()
    (root / "JPEGImages/0.png").write_bytes(image_bytes[: len(image_bytes) // 2])
    Image.open(root / "JPEGImages/1.png").resize((80, 60)).save(root / "JPEGImages/1.png")
    (root / "Annotations/2.xml").write_text("<annotation><object>")

    def add_boxes(seed, x1, x2, count=1):
        more = "".join(
            f"<object><name>box</name><bndbox><xmin>{x1}</xmin><ymin>5</ymin>"
            f"<xmax>{x2}</xmax><ymax>{9 + number}</ymax></bndbox></object>"
            for number in range(count)
        )
        file = root / f"Annotations/{seed}.xml"
        file.write_text(file.read_text().replace("</annotation>", f"{more}</annotation>"))

    add_boxes(3, 7, 7)
    add_boxes(4, 300, 320)
    add_boxes(5, 1, 9, count=2000)

    splits = load_splits(root)

    messages = {issue.file.name: issue.message for issue in splits.issues}
    expected = {"0.png": "truncated", "1.png": "resized", "2.xml": "skipped", "3.xml": "no area"}
    expected |= {"4.png": "outside", "5.png": "limit is 2,000"}
    assert {name: text for name, text in expected.items() if text in messages.pop(name)} == expected
    assert (messages, get_seeds(splits.train)) == ({}, [3, 4, 6, 7])
    assert_boxes_match_generated(splits)


def test_unreadable_yolo_image_is_skipped(tmp_path):
    root = shapes.save_yolo(tmp_path, TRAIN_AND_VAL)
    (root / "images/train/0.png").write_bytes(b"")
    splits = load_splits(root)
    assert ([item.file.name for item in splits.issues], get_seeds(splits.train)) == (
        ["0.png"],
        [1, 2, 3, 4, 5],
    )


@pytest.mark.parametrize("val", ["../valid", "images/val"])
def test_empty_validation_split_falls_back_to_holdout(val, tmp_path):
    root = shapes.save_yolo(tmp_path, {"train": range(8), "val": []})
    (root / "data.yaml").write_text(f"train: images/train\nval: {val}\nnames: [box, disc]")
    splits = load_splits(root)
    assert (splits.is_holdout, len(splits.issues), len(splits.train.samples)) == (True, 1, 7)


@pytest.mark.parametrize(
    ("directories", "used", "unused"),
    [
        ({"training": range(4), "validation": [4], "testing": [5]}, 5, 1),
        ({"val": range(4), "test": [5]}, 4, 0),
        ({"train station": range(4), "harbour": range(5, 9)}, 4, 4),
    ],
)
def test_test_split_is_excluded_and_unused_images_are_counted(directories, used, unused, tmp_path):
    splits = load_splits(shapes.save_yolo(tmp_path, directories))
    assert (sorted(get_seeds(splits.train) + get_seeds(splits.val)), splits.unused_count) == (
        [*range(used)],
        unused,
    )


def test_label_file_with_split_name_is_not_image_list(tmp_path):
    root = shapes.save_yolo(tmp_path, {"": range(5)})
    for file in [*root.glob("*/*")]:
        file.rename(root / file.name.replace("0", "test").replace("1", "train"))
    for directory in ("images", "labels"):
        (root / directory).rmdir()
    splits = load_splits(root)
    assert (len(splits.train.samples), len(splits.val.samples)) == (4, 1)


def test_unlabeled_yolo_images_are_background_unless_majority(tmp_path):
    root = shapes.save_yolo(tmp_path, TRAIN_AND_VAL)
    (root / "labels/train/0.txt").unlink()
    splits = load_splits(root)
    assert (splits.train.samples[0].boxes, len(splits.train.samples)) == ([], 6)
    assert "no objects" in splits.issues[0].message
    for seed in (1, 2, 3):
        (root / f"labels/train/{seed}.txt").unlink()
    with pytest.raises(BadParameter, match="4 of the 6 images have no label file"):
        load_splits(root)


def test_validation_dataset_inherits_or_shares_class_names(tmp_path):
    first = shapes.save_yolo(tmp_path / "a", {"": range(6)})
    second = shapes.save_yolo(tmp_path / "b", {"": [7]}, ["cat", "dog"])
    with pytest.raises(BadParameter, match="No validation image has a box of a class"):
        load_splits(first, second)
    (second / "classes.txt").unlink()
    assert_boxes_match_generated(load_splits(first, second))


def test_roboflow_supercategory_is_dropped_and_orphan_boxes_are_reported(tmp_path):
    file = shapes.save_coco(tmp_path, {"": range(6)}) / "_annotations.coco.json"
    document = json.loads(file.read_text())
    classes = [item | {"supercategory": "shapes"} for item in document["categories"]]
    document["categories"] = [{"id": 0, "name": "shapes", "supercategory": "none"}, *classes]
    del document["images"][0]
    file.write_text(json.dumps(document))
    splits = load_splits(file)
    assert splits.labels == shapes.CLASSES
    assert [issue.message for issue in splits.issues] == ["2 boxes have an unknown image_id."]


def test_insufficient_training_data_is_rejected(tmp_path):
    with pytest.raises(BadParameter, match="at least 3"):
        load_splits(shapes.save_yolo(tmp_path / "few", {"": range(2)}))
    root = shapes.save_yolo(tmp_path / "empty", TRAIN_AND_VAL)
    for file in root.glob("labels/train/*"):
        file.write_text("")
    with pytest.raises(BadParameter, match="no box to train on"):
        load_splits(root)


def test_excessive_class_count_is_rejected(tmp_path):
    root = shapes.save_yolo(tmp_path, TRAIN_AND_VAL)
    (root / "classes.txt").unlink()
    (root / "labels/train/0.txt").write_text("99999 0.5 0.5 0.1 0.1")
    with pytest.raises(BadParameter, match="100,000 classes, up to 99999"):
        load_splits(root)


def test_fingerprint_depends_on_labels_but_not_location(tmp_path):
    root = shapes.save_yolo(tmp_path / "a", TRAIN_AND_VAL)
    moved = shutil.copytree(root, tmp_path / "b")
    assert load_splits(moved).compute_fingerprint() == load_splits(root).compute_fingerprint()
    (moved / "labels/val/6.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert load_splits(moved).compute_fingerprint() != load_splits(root).compute_fingerprint()


def test_bccd_zero_area_boxes_are_reported():
    splits = load_splits(get_test_data_path("data/bccd"))
    assert (len(splits.train.samples), len(splits.val.samples)) == (205, 87)
    names = sorted(issue.file.name for issue in splits.issues)
    assert names == ["BloodImage_00338.xml", "BloodImage_00343.xml"]


@pytest.mark.parametrize(
    ("resize", "scale"),
    [
        (Resize(mode="fit"), 1),
        (Resize(mode="fit", filter="warp"), 1),
        (Resize(mode="stretch"), 1),
        (Resize(mode="short-side", anchor="top-left", step=32), 1),
        (Resize(mode="fit"), 12),  # decoded at a reduced size
    ],
)
def test_augmented_box_stays_aligned_with_object(resize, scale, tmp_path):
    pixels = np.zeros((120, 160, 3), np.uint8)
    pixels[20:70, 10:50] = 255
    Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)).save(tmp_path / "a.jpg")
    crowd = Box(0, 90, 90, 100, 100, crowd=True)
    box = Box(3, *(scale * value for value in (10, 20, 50, 70)))
    sample = Sample(tmp_path / "a.jpg", (160 * scale, 120 * scale), [box, crowd])
    examples = AugmentedDataset([sample], InputSpec(width=128, height=96, resize=resize), "both")
    torch.manual_seed(0)

    batch = collate_examples([examples[0] for _ in range(40)])

    present = batch.targets.is_valid[:, 0]
    assert batch.targets.classes.shape[1] == 1
    assert set(batch.targets.classes[present, 0].tolist()) == {3}
    assert present.sum() > 30
    for image, (corners,) in zip(batch.images[present], batch.targets.boxes[present], strict=True):
        ys, xs = (image[..., 0] > 100).nonzero().T
        np.testing.assert_allclose(
            corners, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.2
        )
    centers = batch.targets.boxes[present, 0].view(-1, 2, 2).mean(1)
    assert {(bool(x > 64), bool(y > 48)) for x, y in centers} == {
        (a, b) for a in (0, 1) for b in (0, 1)
    }
    assert len(set(map(tuple, batch.regions.tolist()))) > 20


@pytest.mark.parametrize("size", [(1, 1), (30_000, 2), (3, 900)])
def test_extreme_aspect_ratio_produces_valid_example(size, tmp_path):
    Image.new("RGB", size, "white").save(tmp_path / "a.png")
    spec = InputSpec(width=64, height=64, resize=Resize(mode="fit", fill=(9, 9, 9)))
    examples = AugmentedDataset(
        [Sample(tmp_path / "a.png", size, [Box(0, 0, 0, *size)])], spec, "both"
    )
    torch.manual_seed(0)
    for image, region, rows in (examples[0] for _ in range(20)):
        x1, y1, x2, y2 = region.tolist()
        assert (image[..., 0] > 9).sum() == (x2 - x1) * (y2 - y1) > 0
        np.testing.assert_allclose(rows[:, :4], [[x1, y1, x2, y2]], atol=1e-3)
