"""Communicators whose ranks have neighbours: grids, graphs and distributed graphs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Literal, Self, TypeVar, overload

from rankmesh._native import Family, Kind
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mpi_export import Shaping
from rankmesh.comm.neighborhood import Neighborhood, NeighborPlan, Peers
from rankmesh.core.methods import planned
from rankmesh.core.plans import Plan
from rankmesh.core.request import Request
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.contract import Engine
from rankmesh.errors import MismatchError
from rankmesh.geometry import Graph, Grid

T = TypeVar("T")


class Topology(Communicator):
    """What the three kinds share. Neighbours' arrays may differ in shape and dtype."""

    _shape: Any  # What the constructor takes beside an engine and an identity.
    _neighborhood: Neighborhood

    @property
    def sources(self) -> list[int | None]:
        """The ranks that this one receives from, in the order of a collective's result."""
        return list(self._neighborhood.sources[self.rank])

    @property
    def destinations(self) -> list[int | None]:
        """The ranks that this one sends to."""
        return list(self._neighborhood.destinations[self.rank])

    def dup(self) -> Self:
        """The same ranks and neighbours, with separate traffic."""
        arguments: tuple[Any, ...] = (*self._derive("dup", range(self.size)), self._shape)
        return type(self)(*arguments)

    @overload
    def neighbor_all_gather(
        self, x: T, *, out: Any = ..., async_op: Literal[False] = ...
    ) -> list[T | None]: ...
    @overload
    def neighbor_all_gather(
        self, x: T, *, out: Any = ..., async_op: Literal[True]
    ) -> Request[list[T | None]]: ...
    @overload
    def neighbor_all_gather(self, x: T, *, out: Any = ..., async_op: bool) -> Any: ...
    @planned(Family.neighbors, kind=Kind.all_gather, purpose=Purpose.neighbor_all_gather)
    def neighbor_all_gather(self, x: Any, *, out: Any = None, async_op: bool = False) -> Plan:
        """Collective: sends `x` to every destination, and gives a list of what each source sent.

        `out` has an array for each source. A source of None gives None.
        """
        return self._along_edges(Purpose.neighbor_all_gather)

    @overload
    def neighbor_all_to_all(
        self, xs: Iterable[T | None], *, out: Any = ..., async_op: Literal[False] = ...
    ) -> list[T | None]: ...
    @overload
    def neighbor_all_to_all(
        self, xs: Iterable[T | None], *, out: Any = ..., async_op: Literal[True]
    ) -> Request[list[T | None]]: ...
    @overload
    def neighbor_all_to_all(
        self, xs: Iterable[T | None], *, out: Any = ..., async_op: bool
    ) -> Any: ...
    @planned(Family.neighbors, kind=Kind.all_gather, purpose=Purpose.neighbor_all_to_all)
    def neighbor_all_to_all(self, xs: Any, *, out: Any = None, async_op: bool = False) -> Plan:
        """Like `neighbor_all_gather`, with an array of its own for each destination."""
        return self._along_edges(Purpose.neighbor_all_to_all)

    def _along_edges(self, purpose: Purpose) -> Plan:
        return NeighborPlan(self._live(), self._stall_timeout, purpose, self._neighborhood)


