"""Conversion of a decoded frame to SDR RGB. Color codes are those of ITU-T H.273."""

from functools import cache
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from peakbox.errors import BadImage
from peakbox.type_aliases import Float32Array

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

_UNSPECIFIED_MATRICES = (2, 3)  # 3 is reserved
_YCGCO_MATRIX, _CONSTANT_LUMINANCE_MATRIX = 8, 10
_PQ, _HLG = 16, 18
_BT2020_PRIMARIES, _P3_PRIMARIES = 9, 12
_FULL_RANGE = 2

_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]], np.float64)
# In linear light, by source primaries.
_GAMUT_TO_BT709 = {
    _BT2020_PRIMARIES: [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    _P3_PRIMARIES: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE = [[0.2627, 0.6780, 0.0593]]
_SDR_GAMMA = 2.4  # BT.1886
_REFERENCE_WHITE_NITS = 203  # BT.2408
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2
_KNEE = 0.75  # of reference white: brighter HDR values are compressed
_MAX_LIGHT = 64  # in reference whites; above PQ's peak


def convert_to_rgb(
    frame: "VideoFrame", width: int, reformatter: "VideoReformatter", thread_count: int
) -> NDArray[np.uint8]:
    """Return new RGB pixels of `frame`, scaled horizontally to `width`."""
    if frame.colorspace == _YCGCO_MATRIX and not frame.format.is_rgb:
        return _convert_ycgco(frame, width, reformatter)
    is_wide_gamut = frame.color_trc in (_PQ, _HLG) or frame.color_primaries == _BT2020_PRIMARIES
    try:
        rgb = reformatter.reformat(
            frame,
            width=width,
            format="rgb48le" if is_wide_gamut else "rgb24",
            src_colorspace=_choose_matrix(frame, is_wide_gamut),
            threads=thread_count,
        )
    except OSError as error:
        raise BadImage(
            f"The video's pixel format {frame.format.name} with matrix coefficients "
            f"{frame.colorspace} (ITU-T H.273) cannot be converted to RGB."
        ) from error
    if is_wide_gamut:
        return _map_to_sdr(rgb.to_ndarray(), frame.color_trc, frame.color_primaries)
    # An unconverted frame is the decoder's reference buffer, so it must be copied.
    return np.asarray(rgb.to_ndarray(), np.uint8, copy=True if rgb is frame else None)


def _choose_matrix(frame: "VideoFrame", is_wide_gamut: bool) -> str | None:
    """Return the matrix that players assume, or None to use the frame's own."""
    if frame.colorspace == _CONSTANT_LUMINANCE_MATRIX:
        return "bt2020"  # the closest that FFmpeg converts
    if frame.colorspace not in _UNSPECIFIED_MATRICES or frame.format.is_rgb:
        return None
    if is_wide_gamut:
        return "bt2020"
    return "itu709" if frame.width >= 1280 or frame.height > 576 else "itu601"


def _convert_ycgco(
    frame: "VideoFrame", width: int, reformatter: "VideoReformatter"
) -> NDArray[np.uint8]:
    # FFmpeg has no YCgCo conversion. With equal matrices and ranges, it only resamples the planes.
    planes = reformatter.reformat(
        frame,
        width=width,
        format="yuv444p",
        src_colorspace="itu709",
        dst_colorspace="itu709",
        src_color_range=frame.color_range,
        dst_color_range=frame.color_range,
    ).to_ndarray()
    black, scale = (0, 1) if frame.color_range == _FULL_RANGE else (16, 255 / 219)
    matrix = scale * np.column_stack([_YCGCO_TO_RGB, -_YCGCO_TO_RGB @ (black, 128, 128)])
    return np.asarray(cv2.transform(cv2.merge(list(planes)), matrix), np.uint8)


def _map_to_sdr(rgb48: Any, transfer: int, primaries: int) -> NDArray[np.uint8]:
    """Convert to BT.709 primaries in linear light, with reference white near SDR's white."""
    light: Any = cv2.LUT(rgb48, _build_light_table(transfer))
    if transfer == _HLG:  # the OOTF, from scene light to display light
        gain = cv2.pow(cv2.transform(light, np.array(_BT2020_LUMINANCE)), _HLG_SYSTEM_GAMMA - 1)
        light *= gain[..., None] * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
    gamut = _GAMUT_TO_BT709.get(_BT2020_PRIMARIES if primaries == 2 else primaries, np.eye(3))
    light = cv2.transform(light, np.array(gamut) / _MAX_LIGHT)
    # The square root keeps the precision of dark values in a 16-bit index.
    indices = (cv2.sqrt(light.clip(0, 1, out=light)) * 65535).astype(np.uint16)
    return np.asarray(cv2.LUT(indices, _build_sdr_table(transfer in (_PQ, _HLG))), np.uint8)


@cache
def _build_light_table(transfer: int) -> Float32Array:
    """Map 16-bit codes to linear light (BT.2100): scene light for HLG, else reference whites."""
    code = np.linspace(0, 1, 65536)
    if transfer == _PQ:
        power = code ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _REFERENCE_WHITE_NITS
    elif transfer == _HLG:
        upper_segment = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(code <= 0.5, code**2 / 3, upper_segment)
    else:
        light = code**_SDR_GAMMA
    return np.asarray(light, np.float32)


@cache
def _build_sdr_table(is_hdr: bool) -> NDArray[np.uint8]:
    """Map the square root of linear light to 8-bit codes."""
    light = np.linspace(0, 1, 65536) ** 2 * _MAX_LIGHT
    if is_hdr:  # a Reinhard curve above the knee
        excess = np.maximum(light - _KNEE, 0)
        light = light - excess + excess / (1 + excess / (1 - _KNEE))
    return np.asarray(np.round(255 * np.minimum(light, 1) ** (1 / _SDR_GAMMA)), np.uint8)
