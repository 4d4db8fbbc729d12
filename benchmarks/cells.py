"""Train each family on BCCD, and measure AP when served and at reduced precision."""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from benchmarks import servers
from benchmarks.cases import BCCD_DIRECTORY
from benchmarks.cell_runs import RUNS, get_or_train_run
from benchmarks.load import RequestImage
from benchmarks.reduce import convert_precision_unchecked
from benchmarks.report import format_number, format_table
from peakbox import Client, Detector, Result
from peakbox.card import AP_MIN_SCORE, Card, Precision
from peakbox.datasets import Dataset, read_dataset
from peakbox.datasets.matching import match_classes
from peakbox.engine.session import create_session_options, open_session, run_batch
from peakbox.evaluation.average_precision import Metrics, evaluate_detections
from peakbox.imaging.inputs import load_image
from peakbox.imaging.resize import preprocess_image
from peakbox.store.model_file import read_model_file
from peakbox.system.cores import count_usable_cores
from peakbox_export.export import export_model
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.verify.shape_buckets import compute_shape_buckets
from peakbox_train.history import find_best_epoch
from peakbox_train.run_directory import RunDirectory


def list_image_paths(dataset: Dataset) -> list[Path]:
    return [sample.image for sample in dataset.samples]


def evaluate_target(
    target: Client | Detector,
    val: Dataset,
) -> Metrics:
    outcomes = target.detect_many(list_image_paths(val), min_score=AP_MIN_SCORE)
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    return evaluate_detections(
        val, match_classes(val.classes, target.card.labels), results, 0
    ).metrics


def measure_served_model(run: RunDirectory, val: Dataset) -> list[str]:
    history = run.load_state().history
    best = find_best_epoch(history)
    assert best
    launch = servers.create_peakbox_launch(run.model, AP_MIN_SCORE)
    with (
        servers.run_server(launch, RequestImage.read(val.samples[0].image)) as server,
        Client(f"http://127.0.0.1:{server.endpoint.port}") as client,
    ):
        served = evaluate_target(client, val)
    return [
        run.path.name,
        f"{run.model.stat().st_size / 1e6:.1f}",
        f"{sum(epoch.seconds for epoch in history) / 60:.0f}",
        f"{best.number} of {len(history)}",
        f"{best.ap:.2f} / {best.ap50:.2f}",
        f"{served.ap:.2f} / {served.ap50:.2f}",
    ]


def export_variants(run: RunDirectory, image_paths: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each variant, without checking its AP drop."""
    yield "fp32", run.model
    card = read_model_file(run.model).card
    precision: Precision
    for precision in ("fp16", "int8"):
        path = run.path / f"{precision}.onnx"
        convert_precision_unchecked(run.model, path, precision, image_paths)
        yield precision, path

    source = load_checkpoint(run.best_checkpoint)
    smaller = compute_shape_buckets(card.input, source.defaults.size_multiple)
    card = card.model_copy(update={"input": card.input.model_copy(update={"smaller": smaller})})
    export_model(source.network, card, run.path / "aspect.onnx")
    yield "aspect", run.path / "aspect.onnx"


def count_duplicate_peaks(model: Path, card: Card, val: Dataset) -> tuple[int, int, int]:
    """Count pre-NMS boxes above the threshold, their duplicates, and those with tied scores."""
    session = open_session(model, create_session_options(count_usable_cores()))
    counts = np.zeros(3, int)
    for file in list_image_paths(val):
        candidates = run_batch(
            session, [preprocess_image(load_image(file, sys.maxsize), card.input)]
        )[0]
        boxes, scores, classes = (
            torch.tensor(part[candidates.scores >= card.min_score]) for part in candidates
        )
        duplicates = ((box_iou(boxes, boxes) > 0.7) & (classes[:, None] == classes)).tril(-1)
        ties = duplicates & (scores[:, None] == scores)
        counts += len(boxes), int(duplicates.any(1).sum()), int(ties.any(1).sum())
    return counts[0], counts[1], counts[2]


def measure_variants(run: RunDirectory, val: Dataset) -> Iterator[list[str]]:
    # Calibrating on the validation images would overstate int8 accuracy.
    image_paths = list_image_paths(read_dataset(BCCD_DIRECTORY, split="train"))
    for variant, model in export_variants(run, image_paths):
        with Detector(model, device="cpu") as detector:
            scores, card = evaluate_target(detector, val), detector.card
            start = time.perf_counter()
            throughput = len(list(detector.detect_many(image_paths * 2))) / (
                time.perf_counter() - start
            )
        yield [
            run.path.name,
            variant,
            f"{scores.ap:.2f} / {scores.ap50:.2f}",
            format_number(throughput),
            " / ".join(map(str, count_duplicate_peaks(model, card, val))),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--output-directory", type=Path, default=Path("build/runs"))
    options = parser.parse_args()
    runs = [
        get_or_train_run(name, BCCD_DIRECTORY, options.output_directory) for name in options.runs
    ]
    val = read_dataset(BCCD_DIRECTORY)
    header = ["Run", "MB", "Minutes", "Best epoch", "PyTorch AP / AP50", "HTTP AP / AP50"]
    print(format_table(header, [measure_served_model(run, val) for run in runs]), end="\n\n")
    header = ["Model", "Variant", "AP / AP50", "Images/s", "Boxes / duplicates / ties"]
    heatmap_runs = [run for run in runs if run.path.name.endswith("net")]
    print(format_table(header, [row for run in heatmap_runs for row in measure_variants(run, val)]))


if __name__ == "__main__":
    main()
