"""The validation images that training holds out of a dataset with no validation split."""

import numpy as np
import pytest

from peakbox.datasets import read_dataset
from peakbox_train.run_directory import RunDirectory
from tests.support import shapes


def save_images(root, seeds_by_name, get_class_id=lambda name: 0):
    """Save a YOLO dataset. Images with one seed are near-duplicates, like a video's frames."""
    for index, (name, seed) in enumerate(seeds_by_name.items()):
        (root / name).parent.mkdir(exist_ok=True)
        image = shapes.generate_image(seed)[0]
        image.putpixel((index, 0), (0, 0, 0))
        image.save(root / f"{name}.png")
        (root / f"{name}.txt").write_text(f"{get_class_id(name)} 0.5 0.5 0.25 0.25")
    return root


def list_names(dataset, root):
    return [sample.image.relative_to(root).with_suffix("").as_posix() for sample in dataset.samples]


@pytest.mark.parametrize(
    "pattern",
    [
        "clip{clip}_{frame:04}",
        "clip{clip}/frame_{frame}",
        "clip{clip}_mp4-{frame}_jpg.rf.{frame}a{clip}",
        "{frame:04x}abcd-clip{clip}_{frame}",
    ],
)
def test_no_clip_is_in_both_splits(pattern, tmp_path):
    clips = {pattern.format(clip=c, frame=f): c for c in range(6) for f in range(8)}
    splits = shapes.load_splits(save_images(tmp_path, clips))
    train, val = ([clips[n] for n in list_names(d, tmp_path)] for d in (splits.train, splits.val))
    assert (len(train), len(val), set(train) & set(val)) == (40, 8, set())


def test_single_clip_gives_its_end_after_gap(tmp_path):
    splits = shapes.load_splits(save_images(tmp_path, {str(frame): 0 for frame in range(40)}))
    assert sorted(map(int, list_names(splits.train, tmp_path))) == [*range(32)]
    assert sorted(map(int, list_names(splits.val, tmp_path))) == [*range(34, 40)]


def test_class_named_images_are_not_held_out_together(tmp_path):
    seeds = {f"{name}_{i}": 10 * c + i for c, name in enumerate("abcd") for i in range(10)}
    splits = shapes.load_splits(save_images(tmp_path, seeds, lambda name: "abcd".index(name[0])))
    assert (len(splits.val.samples), splits.find_untrained_classes()) == (6, [])
    assert splits.val == splits.by_file_name.val


def test_written_split_is_read_back(tmp_path):
    root = shapes.save_voc(tmp_path, {"": range(20)})
    for file in root.glob("Annotations/*.xml"):
        file.write_text(file.read_text().replace("</name>", "</name><difficult>1</difficult>", 1))
    splits, run = shapes.load_splits(root), RunDirectory(root / "run")

    run.write_splits(splits)

    for expected, path in ((splits.train, run.train_split), (splits.val, run.val_split)):
        actual = read_dataset(path)
        assert actual.classes == expected.classes
        assert [item.image for item in actual.samples] == [item.image for item in expected.samples]
        np.testing.assert_equal(list_boxes(actual), list_boxes(expected))
    assert shapes.load_splits(root) == splits  # a run inside its dataset does not change it


def list_boxes(dataset):
    boxes = (box for sample in dataset.samples for box in sample.boxes)
    return [(box.class_id, box.x1, box.y1, box.x2, box.y2, box.difficult) for box in boxes]
