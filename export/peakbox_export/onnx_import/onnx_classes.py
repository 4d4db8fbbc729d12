"""Class names and class count of an ONNX file."""

import ast
from collections.abc import Mapping

import onnx_ir as ir

from peakbox.errors import ModelError
from peakbox.files import MAX_TEXT_BYTES


def parse_class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Parse Ultralytics' `names` metadata: the repr of a dict or, in older files, a list."""
    if "names" not in metadata:
        return None
    names = parse_literal(metadata["names"])
    if isinstance(names, dict):
        names_by_id = {str(class_id): name for class_id, name in names.items()}
        names = [names_by_id.get(str(class_id)) for class_id in range(len(names))]
    if not isinstance(names, list) or None in names:
        raise ModelError(
            f"The file's `names` are not a list of classes ({metadata['names'][:60]}). "
            "Give --labels."
        )
    return tuple(map(str, names))


def parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text[:MAX_TEXT_BYTES])
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def infer_class_count(graph: ir.Graph) -> int | None:
    """Return the divisor that splits flat top-k indices into box and class, if any."""
    top_k_indices = [node.outputs[1] for node in graph if node.op_type == "TopK"]
    for consumer in top_k_indices[-1].consumers() if top_k_indices else ():
        if consumer.op_type in ("Div", "Mod") and (divisor := consumer.inputs[1]) is not None:
            constant = ir.convenience.get_const_tensor(divisor)
            if constant is not None and constant.size == 1:
                return int(constant.numpy().item())
    return None
