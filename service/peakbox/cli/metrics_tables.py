"""The text output of `peakbox eval`."""

import shlex
from collections.abc import Sequence

from peakbox.cli.output import escape_control_characters, format_table
from peakbox.evaluation.average_precision import Metrics
from peakbox.evaluation.comparison import ModelComparison
from peakbox.results import Options

_CLASS_HEADER = "class "  # the trailing space distinguishes it from a class named `class`


def format_metrics(metrics: Metrics) -> str:
    overall_rows = {"images": str(metrics.images), "split": metrics.split} | _format_aps(metrics)
    class_rows = {_CLASS_HEADER: f"{'boxes':>7} {'AP':>7} {'AP50':>7}"} | {
        row.name: f"{row.boxes:7} {row.ap:7.2f} {row.ap50:7.2f}" for row in metrics.classes
    }
    parts = [format_table(class_rows), format_table(overall_rows)]
    if best := metrics.threshold:
        parts.append(
            f"Suggested --min-score {best.min_score:g}: precision {best.precision:.1f}%, "
            f"recall {best.recall:.1f}% and F1 {best.f1:.1f}% at IoU 0.5.\n"
            + "Some classes have a better F1 at their own threshold.\n"
            * bool(metrics.class_min_scores)
            + "To make it the model's default: "
            f"peakbox export MODEL.onnx {_format_threshold_options(metrics)} -o MODEL.onnx"
        )
    return escape_control_characters("\n\n".join(parts))


def format_comparison(comparison: ModelComparison) -> str:
    models = comparison.models
    names = [metrics.model for metrics in models]

    def format_columns(cells: Sequence[str]) -> str:
        return "  ".join(
            cell.rjust(max(7, len(name))) for cell, name in zip(cells, names, strict=True)
        )

    class_rows = {_CLASS_HEADER: f"{'boxes':>7}  {format_columns(names)}"} | {
        name: f"{box_count:7}  {format_columns(list(map(_format_number, values)))}"
        for name, box_count, values in comparison.list_class_rows()
    }
    columns = [
        {"model": metrics.model}
        | _format_aps(metrics)
        | {"latency, ms": _format_number(metrics.latency_ms)}
        for metrics in models
    ]
    overall_rows = {key: format_columns([column[key] for column in columns]) for key in columns[0]}
    parts = [
        f"AP on {models[0].images:,} images, split: {models[0].split}",
        format_table(class_rows),
        format_table(overall_rows),
        "\n".join(
            f"Suggested for {metrics.model}: {_format_threshold_options(metrics)}"
            for metrics in models
            if metrics.threshold
        ),
        "\n".join(difference.describe() for difference in comparison.differences),
    ]
    return escape_control_characters("\n\n".join(filter(None, parts)))


def _format_number(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _format_aps(metrics: Metrics) -> dict[str, str]:
    return {
        name.replace("ap", "AP").replace("_", " "): _format_number(value)
        for name, value in metrics
        if name.startswith("ap")
    }


def _format_threshold_options(metrics: Metrics) -> str:
    arguments = ["--min-score", f"{metrics.threshold.min_score:g}"] if metrics.threshold else []
    if metrics.class_min_scores:
        query = Options(class_min_scores=metrics.class_min_scores).model_dump()
        arguments += ["--class-min-scores", query["class_min_scores"]]
    return shlex.join(arguments)
