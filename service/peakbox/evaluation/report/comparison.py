"""The report of a model comparison: the metrics, and the images where the models disagree."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from peakbox.evaluation.box_matching import NO_INDEX
from peakbox.evaluation.comparison import ModelComparison, ModelEvaluation
from peakbox.evaluation.error_analysis import ImageErrors, classify_errors
from peakbox.evaluation.report.gallery import GalleryImage, encode_gallery_image
from peakbox.evaluation.report.page import get_report_min_score, write_page, write_report
from peakbox.system.cores import count_usable_cores

MAX_DISAGREEMENTS = 40


class _ModelOutcome(NamedTuple):
    """One model's result on one image."""

    image: ImageErrors
    min_score: float
    found_targets: set[int]
    false_positive_count: int


def list_model_directories(directory: Path, model_count: int) -> list[Path]:
    """Return the directory of each model's own report. A model's name may be any text."""
    return [directory / f"model-{number}" for number in range(1, model_count + 1)]


def write_comparison_report(
    models: Sequence[ModelEvaluation], comparison: ModelComparison, directory: Path, data: str
) -> Path:
    """Write index.html, and each model's error analysis in a subdirectory."""
    model_directories = list_model_directories(directory, len(models))
    for model, model_directory in zip(models, model_directories, strict=True):
        write_report(model.evaluation, model_directory, model.name, data, model.default_min_score)

    min_scores = [
        get_report_min_score(model.evaluation, model.default_min_score) for model in models
    ]
    images = [
        list(map(_build_outcome, map(classify_errors, matches), min_scores))
        for matches in zip(*(model.evaluation.images for model in models), strict=True)
    ]
    disagreements = sorted(filter(_count_differences, images), key=_count_differences, reverse=True)
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        rows = list(pool.map(_render_row, disagreements[:MAX_DISAGREEMENTS]))
    return write_page(
        "comparison.html",
        directory,
        data=data,
        comparison=comparison,
        names=models[0].evaluation.names,
        links=[f"{path.name}/index.html" for path in model_directories],
        min_scores=min_scores,
        rows=rows,
        disagreement_count=len(disagreements),
    )


def _build_outcome(image: ImageErrors, min_score: float) -> _ModelOutcome:
    found_targets = image.target_indices[image.find_true_positives(min_score)]
    is_false_positive = image.get_score_mask(min_score) & (image.error_types != NO_INDEX)
    return _ModelOutcome(image, min_score, set(found_targets), int(is_false_positive.sum()))


def _count_differences(outcomes: list[_ModelOutcome]) -> int:
    """Return the objects that only some models find, plus the range of false positive counts."""
    found = [outcome.found_targets for outcome in outcomes]
    counts = [outcome.false_positive_count for outcome in outcomes]
    return len(set.union(*found) - set.intersection(*found)) + max(counts) - min(counts)


def _render_row(outcomes: list[_ModelOutcome]) -> list[tuple[GalleryImage, _ModelOutcome]]:
    data_url = encode_gallery_image(outcomes[0].image.matches)
    return [
        (
            GalleryImage(outcome.image, outcome.image.list_errors(outcome.min_score), data_url),
            outcome,
        )
        for outcome in outcomes
    ]
