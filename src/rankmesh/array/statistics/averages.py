"""Weighted sums: the weighted mean, and the trapezoidal rule."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.operands import along
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.statistics.skipping_nan import as_sharded


def aligned(weights: ShardedArray, a: ShardedArray, axis: Any) -> ShardedArray:
    """A view that broadcasts against `a`, of weights for all elements or only along the axes."""
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, a.ndim, "axis")
    if weights.shape != (wanted := tuple(a.shape[each] for each in axes)):
        raise ValueError(
            f"weights have shape {weights.shape}, and must have {a.shape}, or {wanted} for the axes"
        )
    index = tuple(slice(None) if each in axes else None for each in range(a.ndim))
    return weights.transpose(np.argsort(axes).tolist())[index]


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights too."""
    a = as_sharded("average", a, weights)
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = result.dtype.type(a.size / result.size)
    else:
        weights = as_sharded("average", weights, a)
        with refusing(a._shard.ranks.comm, "average"):
            weights = aligned(weights, a, axis)
            dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
        total = weights.sum(axis, dtype, keepdims=keepdims)
        if np.any(total == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        result = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    if returned and total.shape != result.shape:
        total = np.full_like(result, total)
    return (result, total) if returned else result


def _neighbours(a: ShardedArray, axis: int) -> tuple[ShardedArray, ShardedArray]:
    axis = normalize_axis_index(axis, a.ndim)
    return a[along(axis, slice(1, None))], a[along(axis, slice(-1))]


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """The integral along the axis by the trapezoidal rule, over the points `x` or steps of `dx`."""
    y = as_sharded("trapezoid", y, x, dx)
    points = None if x is None else as_sharded("trapezoid", x, y)
    with refusing(y._shard.ranks.comm, "trapezoid"):
        heights, own = _neighbours(y, axis), normalize_axis_index(axis, y.ndim)
        if points is not None and points.ndim == 1:
            points = points[tuple(slice(None) if at == own else None for at in range(y.ndim))]
        ends = None if points is None else _neighbours(points, axis)
    widths = dx if ends is None else ends[0] - ends[1]
    return ((heights[0] + heights[1]) * widths / 2.0).sum(axis)
