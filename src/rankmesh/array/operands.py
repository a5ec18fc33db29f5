"""Reading a call's operands, so that plain arrays and sharded ones are handled alike."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.elementwise import as_operand, check_dtype
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray, unwrap
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import DType


def is_split(shard: Shard) -> bool:
    """Unlike `is_replicated`, this also tells for an empty array, and on a single rank."""
    return bool(shard.distribution.cuts_to_inherit)


def leading(shards: Iterable[Shard]) -> Shard:
    """The operand whose cuts a result takes: the largest that is split."""
    # A replicated array may lie over more ranks than the others, such as over the world.
    return max(shards, key=lambda each: (is_split(each), -each.ranks.size, math.prod(each.shape)))


def sharded_among(values: Iterable[Any]) -> list[ShardedArray]:
    found = []
    for value in values:
        if isinstance(value, ShardedArray):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += sharded_among(value)
    return found


def ranks_of(*values: Any) -> Ranks:
    """Those of the leading operand, or the world if all are plain."""
    shards = [each for each in map(unwrap, values) if isinstance(each, Shard)]
    return leading(shards).ranks if shards else Ranks(None)


def ranks_for(subject: Any, *others: Any) -> Ranks:
    """Those of the operand whose cuts the result takes, if it has any."""
    if isinstance(subject, ShardedArray) and is_split(subject._shard):
        return subject._shard.ranks
    return ranks_of(subject, *others)


def as_shard(value: Any, ranks: Ranks) -> Shard:
    """A plain array counts as replicated. Nothing is copied."""
    value = unwrap(value)
    if not isinstance(value, Shard):
        array = np.asarray(as_operand(value))
        check_dtype(array.dtype)
        return Shard(ranks, whole_on(ranks.size, array.shape), array)
    if value.ranks.over is ranks.over:
        return value
    own = value.among(ranks).distribution  # Its cuts name the axes of another mesh.
    return Shard(ranks, Distribution(own.shape, own.starts, own.stops, own.holds, {}), value.local)


def as_arrays(name: str, *values: Any) -> list[ShardedArray]:
    ranks = ranks_of(*values)
    with refusing(ranks.comm, name):
        return [ShardedArray(as_shard(each, ranks)) for each in values]


def as_array(value: Any) -> ShardedArray:
    return value if isinstance(value, ShardedArray) else ShardedArray(as_shard(value, Ranks(None)))


def as_plain(value: Any) -> Any:
    """For arguments that every rank needs whole, such as widths. Collective if one is split."""
    if isinstance(value, list | tuple):
        return type(value)(map(as_plain, value))
    return value._whole().copy()[()] if isinstance(value, ShardedArray) else value


def checksum(shard: Shard) -> int | None:
    """Of a replicated array. It finds indices that each rank drew with a seed of its own."""
    return None if is_split(shard) else zlib.crc32(shard.local.ravel().view(np.uint8).data)


def cast(shard: Shard, dtype: DType) -> Shard:
    """Collective, since it can fail on some ranks' values only."""
    if shard.dtype == dtype:
        return shard
    with sharing_errors(shard.ranks.comm):
        local = shard.local.astype(dtype)
    return shard._replace(local=local)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to that axis."""
    return (*[slice(None)] * axis, item)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def with_ndim(shard: Shard, ndim: int) -> Shard:
    """A view with axes of length 1 in front."""
    missing = ndim - len(shard.shape)
    return shard.view((None,) * missing) if missing > 0 else shard
