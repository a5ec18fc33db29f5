"""The communicators whose ranks have neighbours."""

from collections.abc import Iterable, Sequence
from typing import Any

from rankmesh._native import Kind
from rankmesh.diagnostics.calls import Purpose
from rankmesh.geometry import Grid
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.specs import mixed, vector
from rankmesh.MPI.collectives.edges import equal, repeated
from rankmesh.MPI.collectives.methods import exchange_variants
from rankmesh.MPI.comm.base import CLASSES
from rankmesh.MPI.comm.communicators import Intracomm
from rankmesh.MPI.comm.topology_making import on_grid
from rankmesh.MPI.context import Topology
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.objects.collectives import along_topology

__all__ = ["Cartcomm", "Distgraphcomm", "Graphcomm", "Topocomm"]


class Topocomm(Intracomm):
    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = exchange_variants(
        Purpose.Neighbor_allgather, repeated, equal
    )
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = exchange_variants(
        Purpose.Neighbor_allgatherv, repeated, vector
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = exchange_variants(
        Purpose.Neighbor_alltoall, equal, equal
    )
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = exchange_variants(
        Purpose.Neighbor_alltoallv, vector, vector
    )
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = exchange_variants(
        Purpose.Neighbor_alltoallw, mixed, mixed
    )

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        context = self._object or self._live()
        assert context.topology
        objects = [sendobj] * len(context.topology.destinations)
        return along_topology(context, Purpose.neighbor_allgather, objects)

    def neighbor_alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        return along_topology(self._live(), Purpose.neighbor_alltoall, sendobj)

    @property
    def _topology(self) -> Topology:
        topology = self._live().topology
        assert topology
        return topology

    inedges = property(lambda self: list(self._topology.sources))
    outedges = property(lambda self: list(self._topology.destinations))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))


class Cartcomm(Topocomm):
    @property
    def _grid(self) -> Grid:
        grid: Grid = self._topology.details
        return grid

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        grid = self._grid
        return list(grid.dims), list(map(int, grid.periodic)), self.Get_coords(self.rank)

    def Get_coords(self, rank: int) -> list[int]:
        return list(self._grid.coords_of(self._live().peer(rank, "rank")))

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        try:
            return self._grid.rank_at(coords)
        except ValueError as error:
            raise MPIException(c.ERR_ARG, str(error)) from None

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        source, dest = self._grid.shift(self.rank, direction, disp)
        return c.PROC_NULL if source is None else source, c.PROC_NULL if dest is None else dest

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        context = self._live()
        with context.core._refusing(Kind.all_gather, Purpose.sub):
            if len(remain_dims) != self.ndim:
                raise ValueError(f"remain_dims needs {self.ndim} items, and has {len(remain_dims)}")
        axes = [axis for axis, remains in enumerate(remain_dims) if remains]
        context.core._insist(Purpose.sub, str(axes))
        return Cartcomm._of(on_grid(context, f"sub{axes}", *self._grid.sub(self.rank, axes)))

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])


class Graphcomm(Topocomm):
    def Get_topo(self) -> tuple[list[int], list[int]]:
        index, edges = self._topology.details
        return list(index), list(edges)

    def Get_dims(self) -> tuple[int, int]:
        return len(self.index), len(self.edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        (index, edges), node = self.Get_topo(), self._live().peer(rank, "rank")
        return edges[[0, *index][node] : index[node]]

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    topo, dims = property(Get_topo), property(Get_dims)
    index = property(lambda self: self.topo[0])
    edges = property(lambda self: self.topo[1])
    nnodes = property(lambda self: self.dims[0])
    nedges = property(lambda self: self.dims[1])
    neighbors, nneighbors = Topocomm.outedges, Topocomm.outdegree


class Distgraphcomm(Topocomm):
    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._topology.details is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Any]:
        weights = self._topology.details
        return self.inedges, self.outedges, weights and tuple(map(list, weights))


CLASSES.update({c.CART: Cartcomm, c.GRAPH: Graphcomm, c.DIST_GRAPH: Distgraphcomm})
