"""Intracommunicators and intercommunicators, and the ways to make one kind of the other."""

import atexit
import os
from collections.abc import Sequence
from pickle import dumps, loads
from typing import Any, Self

from rankmesh._native import Kind
from rankmesh.bootstrap.spawned import engine_among
from rankmesh.bootstrap.world import world
from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.engines.contract import Subcontext
from rankmesh.MPI import constants as c
from rankmesh.MPI.collectives import reductions as reductions
from rankmesh.MPI.comm import spawning
from rankmesh.MPI.comm import topology_making as making
from rankmesh.MPI.comm.base import CLASSES, Comm
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.completion.variants import variants
from rankmesh.MPI.context import Context, send_tag
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.groups import Group
from rankmesh.MPI.info import INFO_NULL, Info
from rankmesh.MPI.objects.collectives import ObjectScans
from rankmesh.MPI.unsupported import PORTS, refusing

__all__ = ["COMM_SELF", "COMM_WORLD", "Intercomm", "Intracomm"]

Ranks = Sequence[int]


def _facing(local: Ranks, remote: Ranks, *derivation: object) -> Context:
    """Between two groups of job-wide ids. Both sides pass the same derivation."""
    if not set(local).isdisjoint(remote):
        raise MPIException(c.ERR_GROUP, f"the groups {list(local)} and {list(remote)} overlap")
    first, second = sorted((tuple(local), tuple(remote)))
    identity = digest(first, second, *derivation)
    engine = engine_among(first + second, identity)
    engine.label = "intercomm"
    return Context(Intercommunicator(engine, identity, len(first)))


def _next_identity(*derivation: object) -> bytes:
    """All processes, of whichever world, get the same identity from their n-th such derivation."""
    made = world()._made
    made[key := digest(*derivation)] += 1
    return digest(key, made[key])


class Intracomm(Comm, ObjectScans):
    Scan, Iscan, Scan_init = variants(Kind.scan, reductions.scan)
    Exscan, Iexscan, Exscan_init = variants(Kind.exclusive_scan, reductions.exscan)

    def Create_group(self, group: Group, tag: int = 0) -> Any:
        core, ids = self._live().core, group._ids()
        if core.group[core.rank] not in ids:
            return self._derived(None)
        # Threads may make several at once, which only their tags tell apart.
        ranks = [core.group.index(each) for each in ids]
        return self._derived(
            core._part("subgroup", ranks, core._next_identity("group", ranks, tag))
        )

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Any = None,
    ) -> Self:
        if group.Get_rank() == c.UNDEFINED:
            return cls._of(None)
        ids = group._ids().ranks
        engine = engine_among(ids, identity := _next_identity(ids, stringtag))
        engine.label = stringtag
        return cls._of(Context(Communicator(engine, identity)))

    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        context, news = self._live(), None
        core, leader = context.core, context.peer(local_leader, "local_leader")
        if core.rank == leader:
            # In a subcontext that the program's own receives never match.
            bridge = peer_comm._live()
            other, own = bridge.peer(remote_leader, "remote_leader"), os.urandom(16)
            bridge.core._isend_in(
                Subcontext.USER, dumps((core.group.ranks, own)), other, send_tag(tag)
            )
            remote, theirs = loads(bridge.core._recv_in(Subcontext.USER, other, tag))
            news = remote, sorted((own, theirs))
        remote, secret = core.broadcast_object(news, leader)
        return Intercomm._of(_facing(core.group, remote, secret))

    def Create_cart(self, dims: Ranks, periods: Any = None, reorder: bool = False) -> Any:
        return CLASSES[c.CART]._of(making.cartesian(self._live(), dims, periods))

    def Create_graph(self, index: Ranks, edges: Ranks, reorder: bool = False) -> Any:
        return CLASSES[c.GRAPH]._of(making.graph(self._live(), index, edges))

    def Create_dist_graph_adjacent(
        self,
        sources: Ranks | None,
        destinations: Ranks | None,
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Any:
        made = making.adjacent(self._live(), sources, destinations, sourceweights, destweights)
        return CLASSES[c.DIST_GRAPH]._of(made)

    def Create_dist_graph(
        self,
        sources: Ranks,
        degrees: Ranks,
        destinations: Ranks,
        weights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Any:
        made = making.distributed(self._live(), sources, degrees, destinations, weights)
        return CLASSES[c.DIST_GRAPH]._of(made)

    def Cart_map(self, dims: Ranks, periods: Any = None) -> int:
        return self.rank if self.rank < making.grid_of(dims, periods).size else c.UNDEFINED

    def Graph_map(self, index: Ranks, edges: Ranks) -> int:
        return self.rank if self.rank < len(making.ends_of(index, edges)) else c.UNDEFINED

    def Spawn(
        self,
        command: Any,
        args: Sequence[Any] | None = None,
        maxprocs: int = 1,
        info: Info = INFO_NULL,
        root: int = 0,
        errcodes: list[int] | None = None,
    ) -> "Intercomm":
        made, (count,) = spawning.spawn(self._live(), [command], [args], [maxprocs], [info], root)
        if errcodes is not None:
            errcodes[:] = [c.SUCCESS] * count
        return Intercomm._of(made)

    def Spawn_multiple(
        self,
        command: Sequence[Any],
        args: Any = None,
        maxprocs: Any = None,
        info: Any = INFO_NULL,
        root: int = 0,
        errcodes: list[list[int]] | None = None,
    ) -> "Intercomm":
        made, counts = spawning.spawn(self._live(), command, args, maxprocs, info, root)
        if errcodes is not None:
            errcodes[:] = [[c.SUCCESS] * count for count in counts]
        return Intercomm._of(made)

    Accept = Connect = refusing("Comm", PORTS)


class Intercomm(Comm):
    @classmethod
    def Create_from_groups(
        cls,
        local_group: Group,
        local_leader: int,
        remote_group: Group,
        remote_leader: int,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Any = None,
    ) -> Self:
        sides = local_group._ids().ranks, remote_group._ids().ranks
        if not all(sides):
            return cls._of(None)
        return cls._of(_facing(*sides, _next_identity(sorted(sides), stringtag)))

    def Get_remote_size(self) -> int:
        return len(self._live().peers)

    def Get_remote_group(self) -> Group:
        context = self._live()
        return Group._from_ids(context.whole.group.include(context.peers))

    remote_size, remote_group = property(Get_remote_size), property(Get_remote_group)

    def Merge(self, high: bool = False) -> Intracomm:
        core = self._live().core
        assert isinstance(core, Intercommunicator)
        return Intracomm._of(Context(core.merge(bool(high))))


def _predefined(name: str, ranks: Ranks) -> Intracomm:
    core = world().subgroup(ranks)
    assert core
    comm = Intracomm._predefined(name, Context(core))
    comm.Set_name(f"MPI_{name}")
    return comm


CLASSES.update(intra=Intracomm, inter=Intercomm)
COMM_WORLD = _predefined("COMM_WORLD", range(world().size))
COMM_SELF = _predefined("COMM_SELF", [world().rank])
atexit.register(catch_up)  # A dropped request may fail after the program's last call.
