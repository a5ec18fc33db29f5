"""Blocking calls on plain NumPy arrays, with little between them and the library.

They put the same traffic on the link as the general path, which other ranks may be taking. Whatever
is unusual, slow or wrong is left to that path.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rankmesh import _native
from rankmesh._native import Dtype, Kind, Op, Operation
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.ops import OPS_BY_NAME
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import WILDCARD, Arrival, Lane, NoShortcuts, Transfer
from rankmesh.engines.network.ballots import ballot_for
from rankmesh.engines.network.delegation import extent_of
from rankmesh.engines.network.link import Start, keep_for_good
from rankmesh.engines.network.transfers import NetworkTransfer

if TYPE_CHECKING:
    from rankmesh.engines.network.engine import NetworkEngine

_LONGEST_STAY = 0.01
_MOST_PLANS = 1024
_MOST_TAG = 2**62


class _Plan(NamedTuple):
    record: bytes
    ballot: Array | None  # None if the call is not compared.
    shape: tuple[int, ...]  # Of the result.
    start: Start
    fold: Op | None  # What is left to do of a reduce_scatter, whose pieces are only exchanged.


class Shortcuts(NoShortcuts):
    """Each method returns NotImplemented if the general path is to make the call."""

    def __init__(self, engine: "NetworkEngine") -> None:
        self._engine = engine
        self._mailbox = engine.mailbox
        self._process = engine.job.process
        self._ends_soon = engine.network.link.ends_soon
        self._limit = engine.settings.max_message_bytes
        self._plans: dict[object, _Plan | None] = {}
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
        if hosts and len(hosts.ranks) == 1 and tally.nbytes <= self._limit:
            all_reduce = hosts.inner.shortcuts.all_reduce

            def vote_on_host(ballot: Array) -> Any:
                outcome = all_reduce(self, ballot, "max", tally)
                return None if outcome is tally else outcome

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

    def _linger(self, operation: Operation, *_: object) -> Transfer[Arrival]:
        """Where the native shortcut hands over a vote that takes long."""
        assert self._engine.hosts
        return self._engine.hosts.inner.resume(operation)

    def _agree(self, ballot: Array) -> bool:
        if self._vote is None:
            return False
        pending = self._vote(ballot)
        if pending is None and self._tally.tobytes() == ballot.tobytes():
            return True
        self._engine.cast = ballot, pending, self._tally
        return False

    def _make_plan(self, kind: Kind, op: Op, root: int, x: Array, has_out: bool) -> _Plan | None:
        engine, shape, library = self._engine, x.shape, self._mailbox.library
        size = engine.size
        if kind not in (Kind.all_reduce, Kind.broadcast):
            if not shape or (kind is not Kind.all_gather and shape[0] % size):
                return None
            lengths = {Kind.all_gather: shape[0] * size, Kind.reduce_scatter: shape[0] // size}
            shape = (lengths.get(kind, shape[0]), *shape[1:])
        if x.dtype.kind not in "biufc" or not x.dtype.isnative or x.nbytes * size > self._limit:
            return None
        out = buffer_of(np.broadcast_to(np.zeros((), x.dtype), shape)) if has_out else None
        call = Call(kind, x=buffer_of(x), out=out, op=op, root=root)
        record = _native.write_record(call)
        if op is Op.mean or engine.network.any_timeout:
            return None
        if not engine.delegates(call, extent_of([record], size), turn=1):
            return None
        assert library
        ballot = ballot_for(record) if op is Op.none or engine.settings.check else None
        if kind is not Kind.reduce_scatter:
            return _Plan(record, ballot, shape, library.bind(kind, op, root, x.dtype), None)
        if _native.folded_dtype(buffer_of(x).code, op) is Dtype.none:
            return None
        return _Plan(record, ballot, shape, library.bind(Kind.all_to_all, Op.none, 0, x.dtype), op)

    def _run(self, owner: Any, kind: Kind, op: Any, root: int, x: Any, out: Any) -> Any:
        mailbox = self._mailbox
        if not (type(x) is np.ndarray and x.flags.carray and mailbox.library and self._can_start()):
            return NotImplemented
        dtype = x.dtype
        key = kind._value_, op, root, x.shape, dtype, out is None
        try:
            plan = self._plans[key]
        except KeyError:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            code = OPS_BY_NAME[op] if op else Op.none
            plan = self._plans[key] = self._make_plan(kind, code, root, x, out is not None)
        if plan is None:
            return NotImplemented
        record, ballot, shape, start, fold = plan
        if x is out:
            if kind is not Kind.all_reduce and kind is not Kind.broadcast:
                return NotImplemented
        elif out is not None and not (
            type(out) is np.ndarray
            and out.flags.carray
            and out.shape == shape
            and out.dtype == dtype
            and not np.may_share_memory(x, out)
        ):
            return NotImplemented
        try:
            out = np.empty(shape, dtype) if out is None else out
            target = out if fold is None else np.empty((self._engine.size, out.size), dtype)
        except MemoryError:
            return NotImplemented

        try:
            if ballot is not None and not self._agree(ballot):
                return NotImplemented
            handle = start(x, target)
            mailbox.turns += 1
            has_ended = self._ends_soon(handle)
        except BaseException as error:
            self._give_up(error, (x, target, ballot))
            raise
        if has_ended and fold is None:
            return out

        def finish() -> Any:
            if fold:
                _native.fold(out, list(target), fold)
            return out

        if has_ended:
            return finish()
        rest = self._engine.follow_as(record, handle, (x, target), mailbox.turns - 1, finish)
        return owner._linger(rest, None, out)

    def _give_up(self, reason: BaseException, arrays: object) -> None:
        keep_for_good((arrays, self._tally))  # The library may still be using them.
        self._engine.poison(reason)

    def barrier(self, owner: Any) -> Any:
        try:
            if not (self._can_start() and self._agree(self._barrier)):
                return NotImplemented
            self._mailbox.turns += 1
        except BaseException as error:
            self._give_up(error, self._barrier)
            raise
        return None

    def all_reduce(self, owner: Any, x: Any, op: Any, out: Any) -> Any:
        if type(op) is not str or op not in OPS_BY_NAME:
            return NotImplemented
        return self._run(owner, Kind.all_reduce, op, 0, x, out)

    def reduce_scatter(self, owner: Any, x: Any, op: Any, out: Any, counts: Any) -> Any:
        if type(op) is not str or op not in OPS_BY_NAME or counts is not None:
            return NotImplemented
        return self._run(owner, Kind.reduce_scatter, op, 0, x, out)

    def all_gather(self, owner: Any, x: Any, out: Any) -> Any:
        return self._run(owner, Kind.all_gather, "", 0, x, out)

    def all_to_all(self, owner: Any, x: Any, out: Any, counts: Any, recv_counts: Any) -> Any:
        if counts is not None or recv_counts is not None:
            return NotImplemented
        return self._run(owner, Kind.all_to_all, "", 0, x, out)

    def broadcast(self, owner: Any, x: Any, root: Any, out: Any) -> Any:
        if not self._is_rank(root) or (root == self._engine.rank and x is not out):
            return NotImplemented
        return self._run(owner, Kind.broadcast, "", root, out, out)

    def send(self, owner: Any, x: Any, dest: Any, tag: Any, lane: Lane) -> Any:
        if not (self._is_plain(x) and self._is_rank(dest) and _is_tag(tag)):
            return NotImplemented
        return self._see_through(owner, self._engine.send(buffer_of(x), dest, tag, lane))

    def recv(self, owner: Any, source: Any, tag: Any, out: Any, any_: Any, lane: Lane) -> Any:
        if not (
            self._is_plain(out)
            and (source is any_ or self._is_rank(source))
            and (tag is any_ or _is_tag(tag))
        ):
            return NotImplemented
        source, tag = WILDCARD if source is any_ else source, WILDCARD if tag is any_ else tag
        self._see_through(owner, self._engine.receive(buffer_of(out), source, tag, lane))
        return out

    def _is_plain(self, x: Any) -> bool:
        return (
            type(x) is np.ndarray
            and x.flags.carray
            and x.dtype.kind in "biufc"
            and x.nbytes <= self._limit
        )

    def _is_rank(self, rank: Any) -> bool:
        return type(rank) is int and 0 <= rank < self._engine.size

    def _see_through(self, owner: Any, transfer: Any) -> None:
        message: NetworkTransfer = transfer
        if message.outcome is None:
            try:
                self._engine.network.wait([message], _LONGEST_STAY, True)
            except BaseException as error:
                message.abandon(error)
                raise
        if type(message.outcome) is not Arrival:
            owner._linger(message, None, None)


def _is_tag(tag: Any) -> bool:
    return type(tag) is int and 0 <= tag < _MOST_TAG
