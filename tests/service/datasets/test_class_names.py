"""Resolution of YOLO class IDs to names."""

import pytest

from peakbox.datasets import read_dataset
from peakbox.datasets.label_files import read_class_names
from peakbox.errors import BadParameter
from tests.service.datasets.samples import IMAGE, NAMES, YOLO, get_named_boxes, write_files


def build_rows(*class_ids):
    return "".join(
        f"{class_id} 0.5 0.5 0.1 0.{index + 1}\n" for index, class_id in enumerate(class_ids)
    )


def get_box_names(dataset):
    return [box[0] for box in get_named_boxes(dataset)]


@pytest.mark.parametrize(
    ("text", "class_ids", "names", "is_reported"),
    [
        ("a\n\nb\nc\n", (0, 2), "ab", True),  # ambiguous
        ("a\n\nb\nc\n", (0, 3), "ac", False),  # only line numbers reach 3
        ("a\n\nb\nc\n", (1, 2), "bc", False),  # ID 1 is in use, so it is not reserved
        ("\na\nb\n", (1, 2), "ab", False),
        ("\na\nb\n", (0, 1), "ab", False),
        ("a\n\nb\n\nc\n\n\n", (0, 2), "ac", False),
        ("a\r\r\nb\r\r\nc\r\r\n", (0, 2), "ac", False),
        ("a,,b,c", (0, 3), "ac", False),
        ("0 a\n\n1 b\n2 c\n", (0, 2), "ac", False),
    ],
)
def test_empty_line_in_names_does_not_shift_class_ids(
    text, class_ids, names, is_reported, tmp_path
):
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": build_rows(*class_ids), "classes.txt": text})
    dataset = read_dataset(tmp_path)
    assert (get_box_names(dataset), bool(dataset.issues)) == (list(names), is_reported)


def test_empty_line_is_interpreted_consistently_across_splits(tmp_path):
    files = {
        "train/a.png": IMAGE,
        "train/a.txt": build_rows(1),
        "val/a.png": IMAGE,
        "val/a.txt": build_rows(2),
    }
    assert get_box_names(
        read_dataset(write_files(tmp_path, files | {"classes.txt": "a\n\nb\nc"}))
    ) == ["c"]


def test_class_count_disambiguates_empty_line(tmp_path):
    source = str(write_files(tmp_path, {"names.txt": "a\n\nb\nc\n"}) / "names.txt")
    assert (read_class_names(source, 4), read_class_names(source, 3)) == (
        ("a", "1", "b", "c"),
        ("a", "b", "c"),
    )


TWO_DAYS = {
    **{"day1/a.png": IMAGE, "day1/a.txt": build_rows(0, 1), "day1/classes.txt": "cat\ndog"},
    **{"day2/b.png": IMAGE, "day2/b.txt": build_rows(0, 2), "day2/classes.txt": "dog\nowl\ncat"},
}


def test_each_directory_uses_its_own_names_file(tmp_path):
    dataset = read_dataset(write_files(tmp_path, TWO_DAYS))
    assert (get_box_names(dataset), dataset.issues) == (["cat", "dog", "dog", "cat"], [])
    assert dataset.classes == ["cat", "dog", "owl"]


def test_directory_without_names_uses_only_names_file(tmp_path):
    files = {"train/a.png": IMAGE, "train/a.txt": YOLO, "train/classes.txt": NAMES}
    files |= {"val/b.png": IMAGE, "val/b.txt": YOLO}
    assert get_box_names(read_dataset(write_files(tmp_path, files))) == ["dog"]
    with pytest.raises(BadParameter, match="has no class names file"):
        read_dataset(write_files(tmp_path, TWO_DAYS))


def write_yaml_and_text_names(directory, yaml_names, text_names, class_ids, label_directory="set"):
    files = {f"{label_directory}/a.png": IMAGE, f"{label_directory}/a.txt": build_rows(*class_ids)}
    files |= {f"{label_directory}/classes.txt": text_names, "set/data.yaml": f"names: {yaml_names}"}
    return write_files(directory, files)


