"""Console output. Results go to stdout, and all other messages to stderr."""

import re
from collections.abc import Mapping

from rich.console import Console

from peakbox.card import Card, ExportCheck, InputSpec, Nms, Resize
from peakbox.store.ap_drops import get_fp16_cost, is_fp16_allowed

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that names from users' files cannot control the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_message(text: str, style: str | None = None) -> None:
    console.print(escape_control_characters(text), style=style)


def format_table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return escape_control_characters(
        "\n".join(f"{name:<{width}}  {text}" for name, text in rows.items())
    )


def describe_card(card: Card) -> dict[str, str]:
    labels = ", ".join(card.labels[:5]) + ", ..." * (len(card.labels) > 5)
    class_scores = [f"{card.labels[id]}:{score:g}" for id, score in card.class_min_scores.items()]
    return {
        "architecture": f"{card.architecture}, {card.precision}"
        + ", with flip" * card.flip
        + ", one image at a time" * (not card.batchable),
        "labels": f"{len(card.labels)}: {labels}",
        "size": _format_input_size(card.input),
        "resize": _format_resize(card.input.resize),
        "channels": card.normalisation.channels,
        "mean": " ".join(f"{value:.4g}" for value in card.normalisation.mean),
        "std": " ".join(f"{value:.4g}" for value in card.normalisation.std),
        "min score": ", ".join([f"{card.min_score:g}", *class_scores]),
        "nms": _format_nms(card.nms),
    }


def describe_check(check: ExportCheck) -> str:
    sizes = ", ".join(map(str, check.batch_sizes))
    text = (
        f"the graph against its source on {check.images} images in batches of {sizes}; "
        f"maximum difference from PyTorch {check.worst_head:g} in the heads"
    )
    if check.boxes:
        text += f", and {check.worst_box_px:g} px and {check.worst_score:g} in score"
        text += f" over {check.boxes} boxes"
    else:
        text += "; no boxes to compare (pass --images)"
    if check.agreement is not None:
        text += f"; {check.agreement:.1%} of detections agree with float32"
    if check.shape_agreement is not None:
        text += f"; {check.shape_agreement:.1%} agree between the full and smaller shapes"
    return text


def describe_ap_drops(card: Card) -> dict[str, str]:
    """Return table rows for the accuracy that export measured, or none if it had no images."""
    rows = {}
    check = card.check
    if check and check.ap is not None:
        rows["accuracy"] = f"AP {check.ap:.2f} and AP50 {check.ap50:.2f} in float32"
    if check and check.precision_cost is not None:
        rows[card.precision] = _format_ap_drop(check.precision_cost)
        if check.int8_share is not None:
            rows[card.precision] += f", and covers {check.int8_share:.0%} of the inner layers' work"
    if check and check.shape_cost is not None:
        bucket_status = "kept" if card.input.smaller else "left out"
        rows["smaller shapes"] = f"{bucket_status}: their use {_format_ap_drop(check.shape_cost)}"
    if card.bf16_cost is not None:
        status = "used on CPUs that have it" if card.allows_bf16 else "not used"
        rows["bfloat16"] = f"{status}: it {_format_ap_drop(card.bf16_cost)}"
    elif check and check.photos and card.precision == "fp32":
        rows["bfloat16"] = "not used: the images give too few boxes to measure its cost"
    if (fp16_ap_drop := get_fp16_cost(card)) is not None:
        status = "used on GPUs" if is_fp16_allowed(card) else "not used"
        rows["float16"] = f"{status}: it {_format_ap_drop(fp16_ap_drop)}"
    if check and check.photos:
        reference = "their labels" if check.costs_from_labels else "float32's boxes, as an estimate"
        rows["measured on"] = f"{check.photos:,} images, with costs taken against {reference}"
    return rows


def _format_ap_drop(ap_drop: float) -> str:
    return f"costs {ap_drop:g} AP" if ap_drop > 0 else "costs no AP"


def _format_input_size(spec: InputSpec) -> str:
    scales = ", ".join(f"{scale:g}" for scale in spec.scales)
    return (
        f"{_format_dimensions(spec)}; run at scales {scales}"
        if scales
        else _format_dimensions(spec)
    )


def _format_dimensions(spec: InputSpec) -> str:
    if not spec.is_dynamic:
        smaller_shapes = "".join(f", or {w}x{h}" for w, h in spec.smaller)
        return f"{spec.width} wide, {spec.height} high{smaller_shapes}"
    short_side, long_side = sorted((spec.width, spec.height))
    if spec.resize.mode == "native":
        return f"native image size, downscaled if over {long_side} by {short_side}"
    common_shapes = ", ".join(f"{w}x{h}" for w, h in spec.common)
    return (
        f"short side {short_side}, long side up to {long_side}"
        + f"; fastest at {common_shapes}" * bool(common_shapes)
    )


def _format_resize(rule: Resize) -> str:
    padding = f", {rule.anchor}, fill {' '.join(map(str, rule.fill))}"
    return f"{rule.mode}, {rule.filter} filter" + padding * (rule.mode != "stretch")


def _format_nms(rule: Nms) -> str:
    if rule.iou == 1:
        return "none"
    distance = ", less Darknet's distance term" * (rule.distance_power is not None)
    return f"{rule.kind}, above IoU {rule.iou:g}{distance}" + ", halving ghosts" * rule.ghosts
