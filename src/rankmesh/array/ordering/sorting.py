"""Sorting. Selection finds exactly which elements belong on which rank, so each is sent once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rankmesh.array.ordering.lines import along, in_order, start_of
from rankmesh.array.ordering.routing import Routing
from rankmesh.array.ordering.selection import chunks_of, split
from rankmesh.array.ordering.stable import merging_order, stable_order
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array

INDEX = np.dtype(np.intp)


def _routing(line: Shard, values: Array, tag: int, is_sorted: bool) -> Routing:
    """It takes each of the values to the rank that has its position in the sorted line."""
    order, distribution = in_order(line), line.distribution
    takers = [rank for rank in order if distribution.is_filled[rank]]
    starts = distribution.starts[takers[1:], 0]
    counts, _ = split(line.ranks.comm, values, line.shape[0], starts, order, is_sorted=is_sorted)
    return Routing(line.ranks, tag, [0, *counts.tolist(), len(values)], takers, order)


def _unordered_piece(line: Shard, tag: int) -> Array:
    """This rank's elements of the sorted line, in any order."""
    values = line.local.copy()
    _routing(line, values, tag, False).forward_in_place(values)
    return values


def _stable_piece(line: Shard, tag: int, gives_indices: bool) -> Array:
    order = stable_order(line.local)
    values = line.local[order]
    routing = _routing(line, values, tag, True)
    values = routing.forward(values)
    order = routing.forward(np.add(order, start_of(line), out=order)) if gives_indices else values
    merged: Array = order[merging_order(values)]
    return merged


def _has_distinct_ties(source: Shard) -> bool:
    """Whether equal elements may differ, as 0.0 and -0.0 do. Only then can stability be seen."""
    if source.dtype.kind != "f":
        return source.dtype.kind in "cV"
    has_own = any(np.signbit(chunk[chunk == 0]).any() for chunk in chunks_of(source.local))
    return bool(source.ranks.comm.all_reduce(np.array(has_own), "or"))


def sort(source: Shard, axis: int, is_stable: bool, tag: int) -> Shard:
    is_stable = is_stable and _has_distinct_ties(source)

    def on_line(line: Shard) -> Array:
        if is_stable:
            return _stable_piece(line, tag, False)
        piece = _unordered_piece(line, tag)
        piece.sort()
        return piece

    on_block = partial(np.sort, axis=axis, kind="stable" if is_stable else None)
    return along(source, axis, source.dtype, on_block, on_line, tag)


def argsort(source: Shard, axis: int, tag: int) -> Shard:
    """Always stable, so that the result does not depend on the cuts."""
    on_line = partial(_stable_piece, tag=tag, gives_indices=True)
    return along(source, axis, INDEX, partial(stable_order, axis=axis), on_line, tag)


def partition(source: Shard, positions: Array, axis: int, tag: int) -> Shard:
    def on_line(line: Shard) -> Array:
        piece, places = _unordered_piece(line, tag), positions - start_of(line)
        if len(own := places[(places >= 0) & (places < len(piece))]):
            piece.partition(own)
        return piece

    on_block = partial(np.partition, kth=positions, axis=axis)
    return along(source, axis, source.dtype, on_block, on_line, tag)


def descending(work: Callable[[Shard], Shard], source: Shard, axis: int) -> Shard:
    """Reversing both before and after keeps the order of ties, and the cuts."""
    backwards: Any = (*[slice(None)] * axis, slice(None, None, -1))
    return work(source.view(backwards)).view(backwards)
