"""Functions that read by indices or by a condition."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.advanced_indexing.keys import read
from rankmesh.array.advanced_indexing.positions import by_mode, check_mode, counting, flat_key
from rankmesh.array.advanced_indexing.selection import as_index, common_shape, in_bounds
from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.operands import (
    along,
    as_arrays,
    as_shard,
    checksum,
    is_split,
    ranks_of,
    with_length,
    with_ndim,
)
from rankmesh.array.placing import raveled, stretched
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, allocate, moved_to


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> ShardedArray:
    """The elements at those indices along the axis, or of the flattened array."""
    return ShardedArray(_taken(x, indices, axis, "raise"))


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    return deliver(_taken(a, indices, axis, mode), out)


def _taken(x: Any, indices: Any, axis: int | None, mode: str) -> Shard:
    ranks = ranks_of(x, indices)
    with refusing(ranks.comm, "take"):
        check_mode(mode)
        a = ShardedArray(with_ndim(as_shard(x, ranks), 1))
        index = ShardedArray(as_index(indices, ranks))
        axis = None if axis is None else normalize_axis_index(axis, a.ndim)
    tag = agree_on(ranks, "take", [a._shard, index._shard], axis, mode)
    if axis is None:
        result = read(a, flat_key(a, index, mode))._shard
    else:
        result = read(a, along(axis, by_mode(index, a.shape[axis], mode)))._shard
    if index.ndim:
        return result
    # One index gave a view.
    return moved_to(result, result.distribution if result.shape else whole_on(ranks.size, ()), tag)


def read_lines(name: str, a: Any, indices: Any, axis: int) -> tuple[Shard, Shard, int, Shape, int]:
    """For `name_along_axis`: both arrays, the axis, the shape of what is indexed, and a tag."""
    ranks = ranks_of(a, indices)
    with refusing(ranks.comm, name):
        source, index = as_shard(a, ranks), as_shard(indices, ranks)
        if index.dtype.kind not in "iu":
            raise IndexError(f"indices must be integers, not {index.dtype}")
        if len(index.shape) != len(source.shape):
            raise ValueError(
                f"indices must have as many axes as the array, "
                f"and the shapes are {index.shape} and {source.shape}"
            )
        axis = normalize_axis_index(axis, len(source.shape))
        shape = common_shape([with_length(source.shape, axis, 1), index.shape])
    return source, index, axis, shape, agree_on(ranks, name, [source, index], axis, checksum(index))


def whole_lines(source: Shard, index: Shard, axis: int, shape: Shape) -> Distribution | None:
    """The cut of the indexed elements, if each rank has the lines that its own lie in."""
    own = source.distribution
    is_broadcast = with_length(shape, axis, source.shape[axis]) != source.shape
    if 0 in shape or is_broadcast or own.is_cut(axis) or (is_split(index) and not own.cuts):
        return None
    return stretched(own, shape)


def lines_key(source: Shard, index: Shard, axis: int) -> tuple[ShardedArray, ...]:
    """The key that pairs each index with its own position along the other axes."""
    axes, array = range(len(source.shape)), ShardedArray(source)
    return tuple(
        ShardedArray(index)
        if each == axis
        else counting(array, length)[tuple(slice(None) if n == each else None for n in axes)]
        for each, length in enumerate(source.shape)
    )


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> ShardedArray:
    """From each line along the axis, the elements at the matching line of indices."""
    source, index, axis, shape, tag = read_lines("take_along_axis", x, indices, axis)
    if (placed := whole_lines(source, index, axis, shape)) is None:
        return read(ShardedArray(source), lines_key(source, index, axis))
    [index] = in_bounds([index], [axis], source.shape[axis:])
    mine, result = block_of(index, placed, tag), allocate(source.ranks, placed, source.dtype)
    if result.is_filled:
        result = result._replace(local=np.take_along_axis(source.local, mine, axis))
    return ShardedArray(result)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> ShardedArray:
    if axis is None:
        return take_along_axis(flattened("take_along_axis", arr, indices), indices)
    return take_along_axis(arr, indices, axis=axis)


def flattened(name: str, value: Any, *others: Any) -> ShardedArray:
    """Only for reading, since it may be a view. A plain array takes the ranks of the `others`."""
    source = as_arrays(name, value, *others)[0]._shard
    return ShardedArray(raveled(source, agree_on(source.ranks, name, [source])))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> ShardedArray:
    """The slices along the axis, or the elements, for which a vector of conditions is true."""
    condition, a = as_arrays("compress", condition, a)
    with refusing(a._shard.ranks.comm, "compress"):
        if condition.ndim != 1:
            raise ValueError(f"condition must be a vector, and has shape {condition.shape}")
        axis = None if axis is None else normalize_axis_index(axis, max(a.ndim, 1))
    if axis is None or not a.ndim:
        a, axis = flattened("compress", a), 0
    mask, length = condition.astype(bool, copy=False), a.shape[axis]
    if len(mask) > length and mask[length:].any():
        raise IndexError(f"condition is true beyond the {length} elements of axis {axis}")
    chosen = read(a[along(axis, slice(len(mask)))], along(axis, mask[:length]))
    result: ShardedArray = deliver(chosen._shard, out)
    return result


@implements(np.extract)
def extract(condition: Any, arr: Any) -> ShardedArray:
    """The elements of the flattened array for which the flattened condition is true."""
    return compress(flattened("extract", condition, arr), arr)
