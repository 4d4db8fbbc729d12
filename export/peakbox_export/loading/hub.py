"""Loading of a Hugging Face detector with DETR-style outputs, from the hub or a directory."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from peakbox.card import CandidateLimit
from peakbox.errors import BadParameter, ModelError, SetupError
from peakbox.files import compute_sha256
from peakbox.label_sets import COCO, COCO_IDS, LabelIndex
from peakbox.store import downloads
from peakbox.store.zoo import ZooEntry
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.loading.log_level import suppress_warnings
from peakbox_export.loading.processor import RequestedSize, infer_normalization, infer_preprocessing
from peakbox_export.loading.processor_check import ReferenceRun, select_resize_filter
from peakbox_export.loading.settings import reject_unknown_settings
from peakbox_models.families import detr

_CONFIG_FILES = ["config.json", "preprocessor_config.json"]
_WEIGHT_PATTERNS = [
    "model*.safetensors",
    "pytorch_model*.bin",
]  # the first that a model has is loaded


def download_snapshot(repository: str) -> Path:
    """Download the model's files into the hub cache, and return their directory."""
    for weights in _WEIGHT_PATTERNS:
        patterns = [*_CONFIG_FILES, weights, f"{weights}.index.json"]
        try:
            directory = Path(snapshot_download(repository, allow_patterns=patterns))
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise SetupError(
                f"Cannot download {repository} from huggingface.co: {error}\nCheck the name and "
                "the network, or export on another machine and copy the .onnx file here."
            ) from error
        if any(directory.glob(weights)):
            break
    return directory


def load_from_hub(entry: ZooEntry) -> LoadedCheckpoint:
    size = RequestedSize(entry.width, entry.height, is_fixed=True, allows_transposed=True)
    directory = downloads.fetch_files(entry)[0].parent
    return replace(load_directory(directory, size, {}), defaults_source="zoo", assumptions=())


def load_directory(
    directory: Path, size: RequestedSize, settings: Mapping[str, str]
) -> LoadedCheckpoint:
    """Load a model and its image processor, as saved by `save_pretrained`."""
    with _silence_transformers():
        model, processor = _load_pretrained(directory)
        preprocessing = infer_preprocessing(processor, model.config.model_type, size)
        normalization = infer_normalization(processor, preprocessing.is_padded)
        spec = select_resize_filter(processor, preprocessing, normalization)
        reference = ReferenceRun(model, processor, spec, preprocessing.is_padded)

    coco_channels = _find_coco_channels(model.config.id2label)
    reject_unknown_settings(settings, ["boxes"] if reference.uses_pixel_mask else [], "this model")
    relative_to_image, assumptions = False, preprocessing.assumptions
    if reference.uses_pixel_mask:
        fine_tuned = not coco_channels and getattr(processor, "do_convert_annotations", True)
        relative_to_image, assumptions = _resolve_box_frame(settings.get("boxes"), fine_tuned)

    _, queries, logits = reference.outputs.logits.shape
    softmax = logits > model.config.num_labels
    build = partial(
        detr.Detr,
        model,
        softmax=softmax,
        # Only models with encoder query selection output the encoder's scores.
        selects_top_queries="enc_outputs_class" in reference.outputs,
        uses_pixel_mask=reference.uses_pixel_mask,
        within_image=relative_to_image,
        keeps_aspect_ratio=preprocessing.keeps_aspect_ratio,
    )
    reference.validate_boxes(build(range(model.config.num_labels)), normalization)

    channels = coco_channels or sorted(model.config.id2label)
    labels = (
        COCO if coco_channels else tuple(model.config.id2label[channel] for channel in channels)
    )
    # Some processors keep only 100 detections, fewer than the model has queries.
    defaults = detr.build_defaults(
        spec.width, spec.height, normalization, max(reference.detection_count, queries)
    )
    network = build(channels).eval()
    network.candidate_limit = CandidateLimit(kind="queries", count=queries)
    return LoadedCheckpoint(
        network,
        model.config.model_type,
        replace(defaults, input=spec, fixed_size=not spec.is_dynamic, size_multiple=1),
        "processor",
        _hash_weights(directory),
        # Transformers' default names for unnamed classes.
        labels=None if all(label.startswith("LABEL_") for label in labels) else labels,
        assumptions=assumptions,
    )


def _resolve_box_frame(user_value: str | None, fine_tuned: bool) -> tuple[bool, tuple[str, ...]]:
    """Return whether boxes are relative to the image (not the canvas), and assumptions."""
    if user_value is not None:
        if user_value not in ("picture", "canvas"):
            raise BadParameter("--set boxes must be picture or canvas.")
        return user_value == "picture", ()
    if fine_tuned:
        return False, (
            "It was fine-tuned with this processor, which normalizes boxes to the padded canvas. "
            "If the padding was added after training, give --set boxes=picture.",
        )
    return True, (
        "Its boxes are normalized to the image, as with the published weights. If it was "
        "fine-tuned on boxes that the processor converted for padding, give --set boxes=canvas.",
    )


@contextmanager
def _silence_transformers() -> Iterator[None]:
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with suppress_warnings(logging.getLogger("transformers")):
            yield
    finally:
        if had_progress_bars:
            transformers.logging.enable_progress_bar()


def _load_pretrained(directory: Path) -> tuple[Any, Any]:
    for name, component in zip(_CONFIG_FILES, ("model", "image processor"), strict=True):
        if not (directory / name).is_file():
            raise ModelError(
                f"{directory} has no {name}. For a Hugging Face detector, save the {component} "
                "there with `save_pretrained`. For any other, name the checkpoint file."
            )
    safe_options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **safe_options)
        model, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
            directory,
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
            **safe_options,
        )
    except Exception as error:  # damaged files and unknown models raise many kinds
        raise ModelError(
            f"transformers cannot load {directory} as an object detector: {str(error)[:400]}"
        ) from error
    if missing := sorted(loading_info["missing_keys"]):
        raise ModelError(
            f"The weights in {directory} lack {len(missing)} of the detector's tensors, such as "
            f"{missing[0]}, which would be random. Save the whole trained model."
        )
    return model.eval(), processor


def _find_coco_channels(names: dict[int, str]) -> Sequence[int]:
    """Return the channels of the 80 COCO labels, if the classes are the 91 COCO IDs."""
    if len(names) != COCO_IDS[-1] + 1:
        return ()
    channels = sorted(names)
    index = LabelIndex(names[channel] for channel in channels)
    positions = [index.find_first(label) for label in COCO]
    coco_channels = [channels[position] for position in positions if position is not None]
    return coco_channels if len(coco_channels) == len(COCO) else ()


def _hash_weights(directory: Path) -> str:
    files = next(
        matches for pattern in _WEIGHT_PATTERNS if (matches := sorted(directory.glob(pattern)))
    )
    hashes = [compute_sha256(file) for file in files]
    return hashes[0] if len(files) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
