"""Sliced inference on mosaics of COCO images: AP and latency of one pass, Peakbox and SAHI.

SAHI calls the same `Detector` for each slice, so the model and its speed are the same.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.accuracy import compute_ap, load_coco
from benchmarks.cases import CASES, export_model_files
from benchmarks.report import format_number, format_table
from peakbox import Detection, Detector, PeakboxError, Result
from peakbox.datasets import Dataset, Sample
from peakbox.system.tuning import tune_process

GRID_SIZE = 4
MAX_DETECTIONS = 1000

DetectAll = Callable[[list[Path]], Iterable[Result | PeakboxError]]


def create_mosaics(dataset: Dataset, directory: Path) -> Dataset:
    """Paste images side by side, so that tile boundaries fall at arbitrary positions in them."""
    samples = []
    for start_index in range(0, len(dataset.samples) - GRID_SIZE**2 + 1, GRID_SIZE**2):
        canvas, boxes, y = Image.new("RGB", (640 * GRID_SIZE,) * 2, "grey"), [], 0
        for row in range(start_index, start_index + GRID_SIZE**2, GRID_SIZE):
            x = height = 0
            for sample in dataset.samples[row : row + GRID_SIZE]:
                with Image.open(sample.image) as image:
                    canvas.paste(image, (x, y))
                boxes += [
                    replace(box, x1=box.x1 + x, y1=box.y1 + y, x2=box.x2 + x, y2=box.y2 + y)
                    for box in sample.boxes
                ]
                x, height = x + image.width, max(height, image.height)
            y += height
        canvas.crop((0, 0, canvas.width, y)).save(directory / f"{start_index}.jpg", quality=95)
        samples.append(Sample(directory / f"{start_index}.jpg", None, boxes))
    return Dataset(dataset.classes, samples)


def create_sahi_detector(
    detector: Detector, tile: int, min_score: float
) -> Callable[[Path], Result]:
    """Return a detection function that uses SAHI with its default settings."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):  # type: ignore[misc]
        def perform_inference(self, image: Any) -> None:
            self._original_predictions = detector.detect(
                image, min_score=min_score, max_detections=MAX_DETECTIONS
            )

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any, full_shape_list: Any
        ) -> None:
            # It passes a list of pairs for slices, and one pair for the whole image.
            shift = shift_amount_list[0] or [0, 0]
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(
                        list(d.box), d.class_id, d.label, score=d.score, shift_amount=shift
                    )
                    for d in self._original_predictions.detections
                ]
            ]

    model = Model(device="cpu", confidence_threshold=min_score, load_at_init=False)

    def detect(file: Path) -> Result:
        prediction = get_sliced_prediction(str(file), model, tile, tile, verbose=0)
        detections = [
            Detection(
                label=predicted.category.name,
                class_id=predicted.category.id,
                score=predicted.score.value,
                box=predicted.bbox.to_xyxy(),
            )
            for predicted in prediction.object_prediction_list
        ]
        size = {"width": prediction.image_width, "height": prediction.image_height}
        return Result(model="sahi", revision="", **size, detections=detections)

    return detect


def create_methods(detector: Detector, tile: int, min_score: float) -> dict[str, DetectAll]:
    """Return each method's function. All but `detect_many` process mosaics sequentially."""
    detect = partial(detector.detect, min_score=min_score, max_detections=MAX_DETECTIONS)
    detect_many = partial(detector.detect_many, min_score=min_score, max_detections=MAX_DETECTIONS)
    return {
        "One pass": partial(map, detect),
        f"`tile={tile}`": partial(map, partial(detect, tile=tile)),
        f"`tile={tile}`, in `detect_many`": partial(detect_many, tile=tile),
        "SAHI": partial(map, create_sahi_detector(detector, tile, min_score)),
    }


def install_sahi(target: Path) -> None:
    """Install SAHI into `target`, separately, since it requires another OpenCV wheel."""
    if not target.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, str(target), "sahi==0.12.8", "shapely"], check=True)
    sys.path.append(str(target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="yolo-fastest", choices=CASES)
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--min-scores", type=float, nargs="+", default=[0.01, 0.3])
    parser.add_argument("--output-directory", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    install_sahi(options.output_directory / "sahi")
    tune_process()
    model, _ = export_model_files(CASES[options.case], options.output_directory)
    rows = []
    with tempfile.TemporaryDirectory() as directory, Detector(model) as detector:
        dataset = create_mosaics(load_coco(), Path(directory))
        files = [sample.image for sample in dataset.samples]
        for score in options.min_scores:
            for name, detect_all in create_methods(detector, options.tile, score).items():
                list(detect_all(files[:1]))
                start = time.perf_counter()
                results = list(detect_all(files))
                ms = (time.perf_counter() - start) / len(results) * 1000
                ap = compute_ap(dataset, results)
                rows.append([name, str(score), ap, format_number(ms)])
    print(format_table(["Method", "min_score", "AP", "ms per mosaic"], rows))


if __name__ == "__main__":
    main()
