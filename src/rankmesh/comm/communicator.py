"""The communicator, and the ways to derive one from another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rankmesh._native import Kind, find_site
from rankmesh.buffers.dtypes import Array
from rankmesh.comm import recovery
from rankmesh.comm.calls import Calls
from rankmesh.comm.mesh import Mesh
from rankmesh.comm.mpi_export import Shaping, export
from rankmesh.core.arguments import flag, ranks_in, shape_and_dtype
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose, table_of_calls
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Regrouped
from rankmesh.errors import MismatchError
from rankmesh.geometry import Graph, Grid, Group, Layout, Relation, fit_layout, integer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# These build on Communicator, so each is imported by the method that makes it.
if TYPE_CHECKING:
    from rankmesh.comm.intercomm import Intercommunicator
    from rankmesh.comm.topologies import (
        CartesianCommunicator,
        DistGraphCommunicator,
        GraphCommunicator,
    )
    from rankmesh.comm.window import Window


class Communicator(Calls):
    """An ordered set of ranks with traffic of its own.

    Every `root`, `source` and `dest` is a rank of this communicator. Calls are thread-safe and
    release the GIL while they wait. Collectives match in the order issued, so threads either order
    theirs or use a `dup` each.
    """

    __module__ = "rankmesh"
    _replaced: tuple[int, ...] = ()

    @cached_property
    def group(self) -> Group:
        """Its members' ranks in the world."""
        return Group(self._engine.members)

    def empty(self, shape: int | Iterable[int], dtype: DTypeLike = float) -> Array:
        """An uninitialised array in the shared pool, which peers read with no staging copy."""
        lengths, dtype = shape_and_dtype(shape, dtype)
        return np.ndarray(lengths, dtype, self._live().empty(math.prod(lengths) * dtype.itemsize))

    def window(self, shape: int | Iterable[int], dtype: DTypeLike = float) -> Window:
        """Collective: an array of zeros on each rank, which all can access. Shapes may differ."""
        from rankmesh.comm.window import Window

        return Window(self, shape, dtype)

    def shift(self, steps: int = 1, *, periodic: bool = False) -> tuple[int | None, int | None]:
        """`(source, dest)` for passing data `steps` ranks along; None past either end."""
        steps = integer("steps", steps)
        source, dest = (
            rank % self.size if periodic or 0 <= rank < self.size else None
            for rank in (self.rank - steps, self.rank + steps)
        )
        return source, dest

    def dup(self) -> Communicator:
        """The same ranks, with separate traffic. Every rank calls it, but none waits."""
        return Communicator(*self._derive("dup", range(self.size)))

    def split(self, color: int | str | None, key: int | None = None) -> Communicator | None:
        """Collective: the ranks that pass the same colour, ordered by key and then by rank.

        A colour of None gives None.
        """
        with self._refusing(Kind.all_gather, Purpose.split):
            plain = color if color is None or isinstance(color, str) else _as_number(color, "color")
            wish = plain, self.rank if key is None else _as_number(key, "key")
        wishes, _ = self._exchange(Purpose.split, wish)
        own_color = wishes[self.rank][0]
        if own_color is None:
            return None
        alike = [rank for rank, (other, _) in enumerate(wishes) if other == own_color]
        alike.sort(key=lambda rank: wishes[rank][1])
        return Communicator(*self._derive(f"split({own_color})", alike))

    def split_by_host(self) -> Communicator:
        """The ranks that share this one's host. Every rank calls it."""
        return Communicator(*self._derive("host", self._live().ranks_on_host()))

    def subgroup(self, group_or_ranks: Group | Iterable[int]) -> Communicator | None:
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
        ranks = Group(ranks_in(self.size, group_or_ranks, "the ranks")).ranks
        return Communicator(*self._derive("subgroup", ranks)) if self.rank in ranks else None

    def compare(self, other: Communicator) -> Relation:
        """IDENTICAL for itself, CONGRUENT for the same ranks in order, SIMILAR in another order."""
        if not isinstance(other, Communicator):
            raise TypeError(f"other must be a Communicator, not {other!r}")
        if self._live() is other._live():
            return Relation.IDENTICAL
        ours, theirs = self._groups(), other._groups()
        if self._engine.origin is not other._engine.origin:  # Their ranks are of different worlds.
            return Relation.UNEQUAL
        if ours == theirs:
            return Relation.CONGRUENT
        alike = [set(each) for each in ours] == [set(each) for each in theirs]
        return Relation.SIMILAR if alike else Relation.UNEQUAL

    def cartesian(
        self, dims: Iterable[int], periodic: bool | Iterable[bool] = False
    ) -> CartesianCommunicator | None:
        """Collective: the first ranks as a row-major grid. Ranks beyond it get None."""
        from rankmesh.comm.topologies import CartesianCommunicator

        with self._refusing(Kind.all_gather, Purpose.cartesian):
            grid = Grid(dims, periodic)
            self._check_room(f"a grid of dims {grid.dims}", grid.size)
        self._insist(Purpose.cartesian, f"dims={grid.dims}, periodic={grid.periodic}")
        if self.rank >= grid.size:
            return None
        return CartesianCommunicator(*self._derive("grid", range(grid.size)), grid)

    def graph(self, neighbors: Iterable[Iterable[int]]) -> GraphCommunicator | None:
        """Collective: the first ranks as a graph, from a list of neighbours for each node.

        Both ends list each edge. Ranks beyond the graph get None.
        """
        from rankmesh.comm.topologies import GraphCommunicator

        with self._refusing(Kind.all_gather, Purpose.graph):
            graph = Graph(neighbors)
            self._check_room("the graph", graph.num_nodes)
        self._insist(Purpose.graph, str(list(map(list, graph.neighbors))))
        if self.rank >= graph.num_nodes:
            return None
        return GraphCommunicator(*self._derive("graph", range(graph.num_nodes)), graph)

    def dist_graph(
        self, sources: Iterable[int], destinations: Iterable[int]
    ) -> DistGraphCommunicator:
        """Collective: a directed graph, of which each rank names its own edges."""
        from rankmesh.comm.topologies import DistGraphCommunicator, join_edges

        with self._refusing(Kind.all_gather, Purpose.dist_graph):
            incoming = ranks_in(self.size, sources, "sources")
            outgoing = ranks_in(self.size, destinations, "destinations")
        neighborhood = join_edges(*self._exchange(Purpose.dist_graph, (incoming, outgoing)))
        return DistGraphCommunicator(*self._derive("graph", range(self.size)), neighborhood)

    def intercomm(self, first: bool) -> Intercommunicator:
        """Collective: the ranks that pass True face those that pass False."""
        from rankmesh.comm.intercomm import Intercommunicator

        with self._refusing(Kind.all_gather, Purpose.intercomm):
            first = flag(first, "first")
        wishes, _ = self._exchange(Purpose.intercomm, first)
        if len(set(wishes)) == 1:
            raise ValueError(f"every rank passed first={first}, and each side needs at least one")
        ranks = sorted(range(self.size), key=lambda rank: not wishes[rank])
        return Intercommunicator(*self._derive("inter", ranks), sum(wishes))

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

    def revoke(self) -> None:
        """Makes every pending and later call raise `PeerError` on every member.

        That includes the calls on all that was derived from it, such as a mesh's axes. It waits for
        nobody.
        """
        recovery.revoke(self)

    def agree(self, flag: bool) -> bool:
        """Collective among the survivors: the `and` of their flags, the same on all of them.

        It works on a revoked communicator too. A rank that calls `shrink` or `repair` instead
        counts as false.
        """
        return bool(recovery.agree(self, int(bool(flag))))

    def shrink(self) -> Communicator:
        """Collective among the survivors: revokes it, and gives a new one of them in their order.

        It waits for slow ranks, and all get the same members, whoever dies meanwhile.
        """
        return Communicator._from(recovery.regroup(self, "shrink"))

    def repair(self) -> Communicator:
        """Like `shrink`, but each lost rank's number goes to the launcher's replacement for it.

        The result is the replacements' world, and takes this one's place as the survivors' world.
        """
        repaired = Communicator._from(recovery.regroup(self, "repair"))
        for hook in recovery.after_repair:
            hook(self, repaired)
        return repaired

    @property
    def replaced(self) -> tuple[int, ...]:
        """If `repair` made this communicator, the ranks that it replaced. Otherwise it is empty."""
        return self._replaced

    @staticmethod
    def _from(regrouped: Regrouped) -> Communicator:
        comm = Communicator(regrouped.engine, regrouped.identity)
        comm._replaced = regrouped.replaced
        return comm

    def to_mpi4py(self) -> Any:
        """Collective: a real mpi4py communicator with the same ranks, order and topology.

        It needs a job that an MPI launcher has started. Later calls give the same object, and wait
        for nobody. That outlives this communicator, until the program calls its `Free`.
        """
        return export(self, self._mpi_shaping())

    def _mpi_shaping(self) -> Shaping | None:
        return None

    def _part(self, how: str, ranks: Iterable[int], identity: bytes) -> Communicator:
        return Communicator(*self._derive(how, list(ranks), identity))

    def _groups(self) -> tuple[Group, ...]:
        return (self.group,)

    def _check_room(self, what: str, needed: int) -> None:
        if needed > self.size:
            raise ValueError(f"{what} needs {needed} ranks, and {self.name!r} has {self.size}")

    def _exchange(self, purpose: Purpose, wish: object) -> tuple[Sequence[Any], Sequence[str]]:
        """Every rank's wish, and the line at which it made it."""
        gathered = self._objects(Kind.all_gather, (wish, name_site(*find_site())), purpose=purpose)
        wishes, sites = zip(*gathered, strict=True)
        return wishes, sites

    def _insist(self, purpose: Purpose, arguments: str) -> None:
        """That every rank has passed the same arguments."""
        wishes, sites = self._exchange(purpose, arguments)
        if len(set(wishes)) > 1:
            calls = {rank: f"{purpose.name}({wish})" for rank, wish in enumerate(wishes)}
            raise self._discord("ranks", calls, sites)

    def _discord(self, who: str, calls: Mapping[int, str], sites: Sequence[str]) -> MismatchError:
        rows = {rank: (call, sites[rank]) for rank, call in calls.items()}
        listing = table_of_calls(rows, self._engine.members)
        return MismatchError(f"{who} disagree on a call of {self.name!r}\n{listing}")


def _as_number(value: object, argument: str) -> int:
    """A comparison such as `rank < 2` makes a natural colour."""
    return int(value) if isinstance(value, bool | np.bool) else integer(argument, value)
