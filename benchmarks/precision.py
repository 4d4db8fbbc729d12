"""AP drop of each reduced-precision variant: against labels, and as export estimates it.

The results for bfloat16, fp16 and shape buckets are recorded in `peakbox.store.ap_drops`.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from benchmarks.data import DATA_DIRECTORY
from benchmarks.report import format_table
from peakbox.card import Card
from peakbox.datasets import Dataset, read_dataset
from peakbox.errors import BadParameter, ModelError
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file
from peakbox.store.zoo import DEFAULT_MODEL, ZOO
from peakbox_export.export import export_model
from peakbox_export.graph.rounding import simulate_bfloat16, simulate_float16
from peakbox_export.graph.session import create_model_session
from peakbox_export.int8.quantize import Quantizer
from peakbox_export.int8.search import quantize_model
from peakbox_export.load import load_source, load_zoo_entry
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_export.verify import samples
from peakbox_export.verify.accuracy import AccuracyEvaluator
from peakbox_export.verify.image_set import ImageSet

# Each model's path under the weights directory, its --arch, and its --labels.
CHECKPOINTS = {
    "yolo-fastest": ("yolo-fastest/yolo-fastest-1.1.weights", None, "coco"),
    "yolo-fastest-xl": ("yolo-fastest/yolo-fastest-1.1-xl.weights", None, "coco"),
    "yolo-fastest-voc": ("yolo-fastest/yolo-fastest-voc.weights", None, "voc"),
    "mobilenet-yolo": ("mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco.weights", None, "coco"),
    "nanodet-m": ("nanodet/nanodet_m.pth", None, "coco"),
    "yolox-nano": ("yolox/yolox_nano.onnx", "yolox", "coco"),
    "ultraface-rfb": ("ultraface-ssd/version-RFB-320.pth", None, None),
    "ultraface-slim": ("ultraface-ssd/version-slim-320.pth", None, None),
}
VARIANTS = ("bf16", "shapes", "fp16", "int8-all", "int8")


def export_fp32(name: str, images: Dataset) -> tuple[ir.Model, Card]:
    """Export in float32, keeping the shape buckets whatever their AP drop."""
    if name in SHIPPED_MODELS:
        return ir.load(SHIPPED_MODELS[name]), read_model_file(SHIPPED_MODELS[name]).card
    options = ExportOptions(images=images)
    if name in CHECKPOINTS:
        file, arch, labels = CHECKPOINTS[name]
        options = replace(options, labels=labels)
        checkpoint = load_source(str(DATA_DIRECTORY / "weights" / file), arch, None, options)
    else:
        checkpoint = load_zoo_entry(ZOO[name])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        card = export_model(checkpoint.network, build_draft_card(checkpoint, options), path)
        return ir.load(path), card


def convert_to_variant(
    variant: str, model: ir.Model, card: Card, calibration_paths: list[Path]
) -> tuple[ir.Model, str]:
    """Convert `model`. int8 calibration and layer selection use unlabeled `calibration_paths`."""
    if variant == "int8":
        evaluator = AccuracyEvaluator.from_session(
            create_model_session(model), card, ImageSet.from_source(calibration_paths, card.labels)
        )
        quantized = quantize_model(model, evaluator, lambda _: None)
        return quantized.model, f"int8, {quantized.int8_fraction:.0%} of the work"
    if variant == "int8-all":
        quantizer = Quantizer(model, samples.load_samples(calibration_paths, card.input))
        return quantizer.quantize_layers(set(quantizer.macs_by_layer)), "int8 in every inner layer"
    copy = model.clone()
    {"bf16": simulate_bfloat16, "fp16": simulate_float16}[variant](copy)
    return copy, variant


def measure_model(name: str, variants: list[str], count: int) -> Iterator[list[str]]:
    if name in SHIPPED_MODELS:
        dataset = read_dataset(DATA_DIRECTORY / "bccd")
        calibration_paths = samples.list_image_files(
            read_dataset(DATA_DIRECTORY / "bccd", split="train")
        )
    else:
        dataset = read_dataset(
            DATA_DIRECTORY / "coco/instances.json", DATA_DIRECTORY / "coco/images"
        )
        calibration_paths = samples.list_image_files(dataset)[-64:]
    dataset = replace(dataset, samples=dataset.samples[:count])
    model, card = export_fp32(name, dataset)
    try:
        images = ImageSet.from_source(dataset, card.labels)
    except BadParameter:  # COCO has no face labels
        images = ImageSet.from_source(samples.list_image_files(dataset), card.labels)
    evaluator = AccuracyEvaluator.from_session(create_model_session(model), card, images)
    row_prefix = [
        name,
        card.checkpoint_sha256[:12],
        f"{evaluator.accuracy.ap:.2f}" if evaluator.accuracy else "",
    ]

    for variant in variants:
        reference, runs, title = evaluator, evaluator.runs, variant
        if variant == "shapes":
            if not card.input.smaller:
                continue
            padded = card.model_copy(update={"input": card.input.list_variants()[0]})
            reference = AccuracyEvaluator.from_session(
                evaluator.session, padded, evaluator.image_set
            )
        else:
            try:
                converted, title = convert_to_variant(variant, model, card, calibration_paths)
            except ModelError:
                yield [*row_prefix, variant, "rejected", ""]
                continue
            runs = evaluator.run_session(create_model_session(converted))
        labeled_ap_drop = f"{reference.compute_ap_drop(runs):.2f}" if reference.uses_labels else ""
        yield [*row_prefix, title, labeled_ap_drop, f"{reference.estimate_ap_drop(runs):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CHECKPOINTS, *SHIPPED_MODELS, DEFAULT_MODEL])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--images", type=int, default=300, help="number of images to evaluate")
    options = parser.parse_args()
    rows = [
        row
        for name in options.models
        for row in measure_model(name, options.variants, options.images)
    ]
    print(format_table(["Model", "SHA-256", "AP", "Variant", "AP drop", "Estimated AP drop"], rows))


if __name__ == "__main__":
    main()
