"""Looking up queries in a sorted table.

A table that is no larger than a block of the queries goes to every rank. Otherwise each query goes
to the rank whose piece of the table can answer it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_shard, ranks_for
from rankmesh.array.ordering import lines
from rankmesh.array.ordering.routing import Routing
from rankmesh.array.ordering.sets import Wanted, distinct
from rankmesh.array.ordering.sorting import INDEX
from rankmesh.array.placing import cut_like, raveled
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, allocate, gathered, own_share, placed, stand_in
from rankmesh.buffers.dtypes import Array, DType

Side: TypeAlias = Literal["left", "right"]
ROUND = 2**18  # The queries that a rank sends at a time, unless its block is far larger.


def fits_everywhere(table: Shard, queries: Shard) -> bool:
    nbytes = math.prod(table.shape) * table.dtype.itemsize
    block_bytes = queries.distribution.tiles.largest * queries.dtype.itemsize
    return table.distribution.is_replicated or lines.is_small(nbytes) or nbytes <= block_bytes


def _locally(queries: Shard, dtype: DType, work: Callable[[Array], Any]) -> Shard:
    return lines.computed(queries, queries.distribution, dtype, lambda: work(queries.local))


def _ask_owners(
    table: Shard,
    queries: Shard,
    side: Side,
    answer: Callable[[Array, Array], Array],
    dtype: DType,
    tag: int,
) -> Shard:
    """`answer` gets a piece of the table, and the queries that belong in it."""
    ranks, common = table.ranks, np.result_type(table.dtype, queries.dtype)
    piece = np.ascontiguousarray(own_share(table), common)
    lasts = ranks.comm.all_gather_object(piece[-1:])
    owners = [rank for rank in lines.in_order(table) if len(lasts[rank])]
    bounds = np.concatenate([lasts[rank] for rank in owners])[:-1]
    result = allocate(ranks, queries.distribution, dtype)
    asked, answers = queries.local.reshape(-1), result.local.reshape(-1)
    # In rounds, so that a rank that is asked everything has no more than a block at a time.
    largest = queries.distribution.tiles.largest
    step = max(ROUND, largest // (4 * ranks.size))
    for start in range(0, largest, step):
        batch = asked[start : start + step].astype(common, copy=False)
        order = np.argsort(batch)
        batch = batch[order]
        edges = np.searchsorted(batch, bounds, "right" if side == "left" else "left")
        edges = np.maximum.accumulate(edges)  # A table that is not sorted must not stop a rank.
        routing = Routing(ranks, tag, [0, *edges.tolist(), len(batch)], owners, range(ranks.size))
        answers[start : start + step][order] = routing.back(answer(piece, routing.forward(batch)))
    return result


def _search(table: Shard, queries: Shard, side: Side, tag: int) -> Shard:
    if fits_everywhere(table, queries):
        return _locally(queries, INDEX, partial(np.searchsorted, gathered(table, tag), side=side))

    def answer(piece: Array, asked: Array) -> Array:
        return np.searchsorted(piece, asked, side) + lines.start_of(table)

    return _ask_owners(table, queries, side, answer, INDEX, tag)


def _everywhere_if_single(result: Shard, tag: int) -> Shard:
    """A 0-d query may lie on one rank."""
    return result if result.shape else placed(result, cut_like(result, ()), tag)


def _searchsorted(a: Any, v: Any, side: Side, sorter: Any) -> Shard:
    ranks = ranks_for(v, a, sorter)
    with refusing(ranks.comm, "searchsorted"):
        table, queries = as_shard(a, ranks), as_shard(v, ranks)
        sorters = [] if sorter is None else [as_shard(sorter, ranks)]
        if len(table.shape) != 1:
            raise ValueError(f"searchsorted searches an array of one axis, not {table.shape}")
        np.searchsorted(stand_in(table), stand_in(queries), side, *map(stand_in, sorters))
        if sorters and sorters[0].shape != table.shape:
            raise ValueError(f"sorter has shape {sorters[0].shape}, and must have {table.shape}")
    tag = agree_on(ranks, "searchsorted", [table, queries, *sorters], side=side)
    if sorters and table.shape[0]:
        order = ShardedArray(sorters[0])
        if order.min() < 0 or order.max() >= table.shape[0]:
            raise ValueError(f"sorter has an index out of range for {table.shape[0]} elements")
        table = ShardedArray(table)[order]._shard
    return _everywhere_if_single(_search(table, queries, side, tag), tag)


def searchsorted(x1: Any, x2: Any, /, *, side: Side = "left", sorter: Any = None) -> ShardedArray:
    """Where each element of `x2` would go in the sorted `x1`. The result is cut as `x2` is."""
    if isinstance(x2, int | float) and getattr(x1, "dtype", INDEX).kind == "f":
        x2 = x1.dtype.type(x2)  # The standard gives a number the array's dtype.
    return ShardedArray(_searchsorted(x1, x2, side, sorter))


@implements(np.searchsorted)
def _numpy_searchsorted(a: Any, v: Any, side: Side = "left", sorter: Any = None) -> Any:
    return deliver(_searchsorted(a, v, side, sorter), None)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    """The index of the bin of each element of `x`, among edges that ascend or descend."""
    ranks = ranks_for(x, bins)
    with refusing(ranks.comm, "digitize"):
        queries, table = as_shard(x, ranks), as_shard(bins, ranks)
        np.digitize(stand_in(queries), stand_in(table))
    tag, edges = (
        agree_on(ranks, "digitize", [queries, table], right=bool(right)),
        ShardedArray(table),
    )
    side: Side = "left" if right else "right"
    if fits_everywhere(table, queries):
        whole = gathered(table, tag)
        np.digitize(0, whole)  # Which checks the edges, also if there are no queries.
        result = _locally(queries, INDEX, partial(np.digitize, bins=whole, right=right))
    elif not (edges[1:] < edges[:-1]).any():
        result = _search(table, queries, side, tag)
    elif not (edges[1:] > edges[:-1]).any():
        result = _search(edges[::-1]._shard, queries, side, tag)
        result = result._replace(local=np.asarray(len(edges) - result.local))
    else:
        raise ValueError("bins must be monotonically increasing or decreasing")
    return deliver(_everywhere_if_single(result, tag), None)


@implements(np.isin)
def _numpy_isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> ShardedArray:
    """`assume_unique` and `kind` choose among NumPy's methods, which all give the same result."""
    ranks, boolean = ranks_for(element, test_elements), np.dtype(bool)
    with refusing(ranks.comm, "isin"):
        queries, table = as_shard(element, ranks), as_shard(test_elements, ranks)
        np.isin(stand_in(queries), stand_in(table), kind=kind)
    tag = agree_on(ranks, "isin", [queries, table], invert=bool(invert))
    if not fits_everywhere(table, queries):
        table = distinct(raveled(table, tag), Wanted(equal_nan=True), tag)["values"]

    def answer(piece: Array, asked: Array) -> Array:
        is_found: Array = piece.take(np.searchsorted(piece, asked), mode="clip") == asked
        return ~is_found if invert else is_found

    if fits_everywhere(table, queries):
        work = partial(np.isin, test_elements=gathered(table, tag), invert=invert, kind=kind)
        return ShardedArray(_everywhere_if_single(_locally(queries, boolean, work), tag))
    result = _ask_owners(table, queries, "left", answer, boolean, tag)
    return ShardedArray(_everywhere_if_single(result, tag))


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> ShardedArray:
    """Whether each element of `x1` is among those of `x2`. The result is cut as `x1` is."""
    return _numpy_isin(x1, x2, invert=invert)
