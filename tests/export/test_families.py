"""Exported files of each family, compared with PyTorch and run on the CUDA provider."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from peakbox.boxes.compare import compare_candidates
from peakbox.engine.session import run_batch
from peakbox.imaging.resize import select_input_shape
from peakbox.onnx_utils.fp16 import convert_to_fp16
from peakbox.store.model_file import read_model_file
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.verify import samples
from peakbox_models.heads import HeadOutput
from peakbox_models.pipeline import Pipeline
from tests.service.engine.configs import assert_all_configs_match_baseline
from tests.support.boxes import assert_same_rows, candidates_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.shared import REPOSITORY

SMALL = {"width": 224, "height": 160, "top_k": 200}
SLOW, HEAVY = pytest.mark.slow, pytest.mark.heavy


def create_case(name, marker, **options):
    flags = [key for key, value in options.items() if value is True]
    return pytest.param((name, options), id="-".join([name, *flags]), marks=marker)


@pytest.fixture(
    scope="module",
    params=[
        create_case("v1", SLOW),
        create_case("v2", HEAVY),
        create_case("v3", HEAVY),
        create_case("v4", SLOW),
        create_case("centernet_res_18", SLOW, width=192, height=128, flip=True),
        create_case("centernet_resdcn_18", HEAVY, width=192, height=128),
        create_case("centernet_dla_34", HEAVY, width=192, height=128),
        create_case("cornernet_squeeze", SLOW, width=255, height=127, flip=True),
        create_case("mmdet_centernet_r18_dcn", HEAVY, native=True, flip=True),
        create_case("fcos_imprv_r18", SLOW, **SMALL, resize="short-side", flip=True),
        create_case("tv_retinanet_r18", HEAVY, **SMALL, labels="coco"),
        create_case("ultraface_rfb", SLOW),
        create_case("nanodet_m", SLOW, labels="coco", aspect=False),
        create_case("tv_ssdlite320", HEAVY, labels="coco"),
        create_case("mmdet_fcos_r50", HEAVY, **SMALL, flip=True),
        create_case("mmdet_fovea_r50", HEAVY, **SMALL),
        create_case("tv_fcos_r18", HEAVY, **SMALL, resize="short-side"),
        create_case("tv_retinanet_r18_v2", HEAVY, **SMALL),
        create_case("mmdet_yolov3_d53", HEAVY, **SMALL, resize="short-side"),
        create_case("ssd300", HEAVY, top_k=500),
        create_case("mmdet_ssd300", HEAVY, top_k=500),
        create_case("tv_ssd300", HEAVY, top_k=500),
        create_case("centernet_dla_34", HEAVY, native=True),
        create_case("cornernet_squeeze", HEAVY, native=True),
        create_case("mmdet_cornernet_hg104", HEAVY, width=255, height=127, flip=True),
        create_case("extremenet", HEAVY, width=255, height=127),
        create_case("cornernet_squeeze", HEAVY),
        create_case("centernet_hourglass", HEAVY),
        create_case("cornernet", HEAVY),
        create_case("cornernet_2018", HEAVY, width=383, height=255),
    ],
)
def exported(request, reference_model):
    name, options = request.param
    return reference_model(name, **options)


@torch.no_grad()
def test_stock_onnx_runtime_matches_pytorch(exported):
    checkpoint, path = exported
    card = read_model_file(path).card
    network = load_checkpoint(
        checkpoint, card.architecture if card.family == "fcos" else None
    ).network
    pipeline = Pipeline(network, card.normalisation, card.top_k, card.flip, card.class_channels)
    # A batch size and, if dynamic, a shape that export's check does not use.
    width, height = select_input_shape((130, 100), card.input)
    images = np.random.default_rng(1).integers(0, 256, (4, height, width, 3), np.uint8)
    images, regions = torch.from_numpy(images), torch.tensor([[0, 0, width - 9, height]] * 4).int()

    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    actual = session.run(None, {"images": images.numpy(), "regions": regions.numpy()})

    dense = {
        name: HeadOutput(head)
        for name, head in network(pipeline.normalize_images(images, regions)).items()
    }
    expected = pipeline.decode(dense, images, regions)
    assert [part.shape for part in actual] == [(4, card.top_k, 4), (4, card.top_k), (4, card.top_k)]
    assert (np.diff(actual[1]) <= 0).all()
    for image in range(4):
        rows = [
            candidates_to_rows(map(torch.as_tensor, side), image)[:20]
            for side in (actual, expected)
        ]
        # Synthetic weights can give boxes far larger than the input, which round more coarsely.
        max_coordinate = np.abs(rows[1]).max()
        assert_same_rows(
            *rows, px=1e-2 if max_coordinate < 2000 else 1e-4 * max_coordinate, score=5e-5
        )


def test_file_is_valid_and_contains_no_local_paths(exported):
    onnx.checker.check_model(exported[1], full_check=True)
    data = exported[1].read_bytes()
    assert str(REPOSITORY).encode() not in data
    assert b"site-packages" not in data


def test_regression_heads_are_computed_only_at_peaks(exported):
    model, card = ir.load(exported[1]), read_model_file(exported[1]).card
    widths = [node.inputs[1].shape[0] for node in model.graph if node.op_type == "Conv"]
    if card.family not in ("ssd", "yolo"):
        assert not {2, 4, 36} & set(widths)
    if card.family == "cornernet":
        assert widths.count(1) <= 2  # the heatmaps of its one class, but not its embeddings
    pools = [
        node for node in model.graph if node.op_identifier() == ("ai.peakbox", "CornerPool", "")
    ]
    assert len(pools) == {"cornernet": 4, "extremenet": 8}.get(card.family, 0)


def test_every_node_has_a_cuda_kernel(exported, mock_cuda):
    assert_no_cpu_fallback(mock_cuda, exported[1])


def test_float16_keeps_boxes_in_float32_and_has_cuda_kernels(exported, mock_cuda, tmp_path):
    model = ir.load(exported[1])

    convert_to_fp16(model)

    types = {(node.op_type, node.outputs[0].dtype) for node in model.graph}
    assert {dtype for op, dtype in types if "Conv" in op} == {ir.DataType.FLOAT16}
    assert {dtype for op, dtype in types if op in ("TopK", "Exp")} == {ir.DataType.FLOAT}
    ir.save(model, tmp_path / "half.onnx")
    assert_no_cpu_fallback(mock_cuda, tmp_path / "half.onnx")
    images = samples.generate_samples(read_model_file(exported[1]).card.input)[:1]
    full, half = (
        run_batch(ort.InferenceSession(path, providers=["CPUExecutionProvider"]), images)[0]
        for path in (exported[1], tmp_path / "half.onnx")
    )
    best = full._make(part[:20] for part in full)
    differences = compare_candidates(best, half)
    sides = np.abs(best.boxes[:, 2:] - best.boxes[:, :2]).max(1)[best.scores > 0]
    close = (differences.box_errors < 0.5 + 0.02 * sides) & (
        differences.score_errors < 0.02 * differences.scores + 1e-3
    )
    assert len(close) > 0
    assert close.mean() >= 0.8  # rounding may move a peak to an adjacent cell


def test_all_cpu_execution_configs_agree(exported):
    assert_all_configs_match_baseline(exported[1])
