"""Each decoder, with the service's resize and NMS, against its reference implementation."""

import numpy as np
import pytest
import torch

from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
from peakbox.card import InputSpec, Nms
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import compute_transform, preprocess_image, select_input_shape
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.architecture import LETTERBOX, STRETCH
from peakbox_models.families import centernet, cornernet, extremenet, fcos, foveabox, ssd
from peakbox_models.families.cornernet.pairing import score_all_pairs
from peakbox_models.heads import HeadOutput
from peakbox_models.network import DecodeContext
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from tests.support.blobs import Blobs
from tests.support.boxes import (
    apply_nms_to_rows,
    assert_same_map,
    assert_same_rows,
    candidates_to_rows,
)
from tests.support.shared import load_reference, save_darknet_case

CORNER_HEADS = [f"{corner}_{kind}" for corner in ("tl", "br") for kind in ("heat", "tag", "off")]
SOFT_NMS = ARCHITECTURES["cornernet"].defaults.nms


def load_heads(case, names):
    return {name: HeadOutput(torch.from_numpy(case[name])) for name in names}


def create_context(case, transform, top_k, flip=False):
    height, width = case["input"].shape[2:]
    return DecodeContext(width, height, torch.tensor([transform.region]), top_k, flip)


def get_native_input(name):
    defaults = ARCHITECTURES[name].defaults
    return build_draft_card(
        LoadedCheckpoint(Blobs(), name, defaults, "", ""), ExportOptions(native=True)
    ).input


def verify_preprocessing(case, name, spec=None):
    """Assert that preprocessing reproduces the reference input, and return its transform."""
    defaults = ARCHITECTURES[name].defaults
    preprocessed = preprocess_image(
        DecodedImage.from_pixels(case["image"][..., ::-1].copy()), spec or defaults.input
    )
    assert_same_input(preprocessed, defaults.normalization, case["input"][:1])
    return preprocessed.transform


def postprocess_candidates(candidates, transform, name, min_score=0, max_detections=100):
    """Return the detections that the service would respond with, as rows."""
    config = PostprocessConfig(
        "abcde", ARCHITECTURES[name].defaults.nms, min_score, max_detections, []
    )
    detections = select_detections(
        Candidates(*(tensor[0].numpy() for tensor in candidates)), transform, config
    )
    return np.array(
        [(*detection.box, detection.score, detection.class_id) for detection in detections]
    )


def map_rows_to_image(rows, transform):
    return np.column_stack([transform.map_boxes_to_image(rows[:, :4]), rows[:, 4:]])


def assert_same_input(preprocessed, normalization, expected):
    """Assert a mean difference under half an intensity level, which allows for rounding."""
    images, regions = (
        torch.tensor(preprocessed.pixels[None]),
        torch.tensor([preprocessed.transform.region]),
    )
    actual = Pipeline(Blobs(), normalization, 1).normalize_images(images, regions).numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() * 255 * max(normalization.std) < 0.5


@pytest.mark.parametrize("name", ["fix_wide", "fix_tall", "keep", "keep_flip"])
def test_centernet_matches_reference(name):
    case = load_reference("centernet.decode", name)
    spec = get_native_input("centernet_res_18")
    if name.startswith("fix"):
        spec = ARCHITECTURES["centernet_res_18"].defaults.input.to_static(192, 192)
    transform = verify_preprocessing(case, "centernet_res_18", spec)

    maps = load_heads(case, ["hm", "wh", "reg"])
    rows = candidates_to_rows(
        centernet.decode_heads(maps, create_context(case, transform, 100, "flip" in name))
    )

    assert_same_rows(rows / [4, 4, 4, 4, 1, 1], case["dets_map"])
    rows = map_rows_to_image(rows, transform)
    assert_same_rows(rows, case["dets"])
    assert_same_rows(apply_nms_to_rows(rows, SOFT_NMS, transform.image_size), case["dets_soft_nms"])


