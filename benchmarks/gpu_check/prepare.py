"""Export a model in float32 and float16, and store its expected outputs. Needs no GPU."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx_ir as ir
import torch

from benchmarks.data import DATA_DIRECTORY
from benchmarks.gpu_check import networks
from benchmarks.gpu_check.compare import (
    MIN_MATCHED_FRACTION,
    MismatchError,
    compute_agreement,
    compute_expected_response,
)
from benchmarks.gpu_check.setup import (
    TIMED_MODELS,
    TRAINED_MODEL,
    Checks,
    ReferenceImage,
    Setup,
    SkipCheckError,
    decode_and_preprocess,
    group_by_input_shape,
)
from benchmarks.reduce import convert_precision_unchecked
from benchmarks.smear import draw_smear
from peakbox.boxes.postprocess import Candidates
from peakbox.card import Card, InputSpec, Resize
from peakbox.config import EngineConfig
from peakbox.engine.session import create_session_options, open_session, run_batch
from peakbox.files import find_images
from peakbox.imaging.decode import Pixels, decode_image
from peakbox.imaging.resize import PreprocessedImage
from peakbox.store.locate import SHIPPED_MODELS
from peakbox.store.model_file import read_model_file, write_model_file
from peakbox.system.cores import count_usable_cores
from peakbox_export.export import export_model
from peakbox_export.verify import samples
from peakbox_export.verify.check import find_stable_candidates, run_network
from peakbox_models.pipeline import Pipeline

_IMAGES_PER_SIZE = 3
_TRAINED_STABLE_SCORE = 0.1  # rounding does not change a trained network's peaks above this

# Returns an image's candidates, and the score above which they are numerically stable.
Reference = Callable[[PreprocessedImage], tuple[Candidates, float]]


def list_checks(model: str, setup: Setup) -> Checks:
    torch.set_num_threads(
        min(4, count_usable_cores())
    )  # other models are being exported concurrently
    yield "export", partial(prepare_model, model, setup)


def prepare_model(model: str, setup: Setup) -> str:
    directory = setup.model_directory / model
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    fp32_path = directory / "fp32.onnx"
    try:
        reference = (
            _copy_shipped_with_reference(model, fp32_path)
            if model in SHIPPED_MODELS
            else _export_with_reference(model, fp32_path)
        )
    except SkipCheckError as reason:
        (directory / "skipped").write_text(str(reason))
        raise
    convert_precision_unchecked(fp32_path, directory / "fp16.onnx", "fp16", directory)

    card = read_model_file(fp32_path).card
    if (
        model in TIMED_MODELS
    ):  # random weights have no AP to lose; the accuracy stage measures the cost
        allowing_fp16 = card.model_copy(update={"fp16_cost": 0.0})
        write_model_file(ir.load(fp32_path), allowing_fp16, directory / "default.onnx")
    test_images: list[ReferenceImage] = []
    for pixels in _create_images(model):
        file = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
        image = decode_and_preprocess(file, card)
        test_image = ReferenceImage(file, image, *reference(image))
        if is_distinguishable(test_image, test_images, card):
            test_images.append(test_image)
    if min(map(len, group_by_input_shape(test_images, card))) < 2:
        raise MismatchError("the test images' outputs are too similar to detect a swap")
    setup.save_test_images(model, test_images)
    return f"{len(test_images)} test images"


def is_distinguishable(
    test_image: ReferenceImage, others: list[ReferenceImage], card: Card
) -> bool:
    """Return whether `test_image` has boxes and its outputs match none of `others`."""
    served = compute_expected_response(test_image, card)
    agreements = [compute_agreement(test_image.candidates, other.candidates) for other in others]
    agreements += [
        compute_agreement(served, compute_expected_response(other, card)) for other in others
    ]
    return len(served.scores) > 0 and max(agreements, default=0) <= MIN_MATCHED_FRACTION / 2


def _export_with_reference(model: str, output: Path) -> Reference:
    with tempfile.TemporaryDirectory() as temporary_directory:
        network, card = networks.build_network(model, Path(temporary_directory))
        pipeline = Pipeline(network, card.normalisation, card.top_k, card.flip, card.class_channels)
        export_model(network, card, output)

    @torch.no_grad()
    def run_in_pytorch(image: PreprocessedImage) -> tuple[Candidates, float]:
        return find_stable_candidates(pipeline, run_network(pipeline, image), image)

    return run_in_pytorch


def _copy_shipped_with_reference(model: str, output: Path) -> Reference:
    """Copy a shipped model, which has no checkpoint, so its reference is a CPU session."""
    shutil.copyfile(SHIPPED_MODELS[model], output)
    session = open_session(output, create_session_options(1))

    def run_on_cpu(image: PreprocessedImage) -> tuple[Candidates, float]:
        (candidates,) = run_batch(session, [image])
        return candidates, max(_TRAINED_STABLE_SCORE, float(candidates.scores[-1]) * 1.01)

    return run_on_cpu


def _create_images(model: str) -> list[Pixels]:
    if model == TRAINED_MODEL:
        paths = find_images([DATA_DIRECTORY / "coco/images"])[
            : _IMAGES_PER_SIZE * len(networks.SIZES)
        ]
        return [decode_image(path.read_bytes(), EngineConfig.max_pixels).pixels for path in paths]
    rng = np.random.default_rng(0)
    images: list[Pixels] = []
    for width, height in networks.SIZES:
        if model in SHIPPED_MODELS:
            base = np.asarray(cv2.resize(draw_smear(), (width, height)), np.uint8)
        else:
            spec = InputSpec(width=width, height=height, resize=Resize(mode="stretch"))
            base = samples.generate_samples(spec)[0].pixels
        for index in range(_IMAGES_PER_SIZE):
            channel_shift = 0 if model in SHIPPED_MODELS else index  # cells keep their colors
            shifts = (rng.integers(height), rng.integers(width), channel_shift)
            images.append(np.roll(base, shifts, (0, 1, 2)))
    return images
