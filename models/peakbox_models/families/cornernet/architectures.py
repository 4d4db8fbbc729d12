"""The published CornerNet architectures and their state dict key mappings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from peakbox.card import InputSpec, Nms, Resize
from peakbox_models.architecture import (
    IMAGENET,
    PEAK_TOP_K,
    Architecture,
    InferenceDefaults,
    RenameRules,
    enable_zero_padding,
)
from peakbox_models.backbones.blocks import RESIDUAL_RULES, build_indexed_rules
from peakbox_models.backbones.hourglass import (
    STACKED_HEAD_RULES,
    add_first_stack_rules,
    build_hourglass_104,
    build_hourglass_rules,
    build_squeeze_hourglass,
)
from peakbox_models.families.centernet import NORMALIZATION
from peakbox_models.families.cornernet.network import CornerNet, MmdetCornerNet
from peakbox_models.families.cornernet.pairing import MAX_TAG_DISTANCE

MULTI_SCALE_NMS = Nms(kind="gaussian", iou=0, plus_one=True, merge_power=10)

DEFAULTS = InferenceDefaults(
    family="cornernet",
    input=InputSpec(width=511, height=511, resize=Resize(mode="fit")),
    normalization=NORMALIZATION,
    nms=Nms(kind="gaussian", iou=0, plus_one=True),
    top_k=PEAK_TOP_K,
    size_multiple=128,
    size_offset=1,
    supports_flip=True,
    supports_native=True,
    multi_scale_nms=MULTI_SCALE_NMS,
)


def _build_corner_rules(pools: str, offsets: str) -> RenameRules:
    return [
        *STACKED_HEAD_RULES,
        (r"\.pool\.vertical\.", ".pool.p1_conv1."),
        (r"\.pool\.horizontal\.", ".pool.p2_conv1."),
        (r"\.pool\.pooled\.(conv|bn)\.", r".pool.p_\g<1>1."),
        (r"\.pool\.direct\.(conv|bn)\.", r".pool.\g<1>1."),
        (r"\.pool\.merged\.", ".pool.conv2."),
        (r"^(tl|br)\.pool\.", rf"\1_{pools}.1."),
        (r"^(tl|br)\.(heat|tag)\.", r"\1_\2s."),
        (r"^(tl|br)\.off\.", rf"\1_{offsets}."),
    ]


_LITE_RULES = [*_build_corner_rules("modules", "offs"), *build_hourglass_rules("hg.", "hgs")]
_MMDET_RULES = [
    *RESIDUAL_RULES,
    *build_indexed_rules("skip"),
    (r"\.skip\.", ".downsample."),
    (r"\.stem\.1\.", ".stem.1.0."),
    (r"\.stacks\.", ".hourglass_modules."),
    (r"\.ends\.", ".out_convs."),
    (r"\.from_input\.", ".conv1x1s.0."),
    (r"\.from_output\.", ".remap_convs.0."),
    (r"\.between\.", ".inters.0."),
    (r"\.vertical\.", ".1.direction1_conv."),
    (r"\.horizontal\.", ".1.direction2_conv."),
    (r"\.pooled\.", ".1.aftpool_conv."),
    (r"\.direct\.", ".1.conv1."),
    (r"\.merged\.", ".1.conv2."),
    (r"\.hidden\.", ".1.0.conv."),
    (r"\.out\.", ".1.1.conv."),
    (r"\.tag\.", ".emb."),
    (r"^(tl|br)\.", r"bbox_head.\1_"),
]
_HOURGLASS_104 = partial(CornerNet, build_hourglass_104, kernel_size=3, corner_count=100)


def _define_stacked_architecture(
    name: str,
    build: Callable[..., CornerNet],
    defaults: InferenceDefaults,
    rules: RenameRules,
    marker_key: str,
) -> Architecture:
    first_stack_pattern = r"(bbox_head\.)?(tl|br)_[a-z]+\.0\."
    rules = add_first_stack_rules(rules)
    return Architecture(
        name,
        build,
        defaults,
        rules,
        marker_key,
        unused_key_pattern=first_stack_pattern,
        is_stacked=True,
    )


_MMDET = _define_stacked_architecture(
    "mmdet_cornernet_hg104",
    partial(MmdetCornerNet, build_hourglass_104, kernel_size=3, corner_count=100),
    replace(DEFAULTS, normalization=enable_zero_padding(IMAGENET), nms=Nms(kind="gaussian", iou=0)),
    _MMDET_RULES,
    marker_key="bbox_head.tl_emb.1.1.conv.weight",
)

ARCHITECTURES = [
    _define_stacked_architecture(
        "cornernet",
        _HOURGLASS_104,
        DEFAULTS,
        _LITE_RULES,
        marker_key="hg.hgs.0.up1.0.conv2.weight",
    ),
    _define_stacked_architecture(
        "cornernet_2018",
        _HOURGLASS_104,
        DEFAULTS,
        [*_build_corner_rules("cnvs", "regrs"), *build_hourglass_rules("", "kps")],
        marker_key="tl_regrs.1.1.weight",
    ),
    _define_stacked_architecture(
        "cornernet_squeeze",
        partial(CornerNet, build_squeeze_hourglass, kernel_size=1, corner_count=20),
        DEFAULTS,
        _LITE_RULES,
        marker_key="hg.hgs.0.up2.weight",
    ),
    replace(
        _MMDET,
        required_config={
            "model.test_cfg.distance_threshold": MAX_TAG_DISTANCE,
            "model.test_cfg.local_maximum_kernel": 3,
        },
    ),
]