@pytest.mark.parametrize("name", ["hg", "hg_flip", "squeeze_wide", "squeeze_tall"])
def test_cornernet_matches_reference(name):
    case = load_reference("cornernet.decode", name)
    maps, corner_count, pairs = (
        load_heads(case, CORNER_HEADS),
        int(case["top_k"]),
        int(case["num_dets"]),
    )
    transform = verify_preprocessing(case, "cornernet", get_native_input("cornernet"))

    in_cells, _ = cornernet.pair_corners(maps, corner_count, pairs, score_all_pairs)
    rows = candidates_to_rows(
        cornernet.decode_heads(
            maps, create_context(case, transform, pairs, "flip" in name), corner_count
        )
    )

    for image, key in enumerate(["dets_map", "dets_map_flipped"][: len(case["tl_heat"])]):
        assert_same_rows(candidates_to_rows(in_cells, image), case[key][:, [0, 1, 2, 3, 4, 7]])
    kept = apply_nms_to_rows(
        map_rows_to_image(rows, transform), SOFT_NMS, transform.image_size, max_detections=100
    )
    assert_same_rows(kept, case["dets"])


def test_extremenet_matches_reference():
    case = load_reference("extremenet.decode")
    maps = load_heads(case, [key for key in case if key.endswith(("_heat", "_off"))])
    size, spec = tuple(case["image_hw"][::-1].tolist()), get_native_input("extremenet")
    transform = compute_transform(size, spec)
    context = DecodeContext(
        *select_input_shape(size, spec), torch.tensor([transform.region]), 1000, flip=True
    )

    in_cells, _ = extremenet.group_points(maps, 1000)
    rows = extremenet.decode_heads(maps, context)

    for image, key in enumerate(["dets_map", "dets_map_flipped"]):
        assert_same_rows(candidates_to_rows(in_cells, image), case[key][:, :6])
    expected = case["dets"][:, :6]
    assert_same_rows(postprocess_candidates(rows, transform, "extremenet"), expected)
    assert_same_rows(
        postprocess_candidates(rows, transform, "extremenet", 0.3), expected[expected[:, 4] >= 0.3]
    )


@pytest.mark.parametrize("name", ["wide", "tall", "crowded"])
def test_fcos_matches_reference(name):
    case = load_reference("fcos.decode", name)
    short, long = case["min_max_size"].tolist()
    spec = InputSpec(
        width=long, height=short, resize=ARCHITECTURES["fcos_r50"].defaults.input.resize
    )
    transform, context = create_dynamic_shape_context(case, spec)
    if "image" in case:
        assert verify_preprocessing(case, "fcos_r50", spec) == transform

    maps = load_heads(case, [f"{kind}{n}" for kind in ("cls", "box", "ctr") for n in range(3, 8)])
    rows = fcos.DECODER(maps, context)

    nms_config = ARCHITECTURES["fcos_r50"].defaults.nms
    assert_same_rows(
        apply_nms_to_rows(candidates_to_rows(rows), nms_config, (1, 1), max_detections=100),
        case["dets_resized"],
    )
    visible = (case["dets"][:, 2:4] > case["dets"][:, :2]).all(1)
    assert_same_rows(
        postprocess_candidates(rows, transform, "fcos_r50", max_detections=visible.sum()),
        case["dets"][visible],
    )


def create_dynamic_shape_context(case, spec):
    size = tuple(case["image_hw"][::-1].tolist())
    transform, shape = compute_transform(size, spec), select_input_shape(size, spec)
    assert [transform.height, transform.width] == case["resized_hw"].tolist()
    assert list(shape[::-1]) == case["padded_hw"].tolist()
    return transform, DecodeContext(*shape, torch.tensor([transform.region]), 5000)


def test_fcos_resize_matches_reference():
    case, spec = load_reference("fcos.decode", "resize"), ARCHITECTURES["fcos_r50"].defaults.input
    resized = [
        compute_transform((width, height), spec).resolution
        for height, width in case["from_hw"].tolist()
    ]
    np.testing.assert_array_equal(resized, case["to_hw"][:, ::-1])


