"""`to_mpi4py`: a communicator of the MPI library that started the job, for compiled libraries."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankmesh._native import Kind
from rankmesh.diagnostics.calls import Purpose
from rankmesh.errors import Error, UnsupportedError

if TYPE_CHECKING:
    from rankmesh.comm.communicator import Communicator

Shaping = Callable[[Any], Any]
"""From a plain mpi4py communicator, makes one with a topology or with two sides."""

# By the `origin` of a world's engines: what gives a private mpi4py communicator of that world.
mpi_worlds: weakref.WeakKeyDictionary[object, Callable[[], Any]] = weakref.WeakKeyDictionary()


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.comm: Any = None


def _forget(comm: Any, keyval: int, kept: _Kept) -> None:
    kept.comm = None


def _mpi_world_of(comm: "Communicator") -> Any:
    engine = comm._live()
    if engine.origin not in mpi_worlds:
        raise UnsupportedError(
            f"to_mpi4py needs ranks that MPI has joined, and those of {comm.name!r} are not. "
            "Start the program with the launcher of mpi4py's MPI library, as in "
            "`mpiexec -n 4 python script.py`; rankmesh.world() works there as it does here"
        )
    with comm._refusing(Kind.all_gather, Purpose.to_mpi4py):
        world = mpi_worlds[engine.origin]()
        mpi = sys.modules["mpi4py.MPI"]
        if mpi.Is_finalized():
            raise Error("to_mpi4py needs MPI, and the program has already called MPI.Finalize")
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE and not mpi.Is_thread_main():
            raise UnsupportedError(
                "MPI was started without MPI_THREAD_MULTIPLE, so only the thread that started it "
                "can call to_mpi4py"
            )
    if max(engine.members) >= world.size:
        raise UnsupportedError(f"{comm.name!r} has spawned processes, which MPI has not joined")
    return world


def _make(comm: "Communicator", shape: Shaping | None) -> Any:
    world = _mpi_world_of(comm)
    # MPI would wait in silence for a rank that makes another call, or has gone.
    comm._exchange(Purpose.to_mpi4py, None)
    mpi, whole = sys.modules["mpi4py.MPI"], world.Get_group()
    group = whole.Incl(comm._engine.members)
    try:
        # The tag tells apart those that threads are making at the same moment.
        tags = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) or 32767
        plain = world.Create_group(group, int.from_bytes(comm._identity) % tags)
    finally:
        group.Free()
        whole.Free()
    if shape is None:
        return plain
    try:
        return shape(plain)
    finally:
        plain.Free()


def export(comm: "Communicator", shape: Shaping | None) -> Any:
    comm._live()
    kept: _Kept = vars(comm).setdefault("_exported", _Kept())
    with kept.lock:
        if kept.comm is None:
            made = _make(comm, shape)
            made.Set_name(comm.name)
            # The program may free it through any handle. A freed key lasts while it is in use.
            keyval = made.Create_keyval(delete_fn=_forget)
            made.Set_attr(keyval, kept)
            made.Free_keyval(keyval)
            kept.comm = made
        return kept.comm
