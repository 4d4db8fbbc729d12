"""CenterNet (Objects as Points): an object is a heatmap peak with a size and an offset."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox.label_sets import VOC
from peakbox_models.architecture import (
    IMAGENET,
    PEAK_TOP_K,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
)
from peakbox_models.backbones.dla import DLA_RULES, DLA_UNUSED_KEYS, Dla34
from peakbox_models.backbones.hourglass import (
    STACKED_HEAD_RULES,
    add_first_stack_rules,
    build_hourglass_104,
    build_hourglass_rules,
)
from peakbox_models.backbones.resnet import UpsampledResNet, infer_depth
from peakbox_models.decoding.boxes import merge_flipped
from peakbox_models.decoding.peaks import find_peaks
from peakbox_models.families.heatmap_network import HeatmapNetwork
from peakbox_models.heads import Head, HeadOutput
from peakbox_models.losses.heatmap import average_over_objects, compute_heatmap_loss, render_heatmap
from peakbox_models.network import Candidates, DecodeContext, HeadOutputs
from peakbox_models.ops import DeformConv
from peakbox_models.trainable import GroundTruthBatch, Losses

STRIDE = 4
SIZE_WEIGHT = 0.1


class CenterNet(HeatmapNetwork):
    def __init__(
        self,
        build_backbone: Callable[[], nn.Module],
        in_channels: int,
        get_channels: ChannelLookup,
        every_stack: bool = False,
    ) -> None:
        channel_counts = {"hm": get_channels("hm.out.weight", 80), "wh": 2, "reg": 2}
        if get_channels("wh.out.weight", 0) and not get_channels("reg.out.weight", 0):
            del channel_counts["reg"]  # trained with --not_reg_offset

        def build_heads() -> dict[str, nn.Module]:
            return {
                name: Head(in_channels, get_channels(f"{name}.hidden.weight", 64), count)
                for name, count in channel_counts.items()
            }

        super().__init__(build_backbone(), build_heads, every_stack)
        self.head_names = tuple(channel_counts)

    def apply_heads(self, heads: nn.Module, features: Tensor) -> HeadOutputs:
        return {name: HeadOutput(features, getattr(heads, name)) for name in self.head_names}

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return decode_heads(maps, context)

    def compute_stack_losses(
        self, maps: HeadOutputs, context: DecodeContext, ground_truth: GroundTruthBatch
    ) -> Losses:
        return compute_losses(maps, ground_truth)


class MmdetCenterNet(CenterNet):
    """MMDetection's flip augmentation merges boxes, whereas the original averages the maps."""

    flips_image_region = True

    def decode(self, maps: HeadOutputs, context: DecodeContext) -> Candidates:
        return merge_flipped(
            decode_heads(maps, replace(context, flip=False)), context, within_image=True
        )


def decode_heads(maps: HeadOutputs, context: DecodeContext) -> Candidates:
    heatmap = maps["hm"].compute_dense()
    if context.flip:
        original, flipped = heatmap.sigmoid().unflatten(0, (2, -1))
        peaks = find_peaks((original + flipped.flip(3)) / 2, context.top_k, logits=False)
        x = torch.cat([peaks.x, heatmap.shape[3] - 1 - peaks.x])
        y = torch.cat([peaks.y, peaks.y])
    else:
        peaks = find_peaks(heatmap, context.top_k)
        x, y = peaks.x, peaks.y
    size = maps["wh"].compute_at(x, y)
    # Without an offset head, the center is the middle of the cell.
    offset = maps["reg"].compute_at(x, y) if "reg" in maps else torch.full_like(size, 0.5)
    if context.flip:
        # The size is averaged over both passes, like the heatmap. The offset is not.
        size = size.unflatten(0, (2, -1)).mean(0)
        offset = offset.unflatten(0, (2, -1))[0]
    center = torch.stack([peaks.x, peaks.y], 2).float() + offset
    boxes = torch.cat([center - size / 2, center + size / 2], 2) * STRIDE
    return Candidates(boxes, peaks.scores, peaks.classes)


