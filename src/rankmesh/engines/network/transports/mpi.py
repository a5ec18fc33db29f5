"""A transport on MPI. Only non-blocking calls carry traffic, so that any wait can be cut short."""

import ctypes
import functools
import os
import signal
from collections.abc import Callable, Sequence
from typing import NoReturn

from mpi4py import MPI
from mpi4py.run import set_abort_status

from rankmesh._native import Kind, Link, Op, Process
from rankmesh.buffers.dtypes import DType
from rankmesh.engines.network.transports.base import (
    Handle,
    Library,
    OnLoss,
    Then,
    Transport,
    keep_for_good,
    mpi_tolerates_losses,
)
from rankmesh.engines.network.transports.mpi_collectives import MpiLibrary, gives_numpys_result
from rankmesh.engines.shm.job import flush_output
from rankmesh.errors import UnsupportedError

_LINK_FUNCTIONS = ("MPI_Improbe", "MPI_Imrecv", "MPI_Test", "MPI_Get_count")
# With the network down, MPI_Abort hangs. A launcher still reacts to a rank that a signal kills.
_SECONDS_FOR_ABORT = 4
_TESTS_PER_POLL = 20
_CLOSING_NAP = 0.0002
_LEVELS = {
    MPI.THREAD_SINGLE: "SINGLE",
    MPI.THREAD_FUNNELED: "FUNNELED",
    MPI.THREAD_SERIALIZED: "SERIALIZED",
}


