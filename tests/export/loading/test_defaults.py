"""Inference defaults that depend on a checkpoint's dataset, and reported assumptions."""

import numpy as np
import pytest
import torch

from peakbox.card import Nms
from peakbox.errors import PeakboxError
from peakbox_export.load import load_source
from peakbox_export.loading.metadata import parse_mmdet_config, validate_config
from peakbox_export.loading.mmdet_defaults import apply_test_config
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.checkpoint_format import CheckpointInfo
from peakbox_models.heads import HeadOutput
from peakbox_models.network import DecodeContext
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from peakbox_models.trainable import GroundTruthBatch
from tests.support.boxes import candidates_to_rows
from tests.support.exported import RESNET_18

# `min_sizes` in ssd.pytorch's data/config.py.
VOC_PRIORS = [30, 60, 111, 162, 213, 264]
COCO_PRIORS = [21, 45, 99, 153, 207, 261]


def create_zero_state_dict(name, widths=RESNET_18):
    """Return a state dict of broadcast zeros, so that the file is small."""
    architecture = ARCHITECTURES[name]
    with torch.device("meta"):
        network = architecture.build(widths.get)
    return {
        architecture.to_checkpoint_key(key): torch.zeros(()).expand(tensor.shape)
        for key, tensor in network.state_dict().items()
    }


def create_ssd_state_dict(class_count, name="ssd300"):
    return create_zero_state_dict(name, {"conf.0.weight": 4 * (class_count + 1)})


def create_centernet_state_dict(class_count, name="centernet_res_18"):
    return create_zero_state_dict(name, {"hm.out.weight": class_count})


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip(saved, file="model.pth", **options):
        path = tmp_path / file
        path.parent.mkdir(exist_ok=True)
        torch.save(saved, path)
        options = ExportOptions(**options)
        loaded = load_source(str(path), None, None, options)
        return loaded, build_draft_card(loaded, options)

    return round_trip


def get_first_prior_sizes(loaded):
    return [level[0][0] for level in loaded.network.decoder.priors.sizes]


@pytest.mark.parametrize("name", ["ssd300", "mmdet_ssd300"])
@pytest.mark.parametrize(("class_count", "expected"), [(20, VOC_PRIORS), (3, COCO_PRIORS)])
def test_ssd300_uses_voc_priors_only_for_20_classes(save_and_load, name, class_count, expected):
    loaded, _ = save_and_load(create_ssd_state_dict(class_count, name))
    assert get_first_prior_sizes(loaded) == expected
    assert "--set " in loaded.assumptions[-1]


def test_ssd_pytorch_coco_classes_are_first_80_of_200(save_and_load):
    """Follow its data/config.py (201 with background) and coco_labels.txt (IDs 1 to 80)."""
    _, card = save_and_load(create_ssd_state_dict(200), labels="coco")
    assert (card.labels[11], card.class_channels) == ("stop sign", tuple(range(80)))
    loaded, card = save_and_load(create_ssd_state_dict(200))
    assert len(card.labels) == 200
    assert "--labels coco" in " ".join(loaded.assumptions)


def test_prior_sizes_can_be_overridden(save_and_load):
    assert (
        "--set prior_sizes=21,45,99,153,207,261,315"
        in save_and_load(create_ssd_state_dict(3))[0].assumptions[-1]
    )
    loaded, _ = save_and_load(
        create_ssd_state_dict(3), settings={"prior_sizes": "[30, 60, 111, 162, 213, 264, 315]"}
    )
    assert get_first_prior_sizes(loaded) == VOC_PRIORS
    assert "prior_sizes" not in " ".join(loaded.assumptions)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior_sizes": "30,60"}, "form of prior_sizes=21,45"),
        ({"prior_sizes": "1,2,3,4,5,6,-7"}, "form of"),
        ({"prior_sizes": "1,2,3,4,5,6,nan"}, "form of"),
        ({"prior_size": "1"}, "no setting prior_size. It has prior_sizes"),
    ],
)
def test_invalid_setting_is_rejected(save_and_load, settings, message):
    with pytest.raises(PeakboxError, match=message):
        save_and_load(create_ssd_state_dict(3), settings=settings)


