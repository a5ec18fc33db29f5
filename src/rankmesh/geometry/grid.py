"""The arithmetic of a Cartesian topology."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import SupportsIndex

from rankmesh.geometry import _checks, _strides
from rankmesh.geometry._value import Value


class Grid(Value):
    """Ranks in a row-major grid of extents `dims`. An immutable value.

    `periodic` says whether the axes wrap around: one bool for all, or one for each.
    A grid with no axes has one rank.
    """

    dims: tuple[int, ...]
    periodic: tuple[bool, ...]

    def __init__(
        self, dims: Iterable[SupportsIndex], periodic: bool | Iterable[bool] = False
    ) -> None:
        extents = tuple(
            _checks.at_least(f"dims[{axis}]", extent, 1)
            for axis, extent in enumerate(_checks.items("dims", dims))
        )
        flags = tuple(periodic) if isinstance(periodic, Iterable) else (periodic,) * len(extents)
        # By value, so that NumPy's bools and MPI's 0 and 1 pass too.
        if any(flag not in (False, True) for flag in flags):
            raise TypeError(f"periodic must be a bool or one bool per axis, got {periodic!r}")
        if len(flags) != len(extents):
            raise ValueError(
                f"periodic must be a bool or one bool per axis of dims {extents}, got {flags}"
            )
        self._set(dims=extents, periodic=tuple(map(bool, flags)))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.dims)

    def coords_of(self, rank: SupportsIndex) -> tuple[int, ...]:
        """The coordinates of `rank`."""
        return tuple(_strides.unravel(_checks.below("rank", rank, self.size), self.dims))

    def rank_at(self, coords: Iterable[SupportsIndex]) -> int:
        """The rank at `coords`, which wrap on periodic axes and must lie in range on the others."""
        given = _checks.items("coords", coords)
        if len(given) != len(self.dims):
            raise ValueError(f"coords must have one entry per axis of {self.dims}, got {given}")
        point = []
        for axis, extent in enumerate(self.dims):
            coord = _checks.integer(f"coords[{axis}]", given[axis])
            if not (self.periodic[axis] or 0 <= coord < extent):
                raise ValueError(
                    f"coords[{axis}] must be in [0, {extent}) as axis {axis} is not periodic, "
                    f"got {coord}"
                )
            point.append(coord % extent)
        return _strides.ravel(point, self.dims)

    def shift(
        self, rank: SupportsIndex, axis: SupportsIndex, steps: SupportsIndex = 1
    ) -> tuple[int | None, int | None]:
        """`(source, dest)`: the ranks `steps` behind and ahead along `axis`, None past an edge."""
        coords = self.coords_of(rank)
        number = _checks.below("axis", axis, len(self.dims))
        distance = _checks.integer("steps", steps)
        return self._moved(coords, number, -distance), self._moved(coords, number, distance)

    def neighbors(self, rank: SupportsIndex) -> list[int | None]:
        """Axis by axis, the lower neighbour and then the upper one, with None at an edge."""
        coords = self.coords_of(rank)
        return [self._moved(coords, axis, step) for axis in range(len(coords)) for step in (-1, 1)]

    def sub(
        self, rank: SupportsIndex, axes: SupportsIndex | Iterable[SupportsIndex]
    ) -> tuple[Grid, list[int]]:
        """The sub-grid through `rank` that keeps `axes`, and its members' ranks in this grid.

        The axes keep this grid's order, whatever order they are given in.
        """
        position = _checks.below("rank", rank, self.size)
        given = axes if isinstance(axes, Iterable) else (axes,)
        kept = sorted(_checks.indices("axes", given, len(self.dims)))
        _checks.distinct("axes", kept)
        grid = Grid([self.dims[axis] for axis in kept], [self.periodic[axis] for axis in kept])
        return grid, _strides.slab(position, self.dims, kept)

    def _moved(self, coords: tuple[int, ...], axis: int, steps: int) -> int | None:
        point = list(coords)
        point[axis] += steps
        if self.periodic[axis] or 0 <= point[axis] < self.dims[axis]:
            return self.rank_at(point)
        return None
