"""The communicator, and the ways to derive one from another."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rankmesh._native import Kind
from rankmesh.buffers.dtypes import Array, dtype_named
from rankmesh.comm.arguments import integer, rank_in
from rankmesh.comm.collectives import Collectives
from rankmesh.comm.mesh import Mesh
from rankmesh.comm.messages import Messages
from rankmesh.comm.objects import ObjectCollectives
from rankmesh.diagnostics.calls import Purpose
from rankmesh.geometry import Group, Layout, fit_layout


class Communicator(Collectives, ObjectCollectives, Messages):
    """An ordered set of ranks with traffic of its own.

    Every `root`, `source` and `dest` is a rank of this communicator. Calls are thread-safe and
    release the GIL while they wait. Collectives match in the order issued, so threads either order
    theirs or use a `dup` each.
    """

    __module__ = "rankmesh"

    @cached_property
    def group(self) -> Group:
        """Its members' ranks in the world."""
        return Group(self._engine.members)

    def empty(self, shape: int | Iterable[int], dtype: DTypeLike = np.float64) -> Array:
        """An uninitialised array in the shared pool, which peers read with no staging copy."""
        extents = shape if isinstance(shape, Iterable) else [shape]
        lengths = tuple(integer(extent, "each extent of shape") for extent in extents)
        if any(length < 0 for length in lengths):
            raise ValueError(f"shape must not have negative extents, and is {lengths}")
        dtype = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"dtype must hold data and not references, and is {dtype}")
        return np.ndarray(lengths, dtype, self._live().empty(math.prod(lengths) * dtype.itemsize))

    def shift(self, steps: int = 1, *, periodic: bool = False) -> tuple[int | None, int | None]:
        """`(source, dest)` for passing data `steps` ranks along; None past either end."""
        steps = integer(steps, "steps")
        source, dest = (
            rank % self.size if periodic or 0 <= rank < self.size else None
            for rank in (self.rank - steps, self.rank + steps)
        )
        return source, dest

    def dup(self) -> "Communicator":
        """The same ranks, with separate traffic. Every rank calls it, but none waits."""
        return Communicator(*self._derive("dup", range(self.size)))

    def split(self, color: int | str | None, key: int | None = None) -> "Communicator | None":
        """Collective: the ranks that pass the same colour, ordered by key and then by rank.

        A colour of None gives None.
        """

        def wish() -> tuple[int | str | None, int]:
            plain = color if color is None or isinstance(color, str) else _as_number(color, "color")
            return plain, self.rank if key is None else _as_number(key, "key")

        wishes = self._exchange(Purpose.split, wish)
        own_color = wishes[self.rank][0]
        if own_color is None:
            return None
        alike = [rank for rank, (other, _) in enumerate(wishes) if other == own_color]
        alike.sort(key=lambda rank: wishes[rank][1])
        return Communicator(*self._derive(f"split({own_color})", alike))

    def subgroup(self, group_or_ranks: Group | Iterable[int]) -> "Communicator | None":
        """The given ranks in the given order, or None on a rank that is not among them.

        A `Group` holds ranks of the world, and plain ranks are this communicator's. It waits for
        nobody, and only the members need call it.
        """
        self._live()
        if isinstance(group_or_ranks, Group):
            if outside := group_or_ranks - self.group:
                raise ValueError(
                    f"the group has world ranks {list(outside)} that are not in {self.name!r}"
                )
            group_or_ranks = map(self.group.index, group_or_ranks)
        ranks = Group(rank_in(self.size, each, "each rank") for each in group_or_ranks).ranks
        return Communicator(*self._derive("subgroup", ranks)) if self.rank in ranks else None

    def mesh(self, layout: Layout | None = None, /, **sizes: int) -> Mesh:
        """Lays named axes over the ranks, outermost first: `comm.mesh(dp=-1, tp=2)`.

        One size may be -1, for whatever is left. Every rank calls it, but none waits.
        """
        self._live()
        if layout is None:
            layout = fit_layout(self.size, sizes)
        elif sizes or not isinstance(layout, Layout):
            raise TypeError("mesh takes either one Layout or sizes by name, such as dp=-1, tp=2")
        elif layout.size != self.size:
            raise ValueError(f"{layout} has {layout.size} ranks, and must have {self.size}")
        return Mesh(self, layout, self._next_identity("mesh", repr(layout)))

    def _part(self, how: str, ranks: Iterable[int], identity: bytes) -> "Communicator":
        return Communicator(*self._derive(how, list(ranks), identity))

    def _exchange(self, purpose: Purpose, checked_wish: Any) -> list[Any]:
        """Every rank's wish. One whose arguments are bad still takes its turn."""
        self._live()
        try:
            wish = checked_wish()
        except Exception as error:
            self._refuse(Kind.all_gather, purpose, error)
            raise
        wishes: list[Any] = self._objects(Kind.all_gather, wish, purpose=purpose)
        return wishes


def _as_number(value: object, argument: str) -> int:
    """A comparison such as `rank < 2` makes a natural colour."""
    return int(value) if isinstance(value, bool | np.bool) else integer(value, argument)
