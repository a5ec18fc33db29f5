"""`roll`, `repeat` and `tile`."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array import flat
from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.windows import fetch_window
from rankmesh.array.operands import (
    along,
    as_plain,
    as_shard,
    checksum,
    is_split,
    ranks_of,
    with_length,
    with_ndim,
)
from rankmesh.array.placing import balanced, end_to_end, placed_like, raveled, spread
from rankmesh.array.ranks import read_shape
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, fetch, gather, move
from rankmesh.geometry import integer


def roll(x: Any, /, shift: Any, *, axis: int | tuple[int, ...] | None = None) -> ShardedArray:
    """The elements shifted along the axes, or in C order. Those that leave come in at the start."""
    ranks = ranks_of(x)
    with refusing(ranks.comm, "roll"):
        source = as_shard(x, ranks)
        ndim = 1 if axis is None else len(source.shape)
        axes = normalize_axis_tuple(0 if axis is None else axis, ndim, allow_duplicate=True)
        shifts = [0] * ndim
        for step, each in np.broadcast(np.array(as_plain(shift), object), axes):
            shifts[int(each)] += integer("shift", step)
    tag = agree_on(ranks, f"roll[shift={shifts}]", [source], axis is None)
    if axis is not None or len(source.shape) == 1:
        return ShardedArray(_rolled(source, shifts, tag))
    rolled = _rolled(raveled(source, tag), shifts, tag)
    if flat.runs_of(source.distribution):
        return ShardedArray(source._replace(local=rolled.local.reshape(source.local.shape)))
    result = allocate(ranks, source.distribution, source.dtype)
    flat.unflatten(result, rolled, tag)
    return ShardedArray(result)


def _rolled(source: Shard, shifts: list[int], tag: int) -> Shard:
    result = allocate(source.ranks, source.distribution, source.dtype)
    choices = []  # For each axis, pairs of where a part goes and where it comes from.
    for shift, length in zip(shifts, source.shape, strict=True):
        by = shift % max(length, 1)
        wrapped = [(slice(by), slice(length - by, None))] if by else []
        choices.append([(slice(by, None), slice(length - by)), *wrapped])
    for pairs in itertools.product(*choices):
        to, origin = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        move(result.view(to), source.view(origin), tag)
    return result


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> ShardedArray:
    """Each element along the axis, or of the flattened array, as often as `repeats` says."""
    ranks = ranks_of(x, repeats)
    with refusing(ranks.comm, "repeat"):
        source, counts = with_ndim(as_shard(x, ranks), 1), as_shard(repeats, ranks)
        axis = None if axis is None else normalize_axis_index(axis, len(source.shape))
        length = ShardedArray(source).size if axis is None else source.shape[axis]
        if counts.dtype.kind not in "iub" and counts.shape != (0,):
            raise TypeError(f"repeats must be integers, not {counts.dtype}")
        if counts.shape not in ((), (1,), (length,)):
            raise ValueError(
                f"repeats must be one number, or one for each of {length} elements, "
                f"and has shape {counts.shape}"
            )
    tag = agree_on(ranks, "repeat", [source, counts], axis, checksum(counts))
    with sharing_errors(ranks.comm):
        counts = counts._replace(local=counts.local.astype(np.intp, copy=False))
        if (least := counts.local.min(initial=0)) < 0:
            raise ValueError(f"repeats must not be negative, and one is {least}")
    if axis is None:
        source, axis = raveled(source, tag), 0
    if counts.shape in ((), (1,)):
        count = gather(counts, None) if is_split(counts) else counts.local
        return ShardedArray(_repeated_alike(source, np.asarray(count).item(), axis, tag))
    return ShardedArray(_repeated(source, counts, axis, tag))


def _repeated_alike(source: Shard, count: int, axis: int, tag: int) -> Shard:
    """Each rank fetches the rows of its block of the result, so even one row is spread evenly."""
    ranks = source.ranks
    placed = placed_like(source, with_length(source.shape, axis, source.shape[axis] * count))
    starts, stops, step = placed.starts[:, axis], placed.stops[:, axis], max(count, 1)
    window = fetch_window(source, placed, axis, starts // step, -(-stops // step), tag)
    if window is None:
        return allocate(ranks, placed, source.dtype)
    early, late = starts[ranks.rank] % count, -stops[ranks.rank] % count
    counts: Any = count
    if early or late:  # The neighbours have some of the first row's copies, or of the last's.
        counts = np.full(window.shape[axis], count)
        counts[0] -= early
        counts[-1] -= late
    return Shard(ranks, placed, np.repeat(window, counts, axis))


def _repeated(source: Shard, counts: Shard, axis: int, tag: int) -> Shard:
    ranks, own = source.ranks, source.distribution
    if 0 in source.shape:
        shape = with_length(source.shape, axis, int(ShardedArray(counts).sum()))
        return allocate(ranks, spread(ranks, shape, own.cuts_to_inherit), source.dtype)
    if not is_split(source) and is_split(counts):
        own = ranks.distribute(own.shape, dict.fromkeys(counts.distribution.cuts_to_inherit, axis))
    block = fetch(source, own, tag)
    mine = fetch(counts, own.only_filled().with_axes([axis], counts.shape), tag)
    placed = end_to_end(own, axis, ranks.comm.all_gather(np.array([mine.sum()])))
    result = allocate(ranks, placed, source.dtype)
    if result.is_filled:
        result = result._replace(local=np.repeat(block, mine, axis))
    return balanced(result, tag)


def extend_periodically(target: Shard, axis: int, period: int, tag: int) -> None:
    """Fills the axis with copies of its first `period` rows, doubling them at each step."""
    length = target.shape[axis]
    while 0 < period < length:
        count = min(period, length - period)
        rows = target.view(along(axis, slice(period, period + count)))
        move(rows, target.view(along(axis, slice(count))), tag)
        period += count


def tile(x: Any, repetitions: Any, /) -> ShardedArray:
    """The whole array, repeated that many times along each axis."""
    ranks = ranks_of(x, repetitions)
    with refusing(ranks.comm, "tile"):
        counts = read_shape(as_plain(repetitions))
        source = with_ndim(as_shard(x, ranks), len(counts))
        counts = (1,) * (len(source.shape) - len(counts)) + counts
        shape = tuple(n * count for n, count in zip(source.shape, counts, strict=True))
        result = allocate(ranks, placed_like(source, shape), source.dtype)
    tag = agree_on(ranks, f"tile[{counts}]", [source])
    if 0 not in shape:
        corner = tuple(map(slice, source.shape))
        move(result.view(corner), source, tag)
        for axis in reversed(range(len(shape))):
            extend_periodically(result.view(corner[:axis]), axis, source.shape[axis], tag)
    return ShardedArray(result)


implements(np.roll)(lambda a, shift, axis=None: roll(a, shift, axis=axis))
implements(np.repeat)(lambda a, repeats, axis=None: repeat(a, repeats, axis=axis))
implements(np.tile)(lambda A, reps: tile(A, reps))
