"""`--draw-style blur` and `--crops`."""

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.blobs import draw_scene, encode_image, replace_card_fields
from tests.support.jobs import run_cli_in_process, run_detect
from tests.support.videos import make_frame, save_video

RED_BOX, GREEN_BOX = (64, 48, 160, 128), (200, 150, 240, 180)
OUTPUTS = pytest.mark.parametrize("output", [(), ("-o", "out.csv")], ids=["stdout", "resumable"])


def build_pixels():
    """Return a scene with detail to redact: a black bar inside the red box."""
    pixels = make_frame(red=RED_BOX, green=GREEN_BOX)
    pixels[80:88, 72:152] = 0
    return pixels


def is_redacted(image):
    return np.asarray(image)[84, 112, 0] > 128


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "photos/may").mkdir(parents=True)
    Image.fromarray(build_pixels()).save(tmp_path / "photos/may/a.png")
    (tmp_path / "photos/broken.png").write_bytes(encode_image(draw_scene(red=RED_BOX))[:-200])
    return tmp_path


@OUTPUTS
def test_blur_and_crops_in_one_job(server, directory, output):
    options = ("--draw", "drawn", "--draw-style", "blur", "--crops", "crops")
    assert run_detect(server, directory, "photos", *options, *output).returncode == 1
    assert list_files(directory / "drawn") == ["may/a.jpg"]  # and no copy of the broken image
    assert is_redacted(Image.open(directory / "drawn/may/a.jpg"))
    names = ["may/a.png/0_red.jpg", "may/a.png/1_green.jpg"]
    assert list_files(directory / "crops") == names
    for name, box in zip(names, [RED_BOX, GREEN_BOX], strict=True):
        expected = Image.fromarray(build_pixels()).crop(box)
        assert np.abs(np.asarray(Image.open(directory / "crops" / name), int) - expected).mean() < 5


def test_changed_image_replaces_its_crops(server, directory):
    arguments = ("photos", "-o", "out.csv", "--crops", "photos/crops")
    run_detect(server, directory, *arguments)
    draw_scene(blue=RED_BOX).save(directory / "photos/may/a.png")
    run_detect(server, directory, *arguments)
    assert list_files(directory / "photos/crops") == ["may/a.png/0_blue.jpg"]


def test_directory_of_unredacted_images_is_not_resumed_with_blur(server, directory):
    arguments = ("photos/may", "-o", "out.csv", "--draw")
    assert run_detect(server, directory, *arguments, "drawn").returncode == 0
    refused = run_detect(server, directory, *arguments, "drawn", "--draw-style", "blur")
    assert refused.returncode != 0
    assert "--draw-style boxes" in " ".join(refused.stderr.split())
    assert run_detect(server, directory, *arguments, "new", "--draw-style", "blur").returncode == 0
    assert is_redacted(Image.open(directory / "new/a.jpg"))


def test_video_is_rendered_again_in_the_requested_style(server, tmp_path):
    save_video(tmp_path / "clip.mp4", [build_pixels()] * 3)
    for style in ("blur", "boxes", "blur"):
        options = ("--draw", "out.mp4", "--draw-style", style, "--crops", "crops")
        assert run_detect(server, tmp_path, "clip.mp4", "-o", "out.csv", *options).returncode == 0
        with av.open(tmp_path / "out.mp4") as video:
            redacted = [is_redacted(frame.to_image()) for frame in video.decode(video=0)]
        assert redacted == [style == "blur"] * 3
    assert list_files(tmp_path / "crops")[-1] == "clip.mp4/000002/1_green.jpg"


@pytest.mark.slow
def test_label_cannot_change_a_crops_directory(blobs_model, directory):
    labels = ["../../x", "緑", "blue"]
    (directory / "model.onnx").write_bytes(replace_card_fields(blobs_model, labels=labels))
    run_cli_in_process(directory, "detect", "photos/may", "--model", "model.onnx", "--crops", "out")
    assert list_files(directory / "out") == ["a.png/0__x.jpg", "a.png/1_緑.jpg"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("photos", "--draw-style", "blur"), "requires --draw"),
        (("photos", "--draw", "out", "--crops", "out/crops"), "separate paths"),
        (("photos", "-o", "out.csv", "--crops", "out.csv"), "--crops and -o"),
        (("photos/may", "--crops", "photos"), "already exists"),
    ],
)
def test_invalid_combinations_are_rejected(server, directory, arguments, cause):
    completed = run_detect(server, directory, *arguments)
    assert completed.returncode != 0
    assert cause in " ".join(completed.stderr.split())
