"""Rendering of the report's HTML template."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jinja2

from peakbox.errors import BadParameter
from peakbox.evaluation.average_precision import RECALL_THRESHOLDS, Evaluation
from peakbox.evaluation.box_matching import NO_INDEX
from peakbox.evaluation.error_analysis import (
    ErrorType,
    classify_errors,
    compute_ap_gains,
    count_confusions,
)
from peakbox.evaluation.report.gallery import find_suspected_label_errors, select_worst_images
from peakbox.files import write_atomically
from peakbox.type_aliases import Float64Array

MIN_SUSPECT_SCORE = 0.5  # for a likely label error

_GENERATOR_TAG = b'<meta name="generator" content="Peakbox">'
_MAX_MATRIX_CLASSES = 25
_OTHER_CLASSES = -2  # the class ID for all classes without their own matrix row

# The display name and description of each error type.
_ERROR_DESCRIPTIONS = {
    ErrorType.CLASSIFICATION: ("Classification", "The box matches an object of another class."),
    ErrorType.LOCALIZATION: (
        "Localization",
        "The class is correct, and the IoU is from 0.1 to under 0.5.",
    ),
    ErrorType.DUPLICATE: ("Duplicate", "A higher-scoring detection already matches the object."),
    ErrorType.BACKGROUND: ("Background", "The box matches no annotation."),
    ErrorType.MISS: ("Miss", "No detection is associated with the object."),
}


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]  # of the rows, and of the columns
    cells: list[list[int]]  # [ground-truth class][predicted class]
    has_others: bool


def validate_report_directory(directory: Path) -> None:
    """Reject `directory` if the report would overwrite a file that is not Peakbox's."""
    page = directory / "index.html"
    if directory.exists() and not directory.is_dir():
        raise BadParameter(f"--report must be a directory, but {directory} is a file.")
    if page.exists():
        with page.open("rb") as file:
            if _GENERATOR_TAG not in file.read(1024):
                raise BadParameter(
                    f"{page} is not a Peakbox report. Use another --report directory."
                )


def write_report(
    evaluation: Evaluation, directory: Path, model: str, data: str, default_score: float
) -> Path:
    """Write index.html, with errors at the best-F1 threshold or else `default_score`."""
    min_score = get_report_min_score(evaluation, default_score)
    images = [classify_errors(matches) for matches in evaluation.images]
    errors = [image.list_errors(min_score) for image in images]
    min_suspect_score = max(min_score, MIN_SUSPECT_SCORE)
    suspects, suspect_count = find_suspected_label_errors(images, errors, min_suspect_score)
    counts_by_class = Counter(
        (error.class_id, error.error_type) for image_errors in errors for error in image_errors
    )

    return write_page(
        "page.html",
        directory,
        model=model,
        data=data,
        metrics=evaluation.metrics,
        names=evaluation.names,
        classes=list(
            zip(evaluation.class_ids, evaluation.metrics.classes, evaluation.curves, strict=True)
        ),
        mean_curve=evaluation.curves.mean(axis=0),
        min_score=min_score,
        ap_gains=compute_ap_gains(evaluation, images),
        counts_by_type=Counter(
            error.error_type for image_errors in errors for error in image_errors
        ),
        counts_by_class=counts_by_class,
        classes_with_errors=sorted({class_id for class_id, _ in counts_by_class}),
        matrix=_build_confusion_matrix(count_confusions(images, min_score), evaluation.names),
        gallery=select_worst_images(images, errors),
        error_image_count=sum(map(bool, errors)),
        suspects=suspects,
        suspect_count=suspect_count,
        min_suspect_score=min_suspect_score,
    )


def get_report_min_score(evaluation: Evaluation, default_score: float) -> float:
    best = evaluation.metrics.threshold
    return best.min_score if best else default_score


def write_page(template_name: str, directory: Path, **variables: object) -> Path:
    text = _load_template(template_name).render(variables)
    with write_atomically(directory / "index.html") as temporary_path:
        # For surrogates in file names.
        temporary_path.write_text(text, "utf-8", "backslashreplace")
    return directory / "index.html"


def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"curve_points": _format_curve_points, "box_path": _format_box_path}
    environment.globals |= {"NO_INDEX": NO_INDEX, "error_types": _ERROR_DESCRIPTIONS}
    return environment.get_template(name)


def _format_curve_points(precisions: Float64Array) -> str:
    """Format the points of an SVG polyline in a 100 x 100 view box."""
    points = zip(100 * RECALL_THRESHOLDS, 100 - 100 * precisions, strict=True)
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in points)


def _format_box_path(boxes: Float64Array) -> str:
    """Format one or more boxes as one SVG path."""
    rows = boxes.reshape(-1, 4).tolist()
    return "".join(f"M{x1:.1f} {y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}Z" for x1, y1, x2, y2 in rows)


def _build_confusion_matrix(counts: Counter[tuple[int, int]], names: list[str]) -> ConfusionMatrix:
    """Build the matrix, with rows for the most frequently confused classes."""
    confused: Counter[int] = Counter()
    totals: Counter[int] = Counter()
    for pair, count in counts.items():
        for class_id in set(pair) - {NO_INDEX}:
            totals[class_id] += count
            if NO_INDEX not in pair and pair[0] != pair[1]:
                confused[class_id] += count
    ranked = sorted(
        totals, key=lambda class_id: (confused[class_id], totals[class_id]), reverse=True
    )
    headings = {class_id: names[class_id] for class_id in sorted(ranked[:_MAX_MATRIX_CLASSES])}
    if len(ranked) > _MAX_MATRIX_CLASSES:
        headings[_OTHER_CLASSES] = "other classes"
    headings[NO_INDEX] = "background"

    indices = {class_id: index for index, class_id in enumerate(headings)}
    cells = [[0] * len(indices) for _ in indices]
    for pair, count in counts.items():
        row, column = (
            indices[class_id if class_id in indices else _OTHER_CLASSES] for class_id in pair
        )
        cells[row][column] += count
    return ConfusionMatrix(list(headings.values()), cells, _OTHER_CLASSES in indices)
