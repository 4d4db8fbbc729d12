"""Time `peakbox eval --report` without inference, at a typical size and at ten times it.

The detections are synthetic. The images are hard links to one generated file.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.report import format_table
from peakbox import Detection, Result
from peakbox.datasets import Dataset, read_dataset
from peakbox.datasets.matching import match_classes
from peakbox.evaluation.average_precision import evaluate_detections
from peakbox.evaluation.report import write_report

WIDTH, HEIGHT = 640, 480
# Image count, objects per image, detections per image, and class count.
CASES = {
    "sparse": (500, 7, 100, 80),
    "sparse, x10": (5000, 7, 100, 80),
    "dense": (5, 1000, 3000, 1),
    "dense, x10": (5, 10_000, 30_000, 1),
}
MAX_PYCOCOTOOLS_PAIRS = 1e8  # object-detection pairs per image


def save_dataset(directory: Path, image_count: int, object_count: int, class_count: int) -> Path:
    rng = np.random.default_rng(0)
    colors = rng.integers(0, 255, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    Image.fromarray(colors).resize((WIDTH, HEIGHT)).save(directory / "source.jpg")
    side = (WIDTH * HEIGHT / object_count) ** 0.5 / 2
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(image_count):
        (directory / f"{image_id}.jpg").hardlink_to(directory / "source.jpg")
        entries.append(
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": WIDTH, "height": HEIGHT}
        )
        sizes = rng.uniform(side / 4, side, (object_count, 2))
        corners = rng.uniform(0, 1, (object_count, 2)) * ((WIDTH, HEIGHT) - sizes)
        for bbox in np.hstack([corners, sizes]).tolist():
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            shape = {"bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0}
            annotations.append({**ids, **shape, "category_id": int(rng.integers(class_count))})
    categories = [{"id": class_id, "name": f"class {class_id}"} for class_id in range(class_count)]
    document = {"images": entries, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "labels.json"


def generate_results(dataset: Dataset, count: int) -> Iterator[Result]:
    """Yield perturbed ground truth: scores fall with the error, and some classes are wrong."""
    rng = np.random.default_rng(1)
    for sample in dataset.samples:
        rows = np.array([(b.x1, b.y1, b.x2, b.y2, b.class_id) for b in sample.boxes])
        rows = rows[rng.integers(len(rows), size=count)]
        scores = np.sort(rng.uniform(0, 1, count))[::-1]
        sides = np.tile(rows[:, 2:4] - rows[:, :2], 2)
        boxes = rows[:, :4] + rng.uniform(-0.45, 0.45, (count, 4)) * sides * (1 - scores[:, None])
        random_classes = rng.integers(len(dataset.classes), size=count)
        classes = np.where(rng.uniform(0, 1, count) < scores**4, rows[:, 4], random_classes).astype(
            int
        )
        detections = [
            Detection(label="", class_id=class_id, score=score, box=box)
            for class_id, score, box in zip(
                classes.tolist(), scores.tolist(), boxes.tolist(), strict=True
            )
        ]
        yield Result(model="", revision="", width=WIDTH, height=HEIGHT, detections=detections)


def run_pycocotools(path: Path, results: list[Result], limit: int) -> tuple[float, float]:
    """Return the evaluation time in seconds, and the AP."""
    rows = [
        {"image_id": image, "category_id": detection.class_id, "score": detection.score}
        | {
            "bbox": [
                *detection.box[:2],
                detection.box[2] - detection.box[0],
                detection.box[3] - detection.box[1],
            ]
        }
        for image, result in enumerate(results)
        for detection in result.detections
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(path)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(rows), "bbox")
        evaluator.params.maxDets = [limit]
        start = time.perf_counter()
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, 0]
    return time.perf_counter() - start, 100 * precision[precision >= 0].mean()


def measure_case(name: str, scale: float, with_peer: bool) -> list[str]:
    image_count, object_count, detection_count, class_count = CASES[name]
    image_count = max(1, round(image_count * scale))
    with tempfile.TemporaryDirectory() as directory:
        path = save_dataset(Path(directory), image_count, object_count, class_count)
        start = time.perf_counter()
        dataset = read_dataset(path)
        read_seconds = time.perf_counter() - start

        results = list(generate_results(dataset, detection_count))
        start = time.perf_counter()
        evaluation = evaluate_detections(
            dataset, match_classes(dataset.classes, dataset.classes), results, 0
        )
        score_seconds = time.perf_counter() - start

        start = time.perf_counter()
        page = write_report(evaluation, Path(directory, "report"), "model", name, 0.3)
        report_seconds = time.perf_counter() - start
        row = [name, f"{image_count:,}", f"{object_count:,}"]
        row += [f"{seconds:.2f}" for seconds in (read_seconds, score_seconds, report_seconds)]
        row += [f"{page.stat().st_size / 1e6:.1f}", f"{evaluation.metrics.ap:.2f}"]
        if not with_peer or object_count * detection_count > MAX_PYCOCOTOOLS_PAIRS:
            return [*row, "", ""]
        seconds, ap = run_pycocotools(path, results, detection_count)
        return [*row, f"{seconds:.1f}", f"{ap:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    parser.add_argument("--pycocotools", action="store_true", help="time it too: some minutes")
    options = parser.parse_args()
    header = ["Case", "Images", "Objects in each", "Reading, s", "Scoring, s", "Report, s"]
    header += ["Page, MB", "AP", "pycocotools, s", "Its AP"]
    print(
        format_table(
            header,
            [measure_case(name, options.scale, options.pycocotools) for name in options.cases],
        )
    )


if __name__ == "__main__":
    main()