def test_peakbox_checkpoint_without_priors_keeps_training_priors(save_and_load):
    defaults = ARCHITECTURES["ssd300"].defaults
    info = CheckpointInfo(
        architecture="ssd300",
        settings={},
        labels=("a", "b", "c"),
        input=defaults.input,
        normalisation=defaults.normalization,
    )
    loaded, _ = save_and_load(info.build_checkpoint({}) | {"state_dict": create_ssd_state_dict(3)})
    assert (get_first_prior_sizes(loaded), loaded.assumptions) == (VOC_PRIORS, ())


def test_bare_mmdetection_fcos_takes_variant_from_settings(save_and_load):
    settings = {"in_strides": "true", "centre_from_box": "True"}
    loaded, _ = save_and_load(create_zero_state_dict("mmdet_fcos_r50"), settings=settings)
    assert (loaded.network.variant.in_strides, loaded.network.variant.centerness_on_box) == (1, 1)
    assert "with --set style=caffe. " in loaded.assumptions[-1]


def test_bare_mmdetection_fcos_with_biases_uses_improved_config(save_and_load):
    """Follow fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py."""
    loaded, card = save_and_load(
        create_zero_state_dict("mmdet_fcos_r50", RESNET_18 | {"cls_tower.0.conv.bias": 256})
    )
    assert (loaded.network.variant.in_strides, loaded.network.variant.centerness_on_box) == (1, 1)
    assert np.multiply(card.normalisation.mean, 255) == pytest.approx([103.53, 116.28, 123.675])
    assert (card.normalisation.channels, card.nms.iou) == ("bgr", 0.6)
    assert "--set in_strides=true --set centre_from_box=true" in loaded.assumptions[-1]


def test_fcos_improvements_can_be_set_independently(tmp_path):
    """Follow defaults.py, where NORM_REG_TARGETS and CENTERNESS_ON_REG are separate."""
    torch.save(create_zero_state_dict("fcos_r50"), tmp_path / "model.pth")
    options = ExportOptions(settings={"centre_from_box": "false"})
    loaded = load_source(str(tmp_path / "model.pth"), "fcos_imprv_r50", None, options)
    assert (loaded.network.variant.in_strides, loaded.network.variant.centerness_on_box) == (1, 0)
    assert "--set in_strides=true" in loaded.assumptions[-1]


def test_ultraface_priors_are_reported_and_configurable(save_and_load):
    """Follow `min_boxes` in fd_config.py: 3, 2, 2 and 3 sizes for the four levels."""
    saved = create_zero_state_dict("ultraface_slim")
    assert "prior_sizes=10,16,24,32,48,64,96,128,192,256" in save_and_load(saved)[0].assumptions[-1]
    loaded, _ = save_and_load(
        saved, settings={"prior_sizes": "[[1, 2, 3], [4, 5], [6, 7], [8, 9, 10]]"}
    )
    assert get_first_prior_sizes(loaded) == [1, 4, 6, 8]


