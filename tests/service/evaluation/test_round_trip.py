"""Round trip: `eval` reads every annotation format that `detect` writes."""

import json
from unittest.mock import patch

import pytest

from peakbox.datasets import read_dataset
from peakbox.imaging.decode import decode_image
from tests.support.blobs import draw_scene
from tests.support.jobs import run_cli_in_process, run_detect, save_images

NAMES = ["photos/day 1/a.png", "photos/day 2/a.png", "photos/é+50%.png"]
OUTPUTS = {
    "coco": "labels.json",
    "label-studio": "tasks.json",
    "cvat": "annotations.xml",
    "voc": "labels",
    "yolo": "labels",
    "ultralytics": "labels",
}


@pytest.mark.parametrize("format", OUTPUTS)
def test_exported_detections_round_trip_with_ap_100(format, server, tmp_path):
    boxes = save_images(tmp_path, NAMES)
    draw_scene().save(tmp_path / "photos/empty.png")
    labels, images = tmp_path / OUTPUTS[format], tmp_path / "photos"
    run_detect(server, tmp_path, "photos", "--format", format, "-o", labels)
    # It copies the images.
    image_option = () if format == "ultralytics" else ("--images", images)

    dataset = read_dataset(labels, *image_option[1:])
    result = run_cli_in_process(
        tmp_path, "eval", "--annotations", labels, *image_option, "--url", server.url, "--json"
    )

    actual = {
        sample.image.read_bytes(): [round(edge, 1) for edge in (box.x1, box.y1, box.x2, box.y2)]
        for sample in dataset.samples
        for box in sample.boxes
    }
    assert actual == {(tmp_path / name).read_bytes(): list(box) for name, box in boxes.items()}
    metrics = json.loads(result.stdout)
    assert (metrics["images"], metrics["ap"], metrics["faults"]) == (4, 100, [])


@pytest.mark.parametrize("format", OUTPUTS)
def test_job_output_inside_image_directory_is_ignored(format, server, tmp_path):
    save_images(tmp_path, NAMES)
    output = f"photos/{OUTPUTS[format]}"
    run_detect(
        server, tmp_path, "photos", "--format", format, "-o", output, "--draw", "photos/drawn"
    )
    dataset = read_dataset(tmp_path / (output if format == "ultralytics" else "photos"))
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 1, 1]
    assert dataset.issues == []


def test_eval_does_not_decode_yolo_images(server, tmp_path):
    save_images(tmp_path, NAMES)
    run_detect(server, tmp_path, "photos", "--format", "ultralytics", "-o", "set")
    with patch("peakbox.imaging.decode.decode_image", wraps=decode_image) as decode_spy:
        result = run_cli_in_process(
            tmp_path, "eval", "--annotations", "set", "--url", server.url, "--json"
        )
        assert (json.loads(result.stdout)["ap"], decode_spy.call_count) == (100, 0)
        read_dataset(tmp_path / "set")
        assert decode_spy.call_count == len(NAMES)
