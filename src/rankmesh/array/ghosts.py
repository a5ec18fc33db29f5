"""Margins that hold copies of the elements around a rank's block."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.distribution import Distribution
from rankmesh.array.exchange import Exchange, Step, copying, copying_in_place
from rankmesh.array.planner import Tiles, find_route, part
from rankmesh.array.ranks import Ranks
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.core.arguments import flag, listed
from rankmesh.core.request import Request
from rankmesh.geometry import integer


def _per_axis(value: Any, argument: str, ndim: int) -> list[Any]:
    return listed(value, argument, ndim, "axis") if isinstance(value, Iterable) else [value] * ndim


def read_widths(ghost: Any, ndim: int) -> tuple[int, ...]:
    widths = tuple(integer("ghost", width) for width in _per_axis(ghost, "ghost", ndim))
    if min(widths, default=0) < 0:
        raise ValueError(f"ghost must be 0 or more cells, not {ghost!r}")
    return widths


def allocate_padded(
    ranks: Ranks, distribution: Distribution, dtype: DType, widths: Sequence[int], make: Any
) -> tuple[Shard, Array]:
    """The shard, and the array of which its block is the interior."""
    block = distribution.block_shape(ranks.rank)
    if not any(widths):
        local = make(block, dtype)
        return Shard(ranks, distribution, local), local
    padded = np.zeros([n + 2 * width for n, width in zip(block, widths, strict=True)], dtype)
    interior = tuple(slice(width, width + n) for n, width in zip(block, widths, strict=True))
    return Shard(ranks, distribution, padded[interior]), padded


@lru_cache(maxsize=64)
def _padded_tiles(
    distribution: Distribution, widths: tuple[int, ...], wraps: tuple[bool, ...]
) -> Tiles:
    """Each padded block, once for each whole-array step that brings a part of it into range."""
    shape, ranks = np.array(distribution.shape), np.flatnonzero(distribution.holds)
    starts, stops = distribution.starts[ranks] - widths, distribution.stops[ranks] + widths
    laps = [
        -(-w // n) if wrap and n else 0 for w, n, wrap in zip(widths, shape, wraps, strict=True)
    ]
    steps = np.array(list(itertools.product(*(range(-lap, lap + 1) for lap in laps)))) * shape
    starts, stops = ((each[:, None] + steps).reshape(-1, len(shape)) for each in (starts, stops))
    in_range = ((starts < shape) & (stops > 0)).all(axis=1)
    holders = np.repeat(ranks, len(steps))[in_range]
    return Tiles(starts[in_range], stops[in_range], [[rank] for rank in holders.tolist()])


def _wrapping_copies(padded: Array, axis: int, width: int) -> list[Step]:
    """For an axis that every rank has whole. They work outwards, and carry the corners along."""
    along = np.moveaxis(padded, axis, 0)
    length, copies = len(along) - 2 * width, []
    for side in (along, along[::-1]) if length else ():
        for stop in range(width, 0, -length):
            start = max(stop - length, 0)
            copies += copying_in_place(side[start:stop], side[start + length : stop + length])
    return copies


class _Update(NamedTuple):
    exchange: Exchange
    fills: list[Step]  # Of the cells beyond the array.
    wraps: list[Step]
    steps: list[Step]  # All, in the order of a blocking update.

    def wrap(self) -> None:
        for step in self.wraps:
            step()


class Margins:
    def __init__(self, shard: Shard, padded: Array, widths: tuple[int, ...]) -> None:
        self.padded = padded
        self.widths = widths
        self._shard = shard
        self._fill = np.empty((), shard.dtype)
        self._updates: dict[object, _Update] = {}

    def update(self, periodic: Any, fill: Any, async_op: bool) -> Request[None] | None:
        key = periodic if type(periodic) in (bool, tuple) else repr(periodic)
        update = self._updates.get(key)
        if update is None:
            update = self._updates[key] = self._prepare(periodic)
        self._fill[()] = fill
        for step in update.fills if async_op else update.steps:
            step()
        return update.exchange.start(update.wrap) if async_op else None

    def _prepare(self, periodic: Any) -> _Update:
        """The ranks agree once. After that, the tag keeps different updates from mixing."""
        shard, padded, widths = self._shard, self.padded, self.widths
        ranks, distribution = shard.ranks, shard.distribution
        with refusing(ranks.comm, "update_ghosts"):
            if not any(widths):
                raise ValueError(
                    "the array has no ghost cells: make it with ghost=1, or use with_ghosts(1)"
                )
            wraps = tuple(flag(e, "periodic") for e in _per_axis(periodic, "periodic", len(widths)))
        call = f"update_ghosts({shard}, ghost={widths}, periodic={wraps})"
        tag = agree(ranks.comm, call, shard.key) ^ ranks.next_serial()

        edges, copies, reaches = [], [], []
        lengths = (distribution.stops - distribution.starts)[distribution.holds]
        for axis, own in enumerate(distribution.box(ranks.rank)):
            width, is_whole = widths[axis], (lengths[:, axis] == shard.shape[axis]).all()
            reaches.append(0 if is_whole else width)
            if not wraps[axis]:
                along, origin = np.moveaxis(padded, axis, 0), own.start - width
                edges += [along[: max(-origin, 0)], along[shard.shape[axis] - origin :]]
            elif is_whole and width:
                copies += _wrapping_copies(padded, axis, width)

        tiles = _padded_tiles(distribution, tuple(reaches), wraps)
        route = find_route(tiles, distribution.tiles, ranks.rank)
        interior = tuple(slice(r, r + n) for r, n in zip(reaches, shard.local.shape, strict=True))
        route = route._replace(copies=[copy for copy in route.copies if copy[0].where != interior])
        trims = [slice(w - r, r - w or None) for w, r in zip(widths, reaches, strict=True)]
        targets = [part(padded, trims)] * len(tiles.held_by(ranks.rank))
        exchange = Exchange(
            ranks.channel, tag, route, targets, shard.arrays, shard.dtype, may_overlap=False
        )
        fills = [copying(edge.squeeze(), self._fill) for edge in edges if edge.size]
        sending, receiving = exchange.halves()
        return _Update(exchange, fills, copies, sending + fills + receiving + copies)
