"""A collective in which each rank lists its own sends and receives, under MPI's loose rules.

The k-th send from one rank to another meets the k-th receive there. The ranks first add up a hash
of every send, less one of every receive. Only if something is left do they compare their lists, so
that all find a mismatch before any array is written. On a native team,
native/collectives/algorithms/exchange.hpp does the same in one collective.
"""

from __future__ import annotations

import struct
import zlib
from _blake2 import blake2b
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from rankmesh._native import Dtype, Family, Kind, Operation, Outcome, find_site
from rankmesh.buffers.buffer import Buffer, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.comm.base import Base
from rankmesh.core.methods import planned
from rankmesh.core.plans import Operands, Plan
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import (
    Call,
    Discord,
    Load,
    Purpose,
    edges_disagree,
    headline,
    table_of_calls,
)
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.composite import Steps, Task, Together, Verdict
from rankmesh.engines.contract import Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route
from rankmesh.errors import MismatchError

_MOST_REPORTED = 8
_NOTHING: Load = Dtype.none, 0
_pack_terms = struct.Struct("5q").pack

T = TypeVar("T")
Edge: TypeAlias = tuple[int, int, int]  # The sender, the receiver, and k.
Ends: TypeAlias = Sequence[tuple[int, int, Any]]  # The peer, k, and a Buffer, or None for a pickle.
Ports: TypeAlias = Sequence[tuple[int, int, int]]  # The peer, k, and a place in a list.
Loads: TypeAlias = dict[Edge, Load]


def exchange(
    comm: Base,
    purpose: Purpose,
    sends: Iterable[tuple[int, Array]],
    receives: Iterable[tuple[int, Array]],
    async_op: bool,
    op: str | None = None,
) -> Any:
    """Each item is a peer and an array. The dtype of an empty one means nothing.

    `op` names what the caller will fold them by, for the ranks to compare.
    """
    xs, out = ([end for end in numbered(each) if end[2].size] for each in (sends, receives))
    return _exchange(comm, purpose, xs, out, async_op, op)


def numbered(items: Iterable[tuple[int, T]]) -> Iterator[tuple[int, int, T]]:
    """With each one's k after its peer."""
    seen: dict[int, int] = {}
    for peer, item in items:
        k = seen[peer] = seen.get(peer, -1) + 1
        yield peer, k, item


def plan_exchange(comm: Base, purpose: Purpose, op: str | None = None) -> Plan:
    return _ExchangePlan(comm._live(), comm._stall_timeout, purpose, op or "")


@planned(Family.exchange, kind=Kind.all_gather)
def _exchange(comm: Base, purpose: Purpose, xs: Any, out: Any, async_op: bool, op: Any) -> Plan:
    return plan_exchange(comm, purpose, op)


@planned(Family.exchange, kind=Kind.all_gather)
def exchange_objects(
    comm: Base,
    purpose: Purpose,
    xs: Sequence[object],
    counts: Ports,
    out: list[Any],
    recv_counts: Ports,
    pickler: object,
) -> Plan:
    """Sends `xs` through the ports `counts`, and gives `out` filled from those of `recv_counts`.

    The parameters have the names by which native code knows to read them on every call.
    """
    return plan_exchange(comm, purpose)


class _ExchangePlan(Plan):
    """Its operands are the ends of the sends, and those of the receives."""

    def __init__(self, engine: Engine, stall_timeout: float, purpose: Purpose, op: str) -> None:
        super().__init__(engine, stall_timeout)
        self.purpose, self.team = purpose, engine.team
        self.note, self.op_name = op, zlib.crc32(op.encode())

    def _start(self, operands: Operands) -> Transfer[Any]:
        steps = _agree_and_move(self.engine, self.purpose, self._describe(()), *operands)
        return Task(self.engine, steps, lambda: self._describe(()))

    def _carry_on(self, operands: Operands, operation: Operation) -> Transfer[Any]:
        def steps() -> Steps[Any]:
            agreed = yield self.engine.resume(operation)
            if operation.outcome is Outcome.deferred:
                return (yield _move(self.engine, agreed.tag, *operands))

        return Task(self.engine, steps(), lambda: self._describe(()))

    def _describe(self, operands: Operands) -> str:
        return f"{self.purpose.name}({self.note and f'op={self.note}'})"


def _load(x: Buffer | None) -> Load:
    return (Dtype.pickle, 0) if x is None or x.code is Dtype.pickle else (x.code, x.array.nbytes)


def _total_hash(loads: Loads) -> int:
    """Python's own is so nearly linear that two counts that have changed places often cancel."""
    terms = (_pack_terms(*edge, code.value, nbytes) for edge, (code, nbytes) in loads.items())
    return sum(int.from_bytes(blake2b(each, digest_size=8).digest()) for each in terms)


def _agree_and_move(
    engine: Engine, purpose: Purpose, call: str, sends: Ends, receives: Ends
) -> Steps[Any]:
    rank, site = engine.rank, name_site(*find_site())
    sent = {(rank, peer, k): _load(x) for peer, k, x in sends}
    due = {(peer, rank, k): _load(x) for peer, k, x in receives}
    hashes = [[(_total_hash(sent) - _total_hash(due)) % 2**64, zlib.crc32(call.encode())]]
    agreed: Arrival = yield engine.collective(
        Call(Kind.all_gather, purpose, buffer_of(np.array(hashes, np.uint64)))
    )
    assert agreed.array is not None
    balances, names = agreed.array.T.tolist()
    if sum(balances) % 2**64 or len(set(names)) > 1:
        everyone = yield from share(Route(engine, agreed.tag), (call, site, sent, due))
        calls, sites, all_sent, all_due = zip(*everyone, strict=True)
        if len(set(calls)) > 1:
            listing = table_of_calls(
                dict(enumerate(zip(calls, sites, strict=True))), engine.members
            )
            raise Verdict(MismatchError(f"{headline(agreed.tag, engine.label)}\n{listing}"))
        if discords := _find_discords(all_sent, all_due):
            place = agreed.tag, engine.label, engine.members
            raise Verdict(edges_disagree(purpose, discords, sites, *place))
    return (yield _move(engine, agreed.tag, sends, receives))


def _move(engine: Engine, tag: int, sends: Ends, receives: Ends) -> Transfer[Any]:
    subcontext = Subcontext.LOOSE_COLLECTIVE
    parts = [engine.receive(x, source, tag, subcontext, pickle=not x) for source, _, x in receives]
    parts += [engine.send(x, dest, tag, subcontext) for dest, _, x in sends]
    return Together(engine, parts)


def _find_discords(all_sent: Sequence[Loads], all_due: Sequence[Loads]) -> list[Discord]:
    """Empty if the lists fit after all, as when one end of an edge counts in bytes."""
    found = []
    for edge in sorted({edge for each in (*all_sent, *all_due) for edge in each}):
        sender, receiver, _ = edge
        sent, due = all_sent[sender].get(edge, _NOTHING), all_due[receiver].get(edge, _NOTHING)
        if sent[1] != due[1] or len({sent[0], due[0]} - {Dtype.uint8}) > 1:
            found.append((sender, receiver, sent, due))
    return found[:_MOST_REPORTED]
