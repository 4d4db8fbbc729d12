"""YOLOv1 to v4, built from a Darknet cfg and its weights."""

from peakbox_models.architecture import Architecture, ChannelLookup, WeightsFormat
from peakbox_models.families.darknet.cfg import parse_cfg
from peakbox_models.families.darknet.defaults import DEFAULTS, build_defaults
from peakbox_models.families.darknet.network import Darknet
from peakbox_models.families.darknet.weights import load_weights


def _build_darknet(_: ChannelLookup, cfg: str) -> Darknet:
    return Darknet(parse_cfg(cfg))


ARCHITECTURES = [
    Architecture(
        "darknet",
        _build_darknet,
        DEFAULTS,
        rename_rules=[],
        marker_key="",
        select_defaults=lambda network, _: build_defaults(network),
        weights_format=WeightsFormat(".weights", load_weights),
    )
]
