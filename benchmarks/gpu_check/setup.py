"""State shared by the stages: model names, and the files that `prepare` writes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from peakbox.boxes.postprocess import Candidates
from peakbox.card import Card
from peakbox.config import DeviceChoice, EngineConfig
from peakbox.imaging.decode import decode_image
from peakbox.imaging.resize import PreprocessedImage, preprocess_image
from peakbox.store.model_file import read_model_file

# These cover transposed and deformable convolutions, sparse heads, corner pooling, group norms with
# dynamic shapes, and attention.
RANDOM_MODELS = [
    "centernet_res_18",
    "centernet_resdcn_18",
    "cornernet_squeeze",
    "fcos",
    "yolo",
    "detr",
]
RELOAD_MODELS = ["cells-centernet", "cells-cornernet"]  # the shipped ones
TRAINED_MODEL = "yolo-fastest"  # on COCO; it needs the test data directory
MODELS = [*RANDOM_MODELS, *RELOAD_MODELS, TRAINED_MODEL]
TIMED_MODELS = ["centernet_res_18", "yolo", TRAINED_MODEL]  # each has a fixed input shape
PRECISIONS = ["fp32", "tf32", "fp16"]

# A check returns what it measured, or raises.
Checks = Iterator[tuple[str, Callable[[], str]]]


class SkipCheckError(Exception):
    """The machine lacks the data for a check."""


@dataclass(frozen=True)
class ReferenceImage:
    """A test image, and the candidates that a model should return for it."""

    data: bytes
    preprocessed: PreprocessedImage
    candidates: Candidates
    stable_score: float  # float32 rounding does not change the candidates above this score


@dataclass(frozen=True)
class LoadSettings:
    """Options of the timed stages. Durations are in seconds, and wrk takes only whole ones."""

    connection_count: int = 192
    warmup_seconds: int = 2
    load_seconds: int = 4
    latency_seconds: int = 2
    graph_seconds: float = 1.5
    startup_timeout: float = 120
    servers: tuple[str, ...] = ("peakbox", "fastapi", "mosec")
    serve_flags: tuple[str, ...] = ()  # each is one more Peakbox server's command-line flags


@dataclass(frozen=True)
class Setup:
    model_directory: Path
    device: DeviceChoice
    max_batch: int
    image_count: int | None = None
    output_directory: Path | None = None  # default: `model_directory`
    load: LoadSettings = field(default_factory=LoadSettings)

    def get_output_path(self, name: str) -> Path:
        return (self.output_directory or self.model_directory) / name

    def get_log_path(self, *name_parts: str) -> Path:
        name = re.sub(r"[^\w.]+", "-", " ".join(name_parts))
        return self.get_output_path("logs") / f"{name}.log"

    def get_model_path(self, model: str, precision: str) -> Path:
        """Return the model's path. For "default", it is float32 with a card that allows fp16."""
        directory = self.model_directory / model
        if (directory / "skipped").is_file():
            raise SkipCheckError((directory / "skipped").read_text())
        if not (directory / "test-images").is_dir():
            raise FileNotFoundError(f"{model} has not passed the `prepare` stage")
        return directory / ("fp32.onnx" if precision == "tf32" else f"{precision}.onnx")

    def read_card(self, model: str) -> Card:
        return read_model_file(self.get_model_path(model, "fp32")).card

    def create_engine_config(self, precision: str) -> EngineConfig:
        return EngineConfig(
            device=self.device,
            max_batch=self.max_batch,
            tf32=precision != "fp32",
            bf16=False,
            rewrite=precision == "default" and self.device == "cuda",
        )

    def get_server_options(self) -> list[str]:
        on_cpu = ["--no-bf16", "--no-rewrite"] if self.device == "cpu" else []
        return ["--device", self.device, "--max-batch", str(self.max_batch), *on_cpu]

    def save_test_images(self, model: str, test_images: list[ReferenceImage]) -> None:
        directory = self.model_directory / model / "test-images"
        directory.mkdir()
        for index, test_image in enumerate(test_images):
            (directory / f"{index}.png").write_bytes(test_image.data)
            np.savez(
                directory / f"{index}.npz",
                *test_image.candidates,
                stable_score=test_image.stable_score,
            )

    def load_test_images(self, model: str) -> list[ReferenceImage]:
        card, test_images = self.read_card(model), []
        for path in sorted((self.model_directory / model / "test-images").glob("*.png")):
            data = path.read_bytes()
            with np.load(path.with_suffix(".npz")) as saved:
                candidates = Candidates(saved["arr_0"], saved["arr_1"], saved["arr_2"])
                test_images.append(
                    ReferenceImage(
                        data,
                        decode_and_preprocess(data, card),
                        candidates,
                        float(saved["stable_score"]),
                    )
                )
        return test_images


def decode_and_preprocess(data: bytes, card: Card) -> PreprocessedImage:
    return preprocess_image(decode_image(data, EngineConfig.max_pixels), card.input)


def group_by_input_shape(
    test_images: list[ReferenceImage], card: Card
) -> list[list[ReferenceImage]]:
    """Group `test_images` by the input variant whose engine would receive them."""
    variants = card.input.list_variants()
    fixed = [(spec.width, spec.height) for spec in variants if not spec.is_dynamic]
    groups: list[list[ReferenceImage]] = [[] for _ in variants]
    for test_image in test_images:
        shape = test_image.preprocessed.shape
        groups[fixed.index(shape) if shape in fixed else -1].append(test_image)
    return groups
