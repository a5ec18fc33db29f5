"""The first and last steps of a call: reading its operands, comparing it, placing its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankmesh.array.agreement import agree
from rankmesh.array.distribution import Distribution, Shape, cut, whole_on
from rankmesh.array.elementwise import check_dtype
from rankmesh.array.manipulation import operands
from rankmesh.array.manipulation.operands import as_plain as as_plain
from rankmesh.array.planner import part
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, fetch, moved_to
from rankmesh.buffers.dtypes import Array


def ranks_of(*values: Any) -> Ranks:
    """Those of the first sharded operand, or else the world's."""
    found = [each._shard.ranks for each in values if isinstance(each, ShardedArray)]
    return found[0] if found else Ranks(None)


def replicated(ranks: Ranks, values: Any) -> Shard:
    whole = np.asarray(values)
    check_dtype(whole.dtype)
    return Shard(ranks, whole_on(ranks.size, whole.shape), whole)


def as_shard(ranks: Ranks, value: Any) -> Shard:
    return operands.as_shard(value, ranks)


def stand_in(source: Shard) -> Array:
    """NumPy checks its arguments against this as it would against the whole array."""
    return np.zeros([min(extent, 1) for extent in source.shape], source.dtype)


def begin(name: str, shards: Sequence[Shard], *details: object, **arguments: object) -> int:
    """Compares the ranks' calls, and returns the tag. An error shows all but the `details`."""
    shown = [*map(str, shards), *(f"{key}={value}" for key, value in arguments.items())]
    keys = [each.key for each in shards]
    return agree(shards[0].ranks.comm, f"{name}({', '.join(shown)})", keys, *details)


def cut_like(source: Shard, shape: Shape) -> Distribution:
    return source.ranks.distribute_like(shape, source.distribution.cuts_to_inherit)


def placed(source: Shard, distribution: Distribution, tag: int) -> Shard:
    """It shares the source's memory if nothing has to move."""
    if source.key == distribution.key:
        return source._replace(distribution=distribution)
    return moved_to(source, distribution, tag)


def placed_like(source: Shard, whole: Any) -> Shard:
    """The result for a source with no elements, which every rank can compute whole."""
    whole = np.asarray(whole)
    distribution = cut_like(source, whole.shape)
    return Shard(source.ranks, distribution, part(whole, distribution.box(source.ranks.rank)))


def gathered(source: Shard, tag: int) -> Array:
    return fetch(source, whole_on(source.ranks.size, source.shape), tag)


def own_share(source: Shard, block: Array | None = None) -> Array:
    """The block, or nothing if it is a further replica, so that each element counts once."""
    block = source.local if block is None else block
    is_first = source.distribution.is_first_holder(source.ranks.rank)
    return block if is_first else np.empty(0, block.dtype)


def joined(ranks: Ranks, piece: Array, order: Sequence[int] | None = None) -> Shard:
    """The array of each rank's piece, in that order of ranks."""
    order = list(range(ranks.size) if order is None else order)
    lengths = ranks.comm.all_gather(np.array([len(piece)]))[order].tolist()
    shape = (sum(lengths), *piece.shape[1:])
    pieces = {0: (lengths, np.argsort(order).tolist())}
    return Shard(ranks, cut(shape, ranks.size, pieces, {None: 0}), piece)
