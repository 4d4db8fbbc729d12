"""Python API for exporting a custom PyTorch network."""

import copy
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from peakbox.card import Card, ChannelOrder, InputSpec, Normalization, Precision, Resize
from peakbox.datasets.label_files import read_class_names
from peakbox.errors import BadParameter
from peakbox.store.overwrite import validate_replaceable
from peakbox.type_aliases import ChannelValues
from peakbox_export.export import export_model
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.onnx_import.layout_choice import (
    build_defaults,
    compute_sample_outputs,
    read_output_spec,
    select_layout,
)
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.layouts.layout import WrappedNetwork
from peakbox_models.layouts.registry import LAYOUTS


def export_network(
    module: nn.Module,
    output: str | os.PathLike[str],
    *,
    layout: str | None = None,
    outputs: str | None = None,
    width: int,
    height: int,
    resize: str | Resize,
    mean: ChannelValues,
    std: ChannelValues,
    channels: ChannelOrder = "rgb",
    labels: Sequence[str] | str | None = None,
    precision: Precision = "fp32",
    images: str | os.PathLike[str] | None = None,
    flip: bool = False,
    top_k: int | None = None,
    overwrite: bool = False,
) -> Card:
    """Write `module` as a verified model file and return its card, without modifying `module`.

    `module` maps normalized [N, 3, height, width] images to the heads that `layout` names or
    `outputs` describes. `labels` are the class names. The other arguments match the options of
    `peakbox export`.
    """
    if Path(output).suffix != ".onnx":
        raise BadParameter(f"`output` must be a file name ending in .onnx, not {output}.")
    if layout is None and outputs is None:
        raise BadParameter("Name the network's `layout`, or describe its `outputs`.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = copy.deepcopy(module).cpu().float().eval()
    names = None if labels is None or isinstance(labels, str) else tuple(labels)
    class_count = len(read_class_names(labels) if isinstance(labels, str) else labels or ()) or None
    sample = replace(compute_sample_outputs(module, width, height), class_count=class_count)
    selected_layout, decoder = select_layout(sample, LAYOUTS, layout, read_output_spec(outputs))
    if names is not None and len(names) != decoder.class_count:
        raise BadParameter(
            f"The network has {decoder.class_count} classes, but {len(names)} labels."
        )

    defaults = replace(
        build_defaults(selected_layout, decoder, sample), normalization=Normalization()
    )
    if isinstance(resize, Resize):
        spec = InputSpec(width=width, height=height, resize=resize).to_static(width, height)
        defaults = replace(defaults, input=spec)
    network = WrappedNetwork(module, decoder)
    loaded = LoadedCheckpoint(
        network, selected_layout.name, defaults, "published", _hash_state_dict(module), names
    )
    if not overwrite:
        validate_replaceable(Path(output), loaded.sha256, "overwrite=True")
    options = ExportOptions(
        labels=labels if isinstance(labels, str) else None,
        mean=mean,
        std=std,
        channels=channels,
        resize=resize if isinstance(resize, str) else None,
        precision=precision,
        images=None if images is None else Path(images),
        flip=flip,
        top_k=top_k,
    )
    return export_model(network, build_draft_card(loaded, options), Path(output), options.images)


def _hash_state_dict(module: nn.Module) -> str:
    """Return the SHA-256 of the module's tensors, since there is no checkpoint file."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
