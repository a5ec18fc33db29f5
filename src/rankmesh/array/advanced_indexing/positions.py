"""Functions that give indices."""

from typing import Any

import numpy as np

from rankmesh.array.advanced_indexing.masks import true_indices, true_positions, unraveled
from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on, compute, prepare
from rankmesh.array.manipulation.joining import stack
from rankmesh.array.operands import as_array, as_arrays, as_plain, as_shard, ranks_of
from rankmesh.array.ranks import read_shape
from rankmesh.array.sharded import ShardedArray


@implements(np.nonzero)
def nonzero(x: Any, /) -> tuple[ShardedArray, ...]:
    """For each axis, the indices of the elements that are not zero, in C order."""
    ranks = ranks_of(x)
    with refusing(ranks.comm, "nonzero"):
        source = as_shard(x, ranks)
        if not source.shape:
            raise ValueError("nonzero takes no 0-d array; use atleast_1d first")
    return tuple(map(ShardedArray, true_indices(source, agree_on(ranks, "nonzero", [source]))))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> ShardedArray:
    """The indices of the flattened array's elements that are not zero."""
    source = as_array(a)._shard
    return ShardedArray(true_positions(source, agree_on(source.ranks, "flatnonzero", [source])))


@implements(np.argwhere)
def argwhere(a: Any) -> ShardedArray:
    """A row of indices for each element that is not zero."""
    a = as_array(a)
    return stack(nonzero(a), axis=1) if a.ndim else flatnonzero(a)[:, None][:, :0]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    """For each axis of the shape, the indices that those into the flattened array stand for."""
    ranks = ranks_of(indices)
    with refusing(ranks.comm, "unravel_index"):
        source, shape = as_shard(indices, ranks), read_shape(shape)
    agree_on(ranks, f"unravel_index[{shape}, {order}]", [source])
    if not source.shape:
        return tuple(np.unravel_index(ShardedArray(source).gather(), shape, order))
    with sharing_errors(ranks.comm):
        found = np.unravel_index(source.local.ravel(), shape, order)
    return tuple(
        ShardedArray(source._replace(local=each.reshape(source.local.shape))) for each in found
    )


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    """The indices into the flattened shape that those for each of its axes stand for."""
    name, indices = "ravel_multi_index", list(multi_index)
    ranks = ranks_of(*indices)
    with refusing(ranks.comm, name):
        operands, dims = [as_shard(each, ranks) for each in indices], read_shape(dims)
        if len(operands) != len(dims) or not dims:
            raise ValueError(f"shape {dims} takes an index for each axis, not {len(operands)}")
    agree_on(ranks, name, operands, dims=dims, mode=mode, order=order)
    call = prepare(name, operands, ())
    with sharing_errors(ranks.comm):
        [result] = compute(call, lambda *own: np.ravel_multi_index(own, dims, mode, order), ())
    return ShardedArray(result) if result.shape else as_plain(ShardedArray(result))


@implements(np.ix_)
def ix_(*args: Any) -> tuple[ShardedArray, ...]:
    """Vectors of indices or masks, shaped so that as a key they pick all their combinations."""
    lines = [each if isinstance(each, ShardedArray) else np.ix_(each)[0] for each in args]
    if shapes := [each.shape for each in lines if each.ndim != 1]:
        raise ValueError(f"ix_ takes vectors, not shape {shapes[0]}")
    axes = range(len(lines))
    return tuple(
        (flatnonzero(line) if line.dtype == np.bool else line)[
            tuple(slice(None) if each == axis else None for each in axes)
        ]
        for axis, line in enumerate(as_arrays("ix_", *lines))
    )


def flat_key(a: ShardedArray, positions: ShardedArray, mode: str) -> tuple[ShardedArray, ...]:
    """The key for those elements of the flattened array, which spares flattening it."""
    positions = by_mode(positions, a.size, mode)
    if a.ndim == 1:
        return (positions,)
    with sharing_errors(positions._shard.ranks.comm):
        local = positions.local
        if len(bad := local[(local < -a.size) | (local >= a.size)]):
            raise IndexError(f"index {bad[0]} is out of bounds for size {a.size}")
    own = local.astype(np.intp)
    own[own < 0] += a.size
    return tuple(map(ShardedArray, unraveled(positions._shard._replace(local=own), a.shape)))


def by_mode(indices: ShardedArray, length: int, mode: str) -> ShardedArray:
    """Brings them into bounds as `np.take` and `np.put` do, which also read booleans as numbers."""
    if indices.dtype == np.bool or mode != "raise":
        indices = indices.astype(np.intp, copy=False)
    if mode == "raise" or not length:
        return indices
    local = indices.local % length if mode == "wrap" else indices.local.clip(0, length - 1)
    return ShardedArray(indices._shard._replace(local=np.asarray(local)))


def check_mode(mode: Any) -> None:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")


def counting(like: ShardedArray, length: int) -> ShardedArray:
    """`arange(length)`, cut over the same ranks unless `like` is replicated."""
    ranks, own, _ = like._shard
    placed = ranks.distribute((length,), dict.fromkeys(own.cuts_to_inherit, 0))
    [span] = placed.box(ranks.rank)
    return ShardedArray(
        like._shard._replace(distribution=placed, local=np.arange(span.start, span.stop))
    )
