"""Reductions. Each rank reduces its block, and those partial results are a sharded array too."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array.agreement import agree, refusing, sharing_errors
from rankmesh.array.distribution import Distribution, whole_on
from rankmesh.array.elementwise import beside
from rankmesh.array.shards import Shard, allocate, fetch, moved_to, stand_in
from rankmesh.buffers.dtypes import Array, DType

Axes = tuple[int, ...]
_SMALL_BYTES = 2**16


def for_ufunc(dtype: DType) -> Any:
    """As its `dtype` argument, which takes neither a unit nor a byte order."""
    return None if dtype.kind in "mM" else dtype.type


def read_axes(axis: Any, ndim: int) -> Axes:
    return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))


def _result_distribution(source: Shard, axes: Axes) -> Distribution:
    return _distributions(source.distribution, axes)[0]


@lru_cache(maxsize=256)
def _distributions(source: Distribution, axes: Axes) -> tuple[Distribution, Distribution]:
    """The result's and the partial results'. Along other axes, both are cut as the source is.

    Along each reduced axis, the result has one element, and the partial results have one for each
    piece that the source is cut into.
    """
    whole = source.only_filled()
    shape, starts, stops = list(whole.shape), whole.starts.copy(), whole.stops.copy()
    for axis in axes:
        edges = np.unique(starts[whole.holds, axis])
        shape[axis], starts[:, axis] = len(edges), np.searchsorted(edges, starts[:, axis])
        stops[:, axis] = starts[:, axis] + 1
    partials = Distribution(shape, starts, stops, whole.holds, whole.cuts)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(source.shape)]
    if len(axes) == len(shape):
        return whole_on(len(source.holds), tuple(shape)), partials
    kept = [None if axis in axes else axis for axis in range(len(shape))]
    return source.with_axes(kept, shape), partials


def _partials(source: Shard, axes: Axes, reduce_block: Callable[[], Array], dtype: DType) -> Shard:
    distribution = _distributions(source.distribution, axes)[1]
    if not source.is_filled:
        return allocate(source.ranks, distribution, dtype)
    return Shard(source.ranks, distribution, np.asarray(reduce_block()))


@lru_cache(maxsize=256)
def _whole_along(workers: Distribution, axes: Axes, shape: tuple[int, ...]) -> Distribution:
    same = [None if axis in axes else axis for axis in range(len(shape))]
    return workers.only_filled().with_axes(same, shape)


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
    needs = _whole_along(workers, axes, first.shape)
    parts = [fetch(each, needs, tag) for each in partials]
    total = allocate(ranks, workers, dtype)
    if total.is_filled:
        total.local[...] = finish(*parts)
    return total if workers is result else moved_to(total, result, tag)


def _begin(source: Shard, name: str, axes: Axes, dtype: DType, *details: object) -> int:
    call = f"{name}({source}, axis={axes}, dtype={dtype})"
    return agree(source.ranks.comm, call, source.key, *details)


def reduce(
    source: Shard,
    name: str,
    ufunc: np.ufunc,
    axes: Axes,
    dtype: Any,
    initial: Any = None,
    where: Any = True,
) -> Shard:
    """It keeps the reduced axes."""
    ranks, result = source.ranks, _result_distribution(source, axes)
    start: dict[str, Any] = {} if initial is None else {"initial": initial}
    in_block: dict[str, Any] = {}
    if where is not True:
        in_block["where"] = beside(source, name, where)
        if ufunc.identity is None:  # A minimum or a maximum, where `initial` may count many times.
            in_block |= start
    with refusing(ranks.comm, name):
        mask = {} if where is True else {"where": np.ones((), np.result_type(in_block["where"]))}
        sample = np.asarray(
            ufunc.reduce(stand_in(source), axes, dtype, keepdims=True, **start, **mask)
        )
        # NumPy's own sums of float16 are carried in float32.
        carry = np.dtype(np.float32) if sample.dtype == np.float16 else sample.dtype
        fold = partial(ufunc.reduce, axis=axes, dtype=for_ufunc(carry), keepdims=True)
        partials = _partials(source, axes, lambda: fold(source.local, **in_block), carry)
    tag = _begin(source, name, axes, sample.dtype, *map(str, start.values()))
    if 0 not in source.shape:
        return combine([partials], axes, partial(fold, **start), result, sample.dtype, tag)
    total = allocate(ranks, ranks.distribute(result.shape, result.cuts), sample.dtype)
    if total.is_filled:
        total.local[...] = sample
    return total


def _count(source: Shard, axes: Axes, where: Any) -> Any:
    """How many elements enter each result: one number, or with a mask this rank's block of them."""
    if where is True:
        return math.prod(source.shape[axis] for axis in axes)
    ones = source._replace(local=np.broadcast_to(np.True_, source.local.shape))
    return reduce(ones, "count", np.add, axes, np.intp, where=where).local


