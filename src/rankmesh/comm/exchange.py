"""A collective in which each rank lists its own sends and receives, under MPI's loose rules.

The k-th send from one rank to another meets the k-th receive there. The ranks first add up a hash
of every send, less one of every receive. Only if something is left do they compare their lists, so
that all find a mismatch before any array is written.
"""

from __future__ import annotations

import struct
import zlib
from _blake2 import blake2b
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from rankmesh._native import Kind, find_site
from rankmesh.buffers.buffer import Buffer, as_input, as_output, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.comm.base import Base
from rankmesh.core.plans import Operands, Plan
from rankmesh.core.request import Request
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Call, Purpose, name_members, table_of_calls
from rankmesh.diagnostics.wording import name_site, table
from rankmesh.engines.composite import Steps, Task, Together, Verdict
from rankmesh.engines.contract import Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route
from rankmesh.errors import MismatchError

_MOST_REPORTED = 8
_pack_terms = struct.Struct("5q").pack

Edge: TypeAlias = tuple[int, int, int]  # The sender, the receiver, and k.


class _Load(NamedTuple):
    nbytes: int
    dtype: str
    itemsize: int

    def __str__(self) -> str:
        return f"{self.dtype}[{self.nbytes // self.itemsize}]"


class _Lists(NamedTuple):
    name: str
    site: str
    sent: dict[Edge, _Load]
    due: dict[Edge, _Load]


def exchange(
    comm: Base,
    name: str,
    sends: Sequence[tuple[int, Array]],
    receives: Sequence[tuple[int, Array]],
    async_op: bool,
) -> Any:
    """Each item is a peer and an array. `name` is the call's, for reports."""
    engine = comm._live()
    rank, limit = engine.rank, engine.settings.max_message_bytes
    with comm._refusing(Kind.all_gather, Purpose.exchange):
        outgoing = {(rank, peer, k): as_input(x, limit) for peer, k, x in _numbered(sends)}
        incoming = {(peer, rank, k): as_output(x, limit) for peer, k, x in _numbered(receives)}
    plan, operands = _ExchangePlan(engine, comm._stall_timeout), (name, outgoing, incoming)
    end_span = plan.begin_span(operands, not async_op) if plan.is_traced else lambda _: None
    if async_op:
        return Request(plan.start(operands), lambda _: None, end_span)
    try:
        plan.wait(plan.start(operands))
    except BaseException as error:
        end_span(error)
        raise
    return end_span(None)


class _ExchangePlan(Plan):
    def _start(self, operands: Operands) -> Transfer[None]:
        name = self._describe(operands)
        return Task(self.engine, _steps(self.engine, *operands), lambda: name)

    def _describe(self, operands: Operands) -> str:
        return f"{operands[0]}()"


def _numbered(items: Sequence[tuple[int, Array]]) -> Iterator[tuple[int, int, Array]]:
    """Less the empty ones, whose dtype means nothing."""
    seen: Counter[int] = Counter()
    for peer, array in items:
        seen[peer] += 1
        if array.size:
            yield peer, seen[peer], array


def _hash(edge: Edge, x: Buffer) -> int:
    """Python's own is so nearly linear that two counts that have changed places often cancel."""
    terms = _pack_terms(*edge, x.array.nbytes, x.code.value)
    return int.from_bytes(blake2b(terms, digest_size=8).digest())


def _steps(
    engine: Engine, name: str, outgoing: dict[Edge, Buffer], incoming: dict[Edge, Buffer]
) -> Steps[None]:
    site, note = name_site(*find_site()), name.encode()
    sent, due = (sum(_hash(*each) for each in side.items()) for side in (outgoing, incoming))
    record_hash = buffer_of(np.array([[(sent - due) % 2**64, zlib.crc32(note)]], np.uint64))
    agreed: Arrival = yield engine.collective(
        Call(Kind.all_gather, Purpose.exchange, record_hash, note=note)
    )
    assert agreed.array is not None
    balances, names = agreed.array.T.tolist()
    if sum(balances) % 2**64 or len(set(names)) > 1:
        own = _Lists(name, site, _loads(outgoing), _loads(incoming))
        if listing := _find_discord((yield from share(Route(engine, agreed.tag), own)), engine):
            headline = f"ranks disagree on collective {agreed.tag + 1} of {engine.label!r}"
            raise Verdict(MismatchError(f"{headline}\n{listing}"))

    subcontext, tag = Subcontext.LOOSE_COLLECTIVE, agreed.tag
    parts = [engine.receive(x, source, tag, subcontext) for (source, _, _), x in incoming.items()]
    parts += [engine.send(x, dest, tag, subcontext) for (_, dest, _), x in outgoing.items()]
    yield Together(engine, parts)


def _loads(side: dict[Edge, Buffer]) -> dict[Edge, _Load]:
    arrays = {edge: x.array for edge, x in side.items()}
    return {edge: _Load(x.nbytes, str(x.dtype), x.itemsize) for edge, x in arrays.items()}


def _find_discord(everyone: Sequence[_Lists], engine: Engine) -> str:
    """Empty if the lists fit after all, as when one end of an edge counts in bytes."""
    if len({each.name for each in everyone}) > 1:
        calls = {rank: (f"{each.name}()", each.site) for rank, each in enumerate(everyone)}
        return table_of_calls(calls, engine.members)
    rows = []
    for edge in sorted({edge for each in everyone for edge in (*each.sent, *each.due)}):
        sender, receiver, _ = edge
        sent, due = everyone[sender].sent.get(edge), everyone[receiver].due.get(edge)
        is_same_size = sent and due and sent.nbytes == due.nbytes
        if sent and due and is_same_size and len({sent.dtype, due.dtype} - {"uint8"}) < 2:
            continue
        for rank, deed in (
            (sender, f"sends {sent or 'nothing'} to rank {receiver}"),
            (receiver, f"expects {due or 'nothing'} from rank {sender}"),
        ):
            who, (name, site, _, _) = name_members([rank], engine.members), everyone[rank]
            rows.append((who, f"{name} {deed}", site))
    return table(rows[: 2 * _MOST_REPORTED]) if rows else ""
