"""AP for the benchmarks, on the labeled COCO images."""

from collections.abc import Iterable

from benchmarks import servers
from benchmarks.data import DATA_DIRECTORY
from benchmarks.load import RequestImage, run_load
from peakbox import PeakboxError, Result
from peakbox.datasets import Dataset, read_dataset
from peakbox.datasets.matching import match_classes
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.label_sets import COCO
from peakbox.system.cores import count_usable_cores

EVALUATION_MIN_SCORE = 0.005


def load_coco() -> Dataset:
    return read_dataset(DATA_DIRECTORY / "coco/instances.json", DATA_DIRECTORY / "coco/images")


def compute_ap(dataset: Dataset, outcomes: Iterable[Result | PeakboxError]) -> str:
    """Return the formatted AP of a model with COCO's classes, whatever its card's labels."""
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    scores = evaluate_detections(dataset, match_classes(dataset.classes, COCO), results, 0).metrics
    return f"{scores.ap:.2f}"


def measure_served_ap(launch: servers.LaunchConfig) -> str:
    """Return the AP of a server whose threshold is `EVALUATION_MIN_SCORE`."""
    dataset = load_coco()
    images = [RequestImage.read(sample.image) for sample in dataset.samples]
    with servers.run_server(launch, images[0]) as server:
        load_result = run_load(server.endpoint, images, 2 * count_usable_cores(), len(images))
    results = [
        Result(
            model="", revision="", width=image.size[0], height=image.size[1], detections=detections
        )
        for image, detections in zip(images, load_result.detections, strict=True)
    ]
    return compute_ap(dataset, results)
