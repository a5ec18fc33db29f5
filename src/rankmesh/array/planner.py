"""What each rank sends and receives so that every element reaches the same index elsewhere.

A strided view of blocks is again blocks, in the view's own indices. So all that is ever needed is
to intersect boxes, whatever the offsets and steps, and however many elements there are.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Corners: TypeAlias = NDArray[np.int64]  # A row for each box, and a column for each axis.
Edges: TypeAlias = tuple[int, ...]  # A box's starts, and then its stops.
Where: TypeAlias = tuple[slice, ...]


def part(array: NDArray[Any], where: Sequence[slice]) -> NDArray[Any]:
    """A view, even of a 0-d array."""
    index: Any = (*where, ...)
    return array[index]  # type: ignore[no-any-return]


class Tiles:
    """Boxes of an array's indices, each with the ranks that have it. As sources, none overlap."""

    def __init__(self, starts: Corners, stops: Corners, holders: Sequence[Sequence[int]]) -> None:
        self.starts = starts
        self.stops = stops
        self.holders = holders

    @cached_property
    def largest(self) -> int:
        return int((self.stops - self.starts).prod(axis=1, dtype=float).max(initial=0))

    def held_by(self, rank: int) -> list[int]:
        return [tile for tile, ranks in enumerate(self.holders) if rank in ranks]

    def meet(self, tile: int, others: "Tiles") -> Iterator[tuple[int, Edges]]:
        """Each of the other tiles that overlaps this one, and where in this one."""
        origin = self.starts[tile]
        lows = np.maximum(others.starts, origin) - origin
        highs = np.minimum(others.stops, self.stops[tile]) - origin
        hits = np.flatnonzero((lows < highs).all(axis=1))
        columns = np.hstack([lows[hits], highs[hits]]).T.tolist()
        return zip(hits.tolist(), zip(*columns, strict=True) if columns else [()], strict=False)


class Piece(NamedTuple):
    peer: int
    tile: int  # Among this rank's own.
    edges: Edges

    @property
    def where(self) -> Where:
        ndim = len(self.edges) // 2
        return tuple(map(slice, self.edges[:ndim], self.edges[ndim:]))

    @property
    def size(self) -> int:
        return math.prod(each.stop - each.start for each in self.where)


class Route(NamedTuple):
    """One rank's part. Pieces between two ranks are in the same order on both."""

    sends: list[Piece]
    receives: list[Piece]
    copies: list[tuple[Piece, Piece]]  # Destination and source.


@lru_cache(maxsize=256)
def find_route(destination: Tiles, source: Tiles, rank: int) -> Route:
    """A rank takes a replicated tile from itself if it can. The others spread their demand."""
    route, kept = Route([], [], []), {}
    targets = []  # Of the sends.
    for own, tile in enumerate(source.held_by(rank)):
        holders = source.holders[tile]
        served = set(holders)
        for target, edges in source.meet(tile, destination):
            for taker in destination.holders[target]:
                if taker == rank:
                    kept[target, tile] = Piece(rank, own, edges)
                elif taker not in served and holders[taker % len(holders)] == rank:
                    route.sends.append(Piece(taker, own, edges))
                    targets.append(target)
    # The next ranks up come first, so that not all send to the same one at once.
    peers = np.array([piece.peer for piece in route.sends], np.int64)
    route.sends[:] = [
        route.sends[at] for at in np.lexsort(np.array([targets, peers, peers < rank])).tolist()
    ]
    for own, target in enumerate(destination.held_by(rank)):
        for tile, edges in destination.meet(target, source):
            holders = source.holders[tile]
            if (target, tile) in kept:
                route.copies.append((Piece(rank, own, edges), kept[target, tile]))
            else:
                route.receives.append(Piece(holders[rank % len(holders)], own, edges))
    return route
