"""From the arguments that describe a topology to its communicator. Ranks are never reordered."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from rankmesh._native import Kind
from rankmesh.diagnostics.calls import Purpose
from rankmesh.geometry import Grid, balanced_dims
from rankmesh.MPI import constants as c
from rankmesh.MPI.context import Context, Topology
from rankmesh.MPI.exceptions import MPIException

__all__ = ["Compute_dims"]


def _integers(values: Iterable[int] | None) -> list[int]:
    return [] if values is None else list(map(operator.index, values))


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    given = _integers(dims) if isinstance(dims, Iterable) else [0] * dims
    rest, remainder = divmod(nnodes, math.prod(filter(None, given)))
    if remainder or min(given, default=0) < 0 or rest < 1 or (rest > 1 and all(given)):
        raise MPIException(c.ERR_DIMS, f"{nnodes} ranks do not make a grid of dims {given}")
    free = iter(balanced_dims(rest, given.count(0)))
    return [extent or next(free) for extent in given]


def grid_of(dims: Sequence[int], periods: Any) -> Grid:
    return Grid(dims, list(map(bool, periods)) if isinstance(periods, Iterable) else bool(periods))


def on_grid(context: Context, how: str, grid: Grid, ranks: Sequence[int]) -> Context | None:
    core = context.core
    if core.rank not in ranks:
        return None
    peers = [
        c.PROC_NULL if each is None else each for each in grid.neighbors(ranks.index(core.rank))
    ]
    part = core._part(how, ranks, core._next_identity(how, tuple(ranks)))
    return Context(part, Topology(c.CART, peers, peers, grid))


def _check_room(context: Context, needed: int) -> None:
    if needed > context.core.size:
        message = f"the topology needs {needed} ranks, and there are {context.core.size}"
        raise MPIException(c.ERR_TOPOLOGY, message)


def cartesian(context: Context, dims: Sequence[int], periods: Any) -> Context | None:
    with context.core._refusing(Kind.all_gather, Purpose.cartesian):
        grid = grid_of(dims, periods)
        _check_room(context, grid.size)
    context.core._insist(Purpose.cartesian, f"dims={grid.dims}, periods={grid.periodic}")
    return on_grid(context, "cart", grid, range(grid.size))


def ends_of(index: Sequence[int], edges: Sequence[int]) -> list[int]:
    """Where each node's edges end. mpi4py also takes an index with a 0 in front."""
    ends = _integers(index)
    return ends[1:] if ends[:1] == [0] and ends[-1] == len(edges) else ends


def graph(context: Context, index: Sequence[int], edges: Sequence[int]) -> Context | None:
    core = context.core
    with core._refusing(Kind.all_gather, Purpose.graph):
        ends, peers = ends_of(index, edges), _integers(edges)
        _check_room(context, len(ends))
        if [0, *ends] != sorted([0, *ends]) or [0, *ends][-1] != len(peers):
            raise MPIException(
                c.ERR_TOPOLOGY, f"index {ends} does not count up to {len(peers)} edges"
            )
        if not all(0 <= peer < len(ends) for peer in peers):
            raise MPIException(c.ERR_TOPOLOGY, f"edges {peers} must be nodes below {len(ends)}")
    core._insist(Purpose.graph, f"index={ends}, edges={peers}")
    if not (ends and (part := core.subgroup(range(len(ends))))):
        return None
    own = peers[[0, *ends][core.rank] : ends[core.rank]]
    return Context(part, Topology(c.GRAPH, own, own, (ends, peers)))


def _is_marker(given: object, marker: int) -> bool:
    return isinstance(given, int) and given == marker


def _weights(given: Any, count: int) -> list[int] | None:
    if given is None or _is_marker(given, c.UNWEIGHTED):
        return None
    weights = [] if _is_marker(given, c.WEIGHTS_EMPTY) else _integers(given)
    if len(weights) != count:
        raise ValueError(f"there are {len(weights)} weights for {count} edges")
    return weights


def _ranks(context: Context, given: Iterable[int] | None, argument: str) -> list[int]:
    return [context.peer(rank, f"each of {argument}") for rank in _integers(given)]


def adjacent(
    context: Context, sources: Any, destinations: Any, sourceweights: Any, destweights: Any
) -> Context:
    incoming, outgoing = (
        _ranks(context, sources, "sources"),
        _ranks(context, destinations, "destinations"),
    )
    weights = _weights(sourceweights, len(incoming)), _weights(destweights, len(outgoing))
    details = None if None in weights else weights
    return Context(context.core.dup(), Topology(c.DIST_GRAPH, incoming, outgoing, details))


def distributed(
    context: Context, sources: Any, degrees: Any, destinations: Any, weights: Any
) -> Context:
    core = context.core
    with core._refusing(Kind.all_gather, Purpose.dist_graph):
        nodes = zip(_ranks(context, sources, "sources"), _integers(degrees), strict=True)
        starts = [source for source, degree in nodes for _ in range(degree)]
        loads = _weights(weights, len(starts))
        stops = _ranks(context, destinations, "destinations")
        own = list(zip(starts, stops, loads or [0] * len(starts), strict=True))
    edges = [edge for each in core._exchange(Purpose.dist_graph, own)[0] for edge in each]
    incoming = [(start, load) for start, stop, load in edges if stop == core.rank]
    outgoing = [(stop, load) for start, stop, load in edges if start == core.rank]
    peers = [[peer for peer, _ in side] for side in (incoming, outgoing)]
    loaded = [
        None if loads is None else [load for _, load in side] for side in (incoming, outgoing)
    ]
    return adjacent(context, peers[0], peers[1], loaded[0], loaded[1])