@pytest.mark.parametrize(
    ("yaml_names", "text_names", "class_ids", "names"),
    [
        ("[cat, dog]", "cat\ndog\nowl\n", (0, 2), ["cat", "owl"]),  # as labelImg adds a class
        ("[cat, dog, owl]", "cat\ndog\n", (0, 2), ["cat", "owl"]),
        ("[hot dog, cat]", "Hot_Dog\r\ncat\r\n", (0, 1), ["hot dog", "cat"]),
        ("[0, 1]", "cat\ndog", (0, 1), ["cat", "dog"]),
        ("[cat, dog]", "0\n1", (0, 1), ["cat", "dog"]),
        ("[cat, dog]", "cat\nowl", (0,), ["cat"]),  # no box has the conflicting ID
        ("[1 cent, 2 euro]", "1 cent\n2 euro\n", (0, 1), ["1 cent", "2 euro"]),
    ],
)
@pytest.mark.parametrize(
    ("input_path", "label_directory"), [("set", "set"), ("set", "set/may"), (".", "set")]
)
def test_yaml_and_text_names_are_merged(
    yaml_names, text_names, class_ids, names, input_path, label_directory, tmp_path
):
    dataset = read_dataset(
        write_yaml_and_text_names(tmp_path, yaml_names, text_names, class_ids, label_directory)
        / input_path
    )
    assert (get_box_names(dataset), dataset.issues) == (names, [])


@pytest.mark.parametrize("text_names", ["dog\ncat", "kitten\ndog", "dog"])
@pytest.mark.parametrize("input_path", ["set", "."])
def test_conflicting_yaml_and_text_names_are_rejected(text_names, input_path, tmp_path):
    write_yaml_and_text_names(tmp_path, "[cat, dog]", text_names, (0,))
    with pytest.raises(BadParameter, match=r"Class 0 is .*classes.txt, but 'cat' in .*--labels"):
        read_dataset(tmp_path / input_path)
    chosen = read_dataset(tmp_path / input_path, names=str(tmp_path / "set/classes.txt"))
    assert get_box_names(chosen) == text_names.split()[:1]


def test_unused_trailing_names_are_dropped(tmp_path):
    write_yaml_and_text_names(tmp_path, "[cat]", "cat\ndog\nowl\nbat", (0, 1))
    assert read_dataset(tmp_path / "set").classes == ["cat", "dog"]


def test_external_split_must_have_same_class_ids(tmp_path):
    files = {"other/images/a.png": IMAGE, "other/labels/a.txt": YOLO}
    files["set/data.yaml"] = "val: ../other/images\nnames: [cat, dog]"
    assert get_box_names(read_dataset(write_files(tmp_path, files) / "set")) == ["dog"]
    with pytest.raises(BadParameter, match=r"'cat' in .*other/data.yaml, but 'dog' in"):
        read_dataset(write_files(tmp_path, {"other/data.yaml": "names: [dog, cat]"}) / "set")


def test_unreadable_names_file_is_reported_and_yaml_is_used(tmp_path):
    dataset = read_dataset(
        write_yaml_and_text_names(tmp_path, "[cat]", b"cat\nm\xf6we", (0,)) / "set"
    )
    assert get_box_names(dataset) == ["cat"]
    assert "classes.txt is not UTF-8" in dataset.issues[0].message


@pytest.mark.parametrize("input_path", [".", "data.yaml"])
def test_yaml_without_names_falls_back_to_ids_or_names_file(input_path, tmp_path):
    files = {"images/a.png": IMAGE, "labels/a.txt": YOLO, "net.yaml": "nc: 80\nbackbone: []"}
    write_files(tmp_path, files | {"data.yaml": "train: images\nval: images\nnc: 3"})
    assert read_dataset(tmp_path / input_path).classes == ["0", "1", "2"]
    assert read_dataset(write_files(tmp_path, {"classes.txt": NAMES}) / input_path).classes == [
        "cat",
        "dog",
    ]
    with pytest.raises(BadParameter, match="has no `names`"):
        read_class_names(str(tmp_path / "data.yaml"))


@pytest.mark.parametrize("name", ["classes.txt", "data.yaml"])
def test_no_break_spaces_are_normalized_and_empty_names_file_is_rejected(name, tmp_path):
    text = "hot\xa0dog" if name == "classes.txt" else "names:\xa0[hot\xa0dog]"
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": build_rows(0), name: text})
    assert read_dataset(tmp_path).classes == ["hot dog"]
    with pytest.raises(BadParameter, match=name):
        read_dataset(write_files(tmp_path, {name: ""}))


def test_nc_mismatch_is_reported(tmp_path):
    write_files(
        tmp_path, {"a.png": IMAGE, "a.txt": build_rows(0), "data.yaml": "nc: 2\nnames: [cat dog]"}
    )
    assert "`nc` is 2, but `names` has 1" in read_dataset(tmp_path).issues[0].message
