"""Which box of an array each rank has. Nothing here needs a running job."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rankmesh.array.planner import Corners, Tiles, Where

Shape: TypeAlias = tuple[int, ...]
# The array axis that each mesh axis cuts. The name None stands for all ranks.
Cuts: TypeAlias = Mapping[str | None, int]


class Distribution:
    """An immutable value. Two ranks' boxes are the same or do not overlap."""

    def __init__(
        self,
        shape: Sequence[int],
        starts: Corners,
        stops: Corners,
        holds: NDArray[np.bool],
        cuts: Cuts,
    ) -> None:
        """`holds` says which ranks have a box at all, which corners cannot for a 0-d array."""
        self.shape: Shape = tuple(shape)
        self.starts = starts * holds[:, None]
        self.stops = stops * holds[:, None]
        self.holds = holds
        self.cuts = cuts
        arrays = (np.array(self.shape, np.int64), self.starts, self.stops, holds)
        self.key = hashlib.blake2b(b"".join(a.tobytes() for a in arrays), digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Distribution) and (self.key, self.cuts) == (other.key, other.cuts)

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def is_filled(self) -> NDArray[np.bool]:
        filled: NDArray[np.bool] = self.holds & (self.starts < self.stops).all(axis=1)
        return filled

    @cached_property
    def is_replicated(self) -> bool:
        return bool(self.holds.all() and (self.stops - self.starts == self.shape).all())

    @property
    def cuts_to_inherit(self) -> Cuts:
        """An index along the cut axis leaves none, yet what follows must not go to every rank."""
        return self.cuts or ({} if self.is_replicated else {None: 0})

    @property
    def tiles(self) -> Tiles:
        return _tiles_of(self)

    def box(self, rank: int) -> Where:
        return tuple(map(slice, self.starts[rank].tolist(), self.stops[rank].tolist()))

    def block_shape(self, rank: int) -> Shape:
        if not (self.shape or self.holds[rank]):
            return (0,)
        return tuple((self.stops[rank] - self.starts[rank]).tolist())

    def is_first_holder(self, rank: int) -> bool:
        """Of a box with elements. Counting just those ranks counts each element once."""
        return any(holders[0] == rank for holders in self.tiles.holders)

    def is_cut(self, axis: int) -> bool:
        lengths = (self.stops - self.starts)[self.is_filled, axis]
        return bool((lengths != self.shape[axis]).any())

    def covers(self, other: "Distribution") -> bool:
        """Whether every rank already has all that it would have in `other`."""
        return _covers(self, other)

    def of_ranks(self, ranks: Sequence[int]) -> "Distribution":
        order = list(ranks)
        return Distribution(
            self.shape, self.starts[order], self.stops[order], self.holds[order], self.cuts
        )

    def with_axes(self, axes: Sequence[int | None], shape: Sequence[int]) -> "Distribution":
        """Each new axis is cut as the old one that it names is. One that names None is whole."""
        starts, stops = whole_corners(len(self.holds), shape)
        for new, old in enumerate(axes):
            if old is not None:
                starts[:, new], stops[:, new] = self.starts[:, old], self.stops[:, old]
        cuts = {name: axes.index(axis) for name, axis in self.cuts.items() if axis in axes}
        return Distribution(shape, starts, stops, self.holds, cuts)

    def with_spans(
        self, axis: int, length: int, starts: Any, stops: Any, holds: Any = None
    ) -> "Distribution":
        """The same boxes, apart from where they lie along that axis, which gets the length."""
        shape, lows, highs = list(self.shape), self.starts.copy(), self.stops.copy()
        shape[axis], lows[:, axis], highs[:, axis] = length, starts, stops
        return Distribution(shape, lows, highs, self.holds if holds is None else holds, self.cuts)

    def only_filled(self) -> "Distribution":
        return Distribution(self.shape, self.starts, self.stops, self.is_filled, self.cuts)

    def matched_to(self, shape: Shape) -> "Distribution":
        """The boxes that broadcasting pairs with these, in a larger shape or in a smaller one."""
        return _matched(self, shape)


@lru_cache(maxsize=256)
def _matched(distribution: Distribution, shape: Shape) -> Distribution:
    return distribution.only_filled().with_axes(_matching_axes(shape, distribution.shape), shape)


@lru_cache(maxsize=1024)
def _covers(own: Distribution, other: Distribution) -> bool:
    inside = ((own.starts <= other.starts) & (other.stops <= own.stops)).all(axis=1)
    return bool(((inside & own.holds) | ~other.is_filled).all())


def _matching_axes(new: Shape, old: Shape) -> list[int | None]:
    """Counted from the back, as in broadcasting."""
    axes = range(len(old) - len(new), len(old))
    return [
        axis if axis >= 0 and old[axis] == n else None for axis, n in zip(axes, new, strict=True)
    ]


@lru_cache(maxsize=256)
def _tiles_of(distribution: Distribution) -> Tiles:
    """The same object for equal distributions, by which their routes are found again."""
    holders: dict[bytes, list[int]] = {}
    starts = distribution.starts  # They alone tell boxes apart, since none overlap.
    raw, width = starts.tobytes(), starts[0].nbytes
    for rank in np.flatnonzero(distribution.is_filled).tolist():
        holders.setdefault(raw[rank * width : (rank + 1) * width], []).append(rank)
    firsts = [ranks[0] for ranks in holders.values()]
    return Tiles(distribution.starts[firsts], distribution.stops[firsts], list(holders.values()))


@lru_cache(maxsize=256)
def without_replicas(distribution: Distribution) -> Distribution:
    """Replicas get the same bits if only the first holder of each block computes it."""
    firsts = np.zeros_like(distribution.holds)
    firsts[[holders[0] for holders in distribution.tiles.holders]] = True
    starts, stops = distribution.starts, distribution.stops
    return Distribution(distribution.shape, starts, stops, firsts, distribution.cuts)


def whole_corners(size: int, shape: Sequence[int]) -> tuple[Corners, Corners]:
    stops = np.tile(np.array(shape, np.int64), (size, 1))
    return np.zeros_like(stops), stops


@lru_cache(maxsize=256)
def whole_on(size: int, shape: Shape, root: int | None = None) -> Distribution:
    holds = np.full(size, True) if root is None else np.arange(size) == root
    return Distribution(shape, *whole_corners(size, shape), holds, {})


def cut(
    shape: Shape,
    size: int,
    pieces: Mapping[int, tuple[Sequence[int], Sequence[int]]],
    cuts: Cuts,
) -> Distribution:
    """`pieces` has, for each axis that is cut, the pieces' lengths and each rank's piece."""
    if math.prod(max(extent, 1) for extent in shape) >= 2**63:
        raise ValueError(f"shape {shape} has more elements than 64 bits can count")
    starts, stops = whole_corners(size, shape)
    for axis, (lengths, piece_of_rank) in pieces.items():
        edges, piece = np.cumsum([0, *lengths]), np.asarray(piece_of_rank)
        starts[:, axis], stops[:, axis] = edges[piece], edges[piece + 1]
    return Distribution(shape, starts, stops, np.full(size, True), cuts)
