"""Writing by integer arrays: each rank sends its indices and their rows to the owners.

An owner takes one sender at a time, in the order of the indices. So the last of repeated indices
wins, `ufunc.at` adds in NumPy's order, and an owner that all ranks write to needs little memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rankmesh.array.advanced_indexing.owners import Owners, grouped, own_indices, pick, place_rows
from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array
from rankmesh.core.request import Request, wait_all

# Takes a block, indices into it and their rows, as `operator.setitem` and `ufunc.at` do.
Write = Callable[[Any, Any, Any], object]


def apart_from(array: Array, target: Shard) -> Array:
    """All is read before anything is written."""
    return array.copy() if np.may_share_memory(array, target.local) else array


def own_part_of_row(values: Shard, target: Shard, count: int, tag: int) -> Array:
    """For one row of values that goes to every index. The first `count` axes are indexed."""
    own = target.distribution.only_filled()
    boxes = own.with_axes(range(count, len(own.shape)), own.shape[count:])
    row = values.view((0,) * (len(values.shape) - len(boxes.shape)))
    return apart_from(block_of(row, boxes, tag), target)


def scatter_rows(
    target: Shard, indices: list[Shard], shape: Shape, values: Shard, write: Write, tag: int
) -> None:
    """The indices are in bounds and broadcast to `shape`, whose axes the values have first."""
    ranks, own, count, ndim = target.ranks, target.distribution, len(indices), len(shape)
    if 0 in (whole := shape + target.shape[count:]):
        return
    rows = place_rows(target, indices, shape, in_order=True)
    mine = [each.reshape(-1) for each in own_indices(indices, rows, shape, tag)]
    row = data = None
    if all(length == 1 for length in values.shape[:ndim]):
        row = own_part_of_row(values, target, count, tag)
    else:
        data = block_of(values, rows, tag)
        data = data.reshape(len(mine[0]), *data.shape[ndim:])

    every_index = own.only_filled().with_axes(
        [*[None] * ndim, *range(count, len(own.shape))], whole
    )
    pieces: Iterator[tuple[list[Array], Array | None]]
    if rows.covers(every_index) and not any(map(own.is_cut, range(count))):
        data = None if data is None else apart_from(data, target)
        pieces = iter([([apart_from(each, target) for each in mine], data)] * target.is_filled)
    else:
        pieces = _exchange(target, mine, data, rows, tag)

    failure = None
    for where, arrived in pieces:  # Even after a failure, since the senders are waiting.
        try:
            write(target.local, tuple(where), row if arrived is None else arrived)
        except Exception as error:
            failure = failure or error
    with sharing_errors(ranks.comm):
        if failure:
            raise failure


def _exchange(
    target: Shard, indices: list[Array], data: Array | None, rows: Distribution, tag: int
) -> Iterator[tuple[list[Array], Array | None]]:
    """What each rank has for this one's block, in order: indices into the block, and their rows."""
    ranks, count = target.ranks, len(indices)
    channel, rank = ranks.channel, ranks.rank
    outgoing: dict[int, list[Array]] = {}
    if rows.is_first_holder(rank):
        owners = Owners(target, count, rows)
        groups = grouped(owners.find(indices), len(owners.holders))
        for holders, chosen in zip(owners.holders, groups, strict=True):
            if len(chosen):
                parts = [pick(each, [chosen]) for each in indices]
                for part, start in zip(parts, target.distribution.starts[holders[0]], strict=False):
                    part -= start
                parts += [] if data is None else [pick(data, [chosen])]
                outgoing.update(dict.fromkeys(holders, parts))
    counts = [len(outgoing[peer][0]) if peer in outgoing else 0 for peer in range(ranks.size)]
    incoming = channel.all_to_all(np.array(counts))
    sends: list[Request[Any]] = [
        channel.isend(part, peer, tag)
        for peer, parts in outgoing.items()
        if peer != rank
        for part in parts
    ]
    for peer in sorted(np.flatnonzero(incoming).tolist(), key=lambda p: rows.starts[p].tolist()):
        if peer == rank:
            parts = outgoing[rank]
        else:
            parts = [np.empty(incoming[peer], np.intp) for _ in range(count)]
            if data is not None:
                parts.append(np.empty((incoming[peer], *target.local.shape[count:]), data.dtype))
            for part in parts:
                channel.recv(peer, tag, out=part)
        yield parts[:count], None if data is None else parts[count]
    wait_all(sends)