class CartesianCommunicator(Topology):
    """Ranks on a row-major grid.

    Its sources and destinations are, axis by axis, the lower neighbour and then the upper one, with
    None at an edge. What is sent to the lower neighbour arrives in that rank's upper slot.

    Attributes:
        dims: The extent of each axis.
        periodic: Whether each axis wraps around.
        coords: This rank's place on the grid.
    """

    __module__ = "rankmesh"

    def __init__(self, engine: Engine, identity: bytes, grid: Grid) -> None:
        super().__init__(engine, identity)
        self._shape = self._grid = grid
        self.dims: tuple[int, ...] = grid.dims
        self.periodic: tuple[bool, ...] = grid.periodic
        self.coords: tuple[int, ...] = grid.coords_of(self.rank)

    @cached_property
    def _neighborhood(self) -> Neighborhood:  # type: ignore[override]
        neighbors = [self._grid.neighbors(rank) for rank in range(self.size)]
        return Neighborhood(neighbors, neighbors, crossed=True)

    def _mpi_shaping(self) -> Shaping:
        return lambda plain: plain.Create_cart(self.dims, self.periodic, reorder=False)

    def coords_of(self, rank: int) -> tuple[int, ...]:
        """That rank's place on the grid."""
        return self._grid.coords_of(rank)

    def rank_at(self, coords: Iterable[int]) -> int:
        """Coordinates wrap on periodic axes."""
        return self._grid.rank_at(coords)

    def shift_along(self, axis: int, steps: int = 1) -> tuple[int | None, int | None]:
        """`(source, dest)` for passing data `steps` places along an axis; None past an edge."""
        return self._grid.shift(self.rank, axis, steps)

    def sub(self, axes: int | Iterable[int]) -> "CartesianCommunicator":
        """Collective: the grid through this rank that keeps only those axes."""
        with self._refusing(Kind.all_gather, Purpose.sub):
            kept = sorted(axes) if isinstance(axes, Iterable) else [axes]
            grid, ranks = self._grid.sub(self.rank, kept)
        kept = [int(axis) for axis in kept]
        self._insist(Purpose.sub, str(kept))
        return CartesianCommunicator(*self._derive(f"sub{kept}", ranks), grid)


class GraphCommunicator(Topology):
    """Ranks as the nodes of an undirected graph, all of which every rank knows.

    Attributes:
        num_nodes: The same as `size`.
        num_edges: The length of all neighbour lists together, as MPI counts.
    """

    __module__ = "rankmesh"

    def __init__(self, engine: Engine, identity: bytes, graph: Graph) -> None:
        super().__init__(engine, identity)
        self._shape = self._graph = graph
        self._neighborhood = Neighborhood(graph.neighbors, graph.neighbors)
        self.num_nodes: int = graph.num_nodes
        self.num_edges: int = graph.num_edges

    def neighbors_of(self, rank: int) -> list[int]:
        """That rank's neighbours, in the order given."""
        return self._graph.neighbors_of(rank)

    def _mpi_shaping(self) -> Shaping:
        lists = self._graph.neighbors
        ends, edges = list(accumulate(map(len, lists))), list(chain(*lists))
        return lambda plain: plain.Create_graph(ends, edges, reorder=False)


class DistGraphCommunicator(Topology):
    """Ranks as the nodes of a directed graph, of which each names its own edges."""

    __module__ = "rankmesh"

    def __init__(self, engine: Engine, identity: bytes, neighborhood: Neighborhood) -> None:
        super().__init__(engine, identity)
        self._shape = self._neighborhood = neighborhood

    def _mpi_shaping(self) -> Shaping:
        return lambda plain: plain.Create_dist_graph_adjacent(self.sources, self.destinations)


def join_edges(edges: Sequence[tuple[Peers, Peers]], sites: Sequence[str]) -> Neighborhood:
    """From every rank's sources and destinations, if the two ends of each edge agree on it."""
    sources, destinations = zip(*edges, strict=True)
    heard = Counter((peer, rank) for rank, peers in enumerate(sources) for peer in peers)
    said = Counter((rank, peer) for rank, peers in enumerate(destinations) for peer in peers)
    for sender, receiver in (heard - said) | (said - heard):
        raise MismatchError(
            f"ranks disagree on the edge from rank {sender} to rank {receiver}\n"
            f"  rank {sender} lists it {said[sender, receiver]} times in destinations"
            f"  {sites[sender]}\n"
            f"  rank {receiver} lists it {heard[sender, receiver]} times in sources"
            f"  {sites[receiver]}"
        )
    return Neighborhood(sources, destinations)
