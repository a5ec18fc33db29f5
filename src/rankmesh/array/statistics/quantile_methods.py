"""Which two elements of the sorted order a quantile lies between, and how far from the first.

The methods are those of Hyndman and Fan (1996), and NumPy's four older ones. The arithmetic is in
NumPy's order, since rounding decides which element a method picks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rankmesh.buffers.dtypes import Array

_PLOTTING_POSITIONS = {  # Alpha and beta.
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _single_position(count: Any, q: Array, method: str) -> Array | None:
    """For the methods that never interpolate."""
    if method in _ROUNDINGS:
        place = _ROUNDINGS[method]((count - 1) * q)
    elif method == "inverted_cdf":
        place = np.ceil(count * q - 1)
    elif method == "closest_observation":  # A tie goes to the even one, counted from 1.
        place = count * q - 1 - 0.5
        place = np.where(place % 2 == 1, place, np.floor(place) + 1)
    elif method == "linear" and q.dtype.kind != "f":
        place = (count - 1) * q
    else:
        return None
    return np.asarray(place)


def locate(count: Any, q: Array, method: str) -> tuple[Array, Array | None]:
    """The positions, and the fractions if there are two for each quantile, along a first axis."""
    last = count - 1
    if q.dtype.kind != "f":  # It is 0 or 1, and its dtype may be too narrow for the count.
        q = q.astype(np.intp)
    elif np.ndim(count):  # An array must no more widen q's dtype than a Python integer does.
        count = count.astype(q.dtype)
    if (single := _single_position(count, q, method)) is not None:
        return np.clip(single.astype(np.intp), 0, last), None
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        place = count * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        place = count * q - 1 if method == "averaged_inverted_cdf" else (count - 1) * q
    below = np.floor(place)
    fraction = place - below
    if method == "averaged_inverted_cdf":
        fraction = np.where(fraction == 0, 0.5, 1).astype(fraction.dtype)
    elif method == "midpoint":
        fraction = np.where(fraction == 0, 0, 0.5).astype(np.result_type(place, 0.5))
    first = np.asarray(below).astype(np.intp)
    return np.clip([first, first + 1], 0, last), np.asarray(fraction)


def interpolate(low: Array, high: Array, fraction: Array, is_weak: bool) -> Any:
    """From the nearer end, so that it is exact at both. A weak fraction widens no float."""
    step = high - low
    dtype = step.dtype if is_weak and step.dtype.kind == "f" else fraction.dtype
    ahead, behind = fraction.astype(dtype), (1 - fraction).astype(dtype)
    return np.where(fraction >= 0.5, high - step * behind, low + step * ahead)
