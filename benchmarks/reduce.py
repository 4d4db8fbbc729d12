"""Reduced precision in every inner layer with no accuracy check, so any model can be timed."""

from pathlib import Path

import onnx_ir as ir

from peakbox.card import Precision
from peakbox.onnx_utils.fp16 import convert_to_fp16
from peakbox.store.model_file import read_model_file, write_model_file
from peakbox_export.int8.quantize import Quantizer
from peakbox_export.verify import samples


def allow_bf16_unchecked(path: Path) -> None:
    card = read_model_file(path).card
    write_model_file(ir.load(path), card.model_copy(update={"bf16_cost": 0.0}), path)


def convert_precision_unchecked(
    fp32_path: Path, output: Path, precision: Precision, images: samples.ImageSource
) -> None:
    card, model = read_model_file(fp32_path).card, ir.load(fp32_path)
    if precision == "fp16":
        convert_to_fp16(model)
    else:
        quantizer = Quantizer(model, samples.load_samples(images, card.input))
        model = quantizer.quantize_layers(set(quantizer.macs_by_layer))
    changes = {"precision": precision, "bf16_cost": None}
    write_model_file(model, card.model_copy(update=changes), output)
