"""Cropping to a region of interest, and mapping the crop's boxes back to the image."""

from dataclasses import replace

from peakbox.boxes.tiles import Window
from peakbox.errors import NotInImage
from peakbox.imaging.decode import DecodedImage
from peakbox.results import Detection


def crop_to_roi(image: DecodedImage, roi: Window) -> DecodedImage:
    """Return a view of the part of `roi` that is inside the full-resolution `image`."""
    x1, y1, x2, y2 = roi
    pixels = image.pixels[y1:y2, x1:x2]
    if not pixels.size:
        width, height = image.size
        raise NotInImage(f"roi: {x1},{y1},{x2},{y2} is outside the image of {width}x{height}.")
    return replace(image, pixels=pixels, size=(pixels.shape[1], pixels.shape[0]))


def offset_detections(detections: list[Detection], roi: Window) -> list[Detection]:
    offsets = roi[:2] * 2

    def offset_detection(detection: Detection) -> Detection:
        box = (round(edge + offset, 2) for edge, offset in zip(detection.box, offsets, strict=True))
        return detection.model_copy(update={"box": tuple(box)})

    return list(map(offset_detection, detections))
