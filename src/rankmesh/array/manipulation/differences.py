"""`diff` and `gradient`. Only the rows at the blocks' edges change ranks."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on, apply
from rankmesh.array.manipulation.broadcasting import broadcast_to
from rankmesh.array.manipulation.joining import concat
from rankmesh.array.manipulation.windows import fetch_window, slide
from rankmesh.array.operands import (
    along,
    as_arrays,
    as_plain,
    as_shard,
    cast,
    checksum,
    ranks_for,
    with_length,
)
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate
from rankmesh.buffers.dtypes import Array
from rankmesh.geometry import integer


@implements(np.diff)
def diff(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> ShardedArray:
    """The differences of neighbours along the axis, taken `n` times."""
    array, *ends = as_arrays("diff", a, *(each for each in (prepend, append) if each is not None))
    ranks = array._shard.ranks
    with refusing(ranks.comm, "diff"):
        if integer("n", n) < 0:
            raise ValueError(f"n must not be negative, and is {n}")
        axis = normalize_axis_index(axis, array.ndim) if n else 0
    tag = agree_on(
        ranks, f"diff[n={n}, axis={axis}]", [array._shard], prepend is None, append is None
    )
    if not n:
        return array
    if ends:
        row = with_length(array.shape, axis, 1)
        ends = [each if each.ndim else broadcast_to(each, row) for each in ends]
        ends.insert(prepend is not None, array)
        array = concat(ends, axis=axis)
    source, earlier, later = array._shard, along(axis, slice(-1)), along(axis, slice(1, None))
    placed = source.view(along(axis, slice(max(array.shape[axis] - n, 0)))).distribution
    result = allocate(ranks, placed, np.diff(np.empty(0, array.dtype)).dtype)
    subtract = np.not_equal if array.dtype == np.bool else np.subtract
    pieces = slide(result, source, axis, 0, n, tag)
    with sharing_errors(ranks.comm):
        for window, rows, _ in pieces:
            lower = np.diff(window, n - 1, axis)
            subtract(lower[later], lower[earlier], out=rows)
    return ShardedArray(result)


def _read_spacing(spacing: Any, length: int, ranks: Ranks) -> Any:
    """A distance, or a shard of coordinates."""
    if not np.ndim(spacing):
        return as_plain(spacing)
    coordinates = as_shard(spacing, ranks)
    if coordinates.shape != (length,):
        raise ValueError(
            f"a spacing must be a number, or the {length} coordinates along its axis, "
            f"and has shape {coordinates.shape}"
        )
    return coordinates


def _distance_if_even(spacing: Any) -> Any:
    if not isinstance(spacing, Shard):
        return spacing
    steps = diff(
        ShardedArray(cast(spacing, np.dtype(float)) if spacing.dtype.kind in "iu" else spacing)
    )
    first = as_plain(steps[0])
    return first if (steps == first).all() else spacing


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    """Central differences along each axis, and one-sided ones at the ends."""
    ranks = ranks_for(f, *varargs)
    with refusing(ranks.comm, "gradient"):
        source = as_shard(f, ranks)
        ndim = len(source.shape)
        axes = tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
        if edge_order not in (1, 2):
            raise ValueError(f"edge_order must be 1 or 2, not {edge_order!r}")
        if any(source.shape[each] <= edge_order for each in axes):
            raise ValueError(
                f"shape {source.shape} is too small for a gradient with edge_order={edge_order}, "
                f"which needs {edge_order + 1} elements along each of its axes"
            )
        given = varargs or (1.0,)
        given = given * len(axes) if len(given) == 1 and not np.ndim(given[0]) else given
        if len(given) != len(axes):
            raise TypeError(f"gradient takes one spacing or {len(axes)}, and got {len(given)}")
        spacings = [
            _read_spacing(h, source.shape[n], ranks) for h, n in zip(given, axes, strict=True)
        ]
        shards = [as_shard(each, ranks) for each in spacings]
        dtype = np.gradient(np.zeros(2, source.dtype)).dtype
    tag = agree_on(
        ranks, "gradient", [source, *shards], edge_order, [*map(checksum, shards)], axis=axes
    )
    results = [allocate(ranks, source.distribution, dtype) for _ in axes]
    for result, each, spacing in zip(results, axes, spacings, strict=True):
        _differentiate(result, source, each, _distance_if_even(spacing), edge_order, tag)
    return ShardedArray(results[0]) if len(axes) == 1 else tuple(map(ShardedArray, results))


def _differentiate(
    result: Shard, source: Shard, axis: int, spacing: Any, order: Any, tag: int
) -> None:
    own, length = source.distribution, source.shape[axis]
    if has_coordinates := isinstance(spacing, Shard):
        lows = np.maximum(own.starts[:, axis] - order, 0)
        highs = np.minimum(own.stops[:, axis] + order, length)
        boxes = own.only_filled().with_axes([axis], [length])
        spacing, origin = fetch_window(spacing, boxes, 0, lows, highs, tag), lows[source.ranks.rank]

    def by_numpy(window: Array, start: int, rows: slice, edge_order: Any) -> Any:
        near = spacing[start - origin :][: window.shape[axis]] if has_coordinates else spacing
        return np.gradient(window, near, axis=axis, edge_order=edge_order)[along(axis, rows)]

    ends = []
    for has_end, start, row in (
        (own.starts[:, axis] == 0, 0, slice(1)),
        (own.stops[:, axis] == length, length - order - 1, slice(-1, None)),
    ):
        lows, highs = has_end * start, has_end * (start + order + 1)
        ends.append((fetch_window(source, own, axis, lows, highs, tag), start, row))
    pieces = slide(result, source, axis, 1, 1, tag)
    with sharing_errors(source.ranks.comm):
        for window, rows, start in pieces:
            if has_coordinates or source.dtype.kind not in "iufc":
                rows[...] = by_numpy(window, start, slice(1, -1), 1)
            else:  # The same bits, without a temporary array.
                later, earlier = window[along(axis, slice(2, None))], window[along(axis, slice(-2))]
                np.subtract(later, earlier, out=rows, dtype=rows.dtype.type)
                np.divide(rows, 2.0 * spacing, out=rows, casting="unsafe")
        for end, start, row in ends:
            if end is not None:
                result.local[along(axis, row)] = by_numpy(end, start, row, order)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> ShardedArray:
    """The values, plus the multiples of the period that remove their jumps along the axis."""
    [p] = as_arrays("unwrap", p)
    axis = normalize_axis_index(axis, p.ndim)
    agree_on(p._shard.ranks, "unwrap", [p._shard], discont=discont, period=period)

    def corrections(steps: Array) -> Array:
        """NumPy's own, from a line of two elements for each step."""
        pairs = np.stack([np.zeros_like(steps), steps], -1)
        found: Array = np.unwrap(pairs, discont, period=period)[..., 1] - steps
        return found

    steps = diff(p, axis=axis)
    [jumps] = apply("unwrap", corrections, [steps._shard])
    result: ShardedArray = p.astype(jumps.dtype)
    result[along(axis, slice(1, None))] += np.cumsum(ShardedArray(jumps), axis)
    return result
