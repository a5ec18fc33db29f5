"""Joining arrays. Each is moved straight into its part of the result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on, check_dtype
from rankmesh.array.manipulation.views import atleast_1d, atleast_2d, atleast_3d, expand_dims
from rankmesh.array.operands import (
    along,
    as_shard,
    cast,
    leading,
    ranks_of,
    with_length,
)
from rankmesh.array.placing import placed_like, raveled
from rankmesh.array.sharded import ShardedArray, check_out, deliver
from rankmesh.array.shards import Shard, allocate, move
from rankmesh.buffers.dtypes import DType

# Gives the arrays their new axes, and says along which axis they are joined.
Arrange = Callable[[list[ShardedArray]], tuple[Sequence[ShardedArray], int | None]]


def joined(parts: Sequence[Shard], axis: int, dtype: DType, tag: int) -> Shard:
    lead = leading(parts)
    shape = with_length(lead.shape, axis, sum(each.shape[axis] for each in parts))
    result, start = allocate(lead.ranks, placed_like(lead, shape), dtype), 0
    for each in parts:
        stop = start + each.shape[axis]
        source = each if np.can_cast(each.dtype, dtype) else cast(each, dtype)
        move(result.view(along(axis, slice(start, stop))), source, tag)
        start = stop
    return result


def check_joinable(parts: Sequence[Shard], axis: int) -> int:
    first = parts[0].shape
    if not first:
        raise ValueError("0-d arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(first))
    for place, each in enumerate(parts):
        if len(each.shape) != len(first) or with_length(each.shape, axis, first[axis]) != first:
            raise ValueError(
                f"arrays that are joined along axis {axis} must match in all other axes, "
                f"but array 0 has shape {first} and array {place} has shape {each.shape}"
            )
    return axis


def _join(
    name: str,
    arrays: Any,
    arrange: Arrange,
    out: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> ShardedArray:
    arrays = list(arrays)
    if not arrays:
        raise ValueError(f"{name} needs at least one array")
    ranks = ranks_of(*arrays, out)
    with refusing(ranks.comm, name):
        arranged, axis = arrange([ShardedArray(as_shard(each, ranks)) for each in arrays])
        parts = [each._shard for each in arranged]
        axis = None if axis is None else check_joinable(parts, axis)
        if out is not None and dtype is not None:
            raise TypeError(f"{name} takes out or dtype, and not both")
        dtype = dtype if out is None else check_out(out).dtype
        nothing = [np.empty(0, each.dtype) for each in parts]
        dtype = check_dtype(np.concatenate(nothing, dtype=dtype, casting=casting).dtype)
    tag = agree_on(ranks, name, parts, axis, dtype)
    if axis is None:
        parts, axis = [raveled(each, tag) for each in parts], 0
    result: ShardedArray = deliver(joined(parts, axis, dtype, tag), out)
    return result


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> ShardedArray:
    """The arrays joined along an axis that they have, or flattened and joined."""
    return concatenate(arrays, axis)


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Any],
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> ShardedArray:
    """`concat` with NumPy's arguments."""
    return _join("concatenate", arrays, lambda parts: (parts, axis), out, dtype, casting)


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> ShardedArray:
    """Arrays of one shape, joined along a new axis."""
    return _stack(arrays, axis)


@implements(np.stack)
def _stack(
    arrays: Sequence[Any],
    axis: int = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> ShardedArray:
    def arrange(parts: list[ShardedArray]) -> tuple[list[ShardedArray], int]:
        if len(shapes := list(dict.fromkeys(each.shape for each in parts))) > 1:
            raise ValueError(f"stacked arrays must have the same shape, and these have {shapes}")
        return [expand_dims(each, axis) for each in parts], axis

    return _join("stack", arrays, arrange, out, dtype, casting)


@implements(np.hstack)
def hstack(tup: Sequence[Any], *, dtype: Any = None, casting: Any = "same_kind") -> ShardedArray:
    """The arrays side by side, or vectors end to end."""

    def arrange(parts: list[ShardedArray]) -> tuple[list[ShardedArray], int]:
        return list(map(atleast_1d, parts)), int(parts[0].ndim > 1)

    return _join("hstack", tup, arrange, None, dtype, casting)


@implements(np.vstack)
def vstack(tup: Sequence[Any], *, dtype: Any = None, casting: Any = "same_kind") -> ShardedArray:
    """The arrays one below the other. A vector counts as a row."""
    return _join("vstack", tup, lambda parts: ([*map(atleast_2d, parts)], 0), None, dtype, casting)


@implements(np.dstack)
def dstack(tup: Sequence[Any]) -> ShardedArray:
    """The arrays joined along the third axis."""
    return _join("dstack", tup, lambda parts: ([*map(atleast_3d, parts)], 2))


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> ShardedArray:
    """The arrays side by side. A vector counts as a column."""

    def arrange(parts: list[ShardedArray]) -> tuple[list[ShardedArray], int]:
        return [each if each.ndim > 1 else atleast_2d(each).T for each in parts], 1

    return _join("column_stack", tup, arrange)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> ShardedArray:
    """A copy with the values at the end of the axis, or of the flattened array."""
    return _join("append", [arr, values], lambda parts: (parts, axis))
