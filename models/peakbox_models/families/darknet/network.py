"""The network that a Darknet cfg defines."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from peakbox.card import MAX_SIDE
from peakbox.errors import ModelError
from peakbox_models.families.darknet.anchors import AnchorHead
from peakbox_models.families.darknet.cfg import Section, format_cfg
from peakbox_models.families.darknet.grid import GridHead
from peakbox_models.families.darknet.layers import Convolution, build_layer
from peakbox_models.families.darknet.yolo import Yolo
from peakbox_models.heads import HeadOutput
from peakbox_models.losses.kmeans import fit_anchors
from peakbox_models.network import HeadOutputs
from peakbox_models.ops import LUMA
from peakbox_models.trainable import ClassLayer


class Darknet(Yolo):
    """Built on the meta device. `load_weights` allocates memory after checking the file size."""

    def __init__(self, sections: list[Section]) -> None:
        super().__init__()
        self.sections = sections
        net, *layers = sections
        width, height = net.get_int("width", minimum=1), net.get_int("height", minimum=1)
        if max(width, height) > MAX_SIDE:
            raise net.create_error(f"width and height are limited to {MAX_SIDE}")
        self.channels = net.get_int("channels", 3)
        if self.channels not in (1, 3):
            raise net.create_error("channels must be 1 or 3")
        self.layers = nn.ModuleList()
        self.sources: list[list[int]] = []
        self.outputs: dict[int, AnchorHead | GridHead] = {}  # by layer index
        with torch.device("meta"):
            outputs = {-1: torch.empty(1, self.channels, height, width)}
            for index, section in enumerate(layers):
                outputs[index] = self._add_layer(section, index, outputs)

        self.decoders = {f"layer{index}": head for index, head in self.outputs.items()}
        class_counts = {head.class_count for head in self.decoders.values()}
        if not class_counts:
            raise ModelError("The cfg has no [yolo], [region] or [detection] output layer.")
        if len(class_counts) > 1:
            raise ModelError(
                f"The cfg's [yolo] layers disagree on classes: {sorted(class_counts)}."
            )
        self.num_classes = class_counts.pop()
        self.width, self.height = width, height
        self.stride = max(round(width / outputs[index].shape[3]) for index in self.outputs)

    def _add_layer(self, section: Section, index: int, outputs: dict[int, Tensor]) -> Tensor:
        module, sources = build_layer(section, index, outputs[index - 1].shape)
        try:
            output: Tensor = module.eval()(*(outputs[source] for source in sources))
        except (RuntimeError, ValueError, TypeError) as error:
            raise section.create_error(
                f"incompatible input shapes ({error}). Are width and height multiples of 32?"
            ) from error
        self.layers.append(module)
        self.sources.append(sources)
        if section.kind in ("yolo", "region"):
            self.outputs[index] = AnchorHead.from_section(section, output.shape[1])
        elif section.kind == "detection":
            self.outputs[index] = GridHead.from_section(section, output.numel())
        return output

    def compute_heads(self, x: Tensor) -> HeadOutputs:
        if self.channels == 1:
            x = (x * x.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        outputs = {-1: x}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            outputs[index] = layer(*(outputs[source] for source in sources))
        return {f"layer{index}": HeadOutput(outputs[index]) for index in self.outputs}

    def get_class_layers(self) -> list[ClassLayer]:
        output_convs = [self.layers[index - 1] for index in self.outputs]
        has_plain_convs = all(
            isinstance(layer, Convolution) and layer.bn is None for layer in output_convs
        )
        if not has_plain_convs or len(self.anchor_heads) < len(output_convs):
            raise ModelError(
                "Peakbox trains a cfg whose [yolo] or [region] layers each follow a convolution "
                "with no batch_normalize. YOLOv1's [detection] layer cannot be trained."
            )
        return self.build_class_layers(output_convs)

    def fit_settings(self, class_count: int, box_sizes: Tensor) -> dict[str, Any]:
        sections = copy.deepcopy(self.sections)
        for index, head in zip(self.outputs, self.anchor_heads.values(), strict=True):
            conv, layer = sections[index : index + 2]  # [net] comes before layer 0
            unit = self.stride if head.is_region else 1
            anchors = fit_anchors(box_sizes, layer.get_int("num", 1))
            conv.options["filters"] = str(len(head.anchors) * (class_count + 5))
            layer.options["classes"] = str(class_count)
            layer.options["anchors"] = ",".join(f"{n / unit:g}" for size in anchors for n in size)
        return {"cfg": format_cfg(sections)}
