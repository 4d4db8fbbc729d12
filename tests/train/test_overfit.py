"""End to end: train each family on synthetic shapes, export, serve and evaluate."""

import json

import pytest
import torch
from torchvision.ops import box_iou

from peakbox import Client
from peakbox_train.history import find_best_epoch
from peakbox_train.run_directory import RunDirectory
from tests.support import shapes
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.server import run_peakbox, run_server

FORMATS = {
    "centernet": shapes.save_coco,
    "cornernet": shapes.save_voc,
    "fcos": shapes.save_yolo,
    "ssd": shapes.save_voc,
    "yolo": shapes.save_yolo,
}
IN_CI = ("centernet", "yolo")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(family, marks=pytest.mark.slow if family in IN_CI else pytest.mark.heavy)
        for family in FORMATS
    ],
)
def trained_run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    data = FORMATS[request.param](directory / "data", {"train": range(64), "val": range(64, 68)})
    run, arch = RunDirectory(directory / "shapes"), f"{request.param}_small"
    options = (
        "--epochs",
        14,
        "--learning-rate",
        0.005,
        "--no-mixed-precision",
        *shapes.TINY_MODEL_OPTIONS,
    )
    result = run_peakbox("train", data, "--arch", arch, "-o", run.path, *options)
    assert result.returncode == 0, result.stderr
    return data, run


def test_every_node_has_cuda_kernel(trained_run, mock_cuda):
    assert_no_cpu_fallback(mock_cuda, trained_run[1].model)


def test_served_ap_matches_validation_ap(trained_run):
    data, run = trained_run
    assert run.check_image.exists()
    with run_server(run.model, "--no-rewrite", "--no-bf16") as server, Client(server.url) as client:
        for image, rows in map(shapes.generate_image, range(64, 68)):
            detections = client.detect(image).detections
            for class_id, *box in rows:
                best = next(
                    detection
                    for detection in detections
                    if detection.label == shapes.CLASSES[class_id]
                )
                assert box_iou(torch.tensor([best.box]), torch.tensor([box])) > 0.5
        result = run_peakbox("eval", "--annotations", data, "--url", server.url, "--json")
    served, validated = json.loads(result.stdout), find_best_epoch(run.load_state().history)
    assert served["ap50"] > 85
    assert served["ap"] == pytest.approx(validated.ap, abs=0.3)
