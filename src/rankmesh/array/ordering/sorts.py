"""The functions that sort, with the standard's signatures and with NumPy's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_plain, as_shard, ranks_of
from rankmesh.array.ordering import sorting
from rankmesh.array.placing import raveled
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, allocate, move


def _begin(
    name: str,
    x: Any,
    axis: int | None,
    check: Callable[[Shard], object] = lambda source: None,
    **arguments: object,
) -> tuple[Shard, int, int]:
    """The array, which is raveled if there is no axis; the axis; and the tag."""
    ranks = ranks_of(x)
    with refusing(ranks.comm, name):
        source = as_shard(x, ranks)
        if not source.shape and name.startswith("arg"):  # As in NumPy.
            source = source.view(None)
        axis = None if axis is None else normalize_axis_index(axis, len(source.shape))
        check(source)
    tag = agree_on(ranks, name, [source], axis=axis, **arguments)
    return (raveled(source, tag), 0, tag) if axis is None else (source, axis, tag)


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """A copy that is sorted along the axis, and cut as `x` is."""
    source, axis, tag = _begin("sort", x, axis, descending=bool(descending), stable=bool(stable))

    def work(source: Shard) -> Shard:
        # The standard leaves the order of 0.0 and -0.0 open, and keeping it is far slower.
        return sorting.sort(source, axis, stable and source.dtype.kind != "f", tag)

    return ShardedArray(sorting.descending(work, source, axis) if descending else work(source))


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """The indices that sort `x` along the axis. Equal elements always keep their order."""
    source, axis, tag = _begin("argsort", x, axis, descending=bool(descending))
    if not descending:
        return ShardedArray(sorting.argsort(source, axis, tag))
    order = sorting.descending(lambda each: sorting.argsort(each, axis, tag), source, axis)
    return ShardedArray(order._replace(local=source.shape[axis] - 1 - order.local))


def _with_fields(source: Shard, dtype: Any) -> Shard:
    records = np.empty(source.local.shape, dtype)
    for name in records.dtype.names or ():
        records[name] = source.local[name]
    return source._replace(local=records)


def _keyed(source: Shard, order: Any) -> Shard:
    """With the fields in the order in which they are to be compared."""
    if order is None:
        return source
    first = [order] if isinstance(order, str) else list(order)
    names = first + [name for name in source.dtype.names or () if name not in first]
    return _with_fields(source, [(name, source.dtype[name]) for name in names])


def _checking_kind(**keywords: Any) -> Callable[[Shard], object]:
    return lambda source: np.sort(np.zeros(1, source.dtype), **keywords)


@implements(np.sort)
def _numpy_sort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> ShardedArray:
    is_stable = bool(stable) or str(kind)[:1].lower() in ("s", "m")
    check = _checking_kind(kind=kind, order=order, stable=stable)
    source, axis, tag = _begin("sort", a, axis, check, order=order, stable=is_stable)
    result = sorting.sort(_keyed(source, order), axis, is_stable, tag)
    return ShardedArray(result if order is None else _with_fields(result, source.dtype))


@implements(np.argsort)
def _numpy_argsort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> ShardedArray:
    check = _checking_kind(kind=kind, order=order, stable=stable)
    source, axis, tag = _begin("argsort", a, axis, check, order=order)
    return ShardedArray(sorting.argsort(_keyed(source, order), axis, tag))


def _begin_partition(
    name: str, a: Any, kth: Any, axis: int | None, kind: str, order: Any
) -> tuple[Shard, Any, int, int]:
    kth = as_plain(kth)

    def check(source: Shard) -> None:
        positions = np.asarray(kth)
        np.partition(np.zeros(1, source.dtype), np.zeros_like(positions), -1, kind, order)  # type: ignore[call-overload]
        length = int(np.prod(source.shape)) if axis is None else source.shape[axis]
        outside = positions[(positions < -length) | (positions >= length)]
        if outside.size and 0 not in source.shape:
            raise ValueError(f"kth(={outside[0]}) out of bounds ({length})")

    source, axis, tag = _begin(name, a, axis, check, kth=kth, order=order)
    return source, np.ravel(kth).astype(np.intp) % max(source.shape[axis], 1), axis, tag


@implements(np.partition)
def partition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> ShardedArray:
    """A copy that has the `kth` least element in its sorted place, with no greater one before."""
    source, positions, axis, tag = _begin_partition("partition", a, kth, axis, kind, order)
    result = sorting.partition(_keyed(source, order), positions, axis, tag)
    return ShardedArray(result if order is None else _with_fields(result, source.dtype))


@implements(np.argpartition)
def argpartition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> ShardedArray:
    """Indices that partition `a`. They are those of `argsort`, and cost as much."""
    source, _, axis, tag = _begin_partition("argpartition", a, kth, axis, kind, order)
    return ShardedArray(sorting.argsort(_keyed(source, order), axis, tag))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    """The indices that sort by the last key, ties by the one before it, and so on."""
    ranks = ranks_of(*keys) if isinstance(keys, list | tuple) else ranks_of(keys)
    with refusing(ranks.comm, "lexsort"):
        columns = [as_shard(key, ranks) for key in keys][::-1]
        if not columns:
            raise TypeError("lexsort needs at least one key")
        if len(shapes := {each.shape for each in columns}) > 1:
            raise ValueError(f"all keys need to be the same shape, not {sorted(shapes)}")
        axis = normalize_axis_index(axis, len(columns[0].shape) or 1)
    tag = agree_on(ranks, "lexsort", columns, axis=axis)
    if not columns[0].shape:
        return np.intp(0)
    model = max((each.distribution for each in columns), key=lambda d: len(d.tiles.holders))
    if isinstance(keys, ShardedArray):  # Its rows may each lie on one rank.
        model = ranks.distribute_like(model.shape, model.cuts_to_inherit)
    fields = [(f"key{at}", each.dtype) for at, each in enumerate(columns)]
    records = allocate(ranks, model, np.dtype(fields))
    for (name, _), column in zip(fields, columns, strict=True):
        move(records._replace(local=records.local[name]), column, tag)
    return deliver(sorting.argsort(records, axis, tag), None)
