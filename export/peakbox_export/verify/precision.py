"""The AP drop of bfloat16 and float16 on the user's images."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from peakbox.card import MAX_FP16_AP_DROP
from peakbox.engine.session import OUTPUTS, stack_inputs
from peakbox.errors import ModelError
from peakbox.onnx_utils.fp16 import convert_to_fp16
from peakbox_export.graph.rounding import add_magnitude_outputs, simulate_bfloat16, simulate_float16
from peakbox_export.graph.session import create_model_session
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import MIN_CONFIDENT_BOXES, AccuracyEvaluator
from peakbox_export.verify.check import run_network
from peakbox_models.pipeline import Pipeline

# Float16 is not requested here, so leave headroom for images with larger activations.
MAX_DEFAULT_FP16_MAGNITUDE = float(np.finfo(np.float16).max) / 4
_MASK_MAGNITUDE = 1e38  # attention masks use such values, and work the same at float16's limit
_RANGE_IMAGE_COUNT = 8


def measure_bf16_ap_drop(model: ir.Model, evaluator: AccuracyEvaluator) -> float | None:
    """Return the AP drop of bfloat16, or None if there are too few confident detections."""
    if evaluator.confident_box_count < MIN_CONFIDENT_BOXES:
        return None
    simulated = model.clone()
    simulate_bfloat16(simulated)
    return evaluator.compute_ap_drop(evaluator.run_session(create_model_session(simulated)))


def find_fp16_overflow(model: ir.Model, evaluator: AccuracyEvaluator) -> str | None:
    """Describe the first activation that is too near float16's limit for use by default."""
    probed = model.clone()
    names = add_magnitude_outputs(probed)
    session = create_model_session(probed)
    for image in samples.load_samples(
        evaluator.image_set.files, evaluator.card.input, _RANGE_IMAGE_COUNT
    ):
        magnitudes = session.run(None, stack_inputs([image]))[len(OUTPUTS) :]
        for name, magnitude in zip(names, magnitudes, strict=True):
            if MAX_DEFAULT_FP16_MAGNITUDE < magnitude < _MASK_MAGNITUDE:
                return f"{name} reaches {magnitude:.3g}, which is too near float16's limit"
    return None


def measure_fp16_ap_drop(model: ir.Model, evaluator: AccuracyEvaluator) -> float:
    simulated = model.clone()
    simulate_float16(simulated)
    return evaluator.compute_ap_drop(evaluator.run_session(create_model_session(simulated)))


def validate_has_detections(evaluator: AccuracyEvaluator, precision: str) -> None:
    if not evaluator.confident_box_count:
        raise ModelError(
            f"The model finds nothing in --images, so {precision} cannot be evaluated. "
            "Give images of its objects. The model was not written."
        )


def convert_and_verify_fp16(
    model: ir.Model, pipeline: Pipeline, evaluator: AccuracyEvaluator
) -> tuple[ir.Model, float]:
    """Return a float16 copy of `model` and its AP drop."""
    _validate_fp16_range(pipeline, evaluator)
    ap_drop = measure_fp16_ap_drop(model, evaluator)
    if ap_drop > MAX_FP16_AP_DROP:
        raise ModelError(
            f"fp16 lowers AP on --images by {ap_drop:g}; the limit is {MAX_FP16_AP_DROP}. "
            "Use --precision fp32. The model was not written."
        )
    fp16_model = model.clone()
    convert_to_fp16(fp16_model)
    return fp16_model, ap_drop


@torch.no_grad()
def _validate_fp16_range(pipeline: Pipeline, evaluator: AccuracyEvaluator) -> None:
    """Raise ModelError on any float16 overflow, even one that barely changes AP."""
    names = {module: name for name, module in pipeline.network.named_modules()}

    def check_output_range(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.abs().max() > torch.finfo(torch.float16).max:
            raise ModelError(
                f"{names[module]} gives values up to {output.abs().max():.3g}, which overflow "
                "float16. Use --precision fp32. The model was not written."
            )

    hooks = [module.register_forward_hook(check_output_range) for module in names]
    try:
        for image in samples.load_samples(evaluator.image_set.files, evaluator.card.input):
            run_network(pipeline, image)
    finally:
        for hook in hooks:
            hook.remove()
