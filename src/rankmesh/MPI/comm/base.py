"""What every kind of communicator has."""

import operator
from typing import Any, NoReturn, Self

from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.comm.mpi_export import export
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI import constants as c
from rankmesh.MPI import environment, hardware
from rankmesh.MPI.attributes import Attributed
from rankmesh.MPI.collectives.methods import Collectives
from rankmesh.MPI.comm import partitioned
from rankmesh.MPI.comm.fault_tolerance import FaultTolerance
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Request, started
from rankmesh.MPI.context import Context
from rankmesh.MPI.entries import QUERY, handled
from rankmesh.MPI.errhandlers import ERRORS_RETURN, Errhandler
from rankmesh.MPI.exceptions import MPIException, last_used_code
from rankmesh.MPI.groups import COMPARISONS, Group
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.info import INFO_NULL, Info
from rankmesh.MPI.messages.methods import Messages
from rankmesh.MPI.objects.collectives import ObjectCollectives
from rankmesh.MPI.unsupported import PORTS, refusing

__all__ = ["COMM_NULL", "Comm"]

# The subclasses, by their topology, or by "intra" and "inter" if they have none.
CLASSES: dict[object, type["Comm"]] = {}


class Comm(
    Handle[Context],
    Attributed,
    Messages,
    Collectives,
    ObjectCollectives,
    FaultTolerance,
    environment.BufferHolder,
):
    _error_class = c.ERR_COMM

    @classmethod
    def _class_for(cls, state: Context) -> type["Comm"]:
        plain = "inter" if state.is_inter else "intra"
        return CLASSES[state.topology.kind if state.topology else plain]

    @classmethod
    def _accepts(cls, state: Context) -> bool:
        """A program's own subclass takes what its base does."""
        own = next(each for each in cls.__mro__ if each.__module__.startswith(__package__))
        return issubclass(cls._class_for(state), own)

    def _derived(self, core: Communicator | None) -> Any:
        """As in mpi4py, it is of no subclass and has no topology."""
        kind = CLASSES["inter" if self._live().is_inter else "intra"]
        return kind._of(None if core is None else Context(core))

    @handled("rank", QUERY)
    def Get_rank(self) -> int:
        return self._live().core.rank

    @handled("size", QUERY)
    def Get_size(self) -> int:
        return self._live().core.size

    def Get_group(self) -> Group:
        return Group._from_ids(self._live().core.group)

    def Is_inter(self) -> bool:
        return self._live().is_inter

    def Is_intra(self) -> bool:
        return not self._live().is_inter

    def Get_topology(self) -> int:
        topology = self._live().topology
        return topology.kind if topology else c.UNDEFINED

    def Get_name(self) -> str:
        return self._object.name if self._object else "MPI_COMM_NULL"

    def Set_name(self, name: str) -> None:
        context = self._live()
        context.core.name = context.whole.name = context.name = name

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Set_info(self, info: Info) -> None:
        self._live().hints.update(info.items())

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    name, info = property(Get_name, Set_name), property(Get_info, Set_info)

    @property
    def is_topo(self) -> bool:
        return self._live().topology is not None

    def Compare(self, comm: "Comm") -> int:
        return COMPARISONS[self._live().core.compare(self._checked(comm)._live().core)]

    def Dup(self, info: Info | None = None) -> Self:
        context = self._live()
        copy = Context(context.core.dup(), context.topology)
        copy.hints = dict(context.hints if info is None else info.items())
        copy.errhandler = context.errhandler
        made = self.__new__(type(self))  # As in mpi4py, a subclass's `__init__` is not run.
        made._object = copy
        self._copy_attributes_to(made)
        return made

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        return self.Dup(info), started(Activity())

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    def Create(self, group: Group) -> Any:
        context, ids = self._live(), group._ids()
        if not context.is_inter:
            return self._derived(context.core.subgroup(ids) if ids else None)
        place = ids.rank_of(context.core.group[context.core.rank])
        return self.Split(c.UNDEFINED if place is None else 0, place or 0)

    def Split(self, color: int = 0, key: int = 0) -> Any:
        context = self._live()
        shade = None if color == c.UNDEFINED else operator.index(color)
        if not context.is_inter:
            return self._derived(context.core.split(shade, key))
        wishes, _ = context.whole._exchange(Purpose.split, (shade, operator.index(key)))
        first, second = (
            sorted((rank for rank in side if wishes[rank][0] == shade), key=lambda r: wishes[r][1])
            for side in sorted((context.local, context.peers), key=lambda side: side.start)
        )
        if shade is None or not (first and second):
            return self._derived(None)
        engine, identity = context.whole._derive(f"split({shade})", first + second)
        return self._derived(Intercommunicator(engine, identity, len(first)))

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        color = hardware.color_by_type(self._live().whole, split_type, info)
        return self.Split(color, key)

    def to_mpi4py(self) -> Any:
        """Collective: a real mpi4py communicator, as `Communicator.to_mpi4py` describes."""
        core = self._live().core
        return export(core, self._repeat_topology if self.is_topo else core._mpi_shaping())

    def _repeat_topology(self: Any, plain: Any) -> Any:
        if self.topology == c.CART:
            return plain.Create_cart(*self.Get_topo()[:2], reorder=False)
        if self.topology == c.GRAPH:
            return plain.Create_graph(*self.Get_topo(), reorder=False)
        sources, destinations, weights = self.Get_dist_neighbors()
        return plain.Create_dist_graph_adjacent(sources, destinations, *(weights or ()))

    def Psend_init(
        self, buf: Any, partitions: int, dest: int, tag: int = 0, info: Info = INFO_NULL
    ) -> partitioned.Send:
        return partitioned.Send._prepare(self, buf, partitions, dest, tag)

    def Precv_init(
        self,
        buf: Any,
        partitions: int,
        source: int = c.ANY_SOURCE,
        tag: int = c.ANY_TAG,
        info: Info = INFO_NULL,
    ) -> partitioned.Receive:
        return partitioned.Receive._prepare(self, buf, partitions, source, tag)

    def Free(self) -> None:
        context = self._require_created()
        self._delete_attributes()
        if not context.has_persistent_requests:  # Else it ends with the last that refers to it.
            context.free()
        self._object = None

    def Disconnect(self) -> None:
        context = self._require_created()
        self.Barrier()
        self.Free()
        environment.forget_parent(context)

    @classmethod
    def Get_parent(cls) -> Any:
        return CLASSES["inter"]._of(environment.parent_context())

    def Abort(self, errorcode: int = 0) -> NoReturn:
        self._live().core.abort(operator.index(errorcode) % 256)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live().errhandler or ERRORS_RETURN)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """It is only kept: errors are exceptions whichever handler is set."""
        errhandler._live()
        self._live().errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            raise MPIException(errorcode, "the program called its error handler")

    def _predefined_attribute(self, keyval: int) -> Any:
        if keyval == c.UNIVERSE_SIZE:
            return environment.universe_size()
        known = {
            c.TAG_UB: 2**31 - 1,
            c.IO: c.ANY_SOURCE,
            c.WTIME_IS_GLOBAL: 0,
            c.LASTUSEDCODE: last_used_code(),
        }
        return known.get(keyval)

    Join = refusing("Comm", PORTS)
    Create_errhandler = refusing("Comm", "error handlers of the program's own")


COMM_NULL = Comm._predefined("COMM_NULL", None)
