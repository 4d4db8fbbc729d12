"""Conversion of decoded samples of any bit depth, with or without alpha, to 8-bit RGB."""

import cv2
import numpy as np
from numpy.typing import NDArray

from peakbox.imaging.formats.raw import RawImage
from peakbox.notes import Note, NoteCode

Pixels = NDArray[np.uint8]

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14)  # that cameras store in 16 bits without metadata
_STRIP_PIXELS = 1 << 20  # pixels composited at a time, since each step allocates a copy


def to_rgb(raw: RawImage) -> tuple[Pixels, list[Note]]:
    """Return the RGB pixels, and a note for each assumption made."""
    values = raw.values
    has_alpha = values.shape[2] in (2, 4)
    color = values[..., :-1] if has_alpha else values
    notes = []
    if raw.unused_bands:
        description = "one was read, as grey" if color.shape[2] == 1 else "three were read, as RGB"
        text = f"The image has {values.shape[2] + raw.unused_bands} bands. The first {description}."
        notes.append(Note(NoteCode.EXTRA_BANDS, text))

    if values.dtype != np.uint8:
        bits = raw.bits or _infer_bit_depth(color)
        if bits < 16 and raw.bits is None:
            text = f"No 16-bit value reaches {2**bits:,}, so they were taken as {bits}-bit."
            notes.append(Note(NoteCode.BIT_DEPTH_INFERRED, text))
        color = _to_8_bits(color, bits)
    # Compositing is in place, and the array may belong to the caller.
    pixels = color.copy() if has_alpha else np.ascontiguousarray(color)
    if pixels.shape[2] == 1:
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8)
    if not has_alpha:
        return pixels, notes

    alpha = values[..., -1]
    if alpha.dtype != np.uint8:
        alpha = _to_8_bits(alpha, raw.bits or 16)
    if reason := _explain_ignored_alpha(pixels, alpha):
        text = f"The alpha channel was ignored, since {reason}."
        notes.append(Note(NoteCode.ALPHA_IGNORED, text))
    elif alpha.min() < 255:
        _composite_on_white(pixels, alpha, raw.premultiplied)
    return pixels, notes


def _infer_bit_depth(values: NDArray[np.uint16]) -> int:
    max_value = int(values.max())
    if max_value == 0:  # black at any depth
        return 16
    return next((bits for bits in _SENSOR_BIT_DEPTHS if max_value < 2**bits), 16)


def _to_8_bits(values: NDArray[np.uint16], bits: int) -> Pixels:
    shifted = np.empty(values.shape, np.uint8)
    np.right_shift(values, bits - 8, out=shifted, casting="unsafe")
    return shifted


def _explain_ignored_alpha(pixels: Pixels, alpha: Pixels) -> str | None:
    """Return why `alpha` is not transparency, or None. Real alpha is mostly 0 or 255."""
    visible_count = np.count_nonzero(alpha)
    if visible_count == 0:
        return "it would hide every pixel"
    opaque_count = np.count_nonzero(alpha == 255)
    if visible_count - opaque_count <= opaque_count:
        return None
    if (pixels == pixels[0, 0]).all():  # a single color: alpha carries the content
        return None
    # Exclude the no-data margins of aerial tiles, which are 0 in every band.
    hidden_count = np.count_nonzero((alpha == 0) & pixels.any(axis=2))
    if visible_count - opaque_count <= opaque_count + hidden_count:
        return None
    return "most of it is neither opaque nor clear, like an infrared band"


def _composite_on_white(pixels: Pixels, alpha: Pixels, premultiplied: bool) -> None:
    strip_height = max(1, _STRIP_PIXELS // pixels.shape[1])
    for top in range(0, len(pixels), strip_height):
        strip = pixels[top : top + strip_height]
        opacity = cv2.cvtColor(alpha[top : top + strip_height], cv2.COLOR_GRAY2RGB)
        if not premultiplied:
            cv2.multiply(strip, opacity, strip, scale=1 / 255)
        cv2.add(strip, cv2.bitwise_not(opacity), strip)