def test_foveabox_matches_reference():
    case, defaults = load_reference("foveabox.decode"), ARCHITECTURES["mmdet_fovea_r50"].defaults
    spec = InputSpec(width=1333, height=int(min(case["resized_hw"])), resize=defaults.input.resize)
    transform, context = create_dynamic_shape_context(case, spec)
    maps = load_heads(case, [f"cls{n}" for n in range(3, 8)])
    for n, base in enumerate(foveabox.BASES, 3):
        maps[f"box{n}"] = HeadOutput(
            foveabox.decode_distances(torch.from_numpy(case[f"box{n}"]), base)
        )

    rows = map_rows_to_image(candidates_to_rows(foveabox.DECODER(maps, context)), transform)

    kept = apply_nms_to_rows(
        rows, defaults.nms, transform.image_size, min_score=0.05, max_detections=100
    )
    assert_same_rows(kept, case["dets"])


def test_ssd_matches_reference():
    case = load_reference("ssd.decode")
    transform, maps, start = verify_preprocessing(case, "ssd300"), {}, 0
    for level, (side, priors) in enumerate([(38, 4), (19, 6), (10, 6), (5, 6), (3, 4), (1, 4)]):
        for name in ("loc", "conf"):
            rows = torch.from_numpy(case[name]).reshape(8732, -1)[start:][: side * side * priors]
            maps[f"{name}{level}"] = HeadOutput(rows.reshape(1, side, side, -1).permute(0, 3, 1, 2))
        start += side * side * priors
    context = create_context(case, transform, ARCHITECTURES["ssd300"].defaults.top_k)

    priors = ssd.DECODER.priors.compute_boxes(
        [maps[f"loc{level}"].source for level in range(6)], context
    )
    rows = candidates_to_rows(ssd.DECODER(maps, context))

    np.testing.assert_allclose(priors / 300, case["priors"], atol=1e-6)
    # The reference keeps only 200 candidates per class, a limit that Peakbox does not have.
    rows = np.vstack([rows[rows[:, 5] == class_id][:200] for class_id in range(3)])
    rows = apply_nms_to_rows(rows, ARCHITECTURES["ssd300"].defaults.nms, (300, 300), min_score=0.01)
    assert_same_rows(rows / [300, 300, 300, 300, 1, 1], case["dets_unit"], px=1e-4)
    assert_same_rows(map_rows_to_image(rows, transform), case["dets"])


@pytest.mark.parametrize(("kind", "iou"), [("hard", 0.5), ("linear", 0.5), ("gaussian", 0)])
def test_soft_nms_matches_reference(kind, iou):
    case = load_reference("cornernet.decode", "soft_nms")
    rows, expected = (np.pad(case[key].astype(float), ((0, 0), (0, 1))) for key in ("in", kind))
    assert_same_rows(
        apply_nms_to_rows(rows, Nms(kind=kind, iou=iou, plus_one=True), (1, 1)), expected
    )


@pytest.mark.parametrize(
    ("name", "resize", "score"),
    [("v1", None, 1e-4), ("v2", LETTERBOX, 1e-4), ("v3", LETTERBOX, 1e-4), ("v4", STRETCH, 1e-5)],
)
def test_darknet_matches_reference(name, resize, score, tmp_path):
    case = load_reference("darknet.decode", name)
    loaded = load_checkpoint(save_darknet_case(name, tmp_path))
    network, defaults = loaded.network, loaded.defaults
    if name == "v4":  # this reference used Darknet's resize, not OpenCV's
        resize = resize.model_copy(update={"filter": "corners"})
    preprocessed = preprocess_image(
        DecodedImage.from_pixels(case["image_rgb"]),
        defaults.input.model_copy(update={"resize": resize or defaults.input.resize}),
    )
    assert_same_input(preprocessed, defaults.normalization, case["input"])

    outputs = {}
    for index, layer in enumerate(network.layers):
        layer.register_forward_hook(lambda _, __, out, i=index: outputs.update({f"layer{i}": out}))
    maps = network.compute_heads(torch.from_numpy(case["input"]))
    for key in (key for key in case if key.startswith("layer")):
        assert_same_map(outputs[key], case[key])

    transform = preprocessed.transform
    rows = map_rows_to_image(
        candidates_to_rows(network.decode(maps, create_context(case, transform, 1000))), transform
    )
    rows = rows[rows[:, 4] > 0.25]
    assert_same_rows(rows, case["dets_before_nms"], score=score)
    nms_config = defaults.nms.model_copy(update={"iou": 0.45})
    assert_same_rows(
        apply_nms_to_rows(rows, nms_config, transform.image_size), case["dets"], score=score
    )
