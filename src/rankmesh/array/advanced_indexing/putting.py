"""Functions that write in place, by indices or by a mask."""

from typing import Any

import numpy as np

from rankmesh.array import flat
from rankmesh.array.advanced_indexing.keys import as_values, read, write
from rankmesh.array.advanced_indexing.positions import check_mode, counting, flat_key, flatnonzero
from rankmesh.array.advanced_indexing.scattering import apart_from
from rankmesh.array.advanced_indexing.selection import as_index, fitted, in_bounds
from rankmesh.array.advanced_indexing.taking import (
    flattened,
    lines_key,
    read_lines,
    take,
    whole_lines,
)
from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.operands import as_arrays, as_shard, cast, ranks_of, with_ndim
from rankmesh.array.sharded import ShardedArray


def _read(name: str, a: Any, where: Any, values: Any) -> tuple[ShardedArray, ShardedArray]:
    """The target, with at least one axis, and the values as a vector."""
    ranks = ranks_of(a, where, values)
    with refusing(ranks.comm, name):
        if not isinstance(a, ShardedArray | np.ndarray):
            raise TypeError(f"{name} changes an array in place, and not a {type(a).__name__}")
        target = with_ndim(as_shard(a, ranks), 1)
        given = as_values(values, target.dtype, ranks)
    return ShardedArray(target), flattened(name, ShardedArray(given))


def _cycled(values: ShardedArray, count: int, like: ShardedArray) -> ShardedArray:
    """Something that broadcasts to `count` values, which start over if there are too few."""
    if len(values) == 1 or len(values) >= count:
        return values[:count]
    return read(values, counting(like, count) % len(values))


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Sets those elements of the flattened array. The values start over if there are too few."""
    target, values = _read("put", a, ind, v)
    ranks = target._shard.ranks
    with refusing(ranks.comm, "put"):
        check_mode(mode)
        index = ShardedArray(as_index(ind, ranks))
    index = flattened(f"put[{mode}]", index)
    if len(values) and len(index):
        write(target, flat_key(target, index, mode), _cycled(values, len(index), index))


def _mask_for(name: str, target: ShardedArray, mask: Any) -> ShardedArray:
    """NumPy asks only for as many elements."""
    ranks, own, _ = target._shard
    with refusing(ranks.comm, name):
        given = ShardedArray(as_shard(mask, ranks)).astype(bool, copy=False)
        if given.size != target.size:
            raise ValueError(f"a mask of shape {given.shape} does not fit shape {target.shape}")
    if given.shape == target.shape:
        return given
    return ShardedArray(flat.reshaped(given._shard, own, agree_on(ranks, name, [given._shard])))


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    """Sets the elements where the mask is true to the first values, in turn."""
    target, values = _read("place", arr, mask, vals)
    mask = _mask_for("place", target, mask)
    count = int(mask.sum())
    if count and not len(values):
        raise ValueError(f"place has no values for the {count} elements that the mask selects")
    write(target, mask, _cycled(values, count, target))


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    """Sets each element where the mask is true to the value of the same flat index."""
    target, values = _read("putmask", a, mask, values)
    mask = _mask_for("putmask", target, mask)
    if not np.can_cast(values.dtype, target.dtype):
        raise TypeError(f"cannot safely cast the values from {values.dtype} to {target.dtype}")
    if len(values) == target.size > 1:
        write(target, mask, read(values, flattened("putmask", mask)))
    elif len(values) > 1:
        write(target, mask, take(values, flatnonzero(mask) % len(values)))
    elif len(values):
        write(target, mask, values)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    """In each line along the axis, sets the elements at the matching line of indices."""
    if axis is None:
        target, _ = _read("put_along_axis", arr, indices, 0)
        index, _ = as_arrays("put_along_axis", indices, target)
        if index.ndim != 1 or index.dtype.kind not in "iu":
            raise ValueError(f"with axis=None, indices must be a vector of integers, not {index}")
        write(target, flat_key(target, index, "raise"), values)
        return
    lines, chosen, axis, shape, _ = read_lines("put_along_axis", arr, indices, axis)
    if (placed := whole_lines(lines, chosen, axis, shape)) is None:
        write(ShardedArray(lines), lines_key(lines, chosen, axis), values)
        return
    ranks = lines.ranks
    with refusing(ranks.comm, "put_along_axis"):
        given = fitted(as_values(values, lines.dtype, ranks), shape)
    tag = agree_on(ranks, "put_along_axis", [given])
    [chosen] = in_bounds([chosen], [axis], lines.shape[axis:])
    mine, data = (block_of(each, placed, tag) for each in (chosen, cast(given, lines.dtype)))
    with sharing_errors(ranks.comm):
        if lines.is_filled:
            np.put_along_axis(lines.local, apart_from(mine, lines), apart_from(data, lines), axis)