@pytest.mark.parametrize(
    ("file", "side"),
    [("model.pth", 384), ("ctdet_pascal_dla_512.pth", 512), ("pascal_dla_512/model_last.pth", 512)],
)
def test_centernet_with_20_classes_uses_pascal_defaults(save_and_load, file, side):
    """Follow CenterNet's datasets/dataset/pascal.py and experiments/ctdet_pascal_*.sh."""
    loaded, card = save_and_load(create_centernet_state_dict(20), file)
    pipeline = Pipeline(loaded.network, card.normalisation, 1)
    red = torch.tensor([[[[255, 0, 0]]]], dtype=torch.uint8)

    values = pipeline.normalize_images(red, torch.tensor([[0, 0, 1, 1]])).flatten()

    bgr = np.array([0, 0, 1])
    np.testing.assert_allclose(values, (bgr - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 1e-5)
    assert (card.input.width, card.input.height) == (side, side)
    assert "Pascal" in loaded.assumptions[-1]


@pytest.mark.parametrize(
    ("name", "class_count", "mean"),
    [("centernet_res_18", 3, 0.408), ("mmdet_centernet_r18", 20, 0.485)],
)
def test_other_centernets_use_coco_defaults(save_and_load, name, class_count, mean):
    _, card = save_and_load(create_centernet_state_dict(class_count, name))
    assert (card.input.width, round(card.normalisation.mean[0], 3)) == (512, mean)


@pytest.mark.parametrize(
    ("name", "file", "size"),
    [
        ("ultraface_rfb", "version-RFB-640.pth", (640, 480)),
        ("ultraface_rfb", "version-RFB-320.pth", (320, 240)),
        ("nanodet_m", "nanodet_m_416.ckpt", (416, 416)),
    ],
)
def test_published_file_name_sets_input_size(save_and_load, name, file, size):
    _, card = save_and_load(create_zero_state_dict(name), file)
    assert (card.input.width, card.input.height) == size


def test_later_nanodet_points_are_cell_centers(save_and_load):
    """Follow `get_single_level_center_point`, which the first release lacks."""
    for settings, first_point in (({}, 3.5), ({"first_release": "false"}, 4)):
        grid = save_and_load(create_zero_state_dict("nanodet_m"), settings=settings)[
            0
        ].network.decoder.grid
        assert grid.compute_all_points(0, torch.zeros(1, 1, 1, 1), None).tolist() == [
            [first_point] * 2
        ]


def test_only_unspecified_settings_are_reported_as_assumed(save_and_load):
    _, card = save_and_load(create_centernet_state_dict(3), width=64, channels="rgb")
    (assumption,) = card.assumptions
    assert assumption.endswith(": --resize, --mean, --std.")
    arguments = {"width": 64, "channels": "rgb", "mean": (0, 0, 0), "std": (1, 1, 1)}
    _, card = save_and_load(create_centernet_state_dict(3), resize="fit", **arguments)
    assert "assumptions" not in card.model_dump()


@torch.no_grad()
def test_grayscale_stem_matches_convolution_on_grayscale(save_and_load):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(64, 1, 7, 7, generator=generator)
    image = torch.randint(256, (1, 16, 16, 3), generator=generator, dtype=torch.uint8)
    saved = create_centernet_state_dict(3) | {"conv1.weight": weights}

    loaded, card = save_and_load(saved, mean=(0.4,) * 3, std=(0.2,) * 3)

    x = Pipeline(loaded.network, card.normalisation, 1).normalize_images(image, torch.zeros(1, 4))
    # OpenCV's weights
    gray = (image.float() @ torch.tensor([0.299, 0.587, 0.114]))[:, None]
    expected = torch.conv2d((gray / 255 - 0.4) / 0.2, weights, stride=2, padding=3)
    torch.testing.assert_close(loaded.network.backbone.trunk.conv1(x), expected, atol=1e-3, rtol=0)
    assert "reads grayscale" in loaded.assumptions[-1]
    assert len(set(save_and_load(saved)[1].normalisation.mean)) == 1
    with pytest.raises(PeakboxError, match="Omit --channels"):
        save_and_load(saved, channels="bgr")


@pytest.mark.parametrize("flip", [False, True])
def test_missing_offset_head_uses_cell_center(save_and_load, flip):
    """Follow `ctdet_decode`, which adds 0.5."""
    network = save_and_load(
        {k: t for k, t in create_centernet_state_dict(1).items() if not k.startswith("reg.")}
    )[0].network
    heat = torch.full((1, 1, 8, 8), -9.0)
    heat[0, 0, 2, 5] = 9
    if flip:
        heat = torch.cat([heat, heat.flip(3)])
    maps = {"hm": HeadOutput(heat), "wh": HeadOutput(torch.full((len(heat), 2, 8, 8), 2.0))}

    rows = candidates_to_rows(network.decode(maps, DecodeContext(32, 32, None, 1, flip)))

    assert rows[0, :4].tolist() == [18, 6, 26, 14]
    targets = GroundTruthBatch.from_rows([torch.tensor([[4.0, 4, 20, 20, 0]])])
    assert set(network.compute_losses(torch.zeros(1, 3, 32, 32), targets)) == {"heat", "size"}


def add_config(tensors, source):
    return {"meta": {"cfg": source}, "state_dict": tensors}


@pytest.mark.parametrize(
    "head",
    [
        "anchor_generator=dict(min_sizes=[9, 9])",
        "bbox_coder=dict(target_stds=[1, 1, 1, 1])",
        # scale_major=True reorders them
        "anchor_generator=dict(type='SSDAnchorGenerator')",
    ],
)
def test_unsupported_recorded_config_is_rejected(save_and_load, head):
    source = f"model = dict(bbox_head=dict({head}))"
    with pytest.raises(PeakboxError, match=r"records model\.bbox_head.*supports only"):
        save_and_load(add_config(create_ssd_state_dict(3, "mmdet_ssd300"), source))


def test_published_mmdetection_ssd_config_is_applied(save_and_load):
    source = """model = dict(bbox_head=dict(
        anchor_generator=dict(
            input_size=300, basesize_ratio_range=(0.15, 0.9), strides=[8, 16, 32, 64, 100, 300],
            ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]]),
        bbox_coder=dict(target_stds=[0.1, 0.1, 0.2, 0.2])))"""
    assert (
        get_first_prior_sizes(
            save_and_load(add_config(create_ssd_state_dict(20, "mmdet_ssd300"), source))[0]
        )
        == COCO_PRIORS
    )


def test_omitted_config_keys_use_mmdetection_defaults(save_and_load):
    """Follow the signatures of MMDetection's ResNet and FCOSHead."""
    source = """model = dict(
        backbone=dict(type='ResNet'), bbox_head=dict(type='mmdet.FCOSHead', conv_bias=True))"""
    tensors = create_zero_state_dict("mmdet_fcos_r50", RESNET_18 | {"cls_tower.0.conv.bias": 256})
    loaded, _ = save_and_load(add_config(tensors, source))
    assert loaded.settings == {"style": "pytorch", "in_strides": False, "centre_from_box": False}
    assert "--set" not in " ".join(loaded.assumptions)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("neck=dict(type='FPN')", "relu_before_extra_convs=False"),
        ("neck=dict(add_extra_convs='on_lateral')", "add_extra_convs must be on_output"),
        ("neck=dict(upsample_cfg=dict(mode='bilinear'))", "mode=bilinear"),
        ("bbox_head=dict(norm_cfg=dict(type='GN', num_groups=16))", "num_groups=16"),
        ("bbox_head=dict(loss_cls=dict(use_sigmoid=False))", "use_sigmoid=False"),
    ],
)
def test_fcos_with_unsupported_config_is_rejected(save_and_load, part, message):
    with pytest.raises(PeakboxError, match=message):
        save_and_load(add_config(create_zero_state_dict("mmdet_fcos_r50"), f"model = dict({part})"))


