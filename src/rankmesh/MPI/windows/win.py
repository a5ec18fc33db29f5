"""The class `MPI.Win`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from rankmesh._native import Exporter
from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.attributes import Attributed
from rankmesh.MPI.comm.base import Comm
from rankmesh.MPI.comm.communicators import COMM_SELF
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Request, started
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.entries import handled
from rankmesh.MPI.errhandlers import ERRORS_RETURN, Errhandler
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.groups import Group
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.info import INFO_NULL, Info, text
from rankmesh.MPI.ops import SUM, Op
from rankmesh.MPI.unsupported import refusing
from rankmesh.MPI.windows import access, epochs
from rankmesh.MPI.windows.state import WindowState, bytes_behind

if TYPE_CHECKING:
    from rankmesh.MPI.buffers.byte_buffer import buffer
    from rankmesh.MPI.datatypes.layout import Array
    from rankmesh.MPI.windows.attachments import Attachments


_FETCHES, _GIVES_REQUEST, _IS_SINGLE = 1, 2, 4  # `AccessVariant`, in native/mpi/windows.cpp


class Win(Handle[WindowState], Attributed, Exporter):
    _error_class = c.ERR_WIN
    _predefined_keys = frozenset(
        (c.WIN_BASE, c.WIN_SIZE, c.WIN_DISP_UNIT, c.WIN_CREATE_FLAVOR, c.WIN_MODEL)
    )

    def _live(self) -> WindowState:
        state = self._object
        if state is None or state.is_freed:
            raise MPIException(c.ERR_WIN, "this Win is null or has been freed")
        return state

    @classmethod
    def _made(cls, flavor: int, memory_or_size: Any, unit: int, info: Info, comm: Comm) -> Self:
        from rankmesh.MPI.windows import making  # Most programs never load it.

        made = cls.__new__(cls)  # As in mpi4py, a subclass's `__init__` is not run.
        made._object = making.make(flavor, memory_or_size, unit, info, comm)
        catch_up()
        return made

    @classmethod
    def Create(
        cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        return cls._made(c.WIN_FLAVOR_CREATE, memory, disp_unit, info, comm)

    @classmethod
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        return cls._made(c.WIN_FLAVOR_ALLOCATE, size, disp_unit, info, comm)

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        return cls._made(c.WIN_FLAVOR_SHARED, size, disp_unit, info, comm)

    @classmethod
    def Create_dynamic(cls, info: Info = INFO_NULL, comm: Comm = COMM_SELF) -> Self:
        return cls._made(c.WIN_FLAVOR_DYNAMIC, None, 1, info, comm)

    def Free(self) -> None:
        from rankmesh.MPI.windows import making

        state = self._live()
        epochs.require_closed(state, "Free")
        self._delete_attributes()
        self._object = None
        making.free(state)
        catch_up()

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """Memory that this process cannot address has no bytes."""
        state = self._live()
        if state.attachments:
            raise state.error(c.ERR_RMA_FLAVOR, "Shared_query", "the window is dynamic")
        if (owner := state.target("Shared_query", rank)) is None:
            owner = next((each for each, size in enumerate(state.memory.sizes) if size), 0)
        data = state.local if owner == state.comm.rank else state.memory.view(owner)
        return self._buffer(np.empty(0, np.uint8) if data is None else data), state.units[owner]

    def Attach(self, memory: Any) -> None:
        self._attachments("Attach").attach(bytes_behind(memory))

    def Detach(self, memory: Any) -> None:
        self._attachments("Detach").detach(bytes_behind(memory))

    def _attachments(self, call: str) -> Attachments:
        state = self._live()
        if not state.attachments:
            raise state.error(c.ERR_RMA_FLAVOR, call, "the window is not from Create_dynamic")
        return state.attachments

    def tomemory(self) -> buffer:
        return self._buffer(self._export())

    def _export(self) -> Array:
        return self._live().local

    def _buffer(self, data: Array) -> buffer:
        from rankmesh.MPI.buffers.byte_buffer import buffer

        return buffer._over(data, self if len(data) else None)

    @handled("Win.Put")
    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        access.put(self._live(), "Put", origin, target_rank, target)

    @handled("Win.Put", _FETCHES)
    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        access.get(self._live(), "Get", origin, target_rank, target)

    @handled("Win.Accumulate")
    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        access.accumulate(self._live(), "Accumulate", origin, [], target_rank, target, op)

    @handled("Win.Accumulate", _FETCHES)
    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> None:
        access.accumulate(self._live(), "Get_accumulate", origin, [result], target_rank, target, op)

    @handled("Win.Accumulate", _FETCHES | _IS_SINGLE)
    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> None:
        access.fetch_and_op(self._live(), origin, result, target_rank, target_disp, op)

    @handled("Win.Compare_and_swap")
    def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> None:
        access.compare_and_swap(self._live(), origin, compare, result, target_rank, target_disp)

    @handled("Win.Put", _GIVES_REQUEST)
    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        access.put(self._live(), "Rput", origin, target_rank, target)
        return started(Activity())

    @handled("Win.Put", _FETCHES | _GIVES_REQUEST)
    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        access.get(self._live(), "Rget", origin, target_rank, target)
        return started(Activity())

    @handled("Win.Accumulate", _GIVES_REQUEST)
    def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        access.accumulate(self._live(), "Raccumulate", origin, [], target_rank, target, op)
        return started(Activity())

    @handled("Win.Accumulate", _FETCHES | _GIVES_REQUEST)
    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        access.accumulate(
            self._live(), "Rget_accumulate", origin, [result], target_rank, target, op
        )
        return started(Activity())

    @handled("Win.Fence")
    def Fence(self, assertion: int = 0) -> None:
        epochs.fence(self._live(), assertion)
        catch_up()

    @handled("Win.Start")
    def Start(self, group: Group, assertion: int = 0) -> None:
        epochs.start(self._live(), Group._ids_of(group))
        catch_up()

    @handled("Win.Complete")
    def Complete(self) -> None:
        epochs.complete(self._live())
        catch_up()

    @handled("Win.Post")
    def Post(self, group: Group, assertion: int = 0) -> None:
        epochs.post(self._live(), Group._ids_of(group))

    @handled("Win.Wait", True)
    def Wait(self) -> bool:
        epochs.end_exposure(self._live(), "Wait", may_wait=True)
        catch_up()
        return True

    @handled("Win.Wait", False)
    def Test(self) -> bool:
        has_ended = epochs.end_exposure(self._live(), "Test", may_wait=False)
        catch_up()
        return has_ended

    @handled("Win.Lock")
    def Lock(self, rank: int, lock_type: int = c.LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        epochs.lock(self._live(), rank, lock_type, assertion)
        catch_up()

    @handled("Win.Unlock")
    def Unlock(self, rank: int) -> None:
        epochs.unlock(self._live(), rank)
        catch_up()

    @handled("Win.Lock_all")
    def Lock_all(self, assertion: int = 0) -> None:
        epochs.lock_all(self._live(), assertion)
        catch_up()

    @handled("Win.Unlock_all")
    def Unlock_all(self) -> None:
        epochs.unlock_all(self._live())
        catch_up()

    @handled("Win.Flush")
    def Flush(self, rank: int) -> None:
        epochs.flush(self._live(), "Flush", rank)
        catch_up()

    @handled("Win.Flush")
    def Flush_local(self, rank: int) -> None:
        epochs.flush(self._live(), "Flush_local", rank)
        catch_up()

    @handled("Win.Flush_all")
    def Flush_all(self) -> None:
        epochs.flush_all(self._live(), "Flush_all")
        catch_up()

    @handled("Win.Flush_all")
    def Flush_local_all(self) -> None:
        epochs.flush_all(self._live(), "Flush_local_all")
        catch_up()

    @handled("Win.Sync")
    def Sync(self) -> None:
        self._live().memory.sync()
        catch_up()

    def Get_group(self) -> Group:
        return Group._from_ids(self._live().comm.group)

    def Get_name(self) -> str:
        return self._object.name if self._object else "MPI_WIN_NULL"

    def Set_name(self, name: str) -> None:
        state = self._live()
        state.name = text(name, "a name")
        state.comm.name = state.name or state.comm.name

    def Get_info(self) -> Info:
        return Info.Create(self._live().hints)

    def Set_info(self, info: Info) -> None:
        self._live().hints.update(info.items())

    group = property(Get_group)
    name, info = property(Get_name, Set_name), property(Get_info, Set_info)

    @property
    def group_size(self) -> int:
        return self._live().size

    @property
    def group_rank(self) -> int:
        return self._live().comm.rank

    @property
    def attrs(self) -> tuple[int, int, int]:
        state = self._live()
        return state.base, len(state.local), state.units[state.comm.rank]

    @property
    def flavor(self) -> int:
        return self._live().flavor

    @property
    def model(self) -> int:
        self._live()
        return c.WIN_UNIFIED

    def _predefined_attribute(self, keyval: int) -> Any:
        keys = c.WIN_BASE, c.WIN_SIZE, c.WIN_DISP_UNIT, c.WIN_CREATE_FLAVOR, c.WIN_MODEL
        return (*self.attrs, self.flavor, self.model)[keys.index(keyval)]

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live().errhandler or ERRORS_RETURN)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """It is only kept: errors are exceptions whichever handler is set."""
        state = self._live()
        errhandler._live()
        state.errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            raise MPIException(errorcode, "the program called its error handler")

    Create_errhandler = refusing("Win", "error handlers of the program's own")


WIN_NULL = Win._predefined("WIN_NULL", None)