def _divided(total: Shard, count: Any, dtype: DType) -> Shard:
    # As in NumPy, a count that the dtype cannot hold must not be rounded to it.
    return total._replace(
        local=np.asarray(np.true_divide(total.local, np.float64(count))).astype(dtype)
    )


def mean(source: Shard, axes: Axes, dtype: Any, where: Any = True) -> Shard:
    with refusing(source.ranks.comm, "mean"):
        wanted = np.mean(np.zeros(1, source.dtype), dtype=dtype).dtype
    carry = np.float32 if wanted == np.float16 else None if wanted.kind == "m" else wanted
    total = reduce(source, "mean", np.add, axes, carry, where=where)
    return _divided(total, _count(source, axes, where), wanted)


def variance(
    source: Shard, axes: Axes, dtype: Any, ddof: float, where: Any = True, centers: Any = None
) -> Shard:
    """In two passes, since a difference of large sums would lose its digits."""
    with refusing(source.ranks.comm, "var"):
        wanted = np.var(np.zeros(1, source.dtype), dtype=dtype).dtype
        ddof = float(ddof)
    carry = np.float32 if dtype is None and wanted == np.float16 else dtype
    _begin(source, "var", axes, wanted, ddof)
    own = beside(source, "var", mean(source, axes, carry, where) if centers is None else centers)
    squares = np.asarray(
        source.local - (own if source.is_filled else np.zeros((), np.result_type(own)))
    )
    squares *= squares.conj()
    total = reduce(source._replace(local=squares.real), "var", np.add, axes, carry, where=where)
    return _divided(total, np.maximum(_count(source, axes, where) - ddof, 0), wanted)


def deviation(source: Shard, axes: Axes, *options: Any) -> Shard:
    squared = variance(source, axes, *options)
    return squared._replace(local=np.asarray(np.sqrt(squared.local)).astype(squared.dtype))


def reduce_in_order(source: Shard, ufunc: np.ufunc, axis: int, dtype: Any, initial: Any) -> Shard:
    """For a ufunc such as `subtract`: each piece of the axis waits for the result so far."""
    ranks, result = source.ranks, _result_distribution(source, (axis,))
    start = {} if initial is None else {"initial": initial}
    with refusing(ranks.comm, ufunc.__name__):
        dtype = ufunc.reduce(stand_in(source), axis, dtype, keepdims=True, **start).dtype
    if 0 in source.shape:
        return reduce(source, ufunc.__name__, ufunc, (axis,), for_ufunc(dtype), initial)
    tag, total = _begin(source, ufunc.__name__, (axis,), dtype, str(initial)), None
    edges = np.unique(source.distribution.tiles.starts[:, axis]).tolist()
    kept = [None if each == axis else each for each in range(len(source.shape))]
    for low, high in pairwise([*edges, source.shape[axis]]):
        piece = source.view((*[slice(None)] * axis, slice(low, high)))
        holders = piece.distribution.only_filled().with_axes(kept, result.shape)
        before: list[Array] = [] if total is None else [fetch(total, holders, tag)]
        total = allocate(ranks, holders, dtype)
        with sharing_errors(ranks.comm):
            if piece.is_filled:
                values = np.concatenate([*before, piece.local.astype(dtype, copy=False)], axis)
                total.local[...] = ufunc.reduce(
                    values, axis, for_ufunc(dtype), keepdims=True, **start
                )
        start = {}
    assert total is not None
    return moved_to(total, result, tag)


def find_extreme(source: Shard, pick: Callable[..., Any], axis: Any) -> tuple[Shard, Axes]:
    """argmin or argmax: the first such place, or that of the first NaN, as in NumPy."""
    ndim, name, index = len(source.shape), pick.__name__, np.dtype(np.intp)
    with refusing(source.ranks.comm, name):
        pick(stand_in(source), axis)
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