def test_yolov3_rejects_only_incompatible_activations():
    def validate_activation(activation):
        source = f"model = dict(neck=dict(act_cfg=dict({activation})))"
        config = parse_mmdet_config({"meta": {"cfg": source}})
        validate_config(ARCHITECTURES["mmdet_yolov3_d53"], config)

    validate_activation("type='LeakyReLU', negative_slope=0.1, inplace=True")
    with pytest.raises(PeakboxError, match=r"neck\.act_cfg\.type=Swish"):
        validate_activation("type='Swish'")
    with pytest.raises(PeakboxError, match=r"negative_slope=0\.01"):
        validate_activation("type='LeakyReLU'")


def test_cornernet_with_other_distance_threshold_is_rejected():
    source = "model = dict(test_cfg=dict(distance_threshold=0.2))"
    config = parse_mmdet_config({"meta": {"cfg": source}})
    with pytest.raises(PeakboxError, match=r"distance_threshold=0\.2"):
        validate_config(ARCHITECTURES["mmdet_cornernet_hg104"], config)


def parse_defaults(source):
    config = parse_mmdet_config({"meta": {"cfg": source}})
    return apply_test_config(ARCHITECTURES["mmdet_fcos_r50"].defaults, config)[0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("type='nms', iou_thr=0.4", Nms(iou=0.4)),
        ("iou_threshold=0.4, class_agnostic=True", Nms(iou=0.4, across_classes=True)),
        ("type='soft_nms'", Nms(kind="linear", iou=0.3, floor=0.001)),
        ("type='soft_nms', iou_thr=0.5, min_score=0.05", Nms(kind="linear", iou=0.5, floor=0.05)),
        ("type='soft_nms', method='gaussian', sigma=0.3", Nms(kind="gaussian", iou=0, sigma=0.3)),
        ("type='soft_nms', method='naive'", Nms(iou=0.3)),
    ],
)
@pytest.mark.parametrize("template", ["model = dict(test_cfg=dict({}))", "test_cfg = dict({})"])
def test_recorded_nms_matches_mmcv(template, rule, expected):
    """See `batched_nms` and `soft_nms` in its ops/nms.py."""
    assert parse_defaults(template.format(f"nms=dict({rule})")).nms == expected


