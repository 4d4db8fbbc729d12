"""The networks that the check exports. All but one have random weights, so they need no data."""

from pathlib import Path

import torch

from benchmarks.data import DATA_DIRECTORY
from benchmarks.gpu_check.setup import TRAINED_MODEL, SkipCheckError
from benchmarks.weights import create_random_checkpoint, create_random_darknet_weights
from peakbox.card import Card
from peakbox.imaging.resize import select_input_shape
from peakbox.type_aliases import Size
from peakbox_export.load import load_source
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.network import Network

# Test image sizes. With dynamic shapes, only the first two have shape buckets.
SIZES: list[Size] = [(640, 480), (480, 640), (500, 500), (640, 200)]

_RESNET_18 = {"backbone.trunk.layer3.1.conv2.weight": 256}
_CONVOLUTION = "[convolutional]\nbatch_normalize=1\nfilters={}\nsize=3\nstride={}\npad=1\n"
_HEAD = (
    "[convolutional]\nfilters=16\nsize=1\nactivation=linear\n"
    "[yolo]\nmask={}\nanchors=10,14,23,27,37,58,60,40\nnum=4\nclasses=3\n"
)
_SMALL_YOLO = [
    "[net]\nwidth=128\nheight=128\nchannels=3\n",
    _CONVOLUTION.format(8, 2) + "activation=mish\n",
    "[maxpool]\nsize=2\nstride=2\n",
    _CONVOLUTION.format(16, 2) + "activation=leaky\n",
    _CONVOLUTION.format(16, 2) + "activation=leaky\n",
    "[maxpool]\nsize=2\nstride=1\n",
    _HEAD.format("2,3"),
    "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers=-1,2\n",
    _HEAD.format("0,1"),
]


def build_network(model: str, temporary_directory: Path) -> tuple[Network, Card]:
    architecture, options = None, ExportOptions()
    if model == TRAINED_MODEL:
        source = DATA_DIRECTORY / "weights/yolo-fastest/yolo-fastest-1.1-xl.weights"
        options = ExportOptions(labels="coco")
        if not source.is_file():
            raise SkipCheckError(
                "it needs the test data directory, at ../shared or $PEAKBOX_TEST_DATA"
            )
    elif model == "yolo":
        (temporary_directory / "cfg").mkdir()
        (temporary_directory / "cfg/yolo.cfg").write_text("".join(_SMALL_YOLO))
        source = create_random_darknet_weights(
            temporary_directory / "cfg/yolo.cfg", temporary_directory
        )
    elif model == "detr":
        source = _save_small_detr(temporary_directory)
    elif model == "fcos":
        architecture = "fcos_r50"
        source = create_random_checkpoint(architecture, temporary_directory, _RESNET_18)
        options = ExportOptions(width=400, height=240, resize="short-side")
    else:
        architecture, source = model, create_random_checkpoint(model, temporary_directory)
    checkpoint = load_source(str(source), architecture, None, options)
    card = build_draft_card(checkpoint, options)
    if card.input.is_dynamic:
        common = tuple(select_input_shape(size, card.input) for size in SIZES[:2])
        card = card.model_copy(update={"input": card.input.model_copy(update={"common": common})})
    return checkpoint.network, card


@torch.no_grad()
def _save_small_detr(directory: Path) -> Path:
    import transformers

    torch.manual_seed(0)
    backbone = {"embedding_size": 16, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
    settings = {"d_model": 32, "num_queries": 20, "num_labels": 5}
    for component in ("encoder", "decoder"):
        settings |= {
            f"{component}_layers": 1,
            f"{component}_ffn_dim": 32,
            f"{component}_attention_heads": 2,
        }
    config = transformers.AutoConfig.for_model(
        "detr", backbone_config={"model_type": "resnet", "out_indices": [4], **backbone}, **settings
    )
    network = transformers.AutoModelForObjectDetection.from_config(config)
    # With the default initialization, outputs are nearly identical for every query and image.
    for weights in network.parameters():
        if weights.dim() > 1:
            torch.nn.init.kaiming_normal_(weights)
    network.save_pretrained(directory)
    transformers.DetrImageProcessorPil(size={"height": 128, "width": 160}).save_pretrained(
        directory
    )
    return directory
