"""Loading of an export source: a checkpoint, ONNX file, Hugging Face model or zoo entry."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from peakbox.card import InputSpec, Resize
from peakbox.errors import BadParameter, ModelError
from peakbox.store import downloads
from peakbox.store.zoo import ZooEntry, find_entry_by_cfg, find_entry_by_hash
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.loading.processor import RequestedSize
from peakbox_export.loading.settings import reject_unknown_settings
from peakbox_export.onnx_import.onnx_file import load_onnx
from peakbox_export.options import MAX_NATIVE_SIZE, RESIZE_RULES, ExportOptions, get_setting_sources
from peakbox_models.architecture import TEST_SCALES
from peakbox_models.families.darknet.defaults import STRETCH_ASSUMPTION

_FILE_SUFFIXES = {".bin", ".cfg", ".ckpt", ".onnx", ".pkl", ".pt", ".pth", ".safetensors"}
_FILE_SUFFIXES |= {".tar", ".weights"}


def load_source(
    source: str, arch: str | None, cfg: Path | None, options: ExportOptions
) -> LoadedCheckpoint:
    loaded = _load_by_source_type(source, arch, cfg, options)
    return _enable_multi_scale(loaded, options) if options.multi_scale else loaded


def _load_by_source_type(
    source: str, arch: str | None, cfg: Path | None, options: ExportOptions
) -> LoadedCheckpoint:
    path = Path(source)
    if path.is_file() and path.suffix.lower() == ".onnx":
        if cfg:
            raise BadParameter("--cfg applies only to Darknet weights. Omit --cfg.")
        reject_unknown_settings(options.settings, (), "an ONNX file")
        return add_zoo_labels(load_onnx(path, arch, options))
    if options.outputs:
        raise BadParameter("--outputs applies only to a third-party ONNX file. Omit --outputs.")
    if path.is_dir() or _is_hub_name(source):
        if arch or cfg:
            raise BadParameter("A Hugging Face model has its own config. Omit --arch and --cfg.")
        from peakbox_export.loading import hub  # transformers takes seconds to import

        directory = path if path.is_dir() else hub.download_snapshot(source)
        return hub.load_directory(directory, _get_requested_size(options), options.settings)
    loaded = load_checkpoint(path, arch, cfg, settings=options.settings)
    if loaded.is_grayscale and options.channels == "bgr":
        raise BadParameter("This network has a single grayscale input channel. Omit --channels.")
    entry = find_entry_by_hash(loaded.sha256)
    # Darknet entries have no `arch`: their settings come from the cfg
    if entry and entry.arch:
        loaded = _apply_zoo_settings(loaded, entry)
    elif "cfg" in loaded.settings:
        loaded = _resolve_darknet_origin(loaded, path, options)
    return add_zoo_labels(_add_input_assumption(loaded, options))


def _resolve_darknet_origin(
    loaded: LoadedCheckpoint, weights: Path, options: ExportOptions
) -> LoadedCheckpoint:
    """Replace the assumed resize rule with the user's, or with that of published weights."""
    others = tuple(text for text in loaded.assumptions if text != STRETCH_ASSUMPTION)
    cfg_sha256 = hashlib.sha256(loaded.settings["cfg"].encode()).hexdigest()
    if entry := find_entry_by_cfg(weights.name, cfg_sha256):
        assumption = (
            f"These are the published {weights.name}, since the name and the cfg match. "
            "Otherwise give --labels and --resize."
        )
        published = _apply_zoo_labels(_apply_zoo_settings(loaded, entry), entry)
        return replace(published, assumptions=(assumption, *others))
    return replace(loaded, assumptions=others) if options.resize else loaded


def _get_requested_size(options: ExportOptions) -> RequestedSize:
    has_size = bool(options.width or options.height)
    is_fixed = has_size and options.resize != "short-side"
    return RequestedSize(options.width, options.height, is_fixed, allows_transposed=options.aspect)


