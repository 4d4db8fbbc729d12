"""Darknet's inference defaults for a cfg."""

from dataclasses import replace

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import DENSE_TOP_K, LETTERBOX, STRETCH, InferenceDefaults
from peakbox_models.families.darknet.cfg import Section
from peakbox_models.families.darknet.layers import Connected, Local
from peakbox_models.families.darknet.network import Darknet

# `build_defaults` overrides the input and the NMS from the cfg.
DEFAULTS = InferenceDefaults(
    family="yolo",
    input=InputSpec(width=416, height=416, resize=STRETCH),
    normalization=Normalization(),
    nms=Nms(iou=0.45),
    top_k=DENSE_TOP_K,
    learning_rate=1e-3,
)

STRETCH_ASSUMPTION = (
    "The weights come from AlexeyAB's Darknet, which stretches images. "
    "For pjreddie's, give --resize letterbox."
)

_TINY_V3_LAYER_COUNT = 24
_TINY_V3_FIRST_ANCHORS = [(10, 14), (23, 27), (37, 58)]


def build_defaults(network: Darknet) -> InferenceDefaults:
    net, *layers = network.sections
    last_output = layers[max(network.outputs)]
    assumptions = [warning for section in network.sections for warning in section.warnings]
    if last_output.kind == "detection":
        resize = Resize(mode="stretch", filter="corners")
    elif net.get_int("letter_box", 0):
        resize = LETTERBOX
    else:
        resize = STRETCH
        assumptions.append(STRETCH_ASSUMPTION)
    if _has_mismatched_tiny_mask(network):
        assumptions.append(
            "The last [yolo] layer was trained with mask=0,1,2. The published yolov3-tiny.weights "
            "need mask=1,2,3 there, or small boxes come out half their size."
        )
    return replace(
        DEFAULTS,
        input=InputSpec(width=network.width, height=network.height, resize=resize),
        nms=_parse_nms(last_output),
        size_multiple=network.stride,
        fixed_size=any(isinstance(layer, Local | Connected) for layer in network.layers),
        assumptions=tuple(assumptions),
    )


def _has_mismatched_tiny_mask(network: Darknet) -> bool:
    """Return whether this is the later yolov3-tiny.cfg, which mismatches the published weights."""
    if (len(network.layers), network.num_classes) != (_TINY_V3_LAYER_COUNT, 80):
        return False
    return any(head.anchors == _TINY_V3_FIRST_ANCHORS for head in network.anchor_heads.values())


def _parse_nms(section: Section) -> Nms:
    if section.kind == "detection":
        return Nms(iou=0.4)
    # Despite its name, `greedynms` subtracts the distance term too, with a fixed exponent.
    powers = {"greedynms": 0.6, "diounms": section.get_float("beta_nms", 0.6)}
    return Nms(iou=0.45, distance_power=powers.get(section.get_string("nms_kind", "default")))
