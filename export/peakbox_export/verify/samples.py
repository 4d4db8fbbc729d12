"""The generated and user-supplied images that an export is checked on."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from peakbox.card import InputSpec
from peakbox.config import EngineConfig
from peakbox.datasets import Dataset
from peakbox.errors import BadImage, TooLarge
from peakbox.files import find_images, read_image_file
from peakbox.imaging.decode import DecodedImage, decode_image
from peakbox.imaging.resize import (
    PreprocessedImage,
    compute_min_decode_size,
    create_dummy_input,
    preprocess_image,
    select_input_shape,
)
from peakbox_export.verify.preview import is_preview

MAX_IMAGES = 32

ImageSource = Path | Sequence[Path] | Dataset  # a directory, files, or labeled images


def generate_samples(spec: InputSpec) -> list[PreprocessedImage]:
    """Return synthetic images that fill each shape, a wide, a tall and a blank one.

    For a dynamic input, the shapes are a wide, a tall and a very thin one.
    """
    rng = np.random.default_rng(0)
    dynamic_shapes = [select_input_shape(size, spec) for size in ((320, 240), (150, 200), (300, 9))]
    full, *smaller = (
        [spec.to_static(*s) for s in dynamic_shapes] if spec.is_dynamic else spec.list_variants()
    )

    def generate_sample(
        spec: InputSpec, width_fraction: float = 1, height_fraction: float = 1
    ) -> PreprocessedImage:
        width, height = round(spec.width * width_fraction), round(spec.height * height_fraction)
        return preprocess_image(_generate_image(rng, width, height), spec)

    return [
        generate_sample(full),
        generate_sample(full),
        generate_sample(full, height_fraction=0.7),
        generate_sample(full),
        create_dummy_input(full),
        generate_sample(full, width_fraction=0.6),
        *map(generate_sample, smaller),
    ]


def _generate_image(rng: np.random.Generator, width: int, height: int) -> DecodedImage:
    """Draw colored ellipses, with noise that prevents score ties between adjacent cells."""
    canvas = cv2.resize(rng.uniform(0, 255, (4, 4, 3)), (width, height))
    for _ in range(12):
        x, y, a, b = (rng.random(4) * (width, height, width / 4, height / 4)).astype(int).tolist()
        color = rng.uniform(0, 255, 3).tolist()
        cv2.ellipse(canvas, (x, y), (a, b), rng.uniform(0, 180), 0, 360, color, cv2.FILLED)
    return DecodedImage.from_pixels(
        (canvas + rng.normal(0, 12, canvas.shape)).clip(0, 255).astype(np.uint8)
    )


def load_samples(
    images: ImageSource, spec: InputSpec, max_count: int = MAX_IMAGES
) -> list[PreprocessedImage]:
    return [
        preprocess_image(load_image(file, spec), spec)
        for file in sample_evenly(list_image_files(images), max_count)
    ]


def list_image_files(images: ImageSource) -> list[Path]:
    if isinstance(images, Dataset):
        return [sample.image for sample in images.samples]
    if not isinstance(images, Path):
        return list(images)
    return [file for file in find_images([images]) if not is_preview(file)]


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return up to `max_count` evenly spaced items."""
    indices = np.linspace(0, len(items) - 1, min(len(items), max_count))
    return [items[index] for index in indices.round().astype(int)]


def load_image(file: Path, spec: InputSpec) -> DecodedImage:
    data = read_image_file(file)
    try:
        return decode_image(
            data, EngineConfig.max_pixels, partial(compute_min_decode_size, spec=spec)
        )
    except (BadImage, TooLarge) as error:
        raise BadImage(f"--images: {file}: {error}") from error
