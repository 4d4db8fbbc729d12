import subprocess
import sys

import numpy as np
import onnx
import pytest

import peakbox
from peakbox import Detector
from peakbox.errors import BadImage, BadParameter, ModelError
from tests.support.blobs import assert_detections, build_indexed_scene, draw_scene, encode_image
from tests.support.shared import REPOSITORY


@pytest.fixture(scope="module")
def detector(blobs_model):
    with Detector(blobs_model, device="cpu") as detector:
        yield detector


def test_paths_and_bytes_give_identical_boxes(detector, tmp_path):
    boxes = {"red": (20, 30, 120, 90), "blue": (300, 100, 500, 200)}
    file = tmp_path / "scene.png"
    draw_scene((512, 256), **boxes).save(file)
    for source in (file, str(file), file.read_bytes(), bytearray(file.read_bytes())):
        result = detector.detect(source)
        assert (result.model, result.width, result.height) == ("blobs", 512, 256)
        assert_detections(result, **boxes)


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_extreme_image_sizes_are_detected(detector, size):
    assert_detections(
        detector.detect(encode_image(draw_scene(size, red=(0, 0, *size)))), red=(0, 0, *size)
    )


@pytest.mark.parametrize("max_batch", [1, 3, 16])
def test_results_are_independent_of_batch_size(blobs_model, max_batch):
    files, boxes = zip(*map(build_indexed_scene, range(120)), strict=True)
    with Detector(blobs_model, device="cpu", max_batch=max_batch) as detector:
        for result, box in zip(detector.detect_many(files), boxes, strict=True):
            assert_detections(result, red=box)


@pytest.mark.parametrize("classes", [0, [0], np.array([0]), np.int64(0), "red", {"red"}])
def test_classes_accepts_ids_labels_and_collections(detector, classes):
    file = encode_image(draw_scene(red=(0, 0, 9, 9), blue=(20, 20, 40, 40)))
    assert_detections(detector.detect(file, classes=classes), red=(0, 0, 9, 9))


def test_unsupported_argument_types_are_rejected(detector):
    with pytest.raises(BadParameter, match="not list"):
        detector.detect([[0, 0, 0]])
    with pytest.raises(BadParameter, match="list of images"):
        list(detector.detect_many("photos/"))


def test_bad_image_does_not_fail_other_images(detector, tmp_path):
    file, box = build_indexed_scene(7)
    first, truncated, missing, last = detector.detect_many(
        [file, file[:80], tmp_path / "no.jpg", file]
    )
    assert_detections(first, red=box)
    assert last == first
    assert isinstance(truncated, BadImage)
    assert "no.jpg" in str(missing)


@pytest.mark.parametrize("options", [{"min_score": 30}, {"threshold": 0.5}, {"max_detections": 0}])
def test_invalid_option_is_named_in_error(detector, options):
    with pytest.raises(BadParameter, match=next(iter(options))):
        detector.detect(b"", **options)


@pytest.mark.parametrize(
    ("card", "cause"),
    [('{"format": 9}', "model format 9"), ('{"format": 1}', "invalid"), (None, "no Peakbox card")],
)
def test_model_without_valid_card_is_rejected(blobs_model, tmp_path, card, cause):
    model = onnx.load(blobs_model)
    onnx.helper.set_model_props(model, {"peakbox": card} if card else {})
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(ModelError, match=cause):
        Detector(tmp_path / "other.onnx")


@pytest.mark.parametrize("format", [1, 2])
def test_stored_model_of_earlier_format_gives_expected_boxes(format):
    """Load the color detector as each release wrote it. Never export these again."""
    with Detector(REPOSITORY / f"tests/stored/format-{format}.onnx", device="cpu") as detector:
        assert detector.card.format == format
        result = detector.detect(encode_image(draw_scene((512, 256), green=(20, 30, 120, 90))))
    assert_detections(result, green=(20, 30, 120, 90))


def test_truncated_model_is_rejected(blobs_model, tmp_path):
    (tmp_path / "short.onnx").write_bytes(blobs_model.read_bytes()[:999])
    with pytest.raises(ModelError, match="truncated"):
        Detector(tmp_path / "short.onnx")


def test_every_public_name_exists():
    assert [getattr(peakbox, name).__name__ for name in peakbox.__all__] == peakbox.__all__


def test_client_does_not_import_runtime():
    script = (
        "import sys; from peakbox import Client; print({'onnxruntime', 'cv2'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


FORK_SCRIPT = """
import gc, os, signal, sys
from peakbox import Detector, PeakboxError

model, path = sys.argv[1:]
detector = Detector(model, device="cpu", threads=2, bf16=False)
expected = detector.detect(path)
if os.fork() == 0:
    signal.alarm(100)
    for call in (detector.detect, lambda path: list(detector.detect_many([path]))):
        try:
            call(path)
        except PeakboxError as error:
            print(error)
    detector.close()
    detector = call = Detector(model, device="cpu", threads=2, bf16=False)
    gc.collect()
    print(detector.detect(path) == expected)
    sys.exit()
print(os.wait()[1], detector.detect(path) == expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize("model", ["blobs", "cells-centernet"])
def test_forked_child_must_create_new_detector(blobs_model, tmp_path, model):
    draw_scene(red=(5, 5, 50, 50)).save(tmp_path / "red.png")
    model = blobs_model if model == "blobs" else model
    command = [sys.executable, "-c", FORK_SCRIPT, model, tmp_path / "red.png"]
    first, second, *rest = subprocess.check_output(command, text=True).splitlines()
    assert "Create it in each child" in first == second
    assert rest == ["True", "0 True"]


def test_public_attributes_are_documented(detector):
    public = {name for name in dir(detector) if not name.startswith("_")}
    manual = (REPOSITORY / "docs/clients.md").read_text()
    assert {name for name in public if f"`{name}" not in manual} == set()
