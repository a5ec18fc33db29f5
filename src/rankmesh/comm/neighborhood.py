"""Collectives along the edges of a topology.

Each rank has a list of "slots" to send from and one to receive into. The ranks first exchange a
digest of every slot's dtype and shape, so that all find a misfit before any `out` is written.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankmesh._native import Kind, find_site
from rankmesh.buffers.buffer import Buffer, buffer_of
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.diagnostics.wording import name_site, table
from rankmesh.engines.composite import Steps, Together, Verdict
from rankmesh.engines.contract import Arrival, Engine, Lane
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route
from rankmesh.errors import MismatchError

Peers = Sequence[int | None]
_ANYTHING = 0  # The digest of a slot with no array.


class Edge(NamedTuple):
    sender: int
    send_slot: int
    receiver: int
    receive_slot: int


class Neighborhood:
    """All ranks' edges. The k-th edge from one rank to another meets the k-th on the other side."""

    def __init__(
        self, sources: Sequence[Peers], destinations: Sequence[Peers], crossed: bool = False
    ) -> None:
        """With `crossed`, receiving slots count in swapped pairs, as a grid's do."""
        self.sources, self.destinations = sources, destinations
        waiting: defaultdict[tuple[int | None, int], deque[int]] = defaultdict(deque)
        for receiver, peers in enumerate(sources):
            for turn in range(len(peers)):
                waiting[peers[turn ^ crossed], receiver].append(turn ^ crossed)
        self.edges = [
            Edge(sender, slot, receiver, waiting[sender, receiver].popleft())
            for sender, peers in enumerate(destinations)
            for slot, receiver in enumerate(peers)
            if receiver is not None
        ]
        # Where each edge's two slots are among all ranks' slots, sending ones first in each rank.
        starts = np.cumsum(
            [0, *(len(a) + len(b) for a, b in zip(sources, destinations, strict=True))]
        )
        self._sent = np.array([starts[each.sender] + each.send_slot for each in self.edges], int)
        self._wanted = np.array(
            [
                starts[each.receiver] + len(destinations[each.receiver]) + each.receive_slot
                for each in self.edges
            ],
            int,
        )
        self._own: dict[int, tuple[list[Edge], list[Edge]]] = {}

    def exchange(
        self,
        engine: Engine,
        purpose: Purpose,
        sends: Sequence[Buffer | None],
        outs: Sequence[Buffer | None],
    ) -> Steps[list[Arrival | None]]:
        """Gives what arrives in each receiving slot."""
        rank, slots, site = engine.rank, [*sends, *outs], name_site(*find_site())
        digests = buffer_of(np.array([_digest(each) for each in slots], np.int64))
        agreed: Arrival = yield engine.collective(Call(Kind.all_gather, purpose, digests))
        assert agreed.array is not None
        sent, wanted = agreed.array[self._sent], agreed.array[self._wanted]
        if (misfits := np.flatnonzero((wanted != _ANYTHING) & (wanted != sent))).size:
            forms = [str(each.form) if each else "" for each in slots]
            yield from self._report(engine, agreed.tag, misfits.tolist(), (site, forms))

        if rank not in self._own:
            self._own[rank] = (
                [edge for edge in self.edges if edge.receiver == rank],
                [edge for edge in self.edges if edge.sender == rank],
            )
        incoming, outgoing = self._own[rank]
        lane, tag = Lane.COLLECTIVE, agreed.tag
        parts = [engine.receive(outs[e.receive_slot], e.sender, tag, lane) for e in incoming]
        parts += [
            engine.send(x, e.receiver, tag, lane) for e in outgoing if (x := sends[e.send_slot])
        ]
        arrivals = yield Together(engine, parts)
        by_slot = {edge.receive_slot: each for edge, each in zip(incoming, arrivals, strict=False)}
        return [by_slot.get(slot) for slot in range(len(outs))]

    def _report(self, engine: Engine, turn: int, misfits: list[int], own: object) -> Steps[None]:
        # By messages, since a further collective would not have its turn on ranks that ran ahead.
        everyone = yield from share(Route(engine, turn), own)
        rows = []
        for index in misfits[:16]:
            sender, send_slot, receiver, receive_slot = self.edges[index]
            (sender_site, sent), (receiver_site, wanted) = everyone[sender], everyone[receiver]
            out = wanted[len(self.destinations[receiver]) + receive_slot]
            rows.append((f"rank {sender}", f"sends {sent[send_slot]}", sender_site))
            rows.append((f"rank {receiver}", f"has out[{receive_slot}] of {out}", receiver_site))
        headline = f"neighbours disagree on collective {turn + 1} of {engine.label!r}"
        raise Verdict(MismatchError(f"{headline}\n{table(rows)}"))


def _digest(buffer: Buffer | None) -> int:
    if buffer is None:
        return _ANYTHING
    form = repr((buffer.code.value, buffer.text, buffer.array.shape)).encode()
    return int.from_bytes(hashlib.blake2b(form, digest_size=8).digest(), signed=True) | 1
