"""Hugging Face detectors with random weights, compared with Transformers' processors."""

import json
import logging
import os
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.models.yolos.image_processing_pil_yolos import get_size_with_aspect_ratio_yolos

from peakbox import Detector
from peakbox.card import InputSpec, Resize
from peakbox.engine.session import stack_inputs
from peakbox.errors import PeakboxError
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_image, select_input_shape
from peakbox.label_sets import COCO, COCO_IDS
from peakbox.store.zoo import DEFAULT_MODEL, ZOO
from peakbox_export.export import export_model
from peakbox_export.load import load_source, load_zoo_entry
from peakbox_export.loading import hub
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.heads import HeadOutput
from peakbox_models.network import DecodeContext
from peakbox_models.pipeline import Pipeline
from tests.support.boxes import assert_same_rows, candidates_to_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback

LABELS = {0: "hard hat", 1: "vest", 2: "boot"}
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize(
    (200, 150)
)
TALL_IMAGE = IMAGE.transpose(Image.Transpose.ROTATE_90)
PANORAMA_IMAGE = IMAGE.resize((250, 110))
SIZE = {"height": 64, "width": 96}
ASPECT_PRESERVING = {"size": {"shortest_edge": 96, "longest_edge": 160}}
# As saved by Transformers' fine-tuning guide.
PADDED = {
    "size": {"max_height": 96, "max_width": 96},
    "do_pad": True,
    "pad_size": {"height": 96, "width": 96},
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
TRANSFORMER = {
    "d_model": 32,
    "num_queries": 12,
    "id2label": LABELS,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
}


def build_detr(config=hf.DetrConfig, processor=hf.DetrImageProcessorPil, **changes):
    backbone = hf.ResNetConfig(**RESNET, out_indices=[4])
    return config(backbone_config=backbone, **TRANSFORMER | changes), processor


def build_conditional_detr():
    return build_detr(hf.ConditionalDetrConfig, hf.ConditionalDetrImageProcessorPil)


def build_table_transformer():
    return build_detr(hf.TableTransformerConfig)


def build_dab_detr():
    settings = TRANSFORMER | {"decoder_layers": 2}
    settings["hidden_size"] = settings.pop("d_model")
    backbone = hf.ResNetConfig(**RESNET, out_indices=[4])
    config = hf.DabDetrConfig(backbone_config=backbone, **settings)
    return config, hf.ConditionalDetrImageProcessorPil


def build_deformable_detr(**changes):
    backbone = hf.ResNetConfig(**RESNET, out_indices=[2, 3, 4])
    settings = TRANSFORMER | {"decoder_layers": 2} | changes
    config = hf.DeformableDetrConfig(backbone_config=backbone, **settings)
    return config, hf.DeformableDetrImageProcessorPil


def build_two_stage_detr():
    return build_deformable_detr(two_stage=True, with_box_refine=True, two_stage_num_proposals=12)


def build_yolos():
    config = hf.YolosConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_detection_tokens=12,
        image_size=[96, 160],
        id2label=LABELS,
    )
    return config, hf.YolosImageProcessorPil


def build_rt_detr():
    config = hf.RTDetrConfig(
        backbone_config=hf.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4]),
        encoder_in_channels=[8, 16, 16],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        **TRANSFORMER,
    )
    return config, hf.RTDetrImageProcessorPil


@torch.no_grad()
def save_model(build_config, directory, **processor_options):
    config, processor = build_config()
    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(config).eval()
    # With default initialization, outputs barely vary across queries and images.
    for weights in model.parameters():
        if weights.dim() > 1 and weights.numel():
            torch.nn.init.normal_(weights, std=(2 / weights[0].numel()) ** 0.5)
    model.save_pretrained(directory)
    processor = processor(**{"size": SIZE} | processor_options)
    processor.save_pretrained(directory)
    return model, processor


def load_model(source, **options):
    options = ExportOptions(**options)
    loaded = load_source(str(source), None, None, options)
    return loaded, build_draft_card(loaded, options)


@torch.no_grad()
def detect_with_transformers(model, processor, image=IMAGE, relative_to_image=True):
    inputs = processor(image, return_tensors="pt")
    width, height = image.size
    if not relative_to_image:  # the canvas size, in image pixels
        filled = inputs.pixel_mask[0].bool()
        width /= filled[0].float().mean().item()
        height /= filled[:, 0].float().mean().item()
    (actual,) = processor.post_process_object_detection(model(**inputs), 0, [(height, width)])
    return np.column_stack([actual["boxes"], actual["scores"], actual["labels"]])


