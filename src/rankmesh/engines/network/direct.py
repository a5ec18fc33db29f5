"""Blocking collectives on whole, contiguous arrays, with little between them and the library.

They put the same traffic on the link as `NetworkEngine.collective`, which other ranks may be using.
Whatever is unusual, slow or wrong is left to that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import Form, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import Arrival, Transfer
from rankmesh.engines.network.ballots import ballot_for
from rankmesh.engines.network.delegation import extent_of
from rankmesh.engines.network.link import Start, keep_for_good

if TYPE_CHECKING:
    from rankmesh.engines.network.engine import NetworkEngine

_MOST_BINDINGS = 1024
_KINDS = (Kind.all_reduce, Kind.broadcast, Kind.all_gather, Kind.all_to_all, Kind.reduce_scatter)
_DONE = Arrival()


class _Binding(NamedTuple):
    """The library's collective for one record."""

    ballot: Array | None  # None if the call is not compared.
    form: Form  # Of the result.
    start: Start
    fold: Op | None  # What is left to do of a reduce_scatter, whose pieces are only exchanged.


class DirectCollectives:
    def __init__(self, engine: NetworkEngine) -> None:
        self._engine = engine
        self._mailbox = engine.mailbox
        self._process = engine.job.process
        self._ends_soon = engine.network.link.ends_soon
        self._bindings: dict[bytes, _Binding | None] = {}
        self._tally = np.empty(4, np.int64)
        self._barrier = ballot_for(_native.write_record(Call(Kind.barrier)))
        self._vote: Callable[[Array], Transfer[Arrival] | None] | None = None

    def _can_start(self) -> bool:
        if (
            self._engine.line
            or self._engine.cast
            or self._mailbox.is_troubled
            or self._process.forked
        ):
            return False
        if self._vote is None:
            self._vote = self._find_vote()
        return True

    def _find_vote(self) -> Callable[[Array], Transfer[Arrival] | None] | None:
        """It fills the tally, or returns the transfer that will."""
        engine, tally, library = self._engine, self._tally, self._mailbox.library
        hosts, ends_soon = engine.hosts, self._ends_soon
        if hosts and len(hosts.ranks) == 1:
            inner, result = hosts.inner, buffer_of(tally)
            call = Call(Kind.all_reduce, x=result, out=result, op=Op.max)

            def vote_on_host(ballot: Array) -> Transfer[Arrival] | None:
                tally[...] = ballot
                operation = inner.team.run_collective(call)
                return None if operation is None else inner.resume(operation)

            return vote_on_host
        if hosts or not (library and engine.votes and engine.has_quick_vote(self._mailbox.turns)):
            return None
        start = library.bind(Kind.all_reduce, Op.max, 0, tally.dtype)

        def vote_in_library(ballot: Array) -> Transfer[Arrival] | None:
            handle = start(ballot, tally)
            if ends_soon(handle):
                return None
            return engine.follow(
                lambda: handle, (ballot, tally), self._mailbox.turns, is_flowing=False
            )

        return vote_in_library

    def _agree(self, ballot: Array) -> bool:
        if self._vote is None:
            return False
        pending = self._vote(ballot)
        if pending is None and self._tally.tobytes() == ballot.tobytes():
            return True
        self._engine.cast = ballot, pending, self._tally
        return False

    def _bind(self, call: Call, record: bytes) -> _Binding | None:
        engine, library, array = self._engine, self._mailbox.library, call.x or call.out
        kind, op, size = call.kind, call.op, engine.size
        if not array or kind not in _KINDS or op is Op.mean or engine.network.any_timeout:
            return None
        if call.axis or call.join_axis or call.bounds or call.expected or call.purpose:
            return None
        dtype, shape = array.array.dtype, array.array.shape
        if kind is Kind.all_gather:
            shape = (shape[0] * size, *shape[1:])
        elif kind in (Kind.all_to_all, Kind.reduce_scatter) and shape[0] % size:
            return None
        elif kind is Kind.reduce_scatter:
            shape = (shape[0] // size, *shape[1:])
        if dtype.kind not in "biufc" or (call.out and call.out.array.shape != shape):
            return None
        if not engine.delegates(call, extent_of([record], size), turn=1):
            return None
        assert library
        ballot = ballot_for(record) if op is Op.none or engine.settings.check else None
        form = array.form._replace(shape=shape)
        if kind is not Kind.reduce_scatter:
            return _Binding(ballot, form, library.bind(kind, op, call.root, dtype), None)
        return _Binding(ballot, form, library.bind(Kind.all_to_all, Op.none, 0, dtype), op)

    def run(self, call: Call) -> Arrival | Transfer[Arrival] | None:
        mailbox, kind, source, result = self._mailbox, call.kind, call.x, call.out
        if kind is Kind.barrier:
            return self._run_barrier()
        if call.wants_counts or not (mailbox.library and self._can_start()):
            return None
        if (source and source.mirror) or (result and result.mirror):
            return None
        record = _native.write_record(call)
        try:
            binding = self._bindings[record]
        except KeyError:
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[record] = self._bind(call, record)
        if binding is None:
            return None
        ballot, form, start, fold = binding
        try:
            out = result.array if result else np.empty(form.shape, form.dtype)
            target = out if fold is None else np.empty((self._engine.size, out.size), out.dtype)
        except MemoryError:
            return None
        x = source.array if source else out
        if x is out:
            if not (x.flags.carray and (kind is Kind.all_reduce or kind is Kind.broadcast)):
                return None
        elif (
            kind is Kind.broadcast
            or not (x.flags.c_contiguous and x.flags.aligned and out.flags.carray)
            or np.may_share_memory(x, out)
        ):
            return None

        try:
            if ballot is not None and not self._agree(ballot):
                return None
            handle = start(x, target)
            mailbox.turns += 1
            has_ended = self._ends_soon(handle)
        except BaseException as error:
            self._give_up(error, (x, target, ballot))
            raise

        def finish() -> Arrival:
            if fold:
                _native.fold(out, list(target), fold)
            return _DONE if result else Arrival(out, form)

        if has_ended:
            return finish()
        return self._engine.follow_as(record, handle, (x, target), mailbox.turns - 1, finish)

    def _run_barrier(self) -> Arrival | None:
        try:
            if not (self._can_start() and self._agree(self._barrier)):
                return None
            self._mailbox.turns += 1
        except BaseException as error:
            self._give_up(error, self._barrier)
            raise
        return _DONE

    def _give_up(self, reason: BaseException, arrays: object) -> None:
        keep_for_good((arrays, self._tally))  # The library may still be using them.
        self._engine.poison(reason)
