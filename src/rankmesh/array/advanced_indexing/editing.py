"""Copies with slices left out or put in."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.advanced_indexing.keys import as_values, read, write
from rankmesh.array.advanced_indexing.positions import counting, flatnonzero
from rankmesh.array.advanced_indexing.selection import as_index
from rankmesh.array.advanced_indexing.taking import flattened
from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import (
    along,
    as_shard,
    is_split,
    ranks_of,
    with_length,
    with_ndim,
)
from rankmesh.array.placing import placed_like
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate


def _read(
    name: str, arr: Any, obj: Any, axis: int | None, *values: Any
) -> tuple[ShardedArray, Any, int]:
    ranks = ranks_of(arr, obj, *values)
    with refusing(ranks.comm, name):
        array = ShardedArray(as_shard(arr, ranks))
        where = obj if isinstance(obj, slice) else ShardedArray(as_index(obj, ranks))
        axis = None if axis is None else normalize_axis_index(axis, array.ndim)
    return (flattened(name, array), where, 0) if axis is None else (array, where, axis)


def _all_but(like: Shard, axis: int, where: Any) -> ShardedArray:
    """A mask for the axis, which is cut as the axis is."""
    ranks, own, _ = like
    cuts = {name: 0 for name, each in own.cuts_to_inherit.items() if each == axis}
    placed = ranks.distribute((own.shape[axis],), cuts)
    mask = ShardedArray(Shard(ranks, placed, np.ones(placed.block_shape(ranks.rank), bool)))
    mask[where] = False
    return mask


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> ShardedArray:
    """A copy without those indices along the axis, or of the flattened array."""
    array, where, axis = _read("delete", arr, obj, axis)
    length = array.shape[axis]
    if not isinstance(where, slice) and where.dtype == np.bool and where.shape != (length,):
        raise ValueError(f"a mask of shape {where.shape} does not fit an axis of length {length}")
    return read(array, along(axis, _all_but(array._shard, axis, where)))


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> ShardedArray:
    """A copy with values before those indices along the axis, or of the flattened array."""
    array, where, axis = _read("insert", arr, obj, axis, values)
    source, length = array._shard, array.shape[axis]
    ranks = source.ranks
    with refusing(ranks.comm, "insert"):
        given = as_values(values, array.dtype, ranks)
        if isinstance(where, slice):
            where = ShardedArray(as_shard(np.arange(*where.indices(length)), ranks))
        if where.ndim > 1 or (where.dtype == np.bool and not where.ndim):
            raise ValueError(f"obj must be an integer, a slice or a vector, not {where}")
    agree_on(ranks, "insert", [source, where._shard, given], axis)
    where = flatnonzero(where) if where.dtype == np.bool else where
    for extreme in (int(where.min()), int(where.max())) if where.size else ():
        if not -length <= extreme <= length:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    if where.size == 1:  # Any number of slices go in at one place.
        new: Any = ShardedArray(with_ndim(given, array.ndim))
        new = new if where.ndim else np.moveaxis(new, 0, axis)
        start = where.item() + length * (where.item() < 0)
        count, places = new.shape[axis], slice(start, start + new.shape[axis])
    else:
        new, count, places = ShardedArray(given), len(where), _final_places(where, length)
    shape = with_length(array.shape, axis, length + count)
    result = ShardedArray(allocate(ranks, placed_like(source, shape), array.dtype))
    result[along(axis, places)] = new
    write(result, along(axis, _all_but(result._shard, axis, places)), array)
    return result


def _final_places(where: ShardedArray, length: int) -> Any:
    """Each index grows by the number of slices that are put in before its own."""
    places: Any = where.astype(np.intp)
    places += length * (places < 0)
    order = np.argsort(places if is_split(where._shard) else places.local, kind="stable")
    places[order] += counting(where, len(where))
    return places
