"""Margins that hold copies of the elements around a rank's block."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.boundaries import Run, Sides, read_boundary, runs_beyond
from rankmesh.array.distribution import Distribution, Shape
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


def _boxes_for(
    distribution: Distribution, rank: int, reaches: Shape, sides: tuple[Sides, ...]
) -> list[tuple[Run, ...]]:
    """The parts of the array that make up a rank's padded block. The first holds the block."""
    axes = []
    for own, length, reach, modes in zip(
        distribution.box(rank), distribution.shape, reaches, sides, strict=True
    ):
        low, high = own.start - reach, own.stop + reach
        start, stop = max(low, 0), min(high, length)
        inside = [Run(start, stop, slice(start - low, stop - low))] * (start < stop)
        axes.append(inside + runs_beyond(low, high, length, modes))
    return list(itertools.product(*axes))


@lru_cache(maxsize=64)
def _padded_tiles(distribution: Distribution, reaches: Shape, sides: tuple[Sides, ...]) -> Tiles:
    found = [
        ([run[:2] for run in box], [rank])
        for rank in np.flatnonzero(distribution.holds).tolist()
        for box in _boxes_for(distribution, rank, reaches, sides)
    ]
    corners = np.array([box for box, _ in found], np.int64).reshape(-1, len(reaches), 2)
    return Tiles(corners[..., 0], corners[..., 1], [holders for _, holders in found])


def _copies_along(along: Array, width: int, sides: Sides) -> list[Step]:
    """For a first axis that every rank has whole. They carry the corners along."""
    length = len(along) - 2 * width
    return [
        step
        for start, stop, cells in runs_beyond(-width, length + width, length, sides)
        for step in copying_in_place(along[cells], along[width + start : width + stop])
    ]


def _read_sides(periodic: Any, boundary: Any, shape: Shape, widths: Shape) -> tuple[Sides, ...]:
    if not any(widths):
        raise ValueError(
            "the array has no ghost cells: make it with ghost=1, or use with_ghosts(1)"
        )
    wraps = [flag(each, "periodic") for each in _per_axis(periodic, "periodic", len(shape))]
    if boundary is None:
        return read_boundary(["wrap" if wrap else "constant" for wrap in wraps], len(shape))
    if any(wraps):
        raise TypeError("give either periodic or boundary, not both")
    sides = read_boundary(boundary, len(shape))
    for axis, modes in enumerate(sides):
        if widths[axis] and not shape[axis] and set(modes) != {"constant"}:
            raise ValueError(f"axis {axis} has no elements, so its boundary must be 'constant'")
    return sides


class _Update(NamedTuple):
    exchange: Exchange
    fills: list[Step]  # Of the cells beyond the array.
    copies: list[Step]  # Along the axes that are not cut.
    steps: list[Step]  # All, in the order of a blocking update.

    def copy(self) -> None:
        for step in self.copies:
            step()


class Margins:
    def __init__(self, shard: Shard, padded: Array, widths: tuple[int, ...]) -> None:
        self.padded = padded
        self.widths = widths
        self._shard = shard
        self._fill = np.empty((), shard.dtype)
        self._updates: dict[object, _Update] = {}

    def update(
        self, periodic: Any, boundary: Any, fill: Any, async_op: bool
    ) -> Request[None] | None:
        is_hashable = boundary is None and type(periodic) in (bool, tuple)
        key = periodic if is_hashable else repr((periodic, boundary))
        update = self._updates.get(key)
        if update is None:
            update = self._updates[key] = self._prepare(periodic, boundary)
        self._fill[()] = fill
        for step in update.fills if async_op else update.steps:
            step()
        return update.exchange.start(update.copy) if async_op else None

    def _prepare(self, periodic: Any, boundary: Any) -> _Update:
        """The ranks agree once. After that, the tag keeps different updates from mixing."""
        shard, padded, widths = self._shard, self.padded, self.widths
        ranks, distribution = shard.ranks, shard.distribution
        with refusing(ranks.comm, "update_ghosts"):
            sides = _read_sides(periodic, boundary, shard.shape, widths)
        wraps = tuple("wrap" in modes for modes in sides)
        shown = f"periodic={wraps}" if boundary is None else f"boundary={sides}"
        call = f"update_ghosts({shard}, ghost={widths}, {shown})"
        tag = agree(ranks.comm, call, shard.key) ^ ranks.next_serial()

        edges, copies, reaches = [], [], []
        lengths = (distribution.stops - distribution.starts)[distribution.holds]
        for axis, own in enumerate(distribution.box(ranks.rank)):
            width, is_whole = widths[axis], (lengths[:, axis] == shard.shape[axis]).all()
            reaches.append(0 if is_whole else width)
            along, origin = np.moveaxis(padded, axis, 0), own.start - width
            beyond = along[: max(-origin, 0)], along[shard.shape[axis] - origin :]
            edges += [e for e, mode in zip(beyond, sides[axis], strict=True) if mode == "constant"]
            if is_whole:
                copies += _copies_along(along, width, sides[axis])

        route = find_route(
            _padded_tiles(distribution, tuple(reaches), sides), distribution.tiles, ranks.rank
        )
        # What a rank would copy into its first tile is its block, which is there already.
        route = route._replace(copies=[copy for copy in route.copies if copy[0].tile])
        trimmed = part(
            padded, [slice(w - r, r - w or None) for w, r in zip(widths, reaches, strict=True)]
        )
        boxes = _boxes_for(distribution, ranks.rank, tuple(reaches), sides)
        targets = [part(trimmed, [run.cells for run in box]) for box in boxes]
        exchange = Exchange(
            ranks.channel, tag, route, targets, shard.arrays, shard.dtype, may_overlap=False
        )
        fills = [copying(edge.squeeze(), self._fill) for edge in edges if edge.size]
        sending, receiving = exchange.halves()
        return _Update(exchange, fills, copies, sending + fills + receiving + copies)
