"""Quantiles with weights: where the running sum of the sorted elements' weights reaches each."""

from typing import Any

import numpy as np

from rankmesh.array.placing import merged
from rankmesh.array.reductions import Axes
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array


def _as_columns(source: Shard, axes: Axes, tag: int) -> Any:
    """With those axes merged into the first."""
    others = [axis for axis in range(len(source.shape)) if axis not in axes]
    return ShardedArray(merged(source.transpose([*axes, *others]), len(axes), tag))


def fill_weighted(
    result: Shard, source: Shard, weights: Any, q: Array, axes: Axes, skips_nan: bool, tag: int
) -> None:
    """`result` has the axes of `q` and those that remain. The weights broadcast to the source."""
    if (weights < 0).any():
        raise ValueError("Weights must be non-negative.")
    each = ShardedArray(source._replace(local=np.empty(source.local.shape)))
    each[...] = weights
    values, masses = _as_columns(source, axes, tag), _as_columns(each._shard, axes, tag)
    order = np.argsort(values, 0)
    values, masses = (np.take_along_axis(x, order, 0) for x in (values, masses))
    is_nan = np.isnan(values) if source.dtype.kind in "fmM" else np.zeros_like(values, bool)
    gives_nan = is_nan[:1] if skips_nan else is_nan[-1:]
    if skips_nan:
        masses = np.where(is_nan, gives_nan, masses)  # A line that is all NaN needs some weight.
    sums = np.cumsum(masses, 0)
    if not (np.isfinite(sums[-1:]) & (sums[-1:] > 0)).all():
        raise ValueError("Weights included NaN, inf or were all zero.")
    shares = (sums / sums[-1:]).astype(q.dtype if q.dtype.kind == "f" else float, copy=False)
    for index in np.ndindex(q.shape):
        # An element of no weight is never the result, not even for a quantile of 0.
        places = (shares < q[index] if q[index] else shares == 0).sum(0, keepdims=True)
        found = np.where(gives_nan, values[-1:], np.take_along_axis(values, places, 0))
        ShardedArray(result)[index] = found
