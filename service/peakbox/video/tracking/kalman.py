"""Constant-velocity Kalman filters for box centers, one for each row of a structured array.

Time is in seconds, so frame intervals may vary. Noise is relative to the box size, so the same
constants apply at any scale. The two axes share one covariance, because their noise is equal.
"""

from typing import Any

import numpy as np

from peakbox.type_aliases import Float64Array

_MEASUREMENT_STD = 0.07  # in box sizes
_INITIAL_VELOCITY_STD = 3.0  # in box sizes per second
_PROCESS_NOISE_STD = 0.5  # velocity drift over one second, in box sizes per second
_SIZE_GAIN = 0.3  # the least weight of a new size measurement

FILTER_FIELDS = [
    ("time", "f8"),  # of the latest measurement
    ("center", "f8", 2),
    ("size", "f8", 2),
    ("velocity", "f8", 2),
    ("variances", "f8", 3),  # of the center, center with velocity, and of the velocity
]
Filters = np.ndarray[Any, Any]  # has `FILTER_FIELDS`


def initialize_filters(filters: Filters, boxes: Float64Array, time: float) -> None:
    """Start at `boxes` (center x, center y, width, height), keeping the velocities."""
    filters["time"], filters["center"], filters["size"] = time, boxes[:, :2], boxes[:, 2:]
    filters["variances"] = (_MEASUREMENT_STD**2, 0, _INITIAL_VELOCITY_STD**2)


def predict_centers(filters: Filters, time: float) -> Float64Array:
    return np.asarray(filters["center"] + filters["velocity"] * (time - filters["time"])[:, None])


def predict_innovation_stds(filters: Filters, time: float) -> Float64Array:
    """Return the standard deviations of the innovation at `time`, in box sizes."""
    return np.asarray(np.sqrt(_predict_variances(filters, time)[0] + _MEASUREMENT_STD**2))


def update_filters(filters: Filters, boxes: Float64Array, time: float) -> None:
    center_variance, covariance, velocity_variance = _predict_variances(filters, time)
    center_gain = center_variance / (center_variance + _MEASUREMENT_STD**2)
    velocity_gain = covariance / (center_variance + _MEASUREMENT_STD**2)

    predicted = predict_centers(filters, time)
    innovation = boxes[:, :2] - predicted
    filters["time"] = time
    filters["center"] = predicted + center_gain[:, None] * innovation
    filters["velocity"] += velocity_gain[:, None] * innovation
    filters["size"] += center_gain.clip(_SIZE_GAIN)[:, None] * (boxes[:, 2:] - filters["size"])
    filters["variances"] = np.column_stack(
        [
            (1 - center_gain) * center_variance,
            (1 - center_gain) * covariance,
            velocity_variance - velocity_gain * covariance,
        ]
    )


def _predict_variances(filters: Filters, time: float) -> tuple[Float64Array, ...]:
    dt, process_variance = time - filters["time"], _PROCESS_NOISE_STD**2
    center_variance, covariance, velocity_variance = filters["variances"].T
    from_velocity = 2 * dt * covariance + dt**2 * velocity_variance
    return (
        center_variance + from_velocity + process_variance * dt**3 / 3,
        covariance + dt * velocity_variance + process_variance * dt**2 / 2,
        velocity_variance + process_variance * dt,
    )
