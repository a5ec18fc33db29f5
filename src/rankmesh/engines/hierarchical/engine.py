"""The engines of a world whose hosts each have a shared-memory job."""

from collections.abc import Sequence

from rankmesh._native import Operation, Team
from rankmesh.buffers.buffer import Buffer
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import WILDCARD, Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.generic import carry_out
from rankmesh.engines.hierarchical.levels import Levels
from rankmesh.engines.hierarchical.wildcard import EitherReceive
from rankmesh.engines.network.collectives.delegation import Extent
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.engine import NetworkEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.p2p.messages import Receive
from rankmesh.engines.shm.engine import ShmEngine


class SpanningEngine(NetworkEngine):
    """Itself serves one rank on each of several hosts."""

    @classmethod
    def among(cls, network: Network, members: Sequence[int], identity: bytes) -> Engine:
        hosts = {network.hosts[member] for member in members}
        if len(hosts) == 1:
            return ShmEngine(network.job, members, identity)
        kind = SpanningEngine if len(hosts) == len(members) else HierarchicalEngine
        return kind(network, members, network.contexts.open(identity, members))


class HierarchicalEngine(SpanningEngine):
    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network, members, context)
        assert self.hosts
        inner = self._inner = self.hosts.inner
        self._levels = Levels(self.hosts, self.outer)
        # Messages to the rank itself go with those from other hosts, whose matching outlasts all.
        self._inner_rank = {rank: at for at, rank in enumerate(inner.places) if rank != self.rank}
        self.wildcard_senders = [each for each in self.others if each not in inner.members]
        self._hears_from_host = bool(self._inner_rank)

    @property
    def label(self) -> str:
        return self._inner.label

    @label.setter
    def label(self, label: str) -> None:
        if hasattr(self, "_inner"):  # Both start with the same one.
            self._inner.label = label

    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        if dest in self._inner_rank:
            return self._inner.send(x, self._inner_rank[dest], tag, subcontext)
        return super().send(x, dest, tag, subcontext)

    def receive(
        self,
        out: Buffer | None,
        source: int,
        tag: int,
        subcontext: Subcontext,
        *,
        pickle: bool = False,
        peek: bool = False,
    ) -> Transfer[Arrival]:
        if source in self._inner_rank:
            sender = self._inner_rank[source]
            return self._inner.receive(out, sender, tag, subcontext, pickle=pickle, peek=peek)
        if source != WILDCARD or not self._hears_from_host:
            return super().receive(out, source, tag, subcontext, pickle=pickle, peek=peek)
        near = self._inner.receive(out, source, tag, subcontext, pickle=pickle, peek=peek)
        far = Receive(self, out, source, tag, subcontext, pickle, peek)
        either = EitherReceive(near, far)
        self._post(far)
        return either

    def face(self, peers: range) -> None:
        super().face(peers)
        near = [index for rank, index in self._inner_rank.items() if rank in peers]
        self._hears_from_host = bool(near)
        if near:
            self._inner.face(range(near[0], near[-1] + 1))
        self._inner.first_peer = peers.start

    def run_collective(self, call: Call) -> None:
        return None  # The library's own would cross between hosts once for each rank.

    def route_to(self, peer: int) -> tuple[Team, int] | None:
        return (self._inner.team, self._inner_rank[peer]) if peer in self._inner_rank else None

    def resume(self, operation: Operation) -> Transfer[Arrival]:
        return self._inner.resume(operation)

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        steps = self._levels.steps_for(call, agreed, extent)
        return carry_out(self, call, agreed) if steps is None else steps
