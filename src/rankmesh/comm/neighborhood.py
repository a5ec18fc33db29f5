"""Collectives along the edges of a topology.

Each rank has a list of "slots" to send from and one to receive into. The ranks first exchange a
digest of every slot's dtype and shape, so that all find a misfit before any `out` is written. On
shared memory, native/collectives/neighbors.hpp does the same in one collective.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankmesh._native import Kind, Topology, find_site
from rankmesh.buffers.buffer import Buffer, buffer_of
from rankmesh.comm.plans import Operands, Plan
from rankmesh.diagnostics.calls import Call, Purpose, neighbors_disagree
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.composite import Steps, Task, Together, Verdict
from rankmesh.engines.contract import Arrival, Engine, Lane, Transfer
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route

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
        sites, forms = zip(*everyone, strict=True)
        edges = [
            (sender, to, slot, forms[sender][sent], forms[to][len(self.destinations[to]) + slot])
            for sender, sent, to, slot in (self.edges[index] for index in misfits[:16])
        ]
        raise Verdict(neighbors_disagree(edges, sites, turn, engine.label))


class NeighborPlan(Plan):
    """Its operands are a list of the arrays to send, and one of the `out` of each slot."""

    def __init__(
        self, engine: Engine, patience: float, purpose: Purpose, neighborhood: Neighborhood
    ) -> None:
        super().__init__(engine, patience)
        self.purpose = purpose
        self.sends_one = purpose is Purpose.neighbor_all_gather
        self.has_source = [peer is not None for peer in neighborhood.sources[engine.rank]]
        self.has_destination = [peer is not None for peer in neighborhood.destinations[engine.rank]]
        self._neighborhood = neighborhood
        most_slots = max(map(len, [*neighborhood.sources, *neighborhood.destinations]))
        if engine.team and most_slots <= Topology.MAX_SLOTS:
            self.team, self.topology = engine.team, Topology(neighborhood.edges)

    def _start(self, operands: Operands) -> Transfer[list[Arrival | None]]:
        sends, outs = operands
        if self.sends_one:
            sends = [sends[0] if has_peer else None for has_peer in self.has_destination]
        steps = self._neighborhood.exchange(self.engine, self.purpose, sends, outs)
        return Task(self.engine, steps, lambda: self._describe(()))

    def _describe(self, operands: Operands) -> str:
        return f"{self.purpose.name}()"


def _digest(buffer: Buffer | None) -> int:
    if buffer is None:
        return _ANYTHING
    form = repr((buffer.code.value, buffer.text, buffer.array.shape)).encode()
    return int.from_bytes(hashlib.blake2b(form, digest_size=8).digest(), signed=True) | 1
