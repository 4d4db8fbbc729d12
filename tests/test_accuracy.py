"""Trained models on real images, over HTTP, against independent references."""

import contextlib
import io
import json
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from peakbox import Client, Detector
from peakbox.card import Nms
from peakbox.engine.session import create_session_options, open_session, run_batch
from peakbox.imaging.decode import decode_image
from peakbox.imaging.resize import preprocess_image
from peakbox.store.downloads import fetch_files
from peakbox.store.locate import get_pulled_model_path
from peakbox.store.model_file import read_model_file
from peakbox.store.zoo import DEFAULT_MODEL, ZOO
from tests.support.boxes import apply_nms_to_rows, assert_same_rows, result_to_rows
from tests.support.exported import export_checkpoint
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.server import run_peakbox, run_server
from tests.support.shared import get_test_data_path

pytestmark = pytest.mark.slow

# From OpenCV 4.14's Darknet reader. Its boxes score 16.75 as they are, and 17.06 once they are
# clipped to the image, as Peakbox's are.
YOLO_AP, YOLO_AP_CLIPPED = 16.75, 17.06


def measure_served_ap(server, *options):
    ground_truth = get_test_data_path("data/coco/instances.json")
    images = get_test_data_path("data/coco/images")
    completed = run_peakbox(
        "eval",
        "--annotations",
        ground_truth,
        "--images",
        images,
        "--url",
        server.url,
        "--json",
        *options,
    )
    return json.loads(completed.stdout)["ap"]


