"""The precision-recall plot of an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from peakbox.errors import BadParameter
from peakbox.evaluation.average_precision import RECALL_THRESHOLDS, Evaluation
from peakbox.evaluation.comparison import ModelEvaluation
from peakbox.extras import build_missing_extra_error
from peakbox.files import write_atomically

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError as error:
    raise build_missing_extra_error("A plot", "Matplotlib", ["plots"]) from error

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_LEGEND_CLASSES = 10  # the length of Matplotlib's color cycle


def validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise BadParameter(f"--plot must end in one of {', '.join(_SUFFIXES)}, got {path.name}.")


def save_plot(evaluation: Evaluation, path: Path) -> None:
    """Save the PR curves. Only the classes with the most boxes are in the legend."""
    metrics, curves = evaluation.metrics, evaluation.curves
    figure, axes = _create_figure(metrics.images)

    (mean,) = axes.plot(RECALL_THRESHOLDS, curves.mean(0), color="black", linewidth=2.5, zorder=4)
    legend = {mean: f"mean of the classes, AP50 {metrics.ap50:.1f}"}
    ranked = sorted(zip(metrics.classes, curves, strict=True), key=lambda pair: -pair[0].boxes)
    for class_metrics, curve in ranked[:_MAX_LEGEND_CLASSES]:
        (line,) = axes.plot(RECALL_THRESHOLDS, curve, linewidth=1.2, zorder=3)
        legend[line] = f"{class_metrics.name[:30]}, {class_metrics.ap50:.1f}"
    for _, curve in ranked[_MAX_LEGEND_CLASSES:]:
        axes.plot(RECALL_THRESHOLDS, curve, color="0.88", linewidth=0.6)
    if best := metrics.threshold:
        point = best.recall / 100, best.precision / 100
        (dot,) = axes.plot(*point, "o", color="black", markerfacecolor="white", zorder=5)
        legend[dot] = f"all boxes, at min_score {best.min_score:g}"
    _save_figure(figure, legend, path)


def save_comparison_plot(models: Sequence[ModelEvaluation], path: Path) -> None:
    """Save each model's mean PR curve."""
    figure, axes = _create_figure(models[0].metrics.images)
    legend = {}
    for model in models:
        (line,) = axes.plot(RECALL_THRESHOLDS, model.evaluation.curves.mean(0), linewidth=2)
        legend[line] = f"{model.name[-30:]}, AP50 {model.metrics.ap50:.1f}"
    _save_figure(figure, legend, path)


def _create_figure(image_count: int) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, 5.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title(f"Precision and recall at IoU 0.5, on {image_count:,} images")
    axes.grid(alpha=0.3)
    return figure, axes


def _save_figure(figure: Figure, legend: dict[Line2D, str], path: Path) -> None:
    for text in figure.legend(legend, legend.values(), loc="outside right upper").get_texts():
        text.set_parse_math(False)  # a $ in a class name is literal
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
