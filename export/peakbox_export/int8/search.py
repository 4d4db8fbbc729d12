"""Mixed-precision search: quantize as many MACs as the AP drop limit allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from peakbox.errors import ModelError
from peakbox_export.graph.session import create_model_session
from peakbox_export.int8.quantize import Quantizer
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import AccuracyEvaluator

MAX_INT8_AP_DROP = 0.5
# Layers are grouped, since each conversion between float and int8 takes time.
_GROUP_COUNT = 16
_RANKING_IMAGE_COUNT = 8

LayerGroup = list[str | None]  # names of consecutive layers


@dataclass(frozen=True)
class QuantizationResult:
    model: ir.Model
    ap_drop: float
    int8_fraction: float  # of the inner layers' MACs


def quantize_model(
    model: ir.Model, evaluator: AccuracyEvaluator, on_status: Callable[[str], object]
) -> QuantizationResult:
    quantizer = Quantizer(
        model, samples.load_samples(evaluator.image_set.files, evaluator.card.input)
    )
    names = list(quantizer.macs_by_layer)
    if not names:
        raise ModelError(
            "This network has no layers between its first and its last, and only those can be "
            "quantized to int8. Use --precision fp32. The model was not written."
        )

    def evaluate_groups(groups: Sequence[LayerGroup]) -> QuantizationResult:
        selected = {name for group in groups for name in group}
        quantized = quantizer.quantize_layers(selected)
        ap_drop = evaluator.compute_ap_drop(evaluator.run_session(create_model_session(quantized)))
        int8_fraction = sum(quantizer.macs_by_layer[name] for name in selected) / sum(
            quantizer.macs_by_layer.values()
        )
        on_status(f"AP drop with {len(selected)} of {len(names)} inner layers in int8: {ap_drop:g}")
        return QuantizationResult(quantized, ap_drop, round(int8_fraction, 2))

    result = evaluate_groups([names])
    if result.ap_drop <= MAX_INT8_AP_DROP:
        return result

    groups = _rank_layer_groups(quantizer, evaluator)
    best, passing_count, failing_count = None, 0, len(groups)
    while failing_count - passing_count > 1:
        count = (passing_count + failing_count) // 2
        result = evaluate_groups(groups[:count])
        if result.ap_drop <= MAX_INT8_AP_DROP:
            best, passing_count = result, count
        else:
            failing_count = count
    if best is None:
        raise ModelError(
            f"int8 lowers AP on --images by {result.ap_drop:g} even with one layer group; the "
            f"limit is {MAX_INT8_AP_DROP}. Use --precision fp32. The model was not written."
        )
    return best


def _rank_layer_groups(quantizer: Quantizer, evaluator: AccuracyEvaluator) -> list[LayerGroup]:
    """Quantize each group alone, and sort by ascending error per MAC."""
    names = list(quantizer.macs_by_layer)
    parts = np.array_split(np.arange(len(names)), min(_GROUP_COUNT, len(names)))
    groups = [[names[index] for index in part] for part in parts]
    subset = evaluator.select_subset(evaluator.find_densest_images(_RANKING_IMAGE_COUNT))

    def measure_error_per_mac(group: LayerGroup) -> float:
        drift = subset.compute_drift(
            subset.run_session(create_model_session(quantizer.quantize_layers(set(group))))
        )
        return drift**2 / sum(quantizer.macs_by_layer[name] for name in group)

    return sorted(groups, key=measure_error_per_mac)
