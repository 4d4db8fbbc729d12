"""Validation AP in PyTorch, with the service's preprocessing, NMS and evaluator."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from peakbox.boxes.postprocess import PostprocessConfig, select_detections
from peakbox.card import AP_MIN_SCORE, Card
from peakbox.config import EngineConfig
from peakbox.datasets import Dataset
from peakbox.datasets.matching import match_classes
from peakbox.evaluation.average_precision import Metrics, evaluate_detections
from peakbox.imaging.inputs import load_image
from peakbox.imaging.resize import compute_min_decode_size, preprocess_image
from peakbox.results import Options, Result
from peakbox_models.pipeline import Pipeline


def evaluate_pipeline(pipeline: Pipeline, card: Card, dataset: Dataset) -> Metrics:
    results = detect_images(pipeline, card, (sample.image for sample in dataset.samples))
    mapping = match_classes(dataset.classes, card.labels)
    return evaluate_detections(dataset, mapping, results, AP_MIN_SCORE, keep_all=True).metrics


@torch.no_grad()
def detect_images(pipeline: Pipeline, card: Card, files: Iterable[Path]) -> Iterator[Result]:
    config = PostprocessConfig.from_options(card, Options(min_score=AP_MIN_SCORE))
    get_decode_size = partial(compute_min_decode_size, spec=card.input)
    pipeline.eval()
    for file in files:
        preprocessed = preprocess_image(
            load_image(file, EngineConfig.max_pixels, get_decode_size), card.input
        )
        width, height = preprocessed.transform.image_size
        detections = select_detections(pipeline.run(preprocessed), preprocessed.transform, config)
        yield Result(model="", revision="", width=width, height=height, detections=detections)
