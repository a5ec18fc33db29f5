"""Reductions. Each rank reduces its block, and those partial results are a sharded array too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.distribution import Distribution, whole_on
from rankmesh.array.shards import Shard, allocate, fetch, moved_to
from rankmesh.buffers.dtypes import Array, DType

Axes = tuple[int, ...]
_SMALL_BYTES = 2**16


def _stand_in(source: Shard) -> Array:
    """NumPy gives the same dtype for this, and the same errors, as for the whole array."""
    return np.zeros([min(extent, 1) for extent in source.shape], source.dtype)


def read_axes(axis: Any, ndim: int) -> Axes:
    return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))


def _result_distribution(source: Shard, axes: Axes) -> Distribution:
    """Cut as the source is along the other axes. The reduced ones are kept, with length 1."""
    shape = [1 if axis in axes else extent for axis, extent in enumerate(source.shape)]
    if len(axes) == len(shape):
        return whole_on(source.ranks.size, tuple(shape))
    kept = [None if axis in axes else axis for axis in range(len(shape))]
    return source.distribution.with_axes(kept, shape)


def _partials(source: Shard, axes: Axes, reduce_block: Callable[[], Array], dtype: DType) -> Shard:
    """Along each reduced axis, it has an element for each piece that the source is cut into."""
    whole = source.distribution.only_filled()
    shape, starts, stops = list(whole.shape), whole.starts.copy(), whole.stops.copy()
    for axis in axes:
        edges = np.unique(starts[whole.holds, axis])
        shape[axis], starts[:, axis] = len(edges), np.searchsorted(edges, starts[:, axis])
        stops[:, axis] = starts[:, axis] + 1
    distribution = Distribution(shape, starts, stops, whole.holds, whole.cuts)
    if not source.is_filled:
        return allocate(source.ranks, distribution, dtype)
    return Shard(source.ranks, distribution, np.asarray(reduce_block()))


def combine(
    partials: Sequence[Shard],
    axes: Axes,
    finish: Callable[..., Array],
    result: Distribution,
    dtype: DType,
    tag: int,
) -> Shard:
    """Brings together the partial results for each element, and gives them to `finish`."""
    first, ranks = partials[0], partials[0].ranks
    workers = result
    is_large = math.prod(first.shape) * first.dtype.itemsize > _SMALL_BYTES
    if is_large and any(first.shape[axis] > 1 for axis in axes):  # Then the ranks share the work.
        workers = ranks.distribute(result.shape, {None: int(np.argmax(result.shape))})
    same = [None if axis in axes else axis for axis in range(len(first.shape))]
    needs = workers.only_filled().with_axes(same, first.shape)
    parts = [fetch(each, needs, tag) for each in partials]
    total = allocate(ranks, workers, dtype)
    if total.is_filled:
        total.local[...] = finish(*parts)
    return total if workers is result else moved_to(total, result, tag)


def _begin(source: Shard, name: str, axes: Axes, dtype: DType) -> int:
    return agree(source.ranks.comm, f"{name}({source}, axis={axes}, dtype={dtype})", source.key)


def reduce(source: Shard, name: str, ufunc: np.ufunc, axes: Axes, dtype: Any) -> Shard:
    """It keeps the reduced axes."""
    ranks, result = source.ranks, _result_distribution(source, axes)
    with refusing(ranks.comm, name):
        sample = np.asarray(ufunc.reduce(_stand_in(source), axes, dtype, keepdims=True))
        # NumPy's own sums of float16 are carried in float32.
        carry = np.dtype(np.float32) if sample.dtype == np.float16 else sample.dtype
        named = None if carry.kind in "mM" else carry  # A ufunc takes no unit.
        fold = partial(ufunc.reduce, axis=axes, dtype=named, keepdims=True)
        partials = _partials(source, axes, lambda: fold(source.local), carry)
    tag = _begin(source, name, axes, sample.dtype)
    if 0 not in source.shape:
        return combine([partials], axes, fold, result, sample.dtype, tag)
    total = allocate(ranks, ranks.distribute(result.shape, result.cuts), sample.dtype)
    if total.is_filled:
        total.local[...] = sample
    return total


def _count(source: Shard, axes: Axes) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def _divided(total: Shard, count: float, dtype: DType) -> Shard:
    # As in NumPy, a count that the dtype cannot hold must not be rounded to it.
    return total._replace(
        local=np.asarray(np.true_divide(total.local, np.float64(count))).astype(dtype)
    )


def mean(source: Shard, axes: Axes, dtype: Any) -> Shard:
    with refusing(source.ranks.comm, "mean"):
        wanted = np.mean(np.zeros(1, source.dtype), dtype=dtype).dtype
    carry = np.float32 if wanted == np.float16 else None if wanted.kind == "m" else wanted
    return _divided(reduce(source, "mean", np.add, axes, carry), _count(source, axes), wanted)


def variance(source: Shard, axes: Axes, dtype: Any, ddof: float) -> Shard:
    """In two passes, since a difference of large sums would lose its digits."""
    with refusing(source.ranks.comm, "var"):
        wanted = np.var(np.zeros(1, source.dtype), dtype=dtype).dtype
    carry = np.float32 if dtype is None and wanted == np.float16 else dtype

    centers = mean(source, axes, carry)
    needs = source.distribution.matched_to(centers.shape)
    own = fetch(centers, needs, _begin(source, "var", axes, wanted))
    deviations = source.local - (own if source.is_filled else np.zeros((), own.dtype))
    squares = source._replace(local=np.asarray((deviations * deviations.conj()).real))
    total = reduce(squares, "var", np.add, axes, carry)
    return _divided(total, max(_count(source, axes) - ddof, 0), wanted)


def deviation(source: Shard, axes: Axes, dtype: Any, ddof: float) -> Shard:
    squared = variance(source, axes, dtype, ddof)
    return squared._replace(local=np.asarray(np.sqrt(squared.local)).astype(squared.dtype))


def find_extreme(source: Shard, pick: Callable[..., Any], axis: Any) -> tuple[Shard, Axes]:
    """argmin or argmax: the first such place, or that of the first NaN, as in NumPy."""
    ndim, name, index = len(source.shape), pick.__name__, np.dtype(np.intp)
    with refusing(source.ranks.comm, name):
        pick(_stand_in(source), axis)
        axis = None if axis is None or not ndim else normalize_axis_index(axis, ndim)
    axes = read_axes(axis, ndim)
    tag, result = _begin(source, name, axes, index), _result_distribution(source, axes)
    if 0 in source.shape:
        return allocate(source.ranks, result, index), axes
    origin, local = source.distribution.starts[source.ranks.rank], source.local
    values = places = local
    if source.is_filled and axis is None:
        where = np.unravel_index(pick(local), local.shape)
        flat = np.ravel_multi_index(tuple(origin + where), source.shape) if ndim else 0
        values, places = (np.reshape(each, [1] * ndim) for each in (local[(*where, ...)], flat))
    elif source.is_filled:
        places = pick(local, axis, keepdims=True)
        values, places = np.take_along_axis(local, places, axis), places + origin[axis]

    def finish(values: Array, places: Array) -> Any:
        if axis is None:
            order = np.argsort(places, axis=None)
            return places.reshape(-1)[order][pick(values.reshape(-1)[order])]
        return np.take_along_axis(places, pick(values, axis, keepdims=True), axis)

    partials = [
        _partials(source, axes, lambda: values, source.dtype),
        _partials(source, axes, lambda: places, index),
    ]
    return combine(partials, axes, finish, result, index, tag), axes


def drop_axes(kept: Shard, axes: Axes) -> Shard:
    return kept.view(tuple(0 if axis in axes else slice(None) for axis in range(len(kept.shape))))
