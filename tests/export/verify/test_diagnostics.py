"""Export's diagnostics on real images, which can detect wrong settings."""

import numpy as np
import pytest
from PIL import Image

from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec, Normalization, Resize
from peakbox.cli.output import describe_ap_drops
from peakbox.datasets import Dataset
from peakbox.errors import ModelError
from peakbox.imaging.resize import compute_transform
from peakbox.store.model_file import read_model_file
from peakbox_export.export import export_model
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import AccuracyEvaluator, ImageRun
from peakbox_export.verify.diagnostics import describe_distortion, generate_warnings
from peakbox_export.verify.image_set import ImageSet
from peakbox_export.verify.preview import get_preview_path, save_preview
from tests.export.labeled_images import create_labeled_dataset
from tests.support.blobs import CARD, Blobs


def test_labeled_images_give_ap_counts_preview_and_bfloat16(tmp_path):
    create_labeled_dataset(tmp_path, 8)
    messages = []

    card = export_model(Blobs(), CARD, tmp_path / "model.onnx", tmp_path, messages.append)

    assert read_model_file(tmp_path / "model.onnx").card == card
    assert (card.check.photos, card.check.ap, card.bf16_cost, card.allows_bf16) == (8, 100, 0, True)
    assert describe_ap_drops(card)["bfloat16"] == "used on CPUs that have it: it costs no AP"
    assert describe_ap_drops(card)["float16"] == "used on GPUs: it costs no AP"
    text = "\n".join(messages)
    assert "Found 24 boxes in 8 images, with min_score 0.3: 8 red, 8 green, 8 blue." in text
    assert "Against 24 labeled boxes: AP 100.00, AP50 100.00." in text
    assert "Is this right?" not in text
    assert Image.open(tmp_path / "model.check.jpg").size == (256, 192)
    # The preview is not an input of the next export.
    assert len(samples.list_image_files(tmp_path)) == 8


def test_unusable_labels_are_reported(tmp_path):
    create_labeled_dataset(tmp_path / "labeled", 2)
    image_set = ImageSet.from_source(tmp_path / "labeled", ["cat", "dog"])
    assert (len(image_set.files), image_set.match) == (2, None)
    assert "None of the model's labels" in image_set.label_error

    (tmp_path / "plain").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "plain/image.png")
    assert ImageSet.from_source(tmp_path / "plain", ["cat", "dog"]).label_error == ""


def test_preview_never_overwrites_user_file(tmp_path):
    model, image = tmp_path / "model.onnx", Image.new("RGB", (8, 8))
    save_preview(image, get_preview_path(model))
    assert get_preview_path(model) == tmp_path / "model.check.jpg"

    image.save(tmp_path / "model.check.jpg")
    (tmp_path / "model-2.check.jpg").write_text("notes", "utf-8")
    save_preview(image, get_preview_path(model))

    assert get_preview_path(model) == tmp_path / "model-3.check.jpg"
    assert {file.name for file in samples.list_image_files(tmp_path)} == {
        "model.check.jpg",
        "model-2.check.jpg",
    }


@pytest.mark.parametrize(
    ("sizes", "expected_prefix"),
    [
        (
            [(400, 300), (600, 400)],
            "0 of 2 images are stretched by over 20%, and the maximum is 12%",
        ),
        ([(400, 300), (300, 300)], "Is this right? 1 of 2 images are stretched by over 20%, and"),
    ],
)
def test_distortion_is_measured(sizes, expected_prefix):
    spec = InputSpec(width=640, height=480, resize=Resize(mode="stretch"))
    runs = [ImageRun(None, compute_transform(size, spec), None) for size in sizes]
    assert describe_distortion(
        AccuracyEvaluator(None, CARD, ImageSet(Dataset([])), runs)
    ).startswith(expected_prefix)


def test_wrong_channel_order_passes_parity_check_but_is_rejected(tmp_path):
    dataset = create_labeled_dataset(tmp_path / "images", 3, colors=("red", "blue"))
    card = CARD.model_copy(update={"normalisation": Normalization(channels="bgr")})
    with pytest.raises(ModelError, match=r"AP50 0\.00 .* --channels"):
        export_model(Blobs(), card, tmp_path / "model.onnx", dataset, print)
    assert {path.name for path in tmp_path.iterdir()} == {"images", "model.check.jpg"}


@pytest.mark.parametrize(
    ("box", "scores", "expected_warning"),
    [
        ((20, 30, 120, 90), (0.9, 0.5, 0.1, 0), None),
        ((20, 30, 120, 90), (0.2, 0.1, 0, 0), "Nothing was found, and the best score is 0.2"),
        ((70, 60, 40, 30), (0.9, 0.5, 0.1, 0), "inverted"),
        ((60, 50, 78, 66), (0.9, 0.5, 0.1, 0), "logarithms"),
        ((20, 200, 120, 250), (0.9, 0.5, 0.1, 0), "outside the image"),
        ((-400, -300, 600, 500), (0.9, 0.5, 0.1, 0), "larger than the image"),
        ((20, 30, 120, 90), (7.5, 0.5, -2, -3), "logits"),
        ((20, 30, 120, 90), (0.7, 0.6, 0.5, 0.5), "raise --top-k"),
    ],
)
def test_implausible_outputs_produce_warning(box, scores, expected_warning):
    rows = Candidates(np.float32([box] * 4), np.float32(scores), np.zeros(4, np.int64))
    run = ImageRun(rows, compute_transform((512, 384), CARD.input), result=None)
    evaluator = AccuracyEvaluator(
        None, CARD.model_copy(update={"top_k": 4}), ImageSet(Dataset([])), [run]
    )
    assert [expected_warning in warning for warning in generate_warnings(evaluator)] == (
        [True] if expected_warning else []
    )
