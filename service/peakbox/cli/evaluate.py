"""`peakbox eval`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from peakbox.card import AP_MIN_SCORE
from peakbox.cli import target
from peakbox.cli.output import print_message
from peakbox.cli.progress import print_list, track_progress
from peakbox.errors import BadImage, BadParameter, PeakboxError

if TYPE_CHECKING:
    from peakbox import Client, Detector
    from peakbox.datasets import Dataset
    from peakbox.evaluation.comparison import ModelEvaluation
    from peakbox.results import DetectKeywords, Result


def evaluate(
    annotations: Annotated[
        Path,
        typer.Option(
            help="A dataset directory or zip, a data.yaml, or a COCO, CVAT or Label Studio file."
        ),
    ],
    images: Annotated[
        Path | None, typer.Option(help="Image directory, if it is not in a standard location.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="Dataset split, such as test or all. Default: val, if any.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(help="Class names for YOLO class ids: a file, coco or voc.")
    ] = None,
    min_score: target.MinScore = AP_MIN_SCORE,
    iou: target.Iou = None,
    tile: target.Tile = None,
    max_detections: Annotated[
        int | None,
        typer.Option(min=1, help="Limit per image. Default: 100, or none for a dense dataset."),
    ] = None,
    report_directory: Annotated[
        Path | None,
        typer.Option("--report", help="Directory for index.html, an error analysis report."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Save precision-recall curves: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    url: target.Urls = None,
    model_arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="A model on the server; or, without --url, a file or pulled model to run "
            "in-process. Repeat it to compare models with the first.",
            rich_help_panel="Inference target",
        ),
    ] = None,
    revision: target.Revision = None,
    api_key: target.ApiKey = None,
    device: target.Device = "auto",
) -> None:
    """Measure COCO mean average precision (AP, or mAP) on labeled images, or compare models."""
    from peakbox.cli.metrics_tables import format_comparison, format_metrics
    from peakbox.evaluation import report
    from peakbox.evaluation.comparison import compare_models

    arguments = model_arguments or []
    is_comparison = len(arguments) > 1
    if is_comparison and revision is not None:
        raise BadParameter("--revision pins one model, so it excludes a repeated --model.")
    for argument in arguments:
        if arguments.count(argument) > 1:
            raise BadParameter(f"--model {argument} is given twice. Compare different models.")
    if plot is not None:  # validate the output paths before running inference
        from peakbox.evaluation import pr_plot

        pr_plot.validate_plot_path(plot)
    if report_directory is not None:
        report.validate_report_directory(report_directory)
        if is_comparison:
            for directory in report.list_model_directories(report_directory, len(arguments)):
                report.validate_report_directory(directory)
    dataset = _load_dataset(annotations, images, split, labels)
    detection_limit = max_detections or _get_default_detection_limit(dataset)

    with ExitStack() as stack:  # load all models first, so that a wrong name fails at once
        detectors = []
        for argument in arguments or [""]:
            detectors.append(
                target.open_target(url, argument or None, device, api_key, revision=revision)
            )
            stack.callback(detectors[-1].close)
        options: DetectKeywords = {"iou": iou, "tile": tile, "max_detections": detection_limit}
        models = _evaluate_models(detectors, arguments, dataset, min_score, options)
    _print_warnings(models, dataset)

    first = models[0]
    comparison = compare_models(models) if is_comparison else None
    if comparison:
        for note in comparison.notes:
            print_message(note)
        print(comparison.model_dump_json() if as_json else format_comparison(comparison))
    else:
        print(first.metrics.model_dump_json() if as_json else format_metrics(first.metrics))
    if plot is not None and comparison:
        pr_plot.save_comparison_plot(models, plot)
    elif plot is not None:
        pr_plot.save_plot(first.evaluation, plot)
    if report_directory is not None and comparison:
        path = report.write_comparison_report(
            models, comparison, report_directory, str(annotations)
        )
        print_message(f"Wrote the comparison report to {path}.")
    elif report_directory is not None:
        path = report.write_report(
            first.evaluation,
            report_directory,
            first.name,
            str(annotations),
            first.default_min_score,
        )
        print_message(f"Wrote the error analysis report to {path}.")


def _evaluate_models(
    detectors: Sequence["Client | Detector"],
    model_arguments: Sequence[str],
    dataset: "Dataset",
    min_score: float | None,
    options: "DetectKeywords",
) -> list["ModelEvaluation"]:
    from peakbox.datasets.matching import match_classes
    from peakbox.evaluation.average_precision import evaluate_detections
    from peakbox.evaluation.comparison import ModelEvaluation, measure_latencies

    infos = [detector.info for detector in detectors]
    mappings = [match_classes(dataset.classes, info.card.labels) for info in infos]
    names = [info.name for info in infos]
    if len(set(names)) < len(names):  # such as old/model.onnx and new/model.onnx
        names = list(model_arguments)
    image_paths = [sample.image for sample in dataset.samples]

    models = []
    for detector, info, mapping, name in zip(detectors, infos, mappings, names, strict=True):
        outcomes = detector.detect_many(image_paths, **(options | {"min_score": min_score}))
        progress = track_progress(outcomes, len(image_paths), "Detecting")
        results = _raise_on_failure(progress, image_paths)
        evaluation = evaluate_detections(dataset, mapping, results, min_score or 0, keep_all=True)
        models.append(ModelEvaluation(name, info.revision, info.card.min_score, evaluation))
    if len(models) == 1:
        return models
    # At each model's default threshold, as in production: a low one makes NMS slower.
    latencies = measure_latencies(
        [partial(detector.detect, **options) for detector in detectors], image_paths
    )
    return [
        replace(model, latency_ms=latency) for model, latency in zip(models, latencies, strict=True)
    ]


def _print_warnings(models: Sequence["ModelEvaluation"], dataset: "Dataset") -> None:
    first = models[0].metrics
    print_list("These images do not match their labels:", first.faults[len(dataset.issues) :])
    if first.ignored_boxes:
        print_message(
            f"{first.ignored_boxes} annotations were ignored: no image has their image_id."
        )
    shared_notes = [
        note for note in first.notes if all(note in model.metrics.notes for model in models)
    ]
    for note in shared_notes:
        print_message(note)
    for model in models:
        print_list(
            f"The model {model.name} has no label for these categories, so AP is 0:",
            model.metrics.unmatched_categories,
        )
        for note in model.metrics.notes:
            if note not in shared_notes:
                print_message(f"{model.name}: {note}")


def _load_dataset(
    path: Path, image_directory: Path | None, split: str | None, class_names: str | None
) -> "Dataset":
    from peakbox.datasets import read_dataset

    dataset = read_dataset(path, image_directory, split, class_names, open_images=False)
    print_list("These labels have validation issues:", list(map(str, dataset.issues)))
    print_list("These images have no label file:", list(map(str, dataset.unlabeled_images)))
    if not any(box.is_evaluated for sample in dataset.samples for box in sample.boxes):
        causes = [*dataset.notes, *dataset.build_crowd_notes("are not measured")]
        raise BadParameter(" ".join([f"{path} has no ground-truth box to evaluate.", *causes]))
    return dataset


def _get_default_detection_limit(dataset: "Dataset") -> int:
    from peakbox.evaluation.average_precision import COCO_MAX_DETECTIONS, is_dense
    from peakbox.results import MAX_DETECTIONS

    if not is_dense(dataset):
        return COCO_MAX_DETECTIONS
    dataset.notes.append(
        f"The images are crowded, so every detection counts, and not only COCO's "
        f"{COCO_MAX_DETECTIONS}. --max-detections sets a limit."
    )
    return MAX_DETECTIONS


def _raise_on_failure(
    outcomes: Iterable["Result | PeakboxError"], image_paths: Sequence[Path]
) -> Iterator["Result"]:
    for outcome, path in zip(outcomes, image_paths, strict=True):
        if isinstance(outcome, PeakboxError):
            raise BadImage(f"{path}: {outcome}")
        yield outcome
