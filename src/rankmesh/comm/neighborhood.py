"""Collectives along the edges of a topology.

Each rank has a list of "ports" to send from and one to receive into. The ranks first exchange a
digest of every port's dtype and shape, so that all find a mismatch before any `out` is written. On
a native team, native/collectives/neighbors.hpp does the same in one collective.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmesh._native import Kind, Operation, Outcome, Topology, find_site
from rankmesh.buffers.buffer import Buffer, buffer_of
from rankmesh.core.plans import Operands, Plan
from rankmesh.diagnostics.calls import Call, Purpose, neighbors_disagree
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.composite import Steps, Task, Together, Verdict
from rankmesh.engines.contract import Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route

Peers = Sequence[int | None]
_ANYTHING = 0  # The digest of a port with no array.


class Edge(NamedTuple):
    sender: int
    send_port: int
    receiver: int
    receive_port: int


class Neighborhood:
    """All ranks' edges. The k-th edge from one rank to another meets the k-th on the other side."""

    def __init__(
        self, sources: Sequence[Peers], destinations: Sequence[Peers], crossed: bool = False
    ) -> None:
        """With `crossed`, receiving ports count in swapped pairs, as a grid's do."""
        self.sources, self.destinations = sources, destinations
        waiting: defaultdict[tuple[int | None, int], deque[int]] = defaultdict(deque)
        for receiver, peers in enumerate(sources):
            for sequence in range(len(peers)):
                waiting[peers[sequence ^ crossed], receiver].append(sequence ^ crossed)
        self.edges = [
            Edge(sender, port, receiver, waiting[sender, receiver].popleft())
            for sender, peers in enumerate(destinations)
            for port, receiver in enumerate(peers)
            if receiver is not None
        ]
        # Where each edge's two ports are among all ranks' ports, sending ones first in each rank.
        starts = np.cumsum(
            [0, *(len(a) + len(b) for a, b in zip(sources, destinations, strict=True))]
        )
        self._sent = np.array([starts[each.sender] + each.send_port for each in self.edges], int)
        self._wanted = np.array(
            [
                starts[each.receiver] + len(destinations[each.receiver]) + each.receive_port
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
        """Gives what arrives in each receiving port."""
        ports, site = [*sends, *outs], name_site(*find_site())
        digests = buffer_of(np.array([_digest(each) for each in ports], np.int64))
        agreed: Arrival = yield engine.collective(Call(Kind.all_gather, purpose, digests))
        assert agreed.array is not None
        sent, wanted = agreed.array[self._sent], agreed.array[self._wanted]
        if (mismatches := np.flatnonzero((wanted != _ANYTHING) & (wanted != sent))).size:
            specs = [str(each.spec) if each else "" for each in ports]
            yield from self._report(engine, agreed.tag, mismatches.tolist(), (site, specs))
        return (yield from self.move(engine, agreed.tag, sends, outs))

    def move(
        self,
        engine: Engine,
        tag: int,
        sends: Sequence[Buffer | None],
        outs: Sequence[Buffer | None],
    ) -> Steps[list[Arrival | None]]:
        """The ranks have agreed."""
        rank = engine.rank
        if rank not in self._own:
            self._own[rank] = (
                [edge for edge in self.edges if edge.receiver == rank],
                [edge for edge in self.edges if edge.sender == rank],
            )
        incoming, outgoing = self._own[rank]
        subcontext = Subcontext.COLLECTIVE
        parts = [engine.receive(outs[e.receive_port], e.sender, tag, subcontext) for e in incoming]
        parts += [
            engine.send(x, e.receiver, tag, subcontext)
            for e in outgoing
            if (x := sends[e.send_port])
        ]
        arrivals = yield Together(engine, parts)
        by_port = {edge.receive_port: each for edge, each in zip(incoming, arrivals, strict=False)}
        return [by_port.get(port) for port in range(len(outs))]

    def _report(
        self, engine: Engine, sequence: int, mismatches: list[int], own: object
    ) -> Steps[None]:
        # By messages, since ranks that ran ahead have given the next sequence number away.
        everyone = yield from share(Route(engine, sequence), own)
        sites, specs = zip(*everyone, strict=True)
        edges = [
            (sender, to, port, specs[sender][sent], specs[to][len(self.destinations[to]) + port])
            for sender, sent, to, port in (self.edges[index] for index in mismatches[:16])
        ]
        raise Verdict(neighbors_disagree(edges, sites, sequence, engine.label))


class NeighborPlan(Plan):
    """Its operands are a list of the arrays to send, and one of the `out` of each port."""

    def __init__(
        self, engine: Engine, stall_timeout: float, purpose: Purpose, neighborhood: Neighborhood
    ) -> None:
        super().__init__(engine, stall_timeout)
        self.purpose = purpose
        self.sends_one = purpose is Purpose.neighbor_all_gather
        self.has_source = [peer is not None for peer in neighborhood.sources[engine.rank]]
        self.has_destination = [peer is not None for peer in neighborhood.destinations[engine.rank]]
        self._neighborhood = neighborhood
        most_ports = max(map(len, [*neighborhood.sources, *neighborhood.destinations]))
        if engine.team and most_ports <= Topology.MAX_PORTS:
            self.team, self.topology = engine.team, Topology(neighborhood.edges)

    def _ports(self, operands: Operands) -> tuple[list[Buffer | None], list[Buffer | None]]:
        sends, outs = operands
        if self.sends_one:
            sends = [sends[0] if has_peer else None for has_peer in self.has_destination]
        return sends, outs

    def _start(self, operands: Operands) -> Transfer[list[Arrival | None]]:
        steps = self._neighborhood.exchange(self.engine, self.purpose, *self._ports(operands))
        return Task(self.engine, steps, lambda: self._describe(()))

    def _carry_on(self, operands: Operands, operation: Operation) -> Transfer[Any]:
        engine, ports = self.engine, self._ports(operands)

        def steps() -> Steps[Any]:
            agreed = yield engine.resume(operation)
            if operation.outcome is not Outcome.deferred:
                return agreed
            return (yield from self._neighborhood.move(engine, agreed.tag, *ports))

        return Task(engine, steps(), lambda: self._describe(()))

    def _describe(self, operands: Operands) -> str:
        return f"{self.purpose.name}()"


def _digest(buffer: Buffer | None) -> int:
    if buffer is None:
        return _ANYTHING
    spec = repr((buffer.code.value, buffer.text, buffer.array.shape)).encode()
    return int.from_bytes(hashlib.blake2b(spec, digest_size=8).digest(), signed=True) | 1