def test_unsupported_nms_is_reported_as_assumption():
    defaults = parse_defaults("model = dict(test_cfg=dict(nms=dict(type='matrix_nms')))")
    assert defaults.nms == Nms(iou=0.5)
    assert "'matrix_nms'" in defaults.assumptions[-1]


@pytest.mark.parametrize(
    ("arguments", "channels", "mean"),
    [("", "bgr", 0), ("mean=[51, 51, 51], std=[1, 1, 1], rgb_to_bgr=True", "rgb", 0.2)],
)
def test_recorded_preprocessor_matches_mmengine(arguments, channels, mean):
    """Follow ImgDataPreprocessor: no mean means no scaling; either flag swaps channels."""
    source = f"model = dict(data_preprocessor=dict(type='DetDataPreprocessor', {arguments}))"
    normalization = parse_defaults(source).normalization
    assert (normalization.channels, normalization.mean, normalization.std) == (
        channels,
        (mean,) * 3,
        (1 / 255,) * 3,
    )


def test_pipeline_normalization_overrides_preprocessor():
    source = """
model = dict(data_preprocessor=dict(type='DetDataPreprocessor'))
test_dataloader = dict(dataset=dict(pipeline=[
    dict(type='Normalize', mean=[51, 51, 51], std=[1, 1, 1])]))
"""
    normalization = parse_defaults(source).normalization
    assert (normalization.channels, normalization.mean) == ("rgb", (0.2, 0.2, 0.2))


@pytest.mark.parametrize(("key", "mode"), [("scale", "stretch"), ("img_scale", "short-side")])
def test_resize_without_keep_ratio_stretches_since_mmdetection_3(key, mode):
    step = f"dict(type='Resize', {key}=(640, 512))"
    defaults = parse_defaults(f"test_dataloader = dict(dataset=dict(pipeline=[{step}]))")
    assert defaults.input.resize.mode == mode


def test_recorded_stretch_and_nms_are_applied(save_and_load):
    source = """
model = dict(test_cfg=dict(nms=dict(type='nms', iou_threshold=0.6)))
test_dataloader = dict(dataset=dict(pipeline=[dict(scale=(640, 512), keep_ratio=False)]))
"""
    _, card = save_and_load(add_config(create_zero_state_dict("mmdet_fcos_r50"), source))
    assert (card.input.width, card.input.height, card.input.resize.mode) == (640, 512, "stretch")
    assert card.nms.iou == 0.6


@pytest.mark.parametrize(
    ("options", "mode", "size"),
    [({}, "native", (1920, 1280)), ({"width": 640, "height": 640}, "short-side", (640, 640))],
)
def test_multi_scale_uses_published_scales_and_nms(save_and_load, options, mode, size):
    _, card = save_and_load(create_centernet_state_dict(3), multi_scale=True, **options)
    assert card.input.scales == (0.5, 0.75, 1, 1.25, 1.5)
    assert (card.input.resize.mode, (card.input.width, card.input.height)) == (mode, size)
    assert (card.nms.kind, card.nms.plus_one, card.nms.merge_power) == ("gaussian", True, None)


def test_multi_scale_is_rejected_for_unsupported_family(save_and_load):
    with pytest.raises(PeakboxError, match="ssd300 has no multi-scale"):
        save_and_load(create_ssd_state_dict(3), multi_scale=True)
