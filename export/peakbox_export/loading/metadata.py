"""Checkpoint metadata: class names and the MMDetection config."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from peakbox.errors import ModelError
from peakbox_models.architecture import Architecture

_LABEL_KEY_PATHS = [
    *("meta.dataset_meta.classes", "meta.dataset_meta.CLASSES", "meta.CLASSES"),
    *(
        f"{parent}{key}"
        for parent in ("", "hyper_parameters.")
        for key in ("class_names", "classes", "labels", "names")
    ),
]
_MAX_CONFIG_LENGTH = 1_000_000

# MMDetection's defaults for keys that a config omits, by component `type`. They often differ from
# the values in its published configs.
_MMDET_DEFAULTS: dict[str, dict[str, Any]] = {
    "ResNet": {"style": "pytorch"},
    "FPN": {"relu_before_extra_convs": False},
    "LeakyReLU": {"negative_slope": 0.01},
    "FCOSHead": {"norm_on_bbox": False, "centerness_on_reg": False},
    "FoveaHead": {"base_edge_list": [16, 32, 64, 128, 256]},
    "SSDAnchorGenerator": {"basesize_ratio_range": [0.15, 0.9], "scale_major": True},
    "DeltaXYWHBBoxCoder": {"target_stds": [1, 1, 1, 1]},
    "DetDataPreprocessor": {"mean": [0, 0, 0], "std": [1, 1, 1]},
    "Normalize": {"to_rgb": True},
    "soft_nms": {"iou_threshold": 0.3, "method": "linear", "sigma": 0.5, "min_score": 0.001},
}


def get_nested(tree: object, path: str) -> Any:
    """Return the value at a dotted `path` through mappings, or None."""
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def find_labels(metadata: Mapping[str, Any], counts: Collection[int]) -> tuple[str, ...] | None:
    """Return recorded class names whose length is in `counts`; others are from pretraining."""
    for key_path in _LABEL_KEY_PATHS:
        names = get_nested(metadata, key_path)
        if isinstance(names, str) and key_path.startswith("meta."):  # `("cat")` lacks its comma
            names = [names]
        if isinstance(names, Mapping):
            names = [names.get(index) for index in range(len(names))]
        is_name_list = isinstance(names, list | tuple) and all(
            isinstance(name, str) for name in names
        )
        if is_name_list and names and len(names) in counts:
            return tuple(names)
    return None


def parse_mmdet_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the literals in the MMDetection config, which is saved as Python source."""
    config = {"mmdet_version": get_nested(metadata, "meta.mmdet_version")}
    source = get_nested(metadata, "meta.cfg") or get_nested(metadata, "meta.config")
    if isinstance(source, str) and len(source) <= _MAX_CONFIG_LENGTH:
        # Early versions saved concatenated source files, which may not parse.
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            for statement in ast.parse(source).body:
                match statement:
                    case ast.Assign([ast.Name(name)], value):
                        config[name] = _evaluate_literal(value)
    return config


def _evaluate_literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), _, keywords):
            arguments = {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}
            type_name = str(arguments.get("type")).rpartition(".")[
                2
            ]  # it may have a scope: `mmdet.FPN`
            return {**_MMDET_DEFAULTS.get(type_name, {}), **arguments}
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_literal(item) for item in items]
        case ast.Constant(value):
            return value
    return None


def get_recorded_settings(architecture: Architecture, config: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: get_nested(config, path) for name, path in architecture.settings.items()}
    return {name: value for name, value in values.items() if value is not None}


def validate_config(architecture: Architecture, config: Mapping[str, Any]) -> None:
    """Reject unsupported config values that change the boxes but no tensor shape."""
    for path, supported in architecture.required_config.items():
        value = get_nested(config, path)
        if value is not None and value != supported:
            raise ModelError(
                f"The checkpoint records {path}={str(value)[:80]}, and {architecture.name} "
                f"supports only {supported}. Export it to ONNX, or as a custom network "
                "(docs/other-models.md)."
            )
