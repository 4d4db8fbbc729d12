"""End-to-end comparison of Peakbox with a Hugging Face model's own processor."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from peakbox.boxes.compare import compare_candidates
from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec, Normalization, ResizeFilter
from peakbox.errors import ModelError
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import PreprocessedImage, preprocess_image
from peakbox_export.loading.processor import Preprocessing
from peakbox_models.families.detr import Detr
from peakbox_models.pipeline import Pipeline

_FILTERS: tuple[ResizeFilter, ...] = ("antialias", "bicubic", "linear")
_MAX_MEAN_PIXEL_ERROR = 1  # out of 255; libraries round resized pixels differently


def select_resize_filter(
    processor: Any, preprocessing: Preprocessing, normalization: Normalization
) -> InputSpec:
    """Return the input spec with the filter that reproduces the processor's pixels."""
    images = _generate_test_images(preprocessing.input)

    def measure_filter_error(name: ResizeFilter) -> float:
        spec = preprocessing.with_filter(name)
        pairs = ((image, preprocess_image(image, spec)) for image in images)
        return max(
            _measure_pixel_error(processor, preprocessing, normalization, *pair) for pair in pairs
        )

    differences = {name: measure_filter_error(name) for name in _FILTERS}
    best = min(differences, key=differences.__getitem__)
    if differences[best] > _MAX_MEAN_PIXEL_ERROR:
        raise ModelError(
            f"{type(processor).__name__} has preprocessing that Peakbox does not support, so the "
            "boxes would differ. Export the model to ONNX, and describe its input with options."
        )
    return preprocessing.with_filter(best)


class ReferenceRun:
    """One image run through the model's own processor, network and postprocessing."""

    @torch.no_grad()
    def __init__(self, model: Any, processor: Any, spec: InputSpec, is_padded: bool) -> None:
        self._processor = processor
        self._preprocessed = preprocess_image(_generate_test_images(spec)[1], spec)
        # Both sides start from the resized image, so that resize rounding masks no other error.
        _, _, width, height = self._preprocessed.transform.region
        pixels = self._preprocessed.pixels[:height, :width].copy()
        canvas = {"width": spec.width, "height": spec.height}
        padding = {"pad_size": canvas} if is_padded else {"do_pad": False}
        try:
            inputs = processor(pixels, do_resize=False, return_tensors="pt", **padding)
            self.outputs = model(**inputs)
            self.uses_pixel_mask = is_padded and not torch.allclose(
                self.outputs.pred_boxes, model(inputs.pixel_values).pred_boxes
            )
            self.detection_count = len(self._compute_reference_boxes(width, height).scores)
        except Exception as error:  # a model of another kind can raise anything
            raise ModelError(
                f"This {model.config.model_type} model gives no DETR-style boxes at "
                f"{spec.width}x{spec.height}: {error}\nMost need sides that are multiples of 32."
            ) from error

    @torch.no_grad()
    def validate_boxes(self, network: Detr, normalization: Normalization) -> None:
        preprocessed = self._preprocessed
        extent = preprocessed.transform.resolution if network.within_image else preprocessed.shape
        expected = self._compute_reference_boxes(*extent)
        actual = Pipeline(network, normalization, self.detection_count).run(preprocessed)
        # The last rows may tie with others that were left out.
        if not compare_candidates(
            expected, actual, min_score=float(expected.scores.min(initial=1))
        ).is_matched.all():
            name = type(self._processor).__name__
            raise ModelError(f"{name} decodes boxes in a way that Peakbox does not support.")

    def _compute_reference_boxes(self, width: int, height: int) -> Candidates:
        (result,) = self._processor.post_process_object_detection(
            self.outputs, 0, [(height, width)]
        )
        return Candidates(*(result[part].numpy() for part in ("boxes", "scores", "labels")))


def _generate_test_images(spec: InputSpec) -> list[DecodedImage]:
    """Return a wide and a tall image, which shrink by exactly 2 if the ratio is kept."""
    if spec.is_dynamic:
        short, long = sorted((spec.width, spec.height))
        sizes = [(long, short * 3 // 4), (short, (short + long) // 2)]
    else:
        sizes = [(spec.width, spec.height * 2 // 3), (spec.width // 2, spec.height)]
    rng = np.random.default_rng(0)
    images = []
    for width, height in sizes:
        patches = rng.integers(0, 192, (6, 6, 3), np.uint8)
        pixels = cv2.resize(patches, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST)
        noise = rng.integers(0, 64, pixels.shape, np.uint8)  # distinguishes the filters
        images.append(DecodedImage.from_pixels(pixels + noise))
    return images


def _measure_pixel_error(
    processor: Any,
    preprocessing: Preprocessing,
    normalization: Normalization,
    image: DecodedImage,
    preprocessed: PreprocessedImage,
) -> float:
    """Return the mean absolute difference of the two network inputs, in 8-bit levels."""
    changes: dict[str, Any] = {}
    if not preprocessing.uses_processor_size:
        width, height = preprocessed.transform.resolution
        changes = {"do_resize": True, "size": {"width": width, "height": height}}
        changes["pad_size"] = {"width": preprocessed.shape[0], "height": preprocessed.shape[1]}
    expected: Tensor = processor(image.pixels, return_tensors="pt", **changes).pixel_values
    pipeline = Pipeline(_IDENTITY_NETWORK, normalization, top_k=1)
    actual = pipeline.normalize_images(*pipeline.create_inputs(preprocessed))
    if actual.shape != expected.shape:
        return np.inf
    return float(((actual - expected) / pipeline.scale).abs().mean())


_IDENTITY_NETWORK = Detr(torch.nn.Identity(), (), softmax=False, selects_top_queries=False)