def _add_input_assumption(loaded: LoadedCheckpoint, options: ExportOptions) -> LoadedCheckpoint:
    """Add an assumption listing the input settings that came from published defaults."""
    sources = get_setting_sources(loaded, options)
    names = [name for name, source in sources.items() if source == "published"]
    if loaded.defaults.fixed_size and "size" in names:
        names.remove("size")
    if loaded.is_grayscale:  # grayscale input has a separate assumption
        names = [name for name in names if name in ("size", "resize")]
    if not names:
        return loaded
    assumption = (
        f"It was trained with the published {', '.join(names)}. The checkpoint does not record "
        f"these, so pass any that you changed: {', '.join(f'--{name}' for name in names)}."
    )
    return replace(loaded, assumptions=(assumption, *loaded.assumptions))


def _enable_multi_scale(loaded: LoadedCheckpoint, options: ExportOptions) -> LoadedCheckpoint:
    """Configure multi-scale testing.

    Scale 1 is the image's native size, as in the papers, or else the size that fits the input.
    """
    defaults = loaded.defaults
    if defaults.multi_scale_nms is None:
        raise BadParameter(
            f"{loaded.architecture} has no multi-scale testing, which applies only to "
            "CenterNet, CornerNet and ExtremeNet checkpoints. Omit --multi-scale."
        )
    if options.resize:
        raise BadParameter("--multi-scale has its own resize rule. Omit --resize.")
    if options.native and not defaults.supports_native:
        raise BadParameter(f"{loaded.architecture} does not support --size native.")
    has_size = bool(options.width or options.height)
    native = defaults.supports_native and (options.native or not has_size)
    width, height = MAX_NATIVE_SIZE if native else (defaults.input.width, defaults.input.height)
    resize = Resize(
        mode="native" if native else "short-side",
        step=defaults.size_multiple,
        slack=defaults.size_offset,
    )
    spec = InputSpec(
        width=options.width or width,
        height=options.height or height,
        resize=resize,
        scales=TEST_SCALES,
    )
    return replace(loaded, defaults=replace(defaults, input=spec, nms=defaults.multi_scale_nms))


def add_zoo_labels(loaded: LoadedCheckpoint) -> LoadedCheckpoint:
    entry = find_entry_by_hash(loaded.sha256)
    return _apply_zoo_labels(loaded, entry) if entry and not loaded.labels else loaded


def _is_hub_name(source: str) -> bool:
    """Return whether `source` is `owner/name`. A mistyped path is never sent to the hub."""
    path = Path(source)
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not path.parent.exists()
        and path.suffix.lower() not in _FILE_SUFFIXES
    )


def load_zoo_entry(entry: ZooEntry) -> LoadedCheckpoint:
    """Download and load a zoo entry, with its published settings."""
    if entry.repository:
        from peakbox_export.loading import hub

        return hub.load_from_hub(entry)
    weights, *cfg = downloads.fetch_files(entry)
    try:
        loaded = load_source(str(weights), entry.arch, cfg[0] if cfg else None, ExportOptions())
    except ModelError:
        downloads.discard_unverified(entry)
        raise
    return _apply_zoo_labels(_apply_zoo_settings(loaded, entry), entry)


def _apply_zoo_settings(loaded: LoadedCheckpoint, entry: ZooEntry) -> LoadedCheckpoint:
    """Apply the entry's known training settings, and clear the assumptions."""
    spec = loaded.defaults.input
    if not loaded.defaults.fixed_size:
        spec = spec.model_copy(update={"width": entry.width, "height": entry.height})
    if entry.resize:
        spec = spec.model_copy(update={"resize": RESIZE_RULES[entry.resize]})
    defaults = replace(loaded.defaults, input=spec)
    return replace(loaded, defaults=defaults, defaults_source="zoo", assumptions=())


def _apply_zoo_labels(loaded: LoadedCheckpoint, entry: ZooEntry) -> LoadedCheckpoint:
    # A network whose class indices are COCO IDs has more classes than labels.
    if (
        len(entry.labels) != loaded.network.num_classes
        and loaded.defaults.first_category_id is None
    ):
        return loaded
    return replace(loaded, labels=entry.labels, labels_source="zoo")