@torch.no_grad()
def detect_with_peakbox(loaded, card, image=IMAGE):
    preprocessed = preprocess_image(DecodedImage.from_pixels(np.array(image)), card.input)
    pipeline = Pipeline(loaded.network, card.normalisation, card.top_k)
    rows = candidates_to_rows(
        pipeline(*map(torch.tensor, stack_inputs([preprocessed]).values()))[0]
    )
    rows[:, :4] = preprocessed.transform.map_boxes_to_image(rows[:, :4])
    return rows


@pytest.mark.parametrize(
    ("build_config", "processor_options", "relative_to_image"),
    [
        (build_detr, {}, True),
        (build_detr, {"resample": Image.Resampling.BICUBIC}, True),
        (build_detr, ASPECT_PRESERVING, True),
        (build_detr, {"size": {"max_height": 96, "max_width": 96}}, True),
        (build_detr, PADDED, False),
        (build_detr, PADDED | {"size": {"shortest_edge": 96, "longest_edge": 96}}, False),
        (build_detr, PADDED | {"do_convert_annotations": False}, True),
        (build_detr, {"size": {"shortest_edge": 160, "longest_edge": 96}}, True),
        (build_dab_detr, ASPECT_PRESERVING, True),
        (build_deformable_detr, ASPECT_PRESERVING, True),
        (build_deformable_detr, PADDED, False),
        (build_yolos, ASPECT_PRESERVING, True),
        (build_yolos, PADDED, False),
        (build_rt_detr, {}, True),
        (build_rt_detr, PADDED, False),
    ],
)
def test_network_matches_transformers(build_config, processor_options, relative_to_image, tmp_path):
    saved = save_model(build_config, tmp_path, **processor_options)
    loaded, card = load_model(tmp_path)
    for image in (
        (IMAGE, TALL_IMAGE)
        if processor_options is not ASPECT_PRESERVING
        else (IMAGE, TALL_IMAGE, PANORAMA_IMAGE)
    ):
        expected = detect_with_transformers(*saved, image, relative_to_image)
        assert_same_rows(detect_with_peakbox(loaded, card, image), expected)
    assert (card.labels, loaded.network.selects_top_queries) == (
        tuple(LABELS.values()),
        build_config is build_rt_detr,
    )


def test_padded_boxes_match_processor_training_targets(tmp_path):
    _, processor = save_model(build_detr, tmp_path, **PADDED)
    box = {"bbox": [20, 30, 100, 60], "category_id": 0, "area": 6000, "iscrowd": 0}
    annotations = {"image_id": 0, "annotations": [box]}
    (target,) = processor(IMAGE, annotations=annotations, return_tensors="pt").labels
    loaded, card = load_model(tmp_path)
    preprocessed = preprocess_image(DecodedImage.from_pixels(np.array(IMAGE)), card.input)

    maps = {"logits": HeadOutput(torch.zeros(1, 1, 4)), "boxes": HeadOutput(target["boxes"][None])}
    context = DecodeContext(96, 96, torch.tensor([preprocessed.transform.region]), 1)
    boxes = loaded.network.decode(maps, context).boxes[0].numpy()

    np.testing.assert_allclose(
        preprocessed.transform.map_boxes_to_image(boxes), [[20, 30, 120, 90]], atol=1e-3
    )
    assert "--set boxes=picture" in loaded.assumptions[0]


def test_set_boxes_picture_normalizes_boxes_to_image(tmp_path):
    expected = detect_with_transformers(*save_model(build_detr, tmp_path, **PADDED))
    loaded, card = load_model(tmp_path, settings={"boxes": "picture"})
    assert_same_rows(detect_with_peakbox(loaded, card), expected)
    assert loaded.assumptions == ()
    with pytest.raises(PeakboxError, match="picture or canvas"):
        load_model(tmp_path, settings={"boxes": "photo"})


def test_coco_ids_imply_boxes_normalized_to_image(tmp_path):
    names = dict.fromkeys(range(91), "N/A") | dict(zip(COCO_IDS, COCO, strict=True))
    save_model(partial(build_detr, id2label=names), tmp_path, **PADDED)
    loaded, card = load_model(tmp_path)
    assert (loaded.network.within_image, card.labels) == (True, COCO)
    assert "--set boxes=canvas" in loaded.assumptions[0]


