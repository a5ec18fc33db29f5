"""Communicators whose ranks have neighbours: grids, graphs and distributed graphs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypeVar, overload

from rankmesh._native import Kind
from rankmesh.buffers.buffer import as_input, as_output
from rankmesh.comm.arguments import listed
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.neighborhood import Neighborhood, Peers
from rankmesh.comm.preparation import deliver
from rankmesh.comm.request import Request
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.composite import Task
from rankmesh.engines.contract import Arrival, Engine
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
    def neighbor_all_gather(self, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """Collective: sends `x` to every destination, and gives a list of what each source sent.

        `out` has an array for each source. A source of None gives None.
        """
        return self._along_edges(Purpose.neighbor_all_gather, x, out, async_op)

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
    def neighbor_all_to_all(self, xs: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """Like `neighbor_all_gather`, with an array of its own for each destination."""
        return self._along_edges(Purpose.neighbor_all_to_all, xs, out, async_op)

    def _along_edges(self, purpose: Purpose, x: Any, out: Any, async_op: bool) -> Any:
        engine, sources, destinations = self._live(), self.sources, self.destinations
        limit = engine.settings.max_message_bytes
        with self._refusing(Kind.all_gather, purpose):
            if purpose is Purpose.neighbor_all_gather:
                xs = [x] * len(destinations)
            else:
                xs = listed(x, "xs", len(destinations), "destination")
            outs = (
                [None] * len(sources) if out is None else listed(out, "out", len(sources), "source")
            )
            targets = [
                None if peer is None or each is None else as_output(each, limit)
                for peer, each in zip(sources, outs, strict=True)
            ]
            sends = [
                None if peer is None else as_input(each, limit).apart_from(*targets)
                for peer, each in zip(destinations, xs, strict=True)
            ]
        like = next((each for each, sent in zip(xs, sends, strict=True) if sent), None)

        def start() -> Task[list[Arrival | None]]:
            steps = self._neighborhood.exchange(engine, purpose, sends, targets)
            return Task(engine, steps, lambda: f"{purpose.name}()")

        def finish(arrivals: list[Arrival | None]) -> list[Any]:
            slots = zip(arrivals, outs, targets, strict=True)
            return [
                deliver(arrival, like, each, target) if arrival else None
                for arrival, each, target in slots
            ]

        return self._run(start, finish, async_op)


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


class DistGraphCommunicator(Topology):
    """Ranks as the nodes of a directed graph, of which each names its own edges."""

    __module__ = "rankmesh"

    def __init__(self, engine: Engine, identity: bytes, neighborhood: Neighborhood) -> None:
        super().__init__(engine, identity)
        self._shape = self._neighborhood = neighborhood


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