@functools.cache
def _call_before_finalize(function: Callable[[], None]) -> None:
    """MPI.Finalize starts by deleting the attributes of COMM_SELF."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: function()), None)


def _make_link(comm: MPI.Intracomm) -> Link:
    library = ctypes.CDLL(MPI.__file__)  # Looking in it also finds what it has loaded.
    # Open MPI 5.0 aborts if a send fails after it has been buffered and reported as complete.
    names = "MPI_Issend" if mpi_tolerates_losses() else "MPI_Isend", *_LINK_FUNCTIONS
    functions = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    status = MPI.Status()
    status.source = marker = 0x5A5A5A
    source_index = status.tomemory().cast("B").cast("i").tolist().index(marker)
    handles: tuple[int, int] = comm.handle, MPI.BYTE.handle
    losses = [MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING] * mpi_tolerates_losses()
    return Link.on_mpi(
        comm.rank, comm.size, functions, *handles, MPI.ANY_SOURCE, source_index, losses
    )


class MpiTransport(Transport):
    name = "mpi"
    aborts_all = True

    def __init__(self, comm: MPI.Intracomm, on_finalize: Callable[[], None]) -> None:
        if level := _LEVELS.get(MPI.Query_thread()):
            raise UnsupportedError(
                f"the MPI library grants MPI_THREAD_{level}, and the mpi engine needs "
                "MPI_THREAD_MULTIPLE: leave mpi4py.rc.thread_level at 'multiple', or use "
                "engine='gloo'"
            )
        super().__init__(comm.rank, comm.size)
        self.tolerates_losses = mpi_tolerates_losses()
        self._on_loss: OnLoss = lambda peer: None
        self._comm = comm.Dup()
        self._parent = comm.Dup()  # Making a communicator may use its parent's tags.
        for each in (self._comm, self._parent):
            each.Set_errhandler(MPI.ERRORS_RETURN)
        if self.tolerates_losses:
            self._connect_all()
        self._tags: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.link = _make_link(self._comm)
        self._followed: dict[Then, Handle] = {}
        # By identity. Each keeps its communicator, since MPICH would give the number of a freed one
        # to a later window, and take the two windows for one.
        self._windows: dict[bytes, tuple[MPI.Intracomm, Sequence[MPI.Win]]] = {}
        self._is_closed = False
        _call_before_finalize(on_finalize)

    def listen(self, process: Process, on_loss: OnLoss) -> None:
        """Without fault tolerance, MPI's launcher ends the job when a rank is lost."""
        self._on_loss = on_loss

    def _connect_all(self) -> None:
        """Open MPI 5.0 crashes if its first message to a rank comes after that rank's death."""
        for distance in range(1, self.size):
            after, before = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            self._parent.Sendrecv(b"", after, recvbuf=bytearray(), source=before)

    def _find_losses(self) -> None:
        # Until a loss is acknowledged, no probe for any source succeeds.
        if self._is_closed or self._comm.Ack_failed() == len(self.lost):
            return
        failed, everyone = self._comm.Get_failed(), self._comm.Get_group()
        for peer in set(failed.Translate_ranks(None, everyone)) - self.lost:
            self.lost.add(peer)
            self.link.note_lost(peer)
            self._on_loss(peer)
        failed.Free()
        everyone.Free()

    def follow(self, handle: Handle, then: Then) -> None:
        self._followed[then] = handle

    def poll(self) -> bool:
        if self.tolerates_losses:
            self._find_losses()
        # Each test moves a little of a large message, so little else should come between.
        tests = range(max(_TESTS_PER_POLL // (len(self._followed) or 1), 1))
        for then, handle in [] if self._is_closed else list(self._followed.items()):
            failure = None
            try:
                if not any(handle.Test() for _ in tests):
                    continue
            except MPI.Exception as error:
                failure = error
            then(failure)  # A request that has ended tests true again, so Ctrl-C loses nothing.
            del self._followed[then]
        return bool(self._followed) and not self._is_closed

    def performs(self, kind: Kind, op: Op, dtype: DType, is_even: bool) -> bool:
        return op is Op.none or (kind is not Kind.exclusive_scan and gives_numpys_result(op, dtype))

    def make_library(self, members: Sequence[int], identity: bytes) -> Library | None:
        if self.tolerates_losses:  # A loss could fail its making on some members only.
            return None
        whole = self._parent.Get_group()
        group = whole.Incl(members)
        try:
            # The tag only tells apart communicators that are being made at the same moment.
            return MpiLibrary(
                self._parent.Create_group(group, int.from_bytes(identity) % self._tags)
            )
        except MPI.Exception:  # MPICH has room for about 2,000, and fails on all members alike.
            return None
        finally:
            group.Free()
            whole.Free()

    def keep_windows(self, identity: bytes, comm: MPI.Intracomm, *windows: MPI.Win) -> None:
        """It serves them while the program computes. All members hold `Lock_all` on each."""
        self._windows[identity] = comm, windows
        self.link.note_windows(True)

    def free_windows(self, identity: bytes) -> None:
        """Blocks until all members have called it, without `lock`."""
        comm, windows = self._windows.pop(identity)
        for window in windows:
            window.Unlock_all()
            window.Free()
        comm.Free()
        self.link.note_windows(bool(self._windows))

    def close(self, process: Process) -> None:
        for identity in sorted(self._windows):  # In the same order on all ranks.
            self.free_windows(identity)
        self.link.finish(1)
        while self.link.open_peers or self.link.is_busy:
            self.link.serve(process, _CLOSING_NAP)
            if self.tolerates_losses:
                self._find_losses()
        self.link.close()
        with self.lock:
            self.poll()
            self._is_closed = True
            if self._followed:
                keep_for_good(self._followed)
            self._comm.Free()
            self._parent.Free()

    def abort(self, code: int) -> NoReturn:
        signal.alarm(_SECONDS_FOR_ABORT)
        MPI.COMM_WORLD.Abort(code)

    def desert(self, code: int) -> None:
        # MPI is to take it for lost. An abort would end all ranks, and Open MPI 5.0.11 does not
        # tell the ranks of its own host of one that merely exits.
        if self.tolerates_losses:
            flush_output()
            os.kill(os.getpid(), signal.SIGKILL)
        self._is_closed = True
        self.link.close()
        signal.alarm(_SECONDS_FOR_ABORT)
        set_abort_status(code)
