"""Every architecture that Peakbox can build, by name."""

import difflib

from peakbox.errors import ModelError
from peakbox_models.architecture import Architecture
from peakbox_models.backbones.resnet import DEPTHS
from peakbox_models.families import (
    centernet,
    cornernet,
    darknet,
    extremenet,
    fcos,
    foveabox,
    nanodet,
    retinanet,
    small,
    ssd,
    yolov3,
)

_FAMILIES = (
    centernet,
    cornernet,
    extremenet,
    fcos,
    nanodet,
    foveabox,
    retinanet,
    ssd,
    yolov3,
    darknet,
    small,
)

ARCHITECTURES: dict[str, Architecture] = {
    arch.name: arch for module in _FAMILIES for arch in module.ARCHITECTURES
}

ARCHITECTURE_CHOICES_MESSAGE = f"The architectures are {', '.join(ARCHITECTURES)}."


def find_architecture(name: str) -> Architecture:
    """Return the architecture called `name`, which may specify any ResNet depth."""
    for architecture in ARCHITECTURES.values():
        if name in {architecture.get_name_for_depth(depth) for depth in DEPTHS}:
            return architecture
    close_matches = difflib.get_close_matches(name[:80], ARCHITECTURES, n=1, cutoff=0.4)
    hint = f"Did you mean {close_matches[0]}? " if close_matches else ""
    raise ModelError(f"There is no architecture {name[:80]}. {hint}{ARCHITECTURE_CHOICES_MESSAGE}")
