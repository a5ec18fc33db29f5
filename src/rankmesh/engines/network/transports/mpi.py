"""A transport on MPI. Only non-blocking calls carry traffic, so that any wait can be cut short."""

import functools
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

from mpi4py import MPI
from mpi4py.run import set_abort_status

from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.engines.network.transports.base import (
    FRAME_BYTES,
    LAST_FRAME,
    Handle,
    Library,
    OnError,
    OnFrame,
    OnLoss,
    Then,
    Transport,
    keep_for_good,
)
from rankmesh.engines.network.transports.mpi_collectives import MpiLibrary, gives_numpys_result
from rankmesh.errors import UnsupportedError

_FRAME_TAG = 0
# With the network down, MPI_Abort hangs. A launcher still reacts to a rank that a signal kills.
_SECONDS_FOR_ABORT = 4
_TESTS_PER_YIELD = range(20)
_LEVELS = {
    MPI.THREAD_SINGLE: "SINGLE",
    MPI.THREAD_FUNNELED: "FUNNELED",
    MPI.THREAD_SERIALIZED: "SERIALIZED",
}


@functools.cache
def _call_before_finalize(function: Callable[[], None]) -> None:
    """MPI.Finalize starts by deleting the attributes of COMM_SELF."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: function()), None)


class MpiTransport(Transport):
    name = "mpi"
    is_polled = True
    aborts_all = True
    has_fast_collectives = True

    def __init__(self, comm: MPI.Intracomm, on_finalize: Callable[[], None]) -> None:
        if level := _LEVELS.get(MPI.Query_thread()):
            raise UnsupportedError(
                f"the MPI library grants MPI_THREAD_{level}, and the mpi engine needs "
                "MPI_THREAD_MULTIPLE: leave mpi4py.rc.thread_level at 'multiple', or use "
                "engine='gloo'"
            )
        super().__init__(comm.rank, comm.size)
        self._comm = comm.Dup()
        self._parent = comm.Dup()  # Making a communicator may use its parent's tags.
        for each in (self._comm, self._parent):
            each.Set_errhandler(MPI.ERRORS_RETURN)
        self._tags: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self._frame = bytearray(FRAME_BYTES)
        self._next_frame: MPI.Request | None = None
        self._status = MPI.Status()
        self._posted: deque[MPI.Request] = deque()
        self._followed: dict[Then, list[Handle]] = {}
        self._open_peers = len(self.peers)
        self._is_handling_news = self._is_closing = self._is_closed = False
        _call_before_finalize(on_finalize)

    def listen(self, on_frame: OnFrame, on_loss: OnLoss, on_error: OnError) -> None:
        # When a rank is lost, MPI's launcher ends the job.
        self._on_frame, self._on_error = on_frame, on_error

    def post(self, peer: int, frame: bytes) -> None:
        if not self._is_closing:
            self._post(peer, frame)

    def _post(self, peer: int, frame: bytes) -> None:
        request = self._comm.Isend([frame, MPI.BYTE], peer, _FRAME_TAG)
        if not request.Test():
            self._posted.append(request)

    def push(self, peer: int, message_id: int, part: Array) -> Handle:
        return self._comm.Issend([part, MPI.BYTE], peer, 1 + message_id % self._tags)

    def pull(self, peer: int, message_id: int, part: Array) -> Handle:
        return self._comm.Irecv([part, MPI.BYTE], peer, 1 + message_id % self._tags)

    def follow(self, handle: Handle, then: Then) -> None:
        self._followed.setdefault(then, []).append(handle)

    def ends_soon(self, handle: Handle) -> bool:
        test, deadline = handle.Test, 0.0
        while True:
            for _ in _TESTS_PER_YIELD:
                if test():
                    return True
            now = time.monotonic()
            deadline = deadline or now + self.poll_seconds()
            if now > deadline:
                return False
            os.sched_yield()

    def poll(self) -> bool:
        if self._is_closed:
            return False
        try:
            self._take_frames()
            while self._posted and self._posted[0].Test():  # Any test advances them all.
                self._posted.popleft()
            if self._followed:
                # Each test moves a little of a large message, so little else should come between.
                tests = range(max(len(_TESTS_PER_YIELD) // len(self._followed), 1))
                for then, handles in list(self._followed.items()):
                    self._check(then, handles, tests)
        except BaseException as error:
            # A request that has ended tests true again, so Ctrl-C at other times loses nothing.
            if self._is_handling_news:
                self._is_handling_news = False
                self._on_error(error)
            raise
        return bool(self._posted or self._followed)

    def _take_frames(self) -> None:
        # MPICH 5.0 on UCX loses messages that a posted receive from any source should match.
        comm, status = self._comm, self._status
        while self._next_frame is not None or comm.Iprobe(MPI.ANY_SOURCE, _FRAME_TAG, status):
            self._is_handling_news = True
            if self._next_frame is None:
                self._next_frame = comm.Irecv((self._frame, MPI.BYTE), status.source, _FRAME_TAG)
            if has_ended := self._next_frame.Test():
                self._next_frame = None
                if self._frame[0] == LAST_FRAME[0]:
                    self._open_peers -= 1
                else:
                    self._on_frame(self._frame)
            self._is_handling_news = False
            if not has_ended:
                return

    def _check(self, then: Then, handles: list[Handle], tests: range) -> None:
        while handles:
            failure, test = None, handles[0].Test
            try:
                for _ in tests:
                    if test():
                        break
                else:
                    return
            except MPI.Exception as error:
                failure = error
            self._is_handling_news = True
            del handles[0]
            then(failure)
            self._is_handling_news = False
        del self._followed[then]

    def performs(self, kind: Kind, op: Op, dtype: DType, is_even: bool) -> bool:
        return op is Op.none or (kind is not Kind.exclusive_scan and gives_numpys_result(op, dtype))

    def make_library(self, members: Sequence[int], identity: bytes) -> Library | None:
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

    def close(self) -> None:
        with self.lock:
            self._is_closing = True
            for peer in self.peers:
                self._post(peer, LAST_FRAME)
        while self._open_peers or self._posted:
            with self.lock:
                self.poll()
            os.sched_yield()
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
        self._is_closing = self._is_closed = True
        signal.alarm(_SECONDS_FOR_ABORT)
        set_abort_status(code)
