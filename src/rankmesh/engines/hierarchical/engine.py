"""The engines of a world whose hosts each have a shared-memory job."""

from collections.abc import Sequence

from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.generic import carry_out
from rankmesh.engines.hierarchical.levels import Levels
from rankmesh.engines.network.collectives.delegation import Extent
from rankmesh.engines.network.collectives.engine import NetworkEngine
from rankmesh.engines.network.network import Network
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
    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        assert self.hosts
        self.hosts.inner.label = self.label
        steps = Levels(self, self.hosts, self.outer).steps_for(call, agreed, extent)
        return carry_out(self, call, agreed) if steps is None else steps
