"""The collective steps that open a window and close it, for `Window` and for `MPI.Win`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh._native import Family, Kind, WindowLayout
from rankmesh.buffers.dtypes import Array
from rankmesh.comm.communicator import Communicator
from rankmesh.core.methods import planned
from rankmesh.core.plans import CollectivePlan, Plan
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.engines.network.transports.base import mpi_tolerates_losses
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.team_engine import TeamEngine
from rankmesh.engines.windows.contract import EngineWindow
from rankmesh.engines.windows.shm import ShmWindow, ShmWindowEngine
from rankmesh.errors import UnsupportedError

if TYPE_CHECKING:
    from rankmesh.engines.contract import Engine

UNBOUNDED = 2**63 - 1  # The size of a part whose offsets are addresses.
_ALIGNMENT = 4096


class WindowCommunicator(Communicator):
    """A window's own traffic. Its barriers have names, so that none passes for another."""

    @planned(Family.arrays, kind=Kind.barrier, purpose=Purpose.fence)
    def fence(self) -> Plan:
        return self._barrier_for(Purpose.fence)

    @planned(Family.arrays, kind=Kind.barrier, purpose=Purpose.free)
    def meet_to_free(self) -> Plan:
        return self._barrier_for(Purpose.free)

    def _barrier_for(self, purpose: Purpose) -> Plan:
        return CollectivePlan(self._live(), self._stall_timeout, Call(Kind.barrier, purpose))


class Part(NamedTuple):
    """What a rank brings to a window."""

    call: str  # As a report shows it. It must be the same on all ranks.
    nbytes: int
    detail: Any = None  # For the other ranks to know.
    memory: Array | None = None  # The program's own bytes, if the window is not to allocate.


class OpenWindow(NamedTuple):
    comm: WindowCommunicator
    memory: EngineWindow
    details: Sequence[Any]  # Each rank's.

    def close(self, is_collective: bool = True) -> None:
        """Even if the other ranks fail to come, this one has let go afterwards."""
        has_met = False
        try:
            if is_collective:
                self.comm.meet_to_free()
                has_met = True
        finally:
            self.memory.release(has_met)
            self.comm.free()


def open_window(
    comm: Communicator, make_part: Callable[[], Part], *, is_contiguous: bool = False
) -> OpenWindow:
    """If `make_part` raises, the other ranks are told.

    If it `is_contiguous`, each part follows the last in shared memory, whatever the engine. The
    ranks must then be of one host.
    """
    engine = comm._engine_for(Kind.all_gather, Purpose.window)
    is_on_one_host = isinstance(engine, ShmEngine) or is_contiguous
    if not is_on_one_host and not engine.name.endswith("mpi"):
        raise UnsupportedError(
            f"there are no windows on {comm.name!r}, whose engine is {engine.name}: they need "
            "ranks that share memory on one host, or MPI between the hosts. Start the job with "
            "mpiexec, or use split_by_host()"
        )
    if not is_on_one_host and mpi_tolerates_losses():
        raise UnsupportedError(
            f"there are no windows on {comm.name!r}, since MPI's own do not outlive a lost rank. "
            "Start the job without --with-ft, or use split_by_host()"
        )
    with comm._refusing(Kind.all_gather, Purpose.window):
        call, nbytes, detail, own = make_part()
        allocates = own is None and nbytes != UNBOUNDED
        if allocates:
            _require_room(nbytes)
        if allocates and not is_on_one_host:
            own = np.zeros(nbytes, np.uint8)
    address = 0 if own is None else own.ctypes.data
    wishes, sites = comm._exchange(Purpose.window, (call, nbytes, address, detail))
    calls, sizes, addresses, details = zip(*wishes, strict=True)
    if len(set(calls)) > 1:
        raise comm._discord("ranks", dict(enumerate(calls)), sites)
    if not is_on_one_host:
        return OpenWindow(*_open_on_mpi(comm, sizes, own), details)
    layout = WindowLayout(sizes, () if allocates else addresses, 1 if is_contiguous else _ALIGNMENT)
    return OpenWindow(*_open_on_shm(comm, engine, sizes, layout), details)


def _require_room(nbytes: int) -> None:
    """The shared file is sparse, so a part that cannot fit would fail only once it is filled."""
    if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(f"a window of {nbytes} bytes is more than this host's memory")


def _open_on_shm(
    comm: Communicator, parent: Engine, sizes: Sequence[int], layout: WindowLayout
) -> tuple[WindowCommunicator, EngineWindow]:
    assert isinstance(parent, TeamEngine)
    identity = comm._next_identity("window")
    engine = ShmWindowEngine(parent.job, parent.slots, identity, parent.message_team)
    engine.descend_from(parent)
    engine.label = f"{comm.name}/window"
    own = WindowCommunicator(engine, identity)
    with own._refusing(Kind.all_gather, Purpose.window):
        memory = ShmWindow(engine, sizes, own._next_identity("region"), layout)
    own._objects(Kind.all_gather, None, purpose=Purpose.window)
    return own, memory


def _open_on_mpi(
    comm: Communicator, sizes: Sequence[int], memory: Array | None
) -> tuple[WindowCommunicator, EngineWindow]:
    from rankmesh.engines.network.transfer import TransportEngine
    from rankmesh.engines.windows.mpi import MpiWindow

    own = WindowCommunicator(*comm._derive("window", range(comm.size)))
    assert isinstance(own._engine, TransportEngine)
    return own, MpiWindow(own._engine, sizes, memory)
