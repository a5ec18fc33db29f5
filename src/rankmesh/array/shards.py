"""One rank's part of a sharded array, and the moves between distributions that all else uses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import agree
from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.exchange import SLAB_BYTES, Exchange
from rankmesh.array.indexing import apply_index, parse_index
from rankmesh.array.planner import Tiles, find_route, part
from rankmesh.array.ranks import Ranks
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.geometry import Relation


class Shard(NamedTuple):
    ranks: Ranks
    distribution: Distribution
    local: Array

    @property
    def shape(self) -> Shape:
        return self.distribution.shape

    @property
    def dtype(self) -> DType:
        return self.local.dtype

    @property
    def is_filled(self) -> bool:
        return bool(self.distribution.is_filled[self.ranks.rank])

    @property
    def arrays(self) -> list[Array]:
        """One for each of this rank's tiles."""
        return [self.local] if self.is_filled else []

    @property
    def key(self) -> bytes:
        return self.distribution.key

    def __str__(self) -> str:
        return describe(self.ranks, self.distribution, self.dtype)

    def view(self, key: Any) -> Shard:
        rank = self.ranks.rank
        view, local = apply_index(self.distribution, parse_index(key, self.shape), rank)
        if not view.holds[rank]:
            nothing = allocate(self.ranks, view, self.dtype)
            nothing.local.flags.writeable = self.local.flags.writeable  # So that all ranks refuse.
            return nothing
        return Shard(self.ranks, view, self.local[local])

    def transpose(self, axes: Sequence[int]) -> Shard:
        if not axes:
            return self
        turned = self.distribution.with_axes(axes, [self.shape[axis] for axis in axes])
        return Shard(self.ranks, turned, self.local.transpose(axes))

    def among(self, ranks: Ranks) -> Shard:
        """The same array, as another communicator of the same processes numbers them."""
        own, other = self.ranks.comm, ranks.comm
        if own is other:
            return self
        if own.compare(other) is Relation.UNEQUAL:
            if self.distribution.is_replicated and set(other.group) < set(own.group):
                return Shard(ranks, whole_on(ranks.size, self.shape), self.local)
            raise ValueError(
                f"one array lies over {own.name!r} and another over {other.name!r}, "
                "which must have the same ranks"
            )
        order = [own.group.index(member) for member in other.group]
        return Shard(ranks, self.distribution.of_ranks(order), self.local)


_describe_array = lru_cache(maxsize=256)(describe_array)  # A dtype's name is slow to find.


def describe(ranks: Ranks, distribution: Distribution, dtype: DType) -> str:
    return (
        f"{_describe_array(dtype, distribution.shape)} split={ranks.show_split(distribution.cuts)}"
    )


def allocate(ranks: Ranks, distribution: Distribution, dtype: DType) -> Shard:
    return Shard(ranks, distribution, np.empty(distribution.block_shape(ranks.rank), dtype))


def stand_in(source: Shard) -> Array:
    """NumPy gives the same dtype for this, and the same errors, as for the whole array."""
    return np.zeros([min(extent, 1) for extent in source.shape], source.dtype)


def own_share(source: Shard, block: Array | None = None) -> Array:
    """The block, or nothing if it is a further replica, so that each element counts once."""
    block = source.local if block is None else block
    is_first = source.distribution.is_first_holder(source.ranks.rank)
    return block if is_first else np.empty(0, block.dtype)


def bind(
    ranks: Ranks,
    tag: int,
    target: tuple[Tiles, Sequence[Array]],
    source: tuple[Tiles, Sequence[Array]],
    dtype: DType,
) -> Exchange:
    route = find_route(target[0], source[0], ranks.rank)
    is_paced = target[0].largest * dtype.itemsize > SLAB_BYTES
    return Exchange(ranks.channel, tag, route, target[1], source[1], dtype, is_paced=is_paced)


def tiled(shard: Shard) -> tuple[Tiles, list[Array]]:
    return shard.distribution.tiles, shard.arrays


def move(target: Shard, source: Shard, tag: int) -> None:
    """Between arrays of one shape over the same ranks, which have agreed on it."""
    bind(target.ranks, tag, tiled(target), tiled(source), target.dtype).run()


def fetch(source: Shard, needs: Distribution, tag: int) -> Array:
    """This rank's box of `needs`. If no rank lacks anything, it is a view and nothing moves."""
    rank = source.ranks.rank
    if not source.distribution.covers(needs):
        target = allocate(source.ranks, needs, source.dtype)
        move(target, source, tag)
        return target.local
    if not needs.is_filled[rank]:
        return allocate(source.ranks, needs, source.dtype).local
    origin = source.distribution.starts[rank].tolist()
    box = [slice(s.start - o, s.stop - o) for s, o in zip(needs.box(rank), origin, strict=True)]
    return part(source.local, box)


def moved_to(source: Shard, distribution: Distribution, tag: int) -> Shard:
    """Always a new array."""
    target = allocate(source.ranks, distribution, source.dtype)
    move(target, source, tag)
    return target


def placed(source: Shard, distribution: Distribution, tag: int) -> Shard:
    """It shares the source's memory if nothing has to move."""
    if source.key == distribution.key:
        return source._replace(distribution=distribution)
    if source.distribution.only_filled().key != distribution.only_filled().key:
        return moved_to(source, distribution, tag)
    if source.is_filled:
        return source._replace(distribution=distribution)
    return allocate(source.ranks, distribution, source.dtype)


def gathered(source: Shard, tag: int) -> Array:
    """The whole array on every rank, for reading only."""
    return fetch(source, whole_on(source.ranks.size, source.shape), tag)


def gather(source: Shard, root: int | None) -> Array | None:
    ranks = source.ranks
    tag = agree(ranks.comm, f"gather({source}, root={root})", source.key)
    whole = moved_to(source, whole_on(ranks.size, source.shape, root), tag)
    return whole.local if root in (None, ranks.rank) else None