class Targets(NamedTuple):
    """All fields but `heatmap` are [N, K, 2]: x and y per object, in cells."""

    heatmap: Tensor
    cells: Tensor
    offsets: Tensor
    sizes: Tensor


def compute_gaussian_radius(sizes: Tensor, min_iou: float = 0.7) -> Tensor:
    """Return the official radius. It does not guarantee `min_iou`, but checkpoints use it."""
    half_sum, area = min_iou * sizes.double().sum(-1), sizes.double().prod(-1)
    return (half_sum**2 + 4 * min_iou * (1 - min_iou) * area).sqrt() - half_sum


def build_targets(logits: Tensor, ground_truth: GroundTruthBatch) -> Targets:
    max_cell = ground_truth.boxes.new_tensor([logits.shape[3] - 1, logits.shape[2] - 1] * 2)
    starts, ends = (ground_truth.boxes / STRIDE).clamp(min=0).minimum(max_cell).split(2, 2)
    centers, sizes = (starts + ends) / 2, ends - starts
    cells = centers.long()
    heatmap = render_heatmap(logits, cells, compute_gaussian_radius(sizes.ceil()), ground_truth)
    return Targets(heatmap, cells, centers - cells, sizes)


def compute_losses(maps: HeadOutputs, ground_truth: GroundTruthBatch) -> Losses:
    logits = maps["hm"].compute_dense()
    heatmap, cells, offsets, sizes = build_targets(logits, ground_truth)

    def compute_l1_loss(name: str, target: Tensor) -> Tensor:
        return (
            average_over_objects(
                (maps[name].compute_at(*cells.unbind(2)) - target).abs(), ground_truth
            )
            / 2
        )

    losses_by_name = {
        "heat": compute_heatmap_loss(logits, heatmap),
        "size": SIZE_WEIGHT * compute_l1_loss("wh", sizes),
    }
    if "reg" in maps:
        losses_by_name["offset"] = compute_l1_loss("reg", offsets)
    return losses_by_name


NORMALIZATION = Normalization(
    channels="bgr",
    mean=(0.40789654, 0.44719302, 0.47026115),
    std=(0.28863828, 0.27408164, 0.27809835),
)
# ImageNet's RGB statistics, which the official code applies to BGR without reordering.
_PASCAL_NORMALIZATION = Normalization(channels="bgr", mean=IMAGENET.mean, std=IMAGENET.std)
MULTI_SCALE_NMS = Nms(kind="gaussian", iou=0, plus_one=True)

_DEFAULTS = InferenceDefaults(
    family="centernet",
    input=InputSpec(width=512, height=512, resize=Resize(mode="fit", filter="warp")),
    normalization=NORMALIZATION,
    # The official code has no NMS, so it reports duplicates for flat or adjacent peaks.
    nms=Nms(iou=0.5),
    top_k=PEAK_TOP_K,
    supports_flip=True,
    supports_native=True,
    multi_scale_nms=MULTI_SCALE_NMS,
)


def select_dataset_defaults(
    defaults: InferenceDefaults, class_count: int, checkpoint_name: str = ""
) -> InferenceDefaults:
    """Return the official Pascal VOC settings for 20 classes, otherwise `defaults` (COCO)."""
    if class_count != len(VOC):
        return defaults
    # Official names are like `ctdet_pascal_dla_512.pth` (file) or `pascal_dla_512` (run).
    side = 512 if re.search(r"pascal\w*_512", checkpoint_name) else 384
    assumption = (
        "With 20 classes, it has the authors' Pascal VOC settings. They publish each such network "
        "at 384 and at 512, which --size chooses. For their COCO settings, give --size 512 "
        "--mean 0.408,0.447,0.470 --std 0.289,0.274,0.278."
    )
    return replace(
        defaults,
        input=defaults.input.to_static(side, side),
        normalization=_PASCAL_NORMALIZATION,
        assumptions=(assumption,),
    )