@pytest.mark.parametrize(
    ("build_config", "processor_options", "options"),
    [
        pytest.param(build_detr, PADDED, {}, marks=pytest.mark.slow),
        pytest.param(
            build_detr, ASPECT_PRESERVING, {"width": 128, "height": 96}, marks=pytest.mark.slow
        ),
        pytest.param(build_detr, ASPECT_PRESERVING, {"aspect": False}, marks=pytest.mark.slow),
        pytest.param(build_conditional_detr, ASPECT_PRESERVING, {}, marks=pytest.mark.heavy),
        pytest.param(build_table_transformer, ASPECT_PRESERVING, {}, marks=pytest.mark.heavy),
        pytest.param(build_dab_detr, ASPECT_PRESERVING, {}, marks=pytest.mark.heavy),
        pytest.param(build_deformable_detr, ASPECT_PRESERVING, {}, marks=pytest.mark.heavy),
        pytest.param(build_two_stage_detr, ASPECT_PRESERVING, {}, marks=pytest.mark.heavy),
        pytest.param(build_yolos, ASPECT_PRESERVING, {}, marks=pytest.mark.slow),
        pytest.param(build_rt_detr, PADDED, {}, marks=pytest.mark.heavy),
    ],
    ids=[
        "padded",
        "wide and tall",
        "any shape",
        "conditional",
        "table",
        "dab",
        "deformable",
        "two stages",
        "yolos",
        "rt",
    ],
)
def test_exported_model_matches_transformers(
    build_config, processor_options, options, tmp_path, mock_cuda
):
    saved = save_model(build_config, tmp_path, **processor_options)
    environment = dict(os.environ)

    loaded, card = load_model(tmp_path, **options)
    messages, images = [], [tmp_path / "image.png"] if "width" in options else None
    IMAGE.save(tmp_path / "image.png")
    export_model(loaded.network, card, tmp_path / "m.onnx", images, messages.append)

    assert dict(os.environ) == environment
    distortion_messages = [line for line in messages if "images are stretched by" in line]
    assert len(distortion_messages) == ("width" in options)
    with Detector(tmp_path / "m.onnx", device="cpu", rewrite=False) as detector:
        for image in (
            (IMAGE, TALL_IMAGE, PANORAMA_IMAGE) if card.input.is_dynamic else (IMAGE, TALL_IMAGE)
        ):
            expected = detect_with_transformers(
                *saved, image, relative_to_image=processor_options is not PADDED
            )
            expected[:, :4] = expected[:, :4].clip(0, image.size * 2)
            visible = (expected[:, 2:4] > expected[:, :2]).all(1)
            actual = result_to_rows(detector.detect(image, min_score=0))
            assert_same_rows(actual, expected[visible], px=0.02)
    if not card.input.is_dynamic:
        assert_no_cpu_fallback(mock_cuda, tmp_path / "m.onnx")


@given(st.integers(8, 3000), st.integers(8, 3000))
def test_resized_shape_matches_transformers(width, height):
    resize = Resize(mode="short-side", anchor="top-left", rounding="short-nearest")
    shape = select_input_shape((width, height), InputSpec(width=1333, height=800, resize=resize))
    assert shape[::-1] == get_size_with_aspect_ratio((height, width), 800, 1333)


@pytest.mark.parametrize("width", [97, 640, 800, 1920, 4032])
@pytest.mark.parametrize("height", [97, 427, 1080, 3024])
def test_resized_shape_matches_yolos(width, height):
    resize = Resize(mode="short-side", anchor="top-left", rounding="short-trimmed", step=16)
    shape = select_input_shape((width, height), InputSpec(width=1333, height=800, resize=resize))
    assert shape[::-1] == get_size_with_aspect_ratio_yolos((height, width), 800, 1333)


