"""torchvision's SSDlite320, on MobileNetV3-Large."""

from functools import partial

from torch import Tensor, nn
from torchvision.models import mobilenet_v3_large
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet
from torchvision.ops import Conv2dNormActivation

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox_models.architecture import (
    DENSE_TOP_K,
    TORCHVISION_ANCHOR_ASSUMPTION,
    Architecture,
    ChannelLookup,
    InferenceDefaults,
)
from peakbox_models.decoding.priors import Grid, Priors, compute_ssd_sizes
from peakbox_models.families.ssd.network import Ssd, SsdDecoder, infer_class_count
from peakbox_models.families.ssd.vgg import TORCHVISION_HEAD_RULES

_NORM = partial(nn.BatchNorm2d, eps=1e-3)
_LAST_STRIDED_BLOCK = 13
_DECODER = SsdDecoder(
    Priors(
        Grid((16, 32, 64, 128, 256, 512), step="exact"),
        compute_ssd_sizes((64, 112, 160, 208, 256, 304, 320), [(2, 3)] * 6),
        clamp="size",
    ),
    clips_boxes=True,
)


class MobileNet(SSDLiteFeatureExtractorMobileNet):  # type: ignore[misc]
    def forward(self, x: Tensor) -> list[Tensor]:
        return list(super().forward(x).values())


def _build_head(_: int, in_channels: int, out_channels: int) -> nn.Module:
    depthwise = Conv2dNormActivation(
        in_channels, in_channels, groups=in_channels, norm_layer=_NORM, activation_layer=nn.ReLU6
    )
    return nn.Sequential(depthwise, nn.Conv2d(in_channels, out_channels, 1))


def _build_ssdlite(get_channels: ChannelLookup) -> Ssd:
    # The COCO checkpoint has a reduced tail: half the channels of the ImageNet backbone's.
    reduced_tail = get_channels("backbone.features.1.3.0.weight", 480) == 480
    features = mobilenet_v3_large(norm_layer=_NORM, reduced_tail=reduced_tail).features
    widths = (672, 480 if reduced_tail else 960, 512, 256, 256, 128)
    class_count = infer_class_count(get_channels, "1.weight", _DECODER, 90)
    return Ssd(
        MobileNet(features, _LAST_STRIDED_BLOCK, _NORM), widths, _build_head, class_count, _DECODER
    )


ARCHITECTURES = [
    Architecture(
        "tv_ssdlite320",
        _build_ssdlite,
        InferenceDefaults(
            family="ssd",
            input=InputSpec(width=320, height=320, resize=Resize(mode="stretch")),
            normalization=Normalization(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
            nms=Nms(iou=0.55),
            top_k=DENSE_TOP_K,
            fixed_size=True,
            first_category_id=1,
            learning_rate=1e-3,
            assumptions=(TORCHVISION_ANCHOR_ASSUMPTION,),
        ),
        TORCHVISION_HEAD_RULES,
        marker_key="head.regression_head.module_list.0.1.weight",
    )
]
