"""`a[key]`, `a[key] = value` and `ufunc.at`, where the key has a mask or an integer array."""

import operator
from typing import Any

import numpy as np

from rankmesh.array import elementwise
from rankmesh.array.advanced_indexing.gathering import gather_rows
from rankmesh.array.advanced_indexing.masks import read_masked, true_indices, write_masked
from rankmesh.array.advanced_indexing.scattering import Write, scatter_rows
from rankmesh.array.advanced_indexing.selection import (
    Selection,
    common_shape,
    in_bounds,
    is_mask,
    select,
)
from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Shape
from rankmesh.array.operands import (
    along,
    as_shard,
    cast,
    checksum,
    ranks_for,
    with_length,
    with_ndim,
)
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray, unwrap
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import DType


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _agree(name: str, selection: Selection, *values: Shard) -> int:
    source, indices, *details = selection
    sums = [checksum(each) for each in indices]
    return elementwise.agree_on(source.ranks, name, [source, *indices, *values], details, sums)


def _is_one_mask(selection: Selection) -> bool:
    source, indices, *_ = selection
    return len(indices) == 1 and is_mask(indices[0]) and 0 not in source.shape


def _integer_indices(selection: Selection, tag: int) -> tuple[list[Shard], Shape]:
    indices = [
        index
        for each in selection.indices
        for index in (true_indices(each, tag) if is_mask(each) else [each])
    ]
    shape = common_shape([each.shape for each in indices])
    if 0 not in shape:
        indices = in_bounds(indices, selection.axes, selection.source.shape)
    return indices, shape


def _scatter(selection: Selection, values: Shard, write: Write, tag: int) -> None:
    indices, shape = _integer_indices(selection, tag)
    scatter_rows(selection.source, indices, shape, selection.arrange(values, shape), write, tag)


def as_values(value: Any, dtype: DType, ranks: Ranks) -> Shard:
    """Numbers and lists take the target's dtype at once, so that they overflow as in NumPy."""
    is_array = isinstance(value, ShardedArray | np.ndarray)
    return as_shard(value if is_array else np.array(value, dtype), ranks)


def read(a: Any, key: Any) -> ShardedArray:
    ranks = ranks_for(a, *_items(key))
    with refusing(ranks.comm, "indexing"):
        selection = select(as_shard(a, ranks), _items(key))
    source, indices, _, place, _ = selection
    if not indices:
        return ShardedArray(source)
    tag = _agree("indexing", selection)
    if _is_one_mask(selection):
        picked = read_masked(source, indices[0], place, tag)
        return ShardedArray(selection.to_result(picked))
    indices, shape = _integer_indices(selection, tag)
    if _is_outer(indices, shape):
        return _read_by_axis(selection, indices, shape)
    return ShardedArray(selection.to_result(gather_rows(source, indices, shape, place, tag)))


def _is_outer(indices: list[Shard], shape: Shape) -> bool:
    """Whether each index varies along an axis of its own, as those from `np.ix_` do."""
    ones = (1,) * len(shape)
    return len(indices) == len(shape) > 1 and all(
        length and with_ndim(index, len(shape)).shape == with_length(ones, axis, length)
        for axis, (index, length) in enumerate(zip(indices, shape, strict=True))
    )


def _read_by_axis(selection: Selection, indices: list[Shard], shape: Shape) -> ShardedArray:
    """Moves whole rows and not elements. The axes that shrink most come first, to save memory."""
    source, axes = selection.source, range(len(shape))
    array = ShardedArray(selection.to_result(source))
    for axis in sorted(axes, key=lambda axis: shape[axis] / source.shape[axis]):
        line = with_ndim(indices[axis], len(shape)).view(
            tuple(slice(None) if n == axis else 0 for n in axes)
        )
        array = read(array, along(selection.place + axis, ShardedArray(line)))
    return array


def write(a: Any, key: Any, value: Any) -> None:
    ranks = ranks_for(a, *_items(key), value)
    with refusing(ranks.comm, "assignment"):
        selection = select(as_shard(a, ranks), _items(key))
        elementwise.check_writable(selection.source)
        dtype = selection.source.dtype
        values = as_values(value, dtype, ranks) if selection.indices else None
    if values is None:
        elementwise.assign(selection.source, unwrap(value))
        return
    tag = _agree("assignment", selection, values)
    if _is_one_mask(selection):
        write_masked(selection, cast(values, dtype), tag)
    else:
        _scatter(selection, cast(values, dtype), operator.setitem, tag)


@implements(np.ufunc.at)
def _at(ufunc: np.ufunc, a: Any, key: Any, *operands: Any) -> None:
    ranks, name = ranks_for(a, *_items(key), *operands), f"{ufunc.__name__}.at"
    with refusing(ranks.comm, name):
        if not isinstance(a, ShardedArray | np.ndarray):
            raise TypeError(f"{name} changes an array in place, and not a {type(a).__name__}")
        target, items = as_shard(a, ranks), _items(key)
        selection = select(target, items)
        if not selection.indices:  # True picks everything once.
            selection = select(selection.source, (True,))
        values = as_shard(operands[0] if operands else 0, ranks)
        ufunc.at(np.empty(1, target.dtype), [], *(np.empty(0, values.dtype) for _ in operands))
    tag = _agree(name, selection, values)
    unary: Write = lambda block, where, _: ufunc.at(block, where)  # noqa: E731
    _scatter(selection, values, ufunc.at if operands else unary, tag)
