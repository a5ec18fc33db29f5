"""Read-only arrays of a larger shape, which take no more memory than their source."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.elementwise import agree_on, check_broadcast, part_of
from rankmesh.array.operands import as_shard, is_split, leading, ranks_of, with_ndim
from rankmesh.array.placing import spread, stretched
from rankmesh.array.ranks import read_shape
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array


def block_of(source: Shard, result: Distribution, tag: int) -> Array:
    """This rank's block of the source broadcast to `result`, as a read-only view."""
    rank = source.ranks.rank
    part = part_of(source, result, rank, tag)
    if not result.is_filled[rank]:
        part = np.empty((), source.dtype)
    return np.broadcast_to(part, result.block_shape(rank))


def _placing(source: Shard, shape: Shape) -> Distribution:
    """The source's own boxes, unless those would leave a larger array to a few ranks."""
    own = with_ndim(source, len(shape)).distribution
    if own.shape == shape:
        return own
    kept = stretched(own, shape) if own.cuts else None
    return kept or spread(source.ranks, shape, own.cuts_to_inherit)


def broadcast_to(x: Any, /, shape: Any) -> ShardedArray:
    """A read-only array of that shape. It is a view, unless an axis that is cut grows."""
    ranks = ranks_of(x)
    with refusing(ranks.comm, "broadcast_to"):
        source, shape = as_shard(x, ranks), read_shape(shape)
        check_broadcast(source.shape, shape)
        result = _placing(source, shape)
    tag = agree_on(ranks, f"broadcast_to[{shape}]", [source])
    return ShardedArray(Shard(ranks, result, block_of(source, result, tag)))


def broadcast_arrays(*arrays: Any) -> tuple[ShardedArray, ...]:
    """Each array broadcast to their common shape. Replicated ones are cut as the others are."""
    if not arrays:
        return ()
    ranks = ranks_of(*arrays)
    with refusing(ranks.comm, "broadcast_arrays"):
        sources = [as_shard(each, ranks) for each in arrays]
        shape = np.broadcast_shapes(*(each.shape for each in sources))
    tag = agree_on(ranks, "broadcast_arrays", sources)
    common = _placing(leading(sources), shape)
    results = [_placing(each, shape) if each.distribution.cuts else common for each in sources]
    return tuple(
        given
        if isinstance(given, ShardedArray) and given.shape == shape and is_split(source)
        else ShardedArray(Shard(ranks, result, block_of(source, result, tag)))
        for given, source, result in zip(arrays, sources, results, strict=True)
    )


# There are no subclasses for `subok` to keep.
implements(np.broadcast_to)(lambda array, shape, subok=False: broadcast_to(array, shape))
implements(np.broadcast_arrays)(lambda *args, subok=False: broadcast_arrays(*args))