@pytest.mark.parametrize(
    ("size", "shape"), [({"longest_edge": 96}, (96, 72)), ({"shortest_edge": 96}, (128, 96))]
)
def test_single_edge_size_keeps_aspect_ratio_with_assumption(size, shape, tmp_path):
    save_model(build_table_transformer, tmp_path, size=size)
    loaded, card = load_model(tmp_path)
    assert select_input_shape(IMAGE.size, card.input) == shape
    assert "only one of shortest_edge and longest_edge" in loaded.assumptions[0]


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"width": 64, "height": 32}, [(64, 32), (32, 64)]),
        ({"width": 64, "height": 32, "aspect": False}, [(64, 32)]),
    ],
)
def test_fixed_size_stretches_with_assumption(options, shapes, tmp_path):
    save_model(build_detr, tmp_path, **ASPECT_PRESERVING)
    loaded, card = load_model(tmp_path, **options)
    assert [(variant.width, variant.height) for variant in card.input.list_variants()] == shapes
    assert "stretched" in loaded.assumptions[0]
    assert "add --resize short-side" in loaded.assumptions[0]
    assert loaded.network.keeps_aspect_ratio
    _, card = load_model(tmp_path, resize="short-side", **options)
    assert select_input_shape((100, 100), card.input) == (32, 32)


def test_static_shape_model_gets_one_shape_with_assumption(tmp_path):
    saved = save_model(build_rt_detr, tmp_path, **ASPECT_PRESERVING)
    loaded, card = load_model(tmp_path)
    assert_same_rows(detect_with_peakbox(loaded, card), detect_with_transformers(*saved))
    assert len(card.input.list_variants()) == 1
    assert "like 128x96. They are stretched" in loaded.assumptions[0]


def test_unsupported_padding_requires_explicit_size(tmp_path):
    save_model(build_detr, tmp_path, **PADDED | {"size": {"max_height": 64, "max_width": 64}})
    with pytest.raises(PeakboxError, match=r"pads to 96x96.*--width"):
        load_model(tmp_path)
    assert load_model(tmp_path, width=64, height=64)[0].network.uses_pixel_mask


def test_unsupported_resample_filter_is_rejected(tmp_path):
    save_model(build_detr, tmp_path, resample=Image.Resampling.NEAREST)
    with pytest.raises(PeakboxError, match="preprocessing that Peakbox does not support"):
        load_model(tmp_path)


def test_loading_restores_logging_state(tmp_path):
    def get_logging_state():
        return hf.logging.get_verbosity(), hf.logging.is_progress_bar_enabled()

    save_model(build_detr, tmp_path)
    before = get_logging_state()
    load_model(tmp_path)
    assert get_logging_state() == before == (logging.WARNING, True)


def test_processor_without_rescale_is_supported(tmp_path):
    save_model(
        build_detr, tmp_path, do_rescale=False, image_mean=[51, 102, 153], image_std=[255, 51, 51]
    )
    _, card = load_model(tmp_path)
    assert card.normalisation.mean == pytest.approx((0.2, 0.4, 0.6))
    assert card.normalisation.std == pytest.approx((1, 0.2, 0.2))


@pytest.mark.slow
def test_default_model_has_coco_labels_and_tall_shape():
    entry = ZOO[DEFAULT_MODEL]
    loaded = load_zoo_entry(entry)
    card = build_draft_card(loaded, ExportOptions())
    assert (len(card.labels), card.labels[16], loaded.network.channels[16]) == (80, "dog", 18)
    assert card.checkpoint_sha256 == entry.files[0].sha256
    shapes = [select_input_shape(size, card.input) for size in ((4032, 3024), (3024, 4032))]
    assert shapes == [(640, 480), (480, 640)]


def remove_classifier(directory):
    tensors = safetensors.torch.load_file(directory / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "class_labels" not in name}
    safetensors.torch.save_file(kept, directory / "model.safetensors")


def add_custom_code(directory):
    (directory / "custom.py").write_text("raise SystemExit('this ran')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (remove_classifier, "lack 2 .*class_labels"),
        (add_custom_code, "cannot load"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (
            lambda directory: (directory / "preprocessor_config.json").unlink(),
            "save the image processor",
        ),
        (
            lambda directory: hf.RTDetrImageProcessorPil(size=SIZE).save_pretrained(directory),
            "decodes",
        ),
    ],
)
def test_invalid_model_directory_is_rejected(corrupt, message, tmp_path):
    save_model(build_detr, tmp_path)
    corrupt(tmp_path)
    with pytest.raises(PeakboxError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("path", ["runs/best.pth", "weights/best", "./owner/name", "a/b/c"])
def test_mistyped_path_is_not_sent_to_hub(path, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "download_snapshot", pytest.fail)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    with pytest.raises(PeakboxError, match="There is no checkpoint"):
        load_model(path)
