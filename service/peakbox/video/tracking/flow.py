"""The motion of boxes between two frames, from sparse optical flow (pyramidal Lucas-Kanade).

Each flow vector is only a hypothesis. It is accepted if the box's pixels are found again at that
displacement, so flow that follows the background or an occluder is rejected.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from peakbox.type_aliases import BoolArray, Float64Array, Size
from peakbox.video.motion import halve_image

_MAX_SIDE = 640  # larger frames are halved until they fit
_MIN_BOX_SIDE = 5  # in pixels of the reduced frame
_WINDOW_SIZE, _PYRAMID_LEVELS = (11, 11), 5
_TERMINATION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.05)
# Relative to the box's center, in box sizes. The samples include the object's outline.
_FLOW_POINTS = np.array([(0, 0), (-0.3, -0.3), (0.3, -0.3), (-0.3, 0.3), (0.3, 0.3)])
_SAMPLE_POINTS = np.stack(np.meshgrid(*[np.linspace(-0.55, 0.55, 8)] * 2), -1).reshape(-1, 2)
_MIN_VISIBLE_FRACTION = 0.25  # of the samples
_NOISE_LEVEL = 3.0  # in 8-bit levels
_MAX_RELATIVE_RESIDUAL = 0.4  # of the patch's contrast
_MIN_IMPROVEMENT = 0.1  # of the accepted residual: ties keep the earlier hypothesis
_MIN_CONSENSUS_COUNT, _MIN_CONSENSUS_FRACTION = 3, 0.5
_CONSENSUS_RADIUS = 0.25  # in box sizes


@dataclass(frozen=True)
class FlowFrame:
    rgb: Any
    gray: Any

    @classmethod
    def from_image(cls, image: NDArray[np.uint8]) -> "FlowFrame":
        """Return a smoothed and reduced copy of `image`."""
        rgb: Any = image
        while max(rgb.shape[:2]) > _MAX_SIDE:
            rgb = halve_image(rgb)
        rgb = cv2.GaussianBlur(rgb, (3, 3), 0)
        return cls(rgb, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))

    @property
    def size(self) -> Size:
        return self.gray.shape[1], self.gray.shape[0]

    def resize(self, size: Size) -> "FlowFrame":
        if size == self.size:
            return self
        return FlowFrame(cv2.resize(self.rgb, size), cv2.resize(self.gray, size))


@dataclass(frozen=True)
class BoxMotion:
    displacements: Float64Array  # [N, 2]; the expected ones where not measured
    is_measured: BoolArray
    has_changed: BoolArray  # the pixels changed, and no displacement explains it
    consensus: Float64Array | None = None  # of most boxes, as on a belt or in a panning camera


def measure_motion(
    previous: FlowFrame,
    current: FlowFrame,
    frame_size: Size,
    boxes: Float64Array,
    expected: Float64Array,
) -> BoxMotion:
    """Return the motion of `boxes`, starting from the `expected` displacements.

    Boxes (center x, center y, width, height) and displacements are in pixels of `frame_size`.
    """
    scale = np.divide(current.size, frame_size)
    centers, sizes = boxes[:, None, :2] * scale, boxes[:, None, 2:] * scale
    search = _DisplacementSearch(previous.resize(current.size), current, centers, sizes)
    is_large = sizes[:, 0].min(1) >= _MIN_BOX_SIDE
    guesses = expected * scale
    search.try_guesses(is_large, guesses)
    # An object may have stopped, or its expected displacement may be wrong.
    search.try_guesses(is_large & (search.errors > 0.5) & guesses.any(1), np.zeros_like(guesses))

    consensus = _find_consensus(search.displacements, sizes[:, 0], search.errors < 1)
    if consensus is not None:
        is_outlier = (search.errors >= 1) | ~_is_near(search.displacements, consensus, sizes[:, 0])
        guesses = np.where(guesses.any(1, keepdims=True), guesses, consensus)
        search.try_guesses(is_large & is_outlier, np.broadcast_to(consensus, guesses.shape))

    # What resembles an object that has left the frame is another object, unless it has stopped.
    is_leaving = ~search.is_visible(guesses) & (search.errors > 0.5)
    is_measured = (search.errors < 1) & ~is_leaving
    return BoxMotion(
        np.where(is_measured[:, None], search.displacements, guesses) / scale,
        is_measured,
        is_large & ~is_measured & ~is_leaving,
        None if consensus is None else consensus / scale,
    )


class _DisplacementSearch:
    """The best displacement so far of each box. An error below 1 is acceptable."""

    def __init__(
        self, previous: FlowFrame, current: FlowFrame, centers: Float64Array, sizes: Float64Array
    ) -> None:
        self._previous, self._current = previous, current
        self._flow_points = centers + sizes * _FLOW_POINTS
        self._sample_points = centers + sizes * _SAMPLE_POINTS
        self._patches, self._is_inside = _sample_pixels(previous, self._sample_points)
        contrasts = np.abs(self._patches - self._patches.mean(1, keepdims=True)).mean((1, 2))
        self._tolerances = _NOISE_LEVEL + _MAX_RELATIVE_RESIDUAL * contrasts
        self.displacements = np.zeros((len(centers), 2))
        self.errors = np.full(len(centers), np.inf)

    def is_visible(self, displacements: Float64Array) -> BoolArray:
        is_inside = _is_inside(self._current, self._sample_points + displacements[:, None])
        return np.asarray(is_inside.mean(1) >= _MIN_VISIBLE_FRACTION)

    def try_guesses(self, is_selected: BoolArray, guesses: Float64Array) -> None:
        """Try each selected box's guess, and the flow of its points starting from that guess."""
        rows = np.flatnonzero(is_selected)
        if not len(rows):
            return
        self._try_displacements(rows, guesses[None, rows])
        rows = rows[self.errors[rows] > _MIN_IMPROVEMENT]
        if not len(rows):
            return
        starts = self._flow_points[rows]
        ends, _, _ = cv2.calcOpticalFlowPyrLK(
            self._previous.gray,
            self._current.gray,
            starts.reshape(-1, 2).astype(np.float32),
            (starts + guesses[rows, None]).reshape(-1, 2).astype(np.float32),
            winSize=_WINDOW_SIZE,
            maxLevel=_PYRAMID_LEVELS,
            criteria=_TERMINATION,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        flows = (ends.reshape(starts.shape) - starts).transpose(1, 0, 2)
        medians = np.sort(flows, 0)[len(flows) // 2]
        self._try_displacements(rows, np.concatenate([medians[None], flows]))

    def _try_displacements(self, rows: NDArray[np.intp], hypotheses: Float64Array) -> None:
        """Try `hypotheses`, of shape [H, len(rows), 2], in their order."""
        points = self._sample_points[rows] + hypotheses[:, :, None]
        patches, is_inside = _sample_pixels(self._current, points)
        is_inside &= self._is_inside[rows]
        inside_counts = is_inside.sum(2)
        residuals = np.einsum("hbsc,hbs->hb", np.abs(patches - self._patches[rows]), is_inside) / 3
        errors = residuals / np.maximum(inside_counts, 1) / self._tolerances[rows]
        errors[inside_counts < _MIN_VISIBLE_FRACTION * len(_SAMPLE_POINTS)] = np.inf
        for displacements, new_errors in zip(hypotheses, errors, strict=True):
            is_better = new_errors < self.errors[rows] - _MIN_IMPROVEMENT
            self.errors[rows[is_better]] = new_errors[is_better]
            self.displacements[rows[is_better]] = displacements[is_better]


def _find_consensus(
    displacements: Float64Array, sizes: Float64Array, is_measured: BoolArray
) -> Float64Array | None:
    if is_measured.sum() < _MIN_CONSENSUS_COUNT:
        return None
    median: Float64Array = np.median(displacements[is_measured], 0)
    agreeing_count = (_is_near(displacements, median, sizes) & is_measured).sum()
    min_count = max(_MIN_CONSENSUS_COUNT, _MIN_CONSENSUS_FRACTION * is_measured.sum())
    return median if agreeing_count >= min_count else None


def _is_near(displacements: Float64Array, target: Float64Array, sizes: Float64Array) -> BoolArray:
    return np.asarray((np.abs(displacements - target) < _CONSENSUS_RADIUS * sizes).all(1))


def _is_inside(frame: FlowFrame, points: Float64Array) -> BoolArray:
    x, y = points[..., 0], points[..., 1]
    return (x >= 0) & (y >= 0) & (x < frame.size[0]) & (y < frame.size[1])


def _sample_pixels(frame: FlowFrame, points: Float64Array) -> tuple[Any, BoolArray]:
    """Return the colors at `points`, and which of them are inside the frame."""
    width, height = frame.size
    columns = points[..., 0].clip(0, width - 1).astype(np.intp)
    rows = points[..., 1].clip(0, height - 1).astype(np.intp)
    colors = frame.rgb.reshape(-1, 3).take(rows * width + columns, axis=0)
    return colors.astype(np.float32), _is_inside(frame, points)
