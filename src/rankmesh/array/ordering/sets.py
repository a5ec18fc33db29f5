"""Distinct elements. Each rank finds its own, and only those are sent, equal ones to one rank."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array import flat
from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_shard, ranks_of
from rankmesh.array.ordering.lines import in_order, spread, start_of
from rankmesh.array.ordering.routing import Routing
from rankmesh.array.ordering.selection import split
from rankmesh.array.ordering.stable import merging_order, stable_order
from rankmesh.array.placing import cut_like, from_pieces, from_whole, raveled
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, placed
from rankmesh.buffers.dtypes import Array


class UniqueAllResult(NamedTuple):
    values: ShardedArray
    indices: ShardedArray
    inverse_indices: ShardedArray
    counts: ShardedArray


class UniqueCountsResult(NamedTuple):
    values: ShardedArray
    counts: ShardedArray


class UniqueInverseResult(NamedTuple):
    values: ShardedArray
    inverse_indices: ShardedArray


class Wanted(NamedTuple):
    indices: bool = False
    inverse: bool = False
    counts: bool = False
    equal_nan: bool = False


class _Groups:
    """The groups of equal elements among one rank's values, in ascending order."""

    def __init__(self, values: Array, equal_nan: bool, keeps_order: bool, has_runs: bool) -> None:
        if keeps_order:
            self.order = merging_order(values) if has_runs else stable_order(values)
            ordered = values[self.order]
        else:
            ordered = np.sort(values, kind="stable" if has_runs else None)
        self._is_first = np.full(len(ordered), True)
        self._is_first[1:] = ordered[1:] != ordered[:-1]
        if equal_nan:
            self._is_first[1:] &= ~np.isnan(ordered[:-1])
        self.values = ordered if self._is_first.all() else ordered[self._is_first]
        self._length = len(ordered)

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(self._is_first)

    def firsts(self) -> Array:
        return self.order[self.starts]

    def counts(self) -> Array:
        return np.diff(self.starts, append=self._length)

    def for_each_element(self, of_groups: Array) -> Array:
        result = np.empty(self._length, of_groups.dtype)
        result[self.order] = np.repeat(of_groups, self.counts())
        return result


def _routing(line: Shard, values: Array, equal_nan: bool, tag: int) -> Routing:
    """For each rank's distinct values. No rank gets many more than another."""
    ranks, order = line.ranks, in_order(line)
    total = int(ranks.comm.all_reduce(np.array(len(values))))
    positions, again = np.unique(
        np.arange(1, ranks.size) * total // ranks.size, return_inverse=True
    )
    counts, pivots = split(ranks.comm, values, total, positions, order, is_sorted=True)
    # No NaN equals another, so those alone may be divided among ranks, unless they count as one.
    at_nan = np.count_nonzero(~np.isnan(values)) if equal_nan else counts
    edges = np.where(pivots != pivots, at_nan, np.searchsorted(values, pivots))[again]
    return Routing(ranks, tag, [0, *edges.tolist(), len(values)], range(ranks.size), order)


def distinct(line: Shard, wanted: Wanted, tag: int) -> dict[str, Shard]:
    """The values, and what else is wanted, in NumPy's order. The line must have elements."""
    line, ranks = spread(line, tag), line.ranks
    equal_nan = wanted.equal_nan and line.dtype.kind in "fcmM"
    own = _Groups(line.local, equal_nan, wanted.indices or wanted.inverse, has_runs=False)
    routing = _routing(line, own.values, equal_nan, tag)
    merged = _Groups(routing.forward(own.values), equal_nan, any(wanted[:3]), has_runs=True)
    results = {"values": (values := from_pieces(ranks, merged.values))}
    if wanted.indices:
        firsts = routing.forward(own.firsts() + start_of(line))
        results["indices"] = values._replace(local=firsts[merged.firsts()])
    if wanted.inverse:
        numbers = np.arange(len(merged.values)) + start_of(values)
        numbers = routing.back(merged.for_each_element(numbers))
        results["inverse"] = line._replace(local=own.for_each_element(numbers))
    if wanted.counts:
        counts = routing.forward(own.counts())[merged.order]
        results["counts"] = values._replace(local=np.add.reduceat(counts, merged.starts))
    return results


def _as_records(source: Shard, axis: int, tag: int) -> Shard:
    """A line with a record for each index along the axis."""
    ranks, others = source.ranks, [each for each in range(len(source.shape)) if each != axis]
    turned = source.transpose([axis, *others])
    rows = placed(turned, ranks.distribute(turned.shape, {None: 0}), tag).local
    width = math.prod(turned.shape[1:])
    fields = np.dtype([(f"f{at}", source.dtype) for at in range(width)])
    records = np.ascontiguousarray(rows).reshape(len(rows), width).view(fields)[:, 0]
    return Shard(ranks, ranks.distribute(turned.shape[:1], {None: 0}), records)


def _from_records(records: Shard, source: Shard, axis: int) -> Shard:
    shape = [*source.shape[:axis], *source.shape[axis + 1 :]]
    rows = records.local.view(source.dtype).reshape(len(records.local), *shape)
    return from_pieces(source.ranks, rows).transpose(
        [*range(1, axis + 1), 0, *range(axis + 1, len(source.shape))]
    )


def _unique(name: str, x: Any, wanted: Wanted, axis: int | None = None) -> list[ShardedArray]:
    ranks = ranks_of(x)
    with refusing(ranks.comm, name):
        source = as_shard(x, ranks)
        axis = None if axis is None else normalize_axis_index(axis, len(source.shape))
    tag = agree_on(ranks, name, [source], **wanted._asdict(), axis=axis)
    if 0 in source.shape:
        whole = np.unique(np.empty(source.shape, source.dtype), True, True, True, axis)
        found = [each for each, on in zip(whole, [True, *wanted[:3]], strict=True) if on]
        return [ShardedArray(from_whole(source, each)) for each in found]
    axis = None if len(source.shape) == 1 else axis
    line = raveled(source, tag) if axis is None else _as_records(source, axis, tag)
    results = []
    for kind, result in distinct(line, wanted, tag).items():
        if kind == "values" and axis is not None:
            result = _from_records(result, source, axis)
        if kind != "inverse" or axis is not None:
            result = placed(result, cut_like(source, result.shape), tag)
        elif len(source.shape) == 1:
            result = placed(result, source.distribution, tag)
        else:
            model = source.distribution if source.shape else cut_like(source, ())
            result = flat.reshaped(result, model, tag)
        results.append(ShardedArray(result))
    return results


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along an axis. They are sorted even if that is not asked."""
    wanted = Wanted(*map(bool, (return_index, return_inverse, return_counts, equal_nan)))
    results = _unique("unique", ar, wanted, axis)
    return tuple(results) if len(results) > 1 else results[0]


@implements(np.unique_all)
def unique_all(x: Any, /) -> UniqueAllResult:
    """The distinct elements, where each first occurs, which each element is, and their counts."""
    return UniqueAllResult(*_unique("unique_all", x, Wanted(True, True, True)))


@implements(np.unique_counts)
def unique_counts(x: Any, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    return UniqueCountsResult(*_unique("unique_counts", x, Wanted(counts=True)))


@implements(np.unique_inverse)
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """The distinct elements, and for each element of `x` its index among them."""
    return UniqueInverseResult(*_unique("unique_inverse", x, Wanted(inverse=True)))


@implements(np.unique_values)
def unique_values(x: Any, /) -> ShardedArray:
    """The distinct elements, sorted. Each NaN counts as distinct."""
    return _unique("unique_values", x, Wanted())[0]