def measure_pycocotools_ap(detect):
    """Return AP from pycocotools. `detect` maps a path to rows ending in a COCO category id."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(get_test_data_path("data/coco/instances.json"))
        predictions = [
            {
                "image_id": image["id"],
                "category_id": int(id),
                "score": score,
                "bbox": [x, y, r - x, b - y],
            }
            for image in ground_truth.dataset["images"]
            for x, y, r, b, score, id in detect(
                get_test_data_path("data/coco/images") / image["file_name"]
            ).tolist()
        ]
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(predictions), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return 100 * evaluator.stats[0]


@pytest.fixture(scope="module")
def yolo_server(yolo_model):
    with run_server(yolo_model) as server:
        yield server


def test_yolo_matches_reference_ap_over_http(yolo_server):
    assert measure_served_ap(yolo_server, "--min-score", 0.005) == pytest.approx(
        YOLO_AP_CLIPPED, abs=0.15
    )


def test_yolo_unclipped_boxes_match_reference_ap(yolo_model):
    session = open_session(yolo_model, create_session_options(2, 1))
    spec = read_model_file(yolo_model).card.input
    ids = np.array(
        json.loads(get_test_data_path("reference/labels.json").read_text())["coco_category_ids"]
    )

    def detect(path):
        image = preprocess_image(decode_image(path.read_bytes(), 10**7), spec)
        ((boxes, scores, classes),) = run_batch(session, [image])
        rows = np.column_stack([image.transform.map_boxes_to_image(boxes), scores, ids[classes]])
        return apply_nms_to_rows(
            rows, Nms(iou=0.45), image.transform.image_size, min_score=0.005, max_detections=100
        )

    assert measure_pycocotools_ap(detect) == pytest.approx(YOLO_AP, abs=0.05)


def test_yolo_matches_reference_scores_on_dog_image(yolo_server):
    with Client(yolo_server.url) as client:
        result = client.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg"), min_score=0.4
        )
    scores = [(d.label, round(d.score, 2)) for d in result.detections]
    assert scores == [("dog", 0.96), ("bicycle", 0.89), ("car", 0.84), ("truck", 0.44)]


def test_detections_are_independent_of_batching(yolo_model):
    image_paths = sorted(get_test_data_path("data/coco/images").iterdir())[:60]
    with Detector(yolo_model, device="cpu") as detector:
        unbatched = [detector.detect(image_path, min_score=0.02) for image_path in image_paths]
    with run_server(yolo_model, "--max-batch", 16) as server, Client(server.url) as client:
        batched = list(client.detect_many(image_paths, min_score=0.02))
        assert server.get_metric("peakbox_batch_size_sum") > len(image_paths)
    for expected, actual in zip(unbatched, batched, strict=True):
        assert_same_rows(result_to_rows(expected), result_to_rows(actual), px=0.02)


@pytest.mark.heavy
def test_yolo_fp16_preserves_ap(tmp_path, mock_cuda):
    weights = get_test_data_path("data/weights/yolo-fastest/yolo-fastest-1.1-xl.weights")
    options = {
        "labels": "coco",
        "precision": "fp16",
        "images": get_test_data_path("data/coco/images"),
    }
    model = export_checkpoint(weights, tmp_path / "half.onnx", **options)
    assert model.stat().st_size < 0.6 * weights.stat().st_size
    assert_no_cpu_fallback(mock_cuda, model)
    with run_server(model) as server:
        assert measure_served_ap(server) == pytest.approx(YOLO_AP_CLIPPED, abs=0.3)


@pytest.mark.heavy
def test_yolo_int8_preserves_ap(tmp_path):
    weights = get_test_data_path("data/weights/yolo-fastest/yolo-fastest-1.1-xl.weights")
    options = {
        "labels": "coco",
        "precision": "int8",
        "images": get_test_data_path("data/coco/images"),
    }
    with run_server(export_checkpoint(weights, tmp_path / "int8.onnx", **options)) as server:
        assert measure_served_ap(server) > YOLO_AP_CLIPPED - 0.5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("weights", "unclipped_ap"),
    [
        ("yolo-fastest/yolo-fastest-1.1", 10.86),
        ("mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco", 13.09),
    ],
)
def test_depthwise_yolo_variants_match_reference_ap(weights, unclipped_ap, tmp_path):
    checkpoint = get_test_data_path(f"data/weights/{weights}.weights")
    with run_server(export_checkpoint(checkpoint, tmp_path / "m.onnx", labels="coco")) as server:
        assert unclipped_ap - 0.1 < measure_served_ap(server) < unclipped_ap + 0.6


def test_nanodet_matches_reference_ap_and_scores_over_http(reference_model):
    with run_server(reference_model("nanodet_m", labels="coco", aspect=False)[1]) as server:
        assert measure_served_ap(server, "--min-score", 0.05) == pytest.approx(20.80, abs=0.3)
        with Client(server.url) as client:
            result = client.detect(
                get_test_data_path("data/images/formats/reference/dog.jpg"), min_score=0.4
            )
    scores = [(d.label, round(d.score, 2)) for d in result.detections]
    assert scores == [("bicycle", 0.60), ("dog", 0.45), ("car", 0.42)]


@pytest.mark.parametrize(
    "name", ["ultraface_rfb", pytest.param("ultraface_slim", marks=pytest.mark.heavy)]
)
def test_ultraface_matches_reference_onnx_file(name, reference_model):
    checkpoint, model = reference_model(name)
    reference_session = open_session(checkpoint.with_suffix(".onnx"), create_session_options(1))
    face_count = 0
    with Detector(model, device="cpu", rewrite=False) as detector:
        for image_path in sorted(get_test_data_path("data/coco/images").iterdir())[:80]:
            rgb = cv2.imread(image_path, cv2.IMREAD_COLOR_RGB)
            x = (np.float32(cv2.resize(rgb, (320, 240))) - 127) / 128
            scores, boxes = (
                torch.tensor(out[0])
                for out in reference_session.run(None, {"input": x.transpose(2, 0, 1)[None]})
            )
            kept = [i for i in torchvision.ops.nms(boxes, scores[:, 1], 0.3) if scores[i, 1] > 0.5]
            size = torch.tensor(rgb.shape[1::-1] * 2)
            expected = [[*(boxes[i].clamp(0, 1) * size), scores[i, 1], 0] for i in kept]
            actual = result_to_rows(detector.detect(image_path, min_score=0.5))
            np.testing.assert_allclose(actual, np.reshape(expected, (-1, 6)), atol=0.01)
            face_count += len(kept)
    assert face_count > 30


@pytest.fixture(scope="module")
def default_server():
    """Start a server with no model argument, so it pulls the default from Hugging Face."""
    assert not get_pulled_model_path(DEFAULT_MODEL).exists()
    with run_server("--no-bf16") as server:  # its boxes are compared closely
        assert read_model_file(get_pulled_model_path(DEFAULT_MODEL)).card.allows_bf16
        assert "Pulling facebook/detr-resnet-50" in server.log_path.read_text()
        yield server


@pytest.fixture(scope="module")
def transformers_reference():
    entry = ZOO[DEFAULT_MODEL]
    directory = fetch_files(entry)[0].parent
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)

    @torch.no_grad()
    def detect(path):
        image = Image.open(path).convert("RGB")
        is_portrait = image.height > image.width
        width, height = (entry.height, entry.width) if is_portrait else (entry.width, entry.height)
        inputs = processor(image, size={"width": width, "height": height}, return_tensors="pt")
        (output,) = processor.post_process_object_detection(model(**inputs), 0, [image.size[::-1]])
        return np.column_stack([output["boxes"], output["scores"], output["labels"]])

    return detect, model.config.id2label


def test_default_model_matches_transformers_boxes(default_server, transformers_reference):
    detect, names = transformers_reference
    image_path = get_test_data_path("data/images/formats/reference/dog.jpg")
    with Client(default_server.url) as client:
        result = client.detect(image_path, min_score=0.9)
    expected = sorted((row for row in detect(image_path) if row[4] > 0.9), key=lambda row: -row[4])
    assert {"dog", "bicycle"} <= {d.label for d in result.detections}
    assert [d.label for d in result.detections] == [names[int(row[5])] for row in expected]
    np.testing.assert_allclose(result_to_rows(result)[:, :4], np.array(expected)[:, :4], atol=1)


@pytest.mark.heavy
def test_default_model_matches_transformers_ap(default_server, transformers_reference):
    assert measure_served_ap(default_server) == pytest.approx(
        measure_pycocotools_ap(transformers_reference[0]), abs=0.3
    )


def test_default_model_has_cuda_kernels(default_server, mock_cuda):
    assert_no_cpu_fallback(mock_cuda, get_pulled_model_path(DEFAULT_MODEL))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_restart_skips_download_and_servers_do_not_load_torch(default_server):
    with run_server("--no-bf16") as restarted_server:
        assert "Pulling" not in restarted_server.log_path.read_text()
        for server in (default_server, restarted_server):
            libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
            assert "onnxruntime" in libraries
            assert "libtorch" not in libraries
    assert "pulled" in run_peakbox("pull").stdout
