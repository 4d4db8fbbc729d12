"""SSD: predicts box deltas and a class (or background) for each prior of several maps."""

from peakbox_models.families.ssd import lite, ultraface, vgg
from peakbox_models.families.ssd.network import Ssd, SsdDecoder
from peakbox_models.families.ssd.vgg import DECODER

__all__ = ["ARCHITECTURES", "DECODER", "Ssd", "SsdDecoder"]

ARCHITECTURES = [*vgg.ARCHITECTURES, *lite.ARCHITECTURES, *ultraface.ARCHITECTURES]
