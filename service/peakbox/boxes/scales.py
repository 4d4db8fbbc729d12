"""Merging of the candidates of multi-scale inference."""

from collections.abc import Sequence

import numpy as np

from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
from peakbox.imaging.resize import PreprocessedImage, ResizeTransform
from peakbox.results import Detection


def select_multiscale_detections(
    outputs: Sequence[Candidates], inputs: Sequence[PreprocessedImage], config: PostprocessConfig
) -> list[Detection]:
    """Return an image's detections, from its candidates at each scale."""
    if len(outputs) == 1:
        return select_detections(outputs[0], inputs[0].transform, config)
    boxes = [
        preprocessed.transform.map_boxes_to_image(output.boxes)
        for output, preprocessed in zip(outputs, inputs, strict=True)
    ]
    merged = Candidates(
        np.concatenate(boxes, dtype=np.float32),
        np.concatenate([output.scores for output in outputs]),
        np.concatenate([output.classes for output in outputs]),
    )
    size = inputs[0].transform.image_size
    return select_detections(merged, ResizeTransform(size, 0, 0, *size), config)
