"""Diagonals. One passes through each block at most once, so it is a view, and nothing moves."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution
from rankmesh.array.elementwise import assign
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.sharded import ShardedArray, replicated
from rankmesh.array.shards import Shard, allocate, stand_in
from rankmesh.buffers.dtypes import DType


def diagonal_of(source: Shard, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Shard:
    """A writable view, whose last axis is the diagonal."""
    ranks, ndim, offset = source.ranks, len(source.shape), operator.index(offset)
    if ndim < 2:
        raise ValueError(f"a diagonal needs at least two axes, and the shape is {source.shape}")
    pair = normalize_axis_tuple((axis1, axis2), ndim, "axis1 and axis2")
    turned = source.transpose([*(axis for axis in range(ndim) if axis not in pair), *pair])
    turned = turned.view((..., slice(max(-offset, 0), None), slice(max(offset, 0), None)))
    own, length = turned.distribution, min(turned.shape[-2:])
    starts, stops = own.starts[:, :-1].copy(), own.stops[:, :-1].copy()
    starts[:, -1] = np.minimum(own.starts[:, -2:].max(axis=1), length)
    stops[:, -1] = np.maximum(own.stops[:, -2:].min(axis=1), starts[:, -1])
    cuts = {name: min(axis, ndim - 2) for name, axis in own.cuts.items()}
    distribution = Distribution((*own.shape[:-2], length), starts, stops, own.holds, cuts)
    if not distribution.is_filled[ranks.rank]:
        return allocate(ranks, distribution, source.dtype)
    row, column = own.starts[ranks.rank, -2:].tolist()
    local = turned.local.diagonal(row - column, -2, -1)
    local.flags.writeable = source.local.flags.writeable
    return Shard(ranks, distribution, local)


def zeros(like: Shard, distribution: Distribution, dtype: DType) -> Shard:
    block = np.zeros(distribution.block_shape(like.ranks.rank), dtype)
    return Shard(like.ranks, distribution, block)


def identity(like: Shard, distribution: Distribution, dtype: DType) -> Shard:
    result = zeros(like, distribution, dtype)
    diagonal_of(result).local[...] = 1
    return result


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> ShardedArray:
    """A read-only view of the diagonal through two axes, which becomes the last axis."""
    view = diagonal_of(replicated(a)._shard, offset, axis1, axis2)
    view.local.flags.writeable = False
    return ShardedArray(view)


@implements(np.trace)
@taking_plain_arrays
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    """The sum along the diagonal through two axes."""
    with Call("trace", a, offset=offset, axis1=axis1, axis2=axis2) as call:
        view = diagonal_of(call.operands[0], offset, axis1, axis2)
    return ShardedArray(view).sum(-1, dtype, out)


@implements(np.diag)
@taking_plain_arrays
def diag(v: Any, k: int = 0) -> ShardedArray:
    """The matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    with Call("diag", v, k=k) as call:
        [source] = call.operands
        if len(source.shape) not in (1, 2):
            raise ValueError(f"diag takes a vector or a matrix, not shape {source.shape}")
        side = source.shape[0] + abs(operator.index(k))
    if len(source.shape) == 2:
        return diagonal(ShardedArray(source), k)
    distribution = call.ranks.distribute((side, side), source.distribution.cuts_to_inherit)
    result = zeros(source, distribution, source.dtype)
    assign(diagonal_of(result, k), source)
    return ShardedArray(result)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """Writes `val`, repeated as often as needed, to the main diagonal of `a`."""
    with Call("fill_diagonal", a, val, wrap=wrap) as call:
        target, values = call.operands
        if not isinstance(a, ShardedArray | np.ndarray):
            raise TypeError(f"fill_diagonal writes to an array, not to {type(a).__name__}")
        a = ShardedArray(target)
        if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
            raise ValueError(f"fill_diagonal needs a matrix or equal axes, not shape {a.shape}")
        # NumPy's own errors, as for a number that the dtype cannot hold.
        np.fill_diagonal(np.empty((1, 1), a.dtype), val if np.isscalar(val) else stand_in(values))
    if not a.size or 0 in values.shape:
        return
    flat = ShardedArray(values).reshape(-1)  # A copy, so `val` may be a view of `a`.
    line = target
    while len(line.shape) > 1:
        line = diagonal_of(line)
    wraps = wrap and len(a) > a.shape[1]
    if not wraps and len(flat) >= line.shape[0]:
        assign(line, flat[: line.shape[0]]._shard)
        return
    whole = flat[: len(a)].gather()
    if wraps and a.bounds:  # After each square, one row is left out.
        (own, across), period = a.bounds, a.shape[1] + 1
        rows = np.arange(own.start, own.stop)
        rows = rows[(across.start <= rows % period) & (rows % period < across.stop)]
        places = rows - own.start, rows % period - across.start
        a.local[places] = whole[(rows - rows // period) % len(whole)]
    elif not wraps and line.is_filled:
        [own] = line.distribution.box(call.ranks.rank)
        line.local[...] = whole[np.arange(own.start, own.stop) % len(whole)]