def _build_on_resnet(
    network_class: type[CenterNet],
    build_conv: Callable[[int, int], nn.Conv2d] | None,
    get_channels: ChannelLookup,
) -> CenterNet:
    widths = (256, 128, 64) if build_conv else (256, 256, 256)
    backbone = partial(UpsampledResNet, infer_depth(get_channels, 18), widths, build_conv)
    return network_class(backbone, widths[-1], get_channels)


_HEAD_RULES = [(r"\.hidden\.", ".0."), (r"\.out\.", ".2.")]
_RESNET_RULES = [
    *_HEAD_RULES,
    (r"^backbone\.trunk\.", ""),
    *((rf"^backbone\.neck\.{i}\.conv\.", f"deconv_layers.{3 * i}.") for i in range(6)),
    *((rf"^backbone\.neck\.{i}\.bn\.", f"deconv_layers.{3 * i + 1}.") for i in range(6)),
]
_MMDET_RULES = [
    *_HEAD_RULES,
    (r"^backbone\.trunk\.", "backbone."),
    (r"^backbone\.neck\.", "neck.deconv_layers."),
    (r"\.conv_offset_mask\.", ".conv_offset."),
    (r"^hm\.", "bbox_head.heatmap_head."),
    (r"^wh\.", "bbox_head.wh_head."),
    (r"^reg\.", "bbox_head.offset_head."),
]


def _add_pascal_defaults(architecture: Architecture) -> Architecture:
    def select_defaults(network: CenterNet, checkpoint_name: str) -> InferenceDefaults:
        return select_dataset_defaults(architecture.defaults, network.num_classes, checkpoint_name)

    return replace(architecture, select_defaults=select_defaults)


def _define_mmdet_architecture(
    name: str, build_conv: Callable[[int, int], nn.Conv2d]
) -> Architecture:
    return Architecture(
        name,
        partial(_build_on_resnet, MmdetCenterNet, build_conv),
        replace(_DEFAULTS, normalization=IMAGENET),
        _MMDET_RULES,
        marker_key="bbox_head.heatmap_head.2.weight",
        legacy_rename_rules=[(r"(_layers\.\d\.conv)_offset\.", r"\1.conv_offset.")],
        depth=18,
        required_config={
            "model.backbone.style": "pytorch",
            "model.test_cfg.local_maximum_kernel": 3,
        },
    )


_OFFICIAL_ARCHITECTURES = [
    Architecture(
        "centernet_res_18",
        partial(_build_on_resnet, CenterNet, None),
        _DEFAULTS,
        _RESNET_RULES,
        marker_key="deconv_layers.6.weight",
        depth=18,
    ),
    Architecture(
        "centernet_resdcn_18",
        partial(_build_on_resnet, CenterNet, DeformConv),
        _DEFAULTS,
        _RESNET_RULES,
        marker_key="deconv_layers.0.conv_offset_mask.weight",
        depth=18,
    ),
    Architecture(
        "centernet_dla_34",
        partial(CenterNet, Dla34, 64),
        _DEFAULTS,
        [*_HEAD_RULES, *DLA_RULES],
        marker_key="base.base_layer.0.weight",
        unused_key_pattern=DLA_UNUSED_KEYS,
    ),
    Architecture(
        "centernet_hourglass",
        partial(CenterNet, build_hourglass_104, 256),
        replace(_DEFAULTS, size_multiple=128),
        add_first_stack_rules([*STACKED_HEAD_RULES, *build_hourglass_rules("", "kps")]),
        marker_key="hm.1.1.weight",
        unused_key_pattern=r"(hm|wh|reg)\.0\.",
        is_stacked=True,
    ),
]

ARCHITECTURES = [
    *map(_add_pascal_defaults, _OFFICIAL_ARCHITECTURES),
    _define_mmdet_architecture(
        "mmdet_centernet_r18", partial(nn.Conv2d, kernel_size=3, padding=1, bias=False)
    ),
    _define_mmdet_architecture("mmdet_centernet_r18_dcn", partial(DeformConv, bias=False)),
]
