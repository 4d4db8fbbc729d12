"""Benchmark cases: a model, its images, and the files that each server loads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import cell_runs
from benchmarks.baseline_export import export_baseline
from benchmarks.data import COCO_IMAGE_DIRECTORY, DATA_DIRECTORY
from benchmarks.reduce import allow_bf16_unchecked, convert_precision_unchecked
from benchmarks.weights import create_random_checkpoint, create_random_darknet_weights
from peakbox import Detector
from peakbox.card import Precision
from peakbox.files import find_images
from peakbox.store.zoo import DEFAULT_MODEL, ZOO
from peakbox_export.export import export_model
from peakbox_export.load import load_source
from peakbox_export.loading.hub import load_from_hub
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card

BCCD_DIRECTORY = DATA_DIRECTORY / "bccd"


@dataclass(frozen=True)
class Model:
    name: str
    load: Callable[[Path], LoadedCheckpoint]  # takes a directory for temporary files
    is_trained: bool = False
    size: int | None = None
    has_coco_classes: bool = False  # so its AP can be measured


@dataclass(frozen=True)
class Case:
    model: Model
    precision: Precision = "fp32"
    image_directory: Path = field(default=COCO_IMAGE_DIRECTORY)
    only_four_by_three: bool = False  # use only 4:3 images
    peer_reduction: int = 1  # the peers' JPEG downscaling factor
    bf16: bool = True  # if not, every server computes in float32

    def list_images(self) -> list[Path]:
        files = find_images([self.image_directory])
        return list(filter(_is_four_by_three, files)) if self.only_four_by_three else files


def _is_four_by_three(path: Path) -> bool:
    with Image.open(path) as image:
        return 3 * image.width == 4 * image.height


def _create_random_model(name: str, size: int | None = None) -> Model:
    return Model(
        name,
        lambda directory: load_checkpoint(create_random_checkpoint(name, directory), name),
        size=size,
    )


def _create_pretrained_model(weights: str, has_coco_classes: bool = True) -> Model:
    path = DATA_DIRECTORY / "weights" / weights

    def load(_: Path) -> LoadedCheckpoint:
        return load_source(str(path), None, None, ExportOptions())

    return Model(path.stem, load, is_trained=True, has_coco_classes=has_coco_classes)


def _load_random_darknet(cfg: Path, directory: Path) -> LoadedCheckpoint:
    return load_checkpoint(create_random_darknet_weights(cfg, directory))


def _create_darknet_model(name: str, cfg: str, size: int | None = None) -> Model:
    return Model(
        name, partial(_load_random_darknet, DATA_DIRECTORY / "weights/darknet-cfg" / cfg), size=size
    )


def _create_bccd_model(name: str) -> Model:
    def load(directory: Path) -> LoadedCheckpoint:
        return load_checkpoint(
            cell_runs.get_or_train_run(name, BCCD_DIRECTORY, directory).best_checkpoint
        )

    return Model(name, load, is_trained=True)


_DETR = Model(
    DEFAULT_MODEL,
    lambda _: load_from_hub(ZOO[DEFAULT_MODEL]),
    is_trained=True,
    has_coco_classes=True,
)
_FASTEST = _create_pretrained_model("yolo-fastest/yolo-fastest-1.1-xl.weights")
_NANODET = _create_pretrained_model("nanodet/nanodet_m.pth")
_YOLOX = _create_pretrained_model("yolox/yolox_nano.onnx")
_RES_18 = _create_random_model("centernet_res_18")
_FCOS = _create_random_model("fcos_r50")

# The default cases of `make bench`.
MAIN_CASES = {
    DEFAULT_MODEL: Case(_DETR),
    "yolo-fastest": Case(_FASTEST),
    "yolo-fastest-1.1": Case(_create_pretrained_model("yolo-fastest/yolo-fastest-1.1.weights")),
    "yolo-fastest-voc": Case(
        _create_pretrained_model("yolo-fastest/yolo-fastest-voc.weights", has_coco_classes=False)
    ),
    "mobilenet-yolo": Case(
        _create_pretrained_model("mobilenet-yolo/MobileNetV2-YOLOv3-Nano-coco.weights")
    ),
    "nanodet_m": Case(_NANODET),
    "yolox_nano": Case(_YOLOX),
    "ultraface_rfb": Case(
        _create_pretrained_model("ultraface-ssd/version-RFB-320.pth", has_coco_classes=False)
    ),
    "ultraface_slim": Case(
        _create_pretrained_model("ultraface-ssd/version-slim-320.pth", has_coco_classes=False)
    ),
    "nanodet_m-4x3": Case(_NANODET, only_four_by_three=True),
    "yolox_nano-4x3": Case(_YOLOX, only_four_by_three=True),
    "centernet_res_18": Case(_RES_18),
    "cornernet": Case(_create_random_model("cornernet")),
    "fcos_r50": Case(_FCOS),
    "centernet_res_18-int8": Case(_RES_18, "int8"),
    "centernet-cells-int8": Case(
        _create_bccd_model("centernet-brief"), "int8", image_directory=BCCD_DIRECTORY / "JPEGImages"
    ),
    f"{DEFAULT_MODEL}-int8": Case(_DETR, "int8"),
    "yolo-fastest-12mp": Case(
        _FASTEST, image_directory=DATA_DIRECTORY / "images/photos", peer_reduction=8
    ),
}
CASES = MAIN_CASES | {
    # On a CPU without bfloat16, these equal main cases.
    f"{DEFAULT_MODEL}-float32": Case(_DETR, bf16=False),
    "centernet_res_18-float32": Case(_RES_18, bf16=False),
    "fcos_r50-float32": Case(_FCOS, bf16=False),
    "yolov3-416": Case(_create_darknet_model("yolov3-416", "yolov3.cfg", 416)),
    "yolov1-tiny": Case(_create_darknet_model("yolov1-tiny", "yolov1-tiny.cfg")),
    "centernet_dla_34": Case(_create_random_model("centernet_dla_34")),
    "cornernet_squeeze": Case(_create_random_model("cornernet_squeeze")),
    "extremenet": Case(_create_random_model("extremenet")),
    "mmdet_fovea_r50-512": Case(_create_random_model("mmdet_fovea_r50", 512)),
    "tv_retinanet_r50-512": Case(_create_random_model("tv_retinanet_r50", 512)),
    "ssd300": Case(_create_random_model("ssd300")),
    "tv_ssdlite320": Case(_create_random_model("tv_ssdlite320")),
}


def export_model_files(case: Case, directory: Path) -> tuple[Path, Path]:
    """Return the paths of the Peakbox and baseline exports, creating those that are missing.

    They are cached in `directory`, so delete them after changing export.
    """
    model = case.model
    suffixes = ("plain", "fp32", case.precision)
    baseline_path, fp32_path, peakbox_path = (
        directory / f"{model.name}-{suffix}.onnx" for suffix in suffixes
    )
    if baseline_path.is_file() and peakbox_path.is_file():
        return peakbox_path, baseline_path
    checkpoint = model.load(directory)
    defaults = ExportOptions(width=model.size, height=model.size)
    if not baseline_path.is_file():
        export_baseline(checkpoint.network, build_draft_card(checkpoint, defaults), baseline_path)
    if model.is_trained and case.precision != "fp32" and not peakbox_path.is_file():
        options = replace(defaults, precision=case.precision, images=case.image_directory)
        export_model(
            checkpoint.network, build_draft_card(checkpoint, options), peakbox_path, options.images
        )
    elif not fp32_path.is_file():
        export_model(checkpoint.network, build_draft_card(checkpoint, defaults), fp32_path)
        if not model.is_trained:
            allow_bf16_unchecked(fp32_path)
    if not peakbox_path.is_file():  # random weights have no accuracy to preserve
        convert_precision_unchecked(fp32_path, peakbox_path, case.precision, case.image_directory)
    return peakbox_path, baseline_path


def choose_min_score(case: Case, model: Path) -> float:
    """Return the card's threshold or, for random weights, one that keeps about ten boxes."""
    with Detector(model, bf16=case.bf16) as detector:
        if case.model.is_trained:
            return detector.card.min_score
        paths = case.list_images()[:3]
        results = [detector.detect(path, min_score=0, max_detections=10) for path in paths]
    return float(
        np.median([min((d.score for d in result.detections), default=0) for result in results])
    )
