"""Blocking calls on plain NumPy arrays, with little between them and MPI.

They put the same traffic on the link as the general path, which other ranks may be taking. Whatever
is unusual, slow or wrong is left to that path.
"""

import os
import time
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.ops import OPS_BY_NAME
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import WILDCARD, Arrival, Lane, Transfer
from rankmesh.engines.mpi.library import DATATYPES, OPS
from rankmesh.engines.network.delegation import extent_of, suits_library
from rankmesh.engines.network.engine import NetworkEngine, ballot_for
from rankmesh.engines.network.transfers import NetworkTransfer

_TESTS_PER_YIELD = range(20)
_LONGEST_STAY = 0.002  # Here, nothing looks out for a lost rank or a timeout.
_MOST_PLANS = 1024
_NOTHING = np.empty(0)


class _Plan(NamedTuple):
    record: bytes
    ballot: bytes
    shape: tuple[int, ...]  # Of the result.


def _is_plain(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.carray and x.dtype.isbuiltin == 1


def _ends_soon(request: Any) -> bool:
    test, deadline = request.Test, 0.0
    while True:
        for _ in _TESTS_PER_YIELD:
            if test():
                return True
        now = time.monotonic()
        deadline = deadline or now + _LONGEST_STAY
        if now > deadline:
            return False
        os.sched_yield()


class MpiShortcuts:
    """Each method returns NotImplemented if the general path is to make the call."""

    def __init__(self, engine: NetworkEngine) -> None:
        self._engine = engine
        self._mailbox = engine.mailbox
        self._process = engine.job.process
        self._plans: dict[object, _Plan | None] = {}
        self._record = b""  # Of the latest call.
        self._tally = np.empty(4, np.int64)
        self._barrier = ballot_for(_native.write_record(Call(Kind.barrier))).tobytes()
        self._limit = engine.settings.max_message_bytes

    def _library(self) -> Any:
        """MPI's communicator, if a collective can start on it at once."""
        mailbox, engine = self._mailbox, self._engine
        if engine.line or mailbox.is_troubled or self._process.forked or not engine.votes:
            return None
        return mailbox.library and mailbox.library.comm  # type: ignore[attr-defined]

    def _plan(self, kind: Kind, x: Array, op: Op, root: int, has_out: bool) -> _Plan | None:
        key = kind, x.shape, x.dtype, op, root, has_out
        try:
            plan = self._plans[key]
        except KeyError:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(kind, x, op, root, has_out)
        self._record = plan.record if plan else b""
        return plan

    def _make_plan(self, kind: Kind, x: Array, op: Op, root: int, has_out: bool) -> _Plan | None:
        engine, shape = self._engine, x.shape
        size = engine.size
        if kind not in (Kind.all_reduce, Kind.broadcast):
            if not shape or (kind is not Kind.all_gather and shape[0] % size):
                return None
            lengths = {Kind.all_gather: shape[0] * size, Kind.reduce_scatter: shape[0] // size}
            shape = (lengths.get(kind, shape[0]), *shape[1:])
        if x.dtype.kind not in "biufc" or x.nbytes * size > self._limit or op is Op.mean:
            return None
        out = buffer_of(np.broadcast_to(np.zeros((), x.dtype), shape)) if has_out else None
        call = Call(kind, x=buffer_of(x), out=out, op=op, root=root)
        record = _native.write_record(call)
        extent = extent_of([record], size)
        if not suits_library(engine.network.link, call, extent, size, engine.settings):
            return None
        return _Plan(record, ballot_for(record).tobytes(), shape)

    def _agree(self, comm: Any, ballot: bytes) -> bool:
        tally, request = self._tally, None
        try:
            request = comm.Iallreduce((ballot, MPI.INT64_T), (tally, MPI.INT64_T), MPI.MAX)
            if _ends_soon(request) and tally.tobytes() == ballot:
                return True
        except BaseException as error:
            self._give_up(request, error)
            raise
        self._engine.cast = request, tally
        return False

    def _finish(self, owner: Any, request: Any, out: Array) -> Any:
        try:
            has_ended = _ends_soon(request)
        except BaseException as error:
            self._give_up(request, error)
            raise
        turn = self._mailbox.turns
        self._mailbox.turns = turn + 1
        if has_ended:
            return out
        return owner._linger(self._engine.follow_as(self._record, request, turn), None, out)

    def _give_up(self, request: Any, reason: BaseException) -> None:
        self._engine.poison(reason)
        if request:
            self._engine.follow(request, self._mailbox.turns, is_flowing=False)

    def _prepare(self, kind: Kind, x: Any, op: Op, out: Any) -> tuple[Any, Array]:
        """MPI's communicator and the result's array, once the ranks agree."""
        comm = self._library()
        plan = comm and _is_plain(x) and self._plan(kind, x, op, 0, out is not None)
        if not plan:
            return None, _NOTHING
        if out is None:
            try:
                out = np.empty(plan.shape, x.dtype)
            except MemoryError:
                return None, _NOTHING
        elif not (_is_plain(out) and out.shape == plan.shape and out.dtype == x.dtype) or (
            not (x is out and kind is Kind.all_reduce) and np.may_share_memory(x, out)
        ):
            return None, _NOTHING
        is_unchecked = op is not Op.none and not self._engine.settings.check
        return comm if is_unchecked or self._agree(comm, plan.ballot) else None, out

    def barrier(self, owner: Any) -> Any:
        comm = self._library()
        if not (comm and self._agree(comm, self._barrier)):
            return NotImplemented
        self._mailbox.turns += 1
        return None

    def all_reduce(self, owner: Any, x: Any, name: Any, out: Any) -> Any:
        op = OPS_BY_NAME.get(name) if type(name) is str else None
        comm, out = self._prepare(Kind.all_reduce, x, op, out) if op else (None, None)
        if not (comm and op):
            return NotImplemented
        datatype = DATATYPES[x.dtype]
        source = MPI.IN_PLACE if x is out else (x, datatype)
        return self._finish(owner, comm.Iallreduce(source, (out, datatype), OPS[op]), out)

    def reduce_scatter(self, owner: Any, x: Any, name: Any, out: Any) -> Any:
        op = OPS_BY_NAME.get(name) if type(name) is str else None
        comm, out = self._prepare(Kind.reduce_scatter, x, op, out) if op else (None, None)
        if not (comm and op):
            return NotImplemented
        datatype = DATATYPES[x.dtype]
        request = comm.Ireduce_scatter_block((x, datatype), (out, datatype), OPS[op])
        return self._finish(owner, request, out)

    def all_gather(self, owner: Any, x: Any, out: Any) -> Any:
        comm, out = self._prepare(Kind.all_gather, x, Op.none, out)
        if not comm:
            return NotImplemented
        return self._finish(owner, comm.Iallgather((x, MPI.BYTE), (out, MPI.BYTE)), out)

    def all_to_all(self, owner: Any, x: Any, out: Any) -> Any:
        comm, out = self._prepare(Kind.all_to_all, x, Op.none, out)
        if not comm:
            return NotImplemented
        return self._finish(owner, comm.Ialltoall((x, MPI.BYTE), (out, MPI.BYTE)), out)

    def broadcast(self, owner: Any, x: Any, root: Any, out: Any) -> Any:
        comm, engine = self._library(), self._engine
        if not (comm and type(root) is int and 0 <= root < engine.size and _is_plain(out)):
            return NotImplemented
        plan = self._plan(Kind.broadcast, out, Op.none, root, True)
        if not (plan and (root != engine.rank or x is out) and self._agree(comm, plan.ballot)):
            return NotImplemented
        return self._finish(owner, comm.Ibcast((out, MPI.BYTE), root), out)

    def send(self, owner: Any, x: Any, dest: Any, tag: Any) -> Any:
        is_plain = _is_plain(x) and not x.dtype.hasobject and x.nbytes <= self._limit
        if not (is_plain and self._is_rank(dest) and type(tag) is int and 0 <= tag < 2**62):
            return NotImplemented
        return self._see_through(owner, self._engine.send(buffer_of(x), dest, tag, Lane.USER), x)

    def recv(self, owner: Any, source: Any, tag: Any, out: Any, any_: Any) -> Any:
        if not (
            _is_plain(out)
            and not out.dtype.hasobject
            and out.nbytes <= self._limit
            and (source is any_ or self._is_rank(source))
            and (tag is any_ or (type(tag) is int and 0 <= tag < 2**62))
        ):
            return NotImplemented
        source, tag = WILDCARD if source is any_ else source, WILDCARD if tag is any_ else tag
        receive = self._engine.receive(buffer_of(out), source, tag, Lane.USER)
        self._see_through(owner, receive, out)
        return out

    def _is_rank(self, rank: Any) -> bool:
        return type(rank) is int and 0 <= rank < self._engine.size

    def _see_through(self, owner: Any, transfer: Transfer[Arrival], array: Array) -> None:
        assert isinstance(transfer, NetworkTransfer)
        if transfer.outcome is None:
            try:
                self._engine.network.wait([transfer], _LONGEST_STAY, True)
            except BaseException as error:
                transfer.abandon(error)
                raise
        if not isinstance(transfer.outcome, Arrival):
            owner._linger(transfer, None, array)
